"""The forms that rows come in, and which of them a dataset has."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trimtab.data import chat, instructions, token_ids
from trimtab.data.drafts import Chat, Draft, Dropped
from trimtab.data.instructions import CONTEXTS, RESPONSES, TemplateFile, Written
from trimtab.data.row_file import Tokens
from trimtab.data.rows import Row, RowError, string
from trimtab.data.tokenizer import Tokenizer
from trimtab.errors import InputError
from trimtab.settings.config import SFTConfig
from trimtab.settings.values import PROMPT_FORMATS

_CONVERSATIONS = {"messages": "messages", "conversations": "ShareGPT conversations"}
_COLUMNS = ("input_ids", "labels", "instruction", "prompt", *CONTEXTS, *RESPONSES, *_CONVERSATIONS)


@dataclass(frozen=True)
class Form:
    description: str
    columns: tuple[str, ...]  # all that it reads
    convert: Callable[[Row], Tokens | Draft | Dropped]


def _if_empty(row: Row, *names: str) -> str | None:
    """In a table, an empty text may be a missing one."""
    return next((f"with an empty {name}" for name in names if row.get(name) == ""), None)


class Forms:
    def __init__(self, config: SFTConfig, tokenizer: Tokenizer) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._masks_prompt = config.completion_only_loss is not False
        self._loss = "the response" if self._masks_prompt else "every token"
        self._text_field = config.dataset_text_field.lower()
        built_in = config.prompt_format in PROMPT_FORMATS
        self._template = None if built_in else TemplateFile(Path(config.prompt_format))

    @property
    def columns(self) -> set[str]:
        """Those that some form reads."""
        return {*_COLUMNS, self._text_field, *(self._template.columns if self._template else ())}

    def choose(self, row: Row) -> Form:
        """The form of a dataset, from its first row."""
        config = self._config
        if config.prompt_format != "auto":
            return self._instruction_form(row)
        if self._text_field != "text" or config.response_template is not None:
            return self._text_form(row)
        if "input_ids" in row:
            return self._ids_form(row)
        if "instruction" in row and "response" in row:
            return self._instruction_form(row)
        if "prompt" in row and "completion" in row:
            return self._completion_form(row)
        if name := next((name for name in _CONVERSATIONS if name in row), None):
            return self._conversation_form(name)
        # TRL trains on the text column of Alpaca rows that have one.
        wants_text = "text" in row and not config.completion_only_loss
        if "instruction" in row and "output" in row and not wants_text:
            return self._instruction_form(row)
        return self._text_form(row)

    def _refuse_assistant_only_loss(self) -> None:
        if self._config.assistant_only_loss:
            raise InputError("assistant_only_loss needs rows of messages; leave it out")

    def _ids_form(self, row: Row) -> Form:
        sources = token_ids.label_columns(self._config, row)
        loss = f"by {' and '.join(sources)}" if sources else "on every token"
        return Form(
            f"token ids, with loss {loss}",
            ("input_ids", "attention_mask", *sources),
            partial(token_ids.tokens_of, sources),
        )

    def _instruction_form(self, row: Row) -> Form:
        name = self._config.prompt_format
        response = next((column for column in RESPONSES if column in row), None)
        if response is None or not (self._template or "instruction" in row):
            raise InputError(
                "prompt_format is for rows with an instruction and a response or output, but these "
                f"have {', '.join(row)}; leave it out, or rename them with dataset_columns"
            )
        self._refuse_assistant_only_loss()
        kind = "Dolly" if response == "response" else "Alpaca"
        if name == "auto":
            name = "chat" if self._tokenizer.has_chat_template else kind.lower()
        write: Callable[[Row, str], Written]
        if self._template:
            write, columns = partial(self._template.write, response), self._template.columns
            description = "rows in the prompt_format file"
        else:
            plain = {"alpaca": instructions.alpaca, "dolly": instructions.dolly}
            write = plain.get(name) or partial(instructions.chat, self._tokenizer)
            description, columns = f"{kind}, in the {name} format", ("instruction", *CONTEXTS)

        def convert(row: Row) -> Draft:
            text, start = write(row, string(row, response))
            text = text if name == "chat" else self._tokenizer.ended(text)
            spans = [(start, len(text))] if self._masks_prompt else None
            turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": ""}]
            return Draft(
                text,
                Chat(turns, {}) if name == "chat" else None,
                spans,
                note=_if_empty(row, "instruction", response),
            )

        return Form(f"{description}, with loss on {self._loss}", (*columns, response), convert)

    def _completion_form(self, row: Row) -> Form:
        if not isinstance(row["prompt"], list):
            self._refuse_assistant_only_loss()
        loss = self._loss
        if self._config.assistant_only_loss:
            loss = "the assistant's turns" + " of the completion" * self._masks_prompt
        columns = ("prompt", "completion", *chat.TEMPLATE_COLUMNS)
        return Form(f"prompt and completion, with loss on {loss}", columns, self._completion)

    def _completion(self, row: Row) -> Draft | Dropped:
        assistant_only = self._config.assistant_only_loss
        if isinstance(row.get("prompt"), list) or assistant_only:
            prompt = chat.turns_of(row, "prompt")
            turns = prompt + chat.turns_of(row, "completion")
            masked = len(prompt) if self._masks_prompt else 0
            return chat.draft(self._tokenizer, row, turns, masked, assistant_only)
        text = string(row, "prompt")
        whole = text + self._tokenizer.ended(string(row, "completion"))
        prompt_text = text if self._masks_prompt else None
        return Draft(whole, prompt=prompt_text, note=_if_empty(row, "completion"))

    def _conversation_form(self, name: str) -> Form:
        assistant_only = self._config.assistant_only_loss
        if self._config.completion_only_loss:
            raise InputError(
                "completion_only_loss needs rows that have a prompt; for messages, the setting is "
                "assistant_only_loss"
            )
        loss = "the assistant's turns" if assistant_only else "every token"
        return Form(
            f"{_CONVERSATIONS[name]}, with loss on {loss}",
            (name, *chat.TEMPLATE_COLUMNS),
            lambda row: chat.draft(
                self._tokenizer, row, chat.turns_of(row, name), 0, assistant_only
            ),
        )

    def _text_form(self, row: Row) -> Form:
        if self._text_field not in row:
            raise RowError(self._no_form(row))
        self._refuse_assistant_only_loss()
        marked = self._config.response_template is not None
        if self._config.completion_only_loss and not marked:
            raise InputError(
                "completion_only_loss needs rows that have a prompt, or a response_template; "
                "leave it out"
            )
        loss = "what follows response_template" if marked else "every token"
        return Form(f"text, with loss on {loss}", (self._text_field,), self._text)

    def _text(self, row: Row) -> Draft | Dropped:
        text, marker = string(row, self._text_field), self._config.response_template
        whole = self._tokenizer.ended(text)
        if marker is None:
            return Draft(whole)
        if marker not in text:
            return Dropped("without response_template")
        repeated = "with response_template more than once, where the last counts"
        spans = [(text.rindex(marker) + len(marker), len(whole))]
        return Draft(whole, spans=spans, note=repeated if text.count(marker) > 1 else None)

    def _no_form(self, row: Row) -> str:
        columns = f"the columns that are not null ({', '.join(row)[:200]})"
        if self._text_field != "text":
            return f"dataset_text_field is {self._text_field}, which is not among {columns}"
        if self._config.response_template is not None:
            return f"response_template is for text rows, but text is not among {columns}"
        for name, value in row.items():
            if isinstance(value, list) and value and isinstance(value[0], dict):
                return (
                    f'{columns} fit no form of row; if "{name}" holds messages, add '
                    f"--dataset_columns {name}=messages, and if it holds the rows, save it alone"
                )
        return (
            f"{columns} fit no form of row; expected text, prompt and completion, messages, "
            "conversations, instruction and output or response, or input_ids. dataset_columns "
            "renames columns"
        )
