"""Prompts as training would write them, and the text of replies. Runs in a child process."""

import itertools
import json
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypedDict

from trimtab.data import messages, token_ids
from trimtab.data.drafts import Chat, Draft, Dropped
from trimtab.data.fields import Renaming
from trimtab.data.forms import CONVERSATIONS, Form, Forms
from trimtab.data.instructions import RESPONSES
from trimtab.data.mixture import shares
from trimtab.data.row_file import NO_LABEL, Tokens
from trimtab.data.rows import Row, RowError, string, unpacked
from trimtab.data.sources import Source
from trimtab.data.stops import Stops
from trimtab.data.tokenizer import Tokenizer
from trimtab.errors import InputError
from trimtab.settings.config import SFTConfig

_MARK = "\U0010fffdreply\U0010fffd"
_REPLY = {"role": "assistant", "content": _MARK}
_OF_ANSWERS = (*RESPONSES, "chosen", "rejected", "label", "kto_tag", "reasoning_content")
_COLUMNS = ("prompt", "instruction", "text", "input_ids", "prompt_ids", *CONVERSATIONS)


class Sample(TypedDict):
    ids: list[int]
    prompt: str | None  # as text, if there is a tokenizer
    expected: str | None


def _before_reply(draft: Draft, tokenizer: Tokenizer) -> tuple[list[int], str] | None:
    """A chat up to its last reply, and that reply."""
    turns = draft.chat.turns if draft.chat else []
    last = max((i for i, turn in enumerate(turns) if turn["role"] == "assistant"), default=0)
    if not (draft.chat and last):
        return None
    text = tokenizer.render(turns[:last], True, draft.chat.variables)
    return tokenizer.encode([text], from_template=True)[0].ids, turns[last]["content"]


def _text_of(ids: list[int], tokenizer: Tokenizer) -> str | None:
    if not tokenizer.exists:
        return None
    return str(tokenizer.backend.decode(ids, clean_up_tokenization_spaces=False))


