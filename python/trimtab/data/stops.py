"""Finds the tokens that end a trained reply, at which generation has to stop."""

import contextlib
from collections import Counter
from functools import cached_property

from trimtab.data.drafts import Chat, Draft, common_prefix
from trimtab.data.row_file import NO_LABEL, Tokens
from trimtab.data.rows import Row, RowError
from trimtab.data.tokenizer import Tokenizer
from trimtab.errors import InputError

_MARK, _OTHER = "\U0010fffdreply\U0010fffd", "\U0010fffdother\U0010fffd"
_TAIL_TOKENS = 4  # as in <|im_end|>, a line break and the end token
_TAIL_CHARACTERS = 200


class Stops:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._counts: Counter[int] = Counter()
        self._known: dict[object, int | None] = {}
        self._openers: set[int] = set()  # the ends that are written as the next turn's start
        self._tails: Counter[tuple[int, int]] = Counter()  # by distance from the end, and token
        self._plain_rows = 0
        self._ended = False
        self.fault: str | None = None  # why a model that learns these rows would never stop

    def add(self, row: Tokens, draft: Draft | None) -> None:
        """Takes a row before max_length cuts it: a cut does not change what ends its replies."""
        if draft is not None and draft.chat is not None:
            for index, turn in enumerate(draft.chat.turns):
                learned = index >= draft.chat.prompt_turns and index not in draft.chat.unlearned
                if (
                    learned
                    and turn["role"] == "assistant"
                    and (end := self.end(draft.chat, index)) is not None
                ):
                    self._counts[end] += 1
            return
        end = len(row.labels)
        while end and row.labels[end - 1] == NO_LABEL:
            end -= 1
        self._tails.update(enumerate(reversed(row.labels[max(end - _TAIL_TOKENS, 0) : end])))
        self._plain_rows += 1
        self._ended |= draft is not None

    def found(self) -> dict[int, str]:
        """With their texts, the most frequent first."""
        ids = [token for token, _ in self._counts.most_common()]
        with contextlib.suppress(InputError):  # rows of token ids need no tokenizer
            ids += self._usual_tail()
        if self._ended:
            ids.append(self._tokenizer.backend.eos_token_id)
        return {token: self._tokenizer.backend.convert_ids_to_tokens(token) for token in ids}

    def end(self, chat: Chat, index: int) -> int | None:
        """The token that ends a reply. The template is asked once for each kind of reply."""
        calls, is_last = "tool_calls" in chat.turns[index], index == len(chat.turns) - 1
        switches = ((name, value is True, not value) for name, value in chat.variables.items())
        if (kind := (calls, is_last, *switches)) not in self._known:
            try:
                self._known[kind] = self._end(chat, index, calls, is_last)
            except RowError:  # the template takes this reply only with what follows it
                return None
        return self._known[kind]

    def unwritten_end(self, chat: Chat) -> str:
        """The token that ends the last turn, a reply, unless the template writes it."""
        end = self.end(chat, len(chat.turns) - 1)
        return self._tokenizer.backend.convert_ids_to_tokens(end) if end in self._openers else ""

    @cached_property
    def _markup(self) -> dict[int, bool]:
        """The added tokens, and whether each is special."""
        backend = self._tokenizer.backend
        added = backend.added_tokens_decoder.items()
        markup = {i: token.special for i, token in added if token.content.strip()}
        markup |= dict.fromkeys(backend.all_special_ids, True)
        if backend.unk_token_id != backend.eos_token_id:
            markup.pop(backend.unk_token_id, None)
        return markup

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.backend.encode(text, add_special_tokens=False))

    def _is_space(self, token: int) -> bool:
        return not self._tokenizer.backend.decode([token]).strip()

    def _render(self, chat: Chat, turns: list[Row]) -> str:
        return self._tokenizer.render(turns, False, chat.variables)

    def _end(self, chat: Chat, index: int, calls: bool, is_last: bool) -> int | None:
        if (opener := self._opener(chat, index, "tool" if calls else "user")) is not None:
            self._openers.add(opener)
            return opener
        end = self._end_of_text(chat, index, is_last or calls)
        if calls and (own := self._end_of_call(chat, index, end)) != end:
            return own
        return self._end_of_text(chat, index, False) if calls and not is_last else end

    def _opener(self, chat: Chat, index: int, role: str) -> int | None:
        """GLM writes nothing after a reply: the model ends it by opening the turn of `role`."""
        marked = [*chat.turns[:index], {"role": "assistant", "content": _MARK}]
        if self._render(chat, marked).endswith(_MARK):
            with contextlib.suppress(RowError):
                followed = self._render(chat, [*marked, {"role": role, "content": _OTHER}])
                ids = self._ids(followed.rpartition(_MARK)[2].partition(_OTHER)[0])
                return ids[0] if ids and self._markup.get(ids[0]) else None
        return None

    def _end_of_text(self, chat: Chat, index: int, is_last: bool) -> int | None:
        """A template may end the conversation's last reply differently, or add to its end."""
        reply = {"role": "assistant", "content": _MARK}
        marked = [*chat.turns[:index], reply]
        _, found, last = self._render(chat, marked).rpartition(_MARK)
        if not found:
            return None
        between = last
        with contextlib.suppress(RowError):
            followed = self._render(chat, [*marked, {"role": "user", "content": _OTHER}])
            between = followed.rpartition(_MARK)[2].partition(_OTHER)[0]
        ids, earlier = self._ids(last), self._ids(between)
        if (end_token := self._tokenizer.backend.eos_token_id) in ids[
            : common_prefix(ids, earlier)
        ]:
            return int(end_token)
        end = self._first_markup(ids, last)
        if is_last or end is None or end in earlier:
            return end
        other = self._first_markup(earlier, between)
        # gpt-oss ends an earlier reply with the token that also ends the reasoning inside one.
        thought = self._render(chat, [*chat.turns[:index], reply | {"thinking": _OTHER}])
        return (
            end if other in self._ids(thought.partition(_OTHER)[2].partition(_MARK)[0]) else other
        )

    def _first_markup(self, ids: list[int], text: str) -> int | None:
        """A special token if there is one."""
        markup = [token for token in ids if token in self._markup]
        if not markup:
            self.fault = _never_stops(text.strip().partition("\n")[0])
        return max(markup, key=self._markup.__getitem__, default=None)

    def _end_of_call(self, chat: Chat, index: int, end_of_text: int | None) -> int | None:
        tail = []
        text = self._render(chat, chat.turns[: index + 1])
        for token in reversed(self._ids(text[-_TAIL_CHARACTERS:])):
            if token in self._markup:
                tail.append(token)
            elif not self._is_space(token):
                break
        if not tail and end_of_text is not None:
            self.fault = _never_stops(text[text.rfind("<") :].strip() if ">" in text[-3:] else "")
        return end_of_text if end_of_text in tail else next(iter(tail), None)

    def _usual_tail(self) -> list[int]:
        """The special tokens with which most rows' supervised tokens end."""
        usual = {
            distance: token
            for (distance, token), count in self._tails.items()
            if 2 * count > self._plain_rows and token != NO_LABEL
        }
        ends: list[int] = []
        for distance in range(_TAIL_TOKENS):
            if (token := usual.get(distance)) is None:
                break
            backend = self._tokenizer.backend
            opens_or_pads = token in (backend.bos_token_id, backend.pad_token_id)
            if token == backend.eos_token_id or (self._markup.get(token) and not opens_or_pads):
                ends.insert(0, token)
            elif token not in self._markup and not self._is_space(token):
                break
        return ends


def _never_stops(closing: str) -> str:
    never = "so the trained model would never stop generating"
    if closing.startswith(("<", "[")) and len(closing.split()) == 1:
        return (
            f"the chat template ends a reply with {closing[:40]!r}, which is not a token of this "
            f"model, {never}; add it with additional_special_tokens, or give chat_template_path "
            "the name of the template's tokenizer"
        )
    return (
        f"the chat template ends a reply with no special token, {never}; give a "
        "chat_template_path that writes {{ eos_token }} after each reply"
    )
