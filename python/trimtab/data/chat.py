"""Conversations: their turns however they are spelled, and their text in the chat template."""

import re
from typing import Any

from trimtab.data.drafts import Chat, Draft, Dropped
from trimtab.data.replies import Render, find_replies
from trimtab.data.rows import Row, RowError, column, excerpt, tidied, unpacked
from trimtab.data.tokenizer import Tokenizer

TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")

_KEYS = {"from": "role", "value": "content"}
_USUAL_ROLES = ("system", "user", "assistant")
_ROLES = {"human": "user", "gpt": "assistant"}
_SHAREGPT_ROLES = _ROLES | {"observation": "tool", "function_response": "tool"}
_SHAREGPT_ROLES |= dict.fromkeys(("chatgpt", "bing", "bard", "bot", "model"), "assistant")
_GENERATION_MARKER = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


def turns_of(row: Row, name: str) -> list[Row]:
    turns = column(row, name, list, "a list of messages")
    if not turns:
        raise RowError(f'"{name}" has no message; remove the row')
    return [_turn(turn, f'message {number} of "{name}"') for number, turn in enumerate(turns, 1)]


def _turn(given: Any, place: str) -> Row:
    fields = tidied((str(k), v) for k, v in given.items()) if isinstance(given, dict) else {}
    turn = tidied((_KEYS.get(key, key), value) for key, value in fields.items())
    if not isinstance(turn.get("role"), str) or not {"content", "tool_calls"} & turn.keys():
        raise RowError(
            f'{place} must have a "role" and a "content", or a "from" and a "value", but is '
            f"{excerpt(given)}"
        )
    role = turn["role"].strip().lower()
    content = _text(turn.get("content", ""), place)
    if "from" not in fields:
        return turn | {"role": _ROLES.get(role, role), "content": content}
    if role == "function_call":
        calls = unpacked(content)
        calls = calls if isinstance(calls, list) else [calls]
        if not all(isinstance(call, dict) and "name" in call for call in calls):
            raise RowError(f'{place} must spell a call as JSON with a "name" and "arguments"')
        tool_calls = [{"type": "function", "function": call} for call in calls]
        return {"role": "assistant", "content": "", "tool_calls": tool_calls}
    role = _SHAREGPT_ROLES.get(role, role)
    if role not in (*_USUAL_ROLES, "tool"):
        raise RowError(f"{place} is from {excerpt(role)}; expected human, gpt or system")
    return turn | {"role": role, "content": content}


def _text(content: Any, place: str) -> str:
    """A content may also be a list of parts, as OpenAI's API has it."""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise RowError(f"the content of {place} must be text, but is {excerpt(content)}")


def _variables(row: Row) -> Row:
    tools = unpacked(row.get("tools") or [])
    others = unpacked(row.get("chat_template_kwargs") or {})
    if not isinstance(tools, list) or not isinstance(others, dict):
        raise RowError("tools must be a list, and chat_template_kwargs an object")
    return {"tools": tools or None} | {k: v for k, v in others.items() if v is not None}


def draft(
    tokenizer: Tokenizer, row: Row, turns: list[Row], prompt_turns: int, assistant_only: bool
) -> Draft | Dropped:
    """The first `prompt_turns` have no loss, and with `assistant_only` nor has any other role."""
    variables = _variables(row)
    chat = Chat(turns, variables)

    def render(some: list[Row], for_reply: bool) -> str:
        return tokenizer.render(some, for_reply, variables)

    text = render(turns, False)
    for turn in turns:
        if turn["role"] not in _USUAL_ROLES and not _is_rendered(turn, turns, text, render):
            raise RowError(
                f"the chat template leaves out messages of the role {excerpt(turn['role'])}; "
                "rename the role, or give another chat_template_path"
            )
    prompt = render(turns[:prompt_turns], True) if prompt_turns else None
    unusual = any(turn["role"] not in (*_USUAL_ROLES, "tool") for turn in turns)
    note = "with a role other than system, user, assistant or tool" if unusual else None
    if not assistant_only:
        return Draft(text, chat, prompt=prompt, note=note)
    if all(turn["role"] != "assistant" for turn in turns):
        return Dropped("with no assistant turn")
    if _GENERATION_MARKER.search(tokenizer.chat_template(variables)):
        return Draft(text, chat, tokenizer.generation_spans(turns, variables), prompt, note)
    text, spans = find_replies(render, turns, text, prompt_turns)
    return Draft(text, chat, spans=spans, note=note)


def _is_rendered(turn: Row, turns: list[Row], text: str, render: Render) -> bool:
    if turn["content"].strip() in text:
        return True
    emptied = [other | {"content": ""} if other is turn else other for other in turns]
    return render(emptied, False) != text