def sample_of(row: Tokens, draft: Draft | None, tokenizer: Tokenizer, most: int | None) -> Sample:
    """From a row to evaluate on, in `most` tokens. One that has no prompt gives its first half."""
    row = Tokens(row.ids[:most], row.labels[:most])
    if draft and (found := _before_reply(draft, tokenizer)):
        ids, expected = found[0][:most], found[1]
        return Sample(ids=ids, prompt=_text_of(ids, tokenizer), expected=expected)
    learned = [label != NO_LABEL for label in row.labels]
    starts = [i for i in range(2, len(learned)) if learned[i] and not learned[i - 1]]
    start = starts[-1] if starts else max(1, len(learned) // 2)
    ids, rest = row.ids[:start], row.ids[start:]
    return Sample(ids=ids, prompt=_text_of(ids, tokenizer), expected=_text_of(rest, tokenizer))


class _Prompter:
    def __init__(self, config: SFTConfig, folder: Path, form: str | None) -> None:
        """`form` is how the model was asked in training: chat, text, alpaca or dolly."""
        self._config = config
        self.tokenizer = Tokenizer(folder, config)
        self._form = form
        self._forms = self._forms_with(config.prompt_format)
        self._reading = messages.Reading(self._forms.drop)
        self._unused: dict[str, None] = {}

    def _forms_with(self, prompt_format: str) -> Forms:
        """What is supervised does not matter here."""
        config = replace(self._config, prompt_format=prompt_format, completion_only_loss=None)
        return Forms(config, self.tokenizer, Stops(self.tokenizer))

    @property
    def form(self) -> str:
        """That of a text by itself."""
        if self._config.prompt_format != "auto":
            return self._config.prompt_format
        return self._form or ("chat" if self.tokenizer.has_chat_template else "text")

    def of_source(self, source: Source) -> tuple[list[list[int]], list[str]]:
        """With the columns that are not used."""
        renaming = Renaming(self._config.dataset_columns)
        known = {*self._forms.columns, *_COLUMNS, *_OF_ANSWERS, *renaming.names}
        parts = shares(source, known, self._config.max_samples)
        prompts = []
        for place, row in itertools.chain(*(part.rows(known, Counter()) for part in parts)):
            try:
                prompts.append(self.of_row(self._forms.drop.kept(renaming.of(row))))
            except RowError as error:
                raise InputError(f"{place}: {error}") from None
        if not prompts:
            raise InputError(f"{source.label} has no rows")
        return prompts, list(self._unused)

    def of_row(self, row: Row) -> list[int]:
        """Any reply that it has is left out."""
        field = self._config.dataset_text_field.lower()
        if name := next((name for name in ("input_ids", "prompt_ids") if name in row), None):
            mask = {key: row[key] for key in row.keys() & {"attention_mask"}}
            ids = token_ids.tokens_of(self._config, [], {"input_ids": row[name]} | mask).ids
            self._unused |= dict.fromkeys(sorted(row.keys() - {name, *mask}))
        elif field in row and (field != "text" or row.keys() & _COLUMNS == {"text"}):
            text, marker = string(row, field), self._config.response_template
            ids = self._encoded("".join(text.rpartition(marker)[:2]) or text if marker else text)
        else:
            ids = self._written(*self._with_marked_reply(row))
        if not ids:
            raise RowError("the prompt is empty")
        return ids

    def _encoded(self, text: str) -> list[int]:
        return self.tokenizer.encode([Draft(text).text], from_template=False)[0].ids

    def _with_marked_reply(self, given: Row) -> tuple[Row, str]:
        """With the prompt_format that takes it."""
        row = {name: value for name, value in given.items() if name not in _OF_ANSWERS}
        if not row.keys() & _COLUMNS and isinstance(unpacked(given.get("chosen")), list):
            row["messages"] = given["chosen"]
        if "prompt" in row and isinstance(unpacked(row["prompt"]), list):
            row["messages"] = row.pop("prompt")
        if name := next((name for name in CONVERSATIONS if name in row), None):
            turns = self._reading.turns(row, name)
            while turns and turns[-1]["role"] == "assistant":
                turns.pop()
            if not turns:
                raise RowError(f'"{name}" has no message to reply to')
            return row | {name: [*turns, _REPLY]}, "auto"
        prompt_format = self._config.prompt_format
        if "instruction" not in row and "prompt" in row:
            as_text = prompt_format == "auto" and given.keys() & {"completion", "chosen"}
            if as_text or self.form == "text":
                return row | {"completion": _MARK}, "auto"
            row["instruction"] = row.pop("prompt")
        elif "instruction" not in row and prompt_format == "auto":
            raise RowError(
                f"the columns that are not null ({', '.join(given)[:200]}) hold no prompt; "
                "expected prompt, messages, conversations, instruction, text or input_ids. "
                "dataset_columns renames columns"
            )
        answer = "response" if "response" in given else "output"
        return row | {answer: _MARK}, "auto" if self.form == "text" else self.form

    def _written(self, row: Row, prompt_format: str) -> list[int]:
        forms, form = self._form_of(tuple(row), prompt_format)
        self._unused |= {name: None for name in row if name not in form.columns}
        draft = forms.convert(form, row)
        if isinstance(draft, Dropped):
            raise RowError(f"a row {draft.reason} has no prompt; remove it")
        assert isinstance(draft, Draft)
        found = _before_reply(draft, self.tokenizer)
        return found[0] if found else self._encoded(draft.text.partition(_MARK)[0])

    @cache  # noqa: B019, as a prompter lasts as long as its process
    def _form_of(self, columns: tuple[str, ...], prompt_format: str) -> tuple[Forms, Form]:
        forms = self._forms_with(prompt_format)
        return forms, forms.choose(dict.fromkeys(name for name in columns if name != "text"))


@cache
def _prompter(setup: str) -> _Prompter:
    settings, folder, form = json.loads(setup)
    return _Prompter(SFTConfig(**settings), Path(folder), form)


def of_source(setup: str, source: list[Any]) -> tuple[list[list[int]], list[str]]:
    return _prompter(setup).of_source(Source.of_json(source))


def of_turns(setup: str, turns: list[Row]) -> list[int]:
    """A model that was not asked in a chat gets the last turn alone."""
    prompter = _prompter(setup)
    as_chat = prompter.form == "chat"
    try:
        return prompter.of_row({"messages": turns} if as_chat else {"prompt": turns[-1]["content"]})
    except RowError as error:
        raise InputError(f"prompt: {error}") from None


def end_ids(setup: str) -> list[int]:
    """The tokens at which the tokenizer, or its chat template, ends a reply."""
    tokenizer = _prompter(setup).tokenizer
    if not tokenizer.exists:
        return []
    ends = [tokenizer.backend.eos_token_id]
    if tokenizer.has_chat_template:
        chat = Chat([{"role": "user", "content": "?"}, _REPLY], {})
        ends.append(Stops(tokenizer).end(chat, 1))
    return [end for end in ends if end is not None]


def texts(setup: str, replies: list[list[int]]) -> list[str | None]:
    return [_text_of(ids, _prompter(setup).tokenizer) for ids in replies]
