"""Reads a conversation as OpenAI, ShareGPT or LlamaFactory spell it, for a chat template."""

import itertools
import json
import re
from typing import Any

from trimtab.data.drafts import Chat
from trimtab.data.fields import (
    WEIGHTS,
    DropFields,
    is_empty,
    is_learned,
    is_metadata,
    structured,
    way_out,
)
from trimtab.data.rows import Row, RowError, as_text, column, excerpt, string, tidied, unpacked

# The columns that a conversation may have besides its messages.
SYSTEMS = ("system", "system_prompt", "system_message")
FOR_TEMPLATES = ("tools", "functions", "chat_template_kwargs", "reasoning_content")
COLUMNS = (*SYSTEMS, "history", *FOR_TEMPLATES, "parallel_tool_calls")
USUAL_ROLES = ("system", "user", "assistant", "tool")
REASONING = ("reasoning_content", "thinking", "reasoning")
# Names that drop_fields has for parts of a content.
THINK, CONTENT_WITH_CALLS = "think", "content_with_tool_calls"

_KEYS = {"from": "role", "value": "content"}
_CALLS = ("tool_calls", "function_call")
_BODIES = {"content", *_CALLS, "refusal", "audio", *REASONING}
_ROLES = {"human": "user"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response"), "tool")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THOUGHT = re.compile(r"\A\s*<think>.*?</think>\s*", re.DOTALL)


class Reading:
    checks = True  # that nothing in a row is lost

    def __init__(self, drop: DropFields) -> None:
        self.drop = drop

    def turns(self, row: Row, name: str) -> list[Row]:
        given = column(row, name, list, "a list of messages")
        if not given:
            raise RowError(f'"{name}" has no message; remove the row')
        # Arrow gives all messages the same keys. Where they differ, no null is its padding.
        unpadded = len({frozenset(turn) for turn in given if isinstance(turn, dict)}) > 1
        turns = (
            self._turn(turn, f'message {n} of "{name}"', unpadded)
            for n, turn in enumerate(given, 1)
        )
        return [turn for turn in turns if turn]

    def chat(self, row: Row, prompt: list[Row], rest: list[Row]) -> Chat:
        """The columns `system` and `history` come before the `prompt`, or else the `rest`."""
        turns = _results_in_order(opening(row, _with_reasoning(row, [*prompt, *rest])))
        unlearned = frozenset(i for i, turn in enumerate(turns) if not turn.pop("weight", True))
        return Chat(turns, self._variables(row), len(turns) - len(rest) if prompt else 0, unlearned)

    def _variables(self, row: Row) -> Row:
        tools = _objects(row, "tools")
        tools += [{"type": "function", "function": one} for one in _objects(row, "functions")]
        given = row.get("chat_template_kwargs")
        others = {} if is_empty(given) else structured(given)
        if not isinstance(others, dict):
            raise RowError(f'"chat_template_kwargs" must be an object, but is {excerpt(others)}')
        others = self.drop.kept({str(k): v for k, v in others.items() if v is not None})
        tools += _objects(others, "tools")
        return others | {"tools": tools or None}

    def _turn(self, given: Any, place: str, unpadded: bool) -> Row | None:
        """None if drop_fields leaves nothing of it. One that is not learned has a weight of 0."""
        if _is_plain(given) and not self.drop.names:
            return {"role": given["role"], "content": given["content"]}
        fields = tidied((str(k), v) for k, v in given.items()) if isinstance(given, dict) else {}
        turn = tidied((_KEYS.get(key, key), value) for key, value in fields.items())
        if not isinstance(turn.get("role"), str) or not _BODIES & turn.keys():
            raise RowError(
                f'{place} must have a "role" and a "content", or a "from" and a "value", but is '
                f"{excerpt(given)}"
            )
        spelled = turn.pop("role").strip().lower()
        role = "assistant" if spelled == "function_call" else _ROLES.get(spelled, spelled)
        if self.drop.drops(spelled) or self.drop.drops(role):
            return None
        if "from" in fields and role not in (*USUAL_ROLES, "developer"):
            raise RowError(f"{place} is from {excerpt(role)}; expected human, gpt or system")
        said = any(not is_empty(turn.get(name)) for name in _BODIES)
        turn = self.drop.kept(turn)
        content = self._text(turn.pop("content", ""), place)
        turn = {
            name: value
            if isinstance(value, str)
            else structured(value, unpadded and name in _CALLS)
            for name, value in turn.items()
        }
        turn = {name: value for name, value in turn.items() if not is_empty(value)}
        content += self._text(turn.pop("refusal", ""), place)
        calls = [call for name in _CALLS for call in _listed(turn.pop(name, []))]
        if spelled == "function_call":
            start = thought.end() if (thought := _THOUGHT.match(content)) else 0
            content, calls = content[:start], calls + _listed(content[start:])
        if calls and self.drop.drops("tool_calls"):
            calls = []
        if calls and content and self.drop.drops(CONTENT_WITH_CALLS):
            content = ""
        if role == "assistant" and "</think>" in content and self.drop.drops(THINK):
            content = content.rpartition("</think>")[2].lstrip()
        learned = is_learned(turn, place)
        turn = {name: value for name, value in turn.items() if name not in WEIGHTS}
        if calls:
            turn["tool_calls"] = [self._call(call, place) for call in calls]
        if said and not content and not _BODIES & turn.keys() and self.drop.met:
            return None
        return {"role": role, "content": content} | turn | ({} if learned else {"weight": 0})

    def _text(self, content: Any, place: str) -> str:
        """A content may also be a list of parts."""
        if isinstance(content, list):
            return "".join(self._part(part, place) for part in content)
        if (text := as_text(content)) is None:
            raise RowError(f"the content of {place} must be text, but is {excerpt(content)}")
        return text

    def _part(self, given: Any, place: str) -> str:
        if isinstance(given, str):
            return given
        part = tidied((str(k), v) for k, v in given.items()) if isinstance(given, dict) else {}
        kind = str(part.pop("type", "text"))
        if self.drop.drops(kind):
            return ""
        if kind not in _TEXT_PARTS:
            raise RowError(
                f"{place} has a part of the type {excerpt(kind)}, but only text is trained; "
                f"{way_out(kind)}"
            )
        key = next((key for key in ("text", "refusal", "value") if key in part), None)
        text = as_text(part.pop(key)) if key else None
        for name, value in self.drop.kept(part).items():
            if not is_empty(value) and not is_metadata(name):
                raise RowError(
                    f"a part of {place} has {excerpt(name)}, but only its text is trained; "
                    f"{way_out(name)}"
                )
        if text is None and not self.drop.met & part.keys():
            raise RowError(f"the content of {place} must be text, but has {excerpt(given)}")
        return text or ""

    def _call(self, given: Any, place: str) -> Row:
        """As templates expect it: a `function` whose `arguments` are an object."""
        call = _without_nulls(given)
        if "function" not in call:
            beside = {key: call.pop(key) for key in ("id", "type", "index") if key in call}
            call = beside | {"function": call}
        function = _without_nulls(unpacked(call["function"]))
        name = function.get("name")
        if not isinstance(name, str) or not name.strip():
            raise RowError(f'{place} must spell a call as JSON with a "name" and "arguments"')
        function = dict(self.drop.kept(function)) | {"name": name}
        spelled = function.pop("arguments" if "arguments" in function else "parameters", None)
        if not isinstance(arguments := _decoded(spelled), dict):
            raise RowError(
                f"the arguments of {excerpt(name)} in {place} must be a JSON object, "
                f"but are {excerpt(spelled)}"
            )
        function["arguments"] = arguments
        return {"type": "function"} | self.drop.kept(call) | {"function": function}


def opening(row: Row, turns: list[Row]) -> list[Row]:
    """`turns`, after those of the columns `system` and `history`."""
    own = list(itertools.takewhile(lambda turn: turn["role"] in ("system", "developer"), turns))
    system = own
    for name in (name for name in SYSTEMS if not is_empty(row.get(name))):
        text = string(row, name)
        if any(turn["content"].strip() == text.strip() for turn in system):
            continue
        if system and name != "system":  # it may be that of the model that wrote the row
            raise RowError(
                f'"{name}" differs from the other system prompt of this row; keep one, or '
                f"{way_out(name)}"
            )
        system = [{"role": "system", "content": text}, *system]
    return [*system, *_history(row), *turns[len(own) :]]


def _with_reasoning(row: Row, turns: list[Row]) -> list[Row]:
    """The column reasoning_content belongs to the last reply."""
    if is_empty(row.get(name := "reasoning_content")):
        return turns
    text, last = string(row, name), turns[-1] if turns else {}
    if last.get("role") == "assistant":
        thought = last["content"].rpartition("</think>")[0].replace("<think>", "").strip()
        own = thought + "".join(str(last.get(field, "")) for field in REASONING)
        if not own:
            return [*turns[:-1], last | {name: text}]
        if text.strip() in own:
            return turns
    raise RowError(
        f'the column "{name}" is for a last reply that has no reasoning of its own; {way_out(name)}'
    )


def _without_nulls(given: Any) -> Row:
    return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}


def _is_plain(turn: Any) -> bool:
    is_pair = isinstance(turn, dict) and len(turn) == 2
    return is_pair and turn.get("role") in USUAL_ROLES and isinstance(turn.get("content"), str)


def _history(row: Row) -> list[Row]:
    if is_empty(row.get("history")):
        return []
    turns = []
    for pair in column(row, "history", list, "a list of [instruction, response] pairs"):
        texts = list(map(as_text, pair)) if isinstance(pair, list | tuple) else []
        if len(texts) != 2 or None in texts:
            raise RowError(
                f'"history" must hold [instruction, response] pairs, but has {excerpt(pair)}; '
                f"correct it, or {way_out('history')}"
            )
        turns += [{"role": "user", "content": texts[0]}, {"role": "assistant", "content": texts[1]}]
    return turns


def _listed(value: Any) -> list[Any]:
    found = unpacked(value)
    return [unpacked(item) for item in (found if isinstance(found, list) else [found])]


def _objects(row: Row, name: str) -> list[Row]:
    found = [] if is_empty(row.get(name)) else _listed(structured(row[name]))
    if not all(isinstance(item, dict) for item in found):
        raise RowError(
            f'"{name}" must be a list of JSON schemas, but is {excerpt(row[name])}; correct it, or '
            f"{way_out(name)}"
        )
    return found


def _decoded(arguments: Any) -> Any:
    """OpenAI's format has them as JSON text, and some exports encode that once more."""
    if isinstance(arguments, str) and arguments.lstrip().startswith('"'):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            return arguments
    return {} if is_empty(arguments) else unpacked(arguments)


def _results_in_order(turns: list[Row]) -> list[Row]:
    """Most templates write no ids, which leaves only its place to tie a result to its call."""
    ordered: list[Row] = []
    for are_results, group in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        run = list(group)
        if are_results and ordered:
            calls = ordered[-1].get("tool_calls", ())
            places = {str(call["id"]): i for i, call in enumerate(calls) if "id" in call}
            if all(str(turn.get("tool_call_id")) in places for turn in run):
                run.sort(key=lambda turn: places[str(turn["tool_call_id"])])
        ordered += run
    return ordered
