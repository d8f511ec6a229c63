"""The forms that rows come in, and the tokens and labels of each."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from trimtab.data.jsonl import RowError
from trimtab.data.row_file import NO_LABEL, Tokens
from trimtab.data.tokenizer import Tokenizer
from trimtab.errors import InputError
from trimtab.settings.config import SFTConfig

Row = dict[str, Any]

_TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
_DOLLY_OPENING = (
    "Below is an instruction that describes a task. "
    "Write a response that appropriately completes the request."
)


@dataclass(frozen=True)
class Form:
    description: str
    columns: tuple[str, ...]  # all that it reads
    encode: Callable[[Row], Tokens]


class Forms:
    def __init__(self, config: SFTConfig, tokenizer: Tokenizer) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._masks_prompt = config.completion_only_loss is not False
        self._text_field = config.dataset_text_field.lower()

    def choose(self, row: Row) -> Form:
        """The form of a file, from its first row."""
        config = self._config
        text_named = self._text_field != "text"
        is_dolly = "instruction" in row and "response" in row and "input_ids" not in row
        if config.prompt_format != "auto" and (text_named or not is_dolly):
            raise InputError(
                "prompt_format is for rows with an instruction and a response, but these have "
                f"{', '.join(row)}; leave it out"
            )
        loss = "the response" if self._masks_prompt else "every token"
        if not text_named:
            if "input_ids" in row:
                return self._ids_form(row)
            if is_dolly:
                if "input" in row and "context" not in row:
                    raise RowError('"input" would be left out; add --dataset_columns input=context')
                chat = config.prompt_format == "chat" or (
                    config.prompt_format == "auto" and self._tokenizer.has_chat_template
                )
                return Form(
                    f"Dolly, in the {'chat' if chat else 'dolly'} format, with loss on {loss}",
                    ("instruction", "context", "response"),
                    self._dolly_chat if chat else self._dolly_plain,
                )
            if "prompt" in row and "completion" in row:
                description = f"prompt and completion, with loss on {loss}"
                return Form(
                    description, ("prompt", "completion", *_TEMPLATE_COLUMNS), self._completion
                )
        if "messages" in row and not text_named:
            form = Form(
                "messages, with loss on every token",
                ("messages", *_TEMPLATE_COLUMNS),
                self._messages,
            )
        elif self._text_field in row:
            form = Form("text, with loss on every token", (self._text_field,), self._text)
        else:
            raise RowError(self._no_form(row))
        if config.completion_only_loss:
            raise InputError("completion_only_loss needs rows that have a prompt; leave it out")
        return form

    def _no_form(self, row: Row) -> str:
        columns = f"the columns that are not null ({', '.join(row)})"
        if self._text_field != "text":
            return f"dataset_text_field is {self._text_field}, which is not among {columns}"
        if "instruction" in row and "output" in row:
            return (
                "this version has no Alpaca form; to train these as Dolly rows, add "
                f"--dataset_columns output=response{' input=context' * ('input' in row)}"
            )
        if "conversations" in row:
            return "this version has no ShareGPT form; convert the rows to messages"
        return (
            f"{columns} fit no form of row; expected text, prompt and completion, instruction and "
            "response, messages, or input_ids. dataset_columns renames columns"
        )

    def _ids_form(self, first: Row) -> Form:
        """Every row needs the first's label columns: one without would train on its prompt."""
        wanted = self._config.completion_only_loss
        if "labels" in first:
            sources = ["labels"]
        else:
            masks = ["completion_mask"] * self._masks_prompt + ["assistant_masks"]
            sources = [name for name in masks if name in first]
        if wanted and not sources:
            raise InputError("completion_only_loss needs labels or a completion_mask; leave it out")
        if wanted is False and "labels" in sources:
            raise InputError("completion_only_loss is false, but the rows have labels; keep one")
        loss = f"by {' and '.join(sources)}" if sources else "on every token"
        return Form(
            f"token ids, with loss {loss}",
            ("input_ids", "attention_mask", *sources),
            partial(_ids, sources),
        )

    def _text(self, row: Row) -> Tokens:
        ids = self._tokenizer.encode(
            self._tokenizer.ended(_string(row, self._text_field))
        ).input_ids
        return Tokens(ids, ids)

    def _messages(self, row: Row) -> Tokens:
        ids = self._chat_ids(row, _turns(row, "messages"), for_reply=False)
        return Tokens(ids, ids)

    def _completion(self, row: Row) -> Tokens:
        """TRL's rule: the tokens that the whole shares with the prompt alone are the prompt."""
        if isinstance(row.get("prompt"), list):
            turns = _turns(row, "prompt")
            prompt = self._chat_ids(row, turns, for_reply=True)
            ids = self._chat_ids(row, turns + _turns(row, "completion"), for_reply=False)
        else:
            text = _string(row, "prompt")
            prompt = self._tokenizer.encode(text).input_ids
            ids = self._tokenizer.encode(
                text + self._tokenizer.ended(_string(row, "completion"))
            ).input_ids
        masked = _common_prefix(prompt, ids) if self._masks_prompt else 0
        return Tokens(ids, [NO_LABEL] * masked + ids[masked:])

    def _dolly_chat(self, row: Row) -> Tokens:
        instruction, context, response = _dolly_fields(row)
        request = {
            "role": "user",
            "content": f"{instruction}\n\n{context}" if context else instruction,
        }
        reply = {"role": "assistant", "content": response}
        prompt = self._tokenizer.render([request], for_reply=True)
        text = self._tokenizer.render([request, reply], for_reply=False)
        start = _common_prefix(prompt, text)
        # Templates put a newline after the end token, which a model never gets to write.
        if text.rstrip().endswith(self._tokenizer.end_token):
            text = text.rstrip()
        return self._supervised_from(text, start, from_template=True)

    def _dolly_plain(self, row: Row) -> Tokens:
        instruction, context, response = _dolly_fields(row)
        given = f"Input:\n{context}\n\n" if context else ""
        prompt = f"{_DOLLY_OPENING}\n\n### Instruction:\n{instruction}\n\n{given}### Response:\n"
        text = self._tokenizer.ended(f"{prompt}{response}\n\n### End")
        return self._supervised_from(text, len(prompt), from_template=False)

    def _supervised_from(self, text: str, start: int, from_template: bool) -> Tokens:
        """A token is supervised if any of its characters is at or after `start`."""
        encoded = self._tokenizer.encode(text, from_template)
        ids = encoded.input_ids
        ends = [end for _, end in encoded.offset_mapping]
        masked = next((i for i, end in enumerate(ends) if end > start), len(ids))
        if not self._masks_prompt:
            masked = 0
        return Tokens(ids, [NO_LABEL] * masked + ids[masked:])

    def _chat_ids(self, row: Row, turns: list[Row], for_reply: bool) -> list[int]:
        tools = row.get("tools")
        try:
            variables = {"tools": (json.loads(tools) if isinstance(tools, str) else tools) or None}
            variables |= row.get("chat_template_kwargs", {})
        except (ValueError, TypeError):
            raise RowError("tools must be a list, and chat_template_kwargs an object") from None
        text = self._tokenizer.render(turns, for_reply, **variables)
        return list(self._tokenizer.encode(text, from_template=True).input_ids)


