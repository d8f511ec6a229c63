"""A conversation's text in the chat template, and the characters that are supervised."""

import contextlib
import itertools
import json
import re
from functools import partial

from trimtab.data import omissions
from trimtab.data.drafts import Chat, Draft, Dropped, common_prefix
from trimtab.data.fields import is_empty, way_out
from trimtab.data.messages import USUAL_ROLES
from trimtab.data.replies import Parts, find_replies
from trimtab.data.rows import Row, RowError, excerpt
from trimtab.data.stops import Stops
from trimtab.data.tokenizer import Span, Tokenizer

_GENERATION_MARKER = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_MARK = "\U0010fffdturn\U0010fffd"


class Chats:
    def __init__(self, tokenizer: Tokenizer, stops: Stops, checks: bool) -> None:
        """Without `checks`, a conversation goes to the template as it is, whatever that loses."""
        self._tokenizer = tokenizer
        self._stops = stops
        self._checks = checks
        self.omissions = omissions.Omissions()

    def draft(self, chat: Chat, assistant_only: bool) -> Draft | Dropped:
        """The prompt has no loss, and with `assistant_only` nor has any other role."""
        if not chat.turns:
            return Dropped("with no message left by drop_fields")
        chat, text, restores = self._written(chat)
        replies = [i for i, turn in enumerate(chat.turns) if turn["role"] == "assistant"]
        if assistant_only and not replies:
            return Dropped("with no assistant turn")
        unusual = any(turn["role"] not in USUAL_ROLES for turn in chat.turns)
        note = "with a role other than system, user, assistant or tool" if unusual else None

        closing = self._closing(chat)
        if assistant_only and not restores and self._has_markers(chat):
            marked = self._tokenizer.generation_spans(chat.turns, chat.variables)
            marked = self._with_ends(chat, text + closing, {0: marked})[0]
            if len(marked) == len(replies) or not chat.unlearned:
                hidden = [s for i, s in zip(replies, marked, strict=False) if i in chat.unlearned]
                return Draft(text + closing, chat, marked, self._prompt(chat), note, hidden)
        spans: Parts = {}
        if assistant_only or restores or chat.unlearned.intersection(replies):
            text, spans = self._replies(chat, text, assistant_only or restores)
        hidden = [span for index in spans if index in chat.unlearned for span in spans[index]]
        wanted = [span for index in spans if index >= chat.prompt_turns for span in spans[index]]
        if assistant_only:
            return Draft(text + closing, chat, wanted, None, note, hidden)
        hidden = sorted(hidden + self._unlearned_requests(chat, text, restores))
        prompt = self._prompt(chat)
        asked = [turn["content"] for turn in chat.turns[: chat.prompt_turns]]
        if prompt is not None and (restores or (self._checks and _rewrites(prompt, text, asked))):
            spans = spans or self._replies(chat, text, False)[1]
            rest = [(spans[i][0][0], len(text + closing)) for i in replies if i >= len(asked)]
            return Draft(text + closing, chat, rest[:1], None, note, hidden)
        return Draft(text + closing, chat, None, prompt, note, hidden)

    def response(self, chat: Chat, instruction: str, with_history: bool) -> Draft:
        """An instruction's row. Its last reply is supervised, and `with_history` each other."""
        chat, text, restores = self._written(chat)
        last, closing = len(chat.turns) - 1, self._closing(chat)
        if restores or any(turn["role"] == "assistant" for turn in chat.turns[:last]):
            text, found = self._replies(chat, text, restores)
            spans = list(itertools.chain(*found.values())) if with_history else found[last]
        else:
            asked = chat.turns[:last]
            prompt = self._tokenizer.render(asked, True, chat.variables)
            start = common_prefix(prompt, text)
            if _rewrites(prompt, text, [instruction]):
                marked = [*asked, {"role": "assistant", "content": _MARK}]
                start = common_prefix(self._text(chat._replace(turns=marked)), text)
            spans = [(start, len(text + closing))]
        text += closing
        # Templates put a newline after the end token, which a model never gets to write.
        ended = text.rstrip().endswith(self._tokenizer.end_token)
        return Draft(text.rstrip() if ended else text, chat, spans)

    def _text(self, chat: Chat, restores: bool = False) -> str:
        render = partial(self._tokenizer.render, variables=chat.variables)
        text = render(chat.turns, False)
        return find_replies(render, chat.turns, text, True)[0] if restores else text

    def _closing(self, chat: Chat) -> str:
        """The last reply's end token, if the template writes that only to open the next turn."""
        replied = self._checks and chat.turns[-1]["role"] == "assistant"
        return self._stops.unwritten_end(chat) if replied else ""

    def _prompt(self, chat: Chat) -> str | None:
        turns = chat.turns[: chat.prompt_turns]
        return self._tokenizer.render(turns, True, chat.variables) if turns else None

    def _replies(self, chat: Chat, text: str, restores: bool) -> tuple[str, Parts]:
        render = partial(self._tokenizer.render, variables=chat.variables)
        text, spans = find_replies(render, chat.turns, text, restores)
        return text, self._with_ends(chat, text + self._closing(chat), spans)

    def _written(self, chat: Chat) -> tuple[Chat, str, bool]:
        """The chat as its template takes it, its text, and whether replies need their starts back.

        Refuses a chat of which anything else is not in the text.
        """
        if not self._checks:
            return chat, self._text(chat), False
        chat, text = self._with_arguments(self._fitted(chat))
        if (lost := self.omissions.first(chat, text, self._text, False)) is None:
            return chat, text, False
        if lost.turn is not None and chat.turns[lost.turn]["role"] == "assistant":
            restored = partial(self._text, restores=True)
            with contextlib.suppress(RowError):
                if (lost := self.omissions.first(chat, restored(chat), restored, True)) is None:
                    return chat, text, True
        assert lost is not None
        raise omissions.refusal(lost, chat)

    def _fitted(self, chat: Chat) -> Chat:
        """Checks the row's variables, and gives the role `developer` the name that is known."""
        for name in chat.variables.keys() - {"tools"}:
            if self._tokenizer.is_option(name):
                raise RowError(
                    f"chat_template_kwargs sets {excerpt(name)}, but a row may only set variables "
                    f"of the template; {way_out(name)}"
                )
        words = self._tokenizer.template_words(chat.variables)
        given = {name for name, value in chat.variables.items() if not is_empty(value)}
        for name in sorted(given - {"tools"} - words):
            raise RowError(
                f"chat_template_kwargs sets {excerpt(name)}, which the chat template does not use; "
                f"give a chat_template_path that does, or {way_out(name)}"
            )
        if "developer" in words:
            return chat
        turns = [t | {"role": "system"} if t["role"] == "developer" else t for t in chat.turns]
        return chat._replace(turns=turns)

    def _with_arguments(self, chat: Chat) -> tuple[Chat, str]:
        """Some templates, such as DeepSeek-V3's, take a call's arguments only as JSON text."""
        calls = [call["function"] for turn in chat.turns for call in turn.get("tool_calls", ())]
        if not calls:
            return chat, self._text(chat)
        with contextlib.suppress(RowError):
            text = self._text(chat)
            own = "".join(turn["content"] for turn in chat.turns)
            as_python = {repr(call["arguments"]) for call in calls} - {"{}"}
            if not any(spelled in text and spelled not in own for spelled in as_python):
                return chat, text
        chat = chat._replace(turns=list(map(_with_encoded_arguments, chat.turns)))
        text = self._text(chat)
        if any(json.dumps(_encoded(call), ensure_ascii=False) in text for call in calls):
            raise RowError("the chat template fails on the arguments of a tool call in this row")
        return chat, text

    def _has_markers(self, chat: Chat) -> bool:
        return bool(_GENERATION_MARKER.search(self._tokenizer.chat_template(chat.variables)))

    def _with_ends(self, chat: Chat, text: str, spans: Parts) -> Parts:
        """Each span that stops short of its reply's end token takes that in."""
        replies = (i for i, turn in enumerate(chat.turns) if turn["role"] == "assistant")
        ends = {self._stops.end(chat, index) for index in replies if self._checks} - {None}
        if not (tokens := tuple(map(self._tokenizer.backend.convert_ids_to_tokens, ends))):
            return spans
        following = re.compile(rf"\s*({'|'.join(map(re.escape, tokens))})")

        def ended(start: int, end: int) -> Span:
            found = not text[start:end].rstrip().endswith(tokens) and following.match(text, end)
            return start, found.end() if found else end

        return {key: [ended(*span) for span in parts] for key, parts in spans.items()}

    def _unlearned_requests(self, chat: Chat, text: str, restores: bool) -> list[Span]:
        """The contents of other roles than the assistant that have a weight of 0."""
        turns = list(chat.turns)
        for index in chat.unlearned:
            content = turns[index]["content"]
            if turns[index]["role"] != "assistant" and (core := content.strip()):
                turns[index] = turns[index] | {
                    "content": content.replace(core, _MARK + core + _MARK)
                }
        if turns == chat.turns:
            return []
        parts = self._text(chat._replace(turns=turns), restores).split(_MARK)
        if "".join(parts) != text or len(parts) % 2 == 0:
            raise RowError(
                "a message with a weight of 0 cannot be told from the others in the chat "
                "template's text; set assistant_only_loss"
            )
        edges = list(itertools.accumulate(map(len, parts)))
        return list(zip(edges[::2], edges[1::2], strict=False))


def _rewrites(prompt: str, text: str, asked: list[str]) -> bool:
    """Whether the whole `text` departs from the `prompt` before some of what it `asked`."""
    rest = prompt[common_prefix(prompt, text) :]
    return any(words in rest for words in map(str.strip, asked) if words)


def _encoded(function: Row) -> str:
    return json.dumps(function["arguments"], ensure_ascii=False, default=str)


def _with_encoded_arguments(turn: Row) -> Row:
    calls = [
        call | {"function": call["function"] | {"arguments": _encoded(call["function"])}}
        for call in turn.get("tool_calls", ())
    ]
    return turn | {"tool_calls": calls} if calls else turn