def _ids(sources: list[str], row: Row) -> Tokens:
    ids = _integers(row, "input_ids")
    if "attention_mask" in row and not all(_integers(row, "attention_mask", len(ids))):
        raise RowError("attention_mask marks padding; give rows without padding")
    if "labels" in sources:
        return Tokens(ids, _integers(row, "labels", len(ids)))
    if "labels" in row:
        raise RowError('this row has "labels", but the first has none; give them in all or none')
    labels = ids
    for name in sources:
        mask = _integers(row, name, len(ids))
        labels = [label if keep else NO_LABEL for label, keep in zip(labels, mask, strict=True)]
    return Tokens(ids, labels)


def _column(row: Row, name: str, kind: type, expected: str) -> Any:
    if name not in row:
        raise RowError(f'"{name}" is missing or null; every row needs the columns of the first')
    if not isinstance(row[name], kind):
        raise RowError(f'"{name}" must be {expected}, but is {json.dumps(row[name])[:40]}')
    return row[name]


def _string(row: Row, name: str) -> str:
    return str(_column(row, name, str, "a string"))


def _integers(row: Row, name: str, length: int | None = None) -> list[int]:
    items: list[int] = _column(row, name, list, "a list of whole numbers")
    for item in items:
        if not isinstance(item, int) or (isinstance(item, bool) and "mask" not in name):
            raise RowError(f'"{name}" must hold whole numbers, but has {json.dumps(item)[:40]}')
    if length is not None and len(items) != length:
        raise RowError(f'"{name}" has {len(items)} entries, but "input_ids" has {length}')
    return items


def _turns(row: Row, name: str) -> list[Row]:
    turns: list[Row] = _column(row, name, list, "a list of messages")
    if not turns or not all(
        isinstance(turn, dict) and "role" in turn and ("content" in turn or "tool_calls" in turn)
        for turn in turns
    ):
        raise RowError(f'"{name}" must hold messages, each with a "role" and a "content"')
    return turns


def _dolly_fields(row: Row) -> tuple[str, str, str]:
    context = _string(row, "context") if "context" in row else ""
    return _string(row, "instruction"), context, _string(row, "response")


def _common_prefix(a: Any, b: Any) -> int:
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )
