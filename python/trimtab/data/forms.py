"""The forms that rows come in, and which of them a dataset has."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from trimtab.data import instructions, messages, token_ids
from trimtab.data.chat import Chats
from trimtab.data.drafts import Converted, Draft, Dropped, Judged
from trimtab.data.fields import DropFields, is_empty, is_learned, way_out
from trimtab.data.first_messages import FirstReading
from trimtab.data.instructions import CONTEXTS, RESPONSES, TemplateFile
from trimtab.data.rows import Row, RowError, string, unpacked
from trimtab.data.stops import Stops
from trimtab.data.tokenizer import Tokenizer
from trimtab.errors import InputError
from trimtab.settings.config import SFTConfig
from trimtab.settings.values import PROMPT_FORMATS

CONVERSATIONS = {"messages": "messages", "conversations": "ShareGPT conversations"}
_COLUMNS = ("input_ids", "labels", "instruction", "prompt", *CONTEXTS, *RESPONSES, *CONVERSATIONS)
_PROMPTING = (*messages.SYSTEMS, "history", *messages.FOR_TEMPLATES)
_REPLIES = ("chosen", "answer", *RESPONSES)
_THOUGHTS = ("reasoning", "thinking", "thought", "cot", "complex_cot", "chain_of_thought")
_SWITCHES = ("on", "off", "true", "false", "low", "medium", "high", "none")
_FORMS = (
    "text, prompt and completion, messages, conversations, instruction and output or response, or "
    "input_ids"
)
_EMPTY = "with an empty completion"
_MEDIA: tuple[str, ...] = ("images", "videos", "audios", "image", "video", "audio")
_MEDIA += ("pixel_values", "pixel_values_videos", "input_features")  # as a processor gives them


@dataclass(frozen=True)
class Form:
    description: str
    columns: tuple[str, ...]  # all that it reads
    convert: Callable[[Row], Converted]


def _if_empty(row: Row, *names: str) -> str | None:
    """In a table, an empty text may be a missing one."""
    return next((f"with an empty {name}" for name in names if row.get(name) == ""), None)


def _holds(text: str, value: object) -> bool:
    if isinstance(found := unpacked(value), dict | list) and text:
        return all(_holds(text, v) for v in (found.values() if isinstance(found, dict) else found))
    return bool(text) and (not isinstance(found, str) or found.strip() in text)


class Forms:
    def __init__(self, config: SFTConfig, tokenizer: Tokenizer, stops: Stops) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._masks_prompt = config.completion_only_loss is not False
        self._loss = "the response" if self._masks_prompt else "every token"
        self._text_field = config.dataset_text_field.lower()
        # Whoever names the prompt's column has left the others out.
        renamed = {new.strip().lower() for new in (config.dataset_columns or {}).values()}
        self._contexts = () if "prompt" in renamed else CONTEXTS
        built_in = config.prompt_format in PROMPT_FORMATS
        first = config.first_reading
        self._template = None if built_in else TemplateFile(Path(config.prompt_format), first)
        self.prompt_format = "text"  # as it turns out for rows with an instruction
        self.mixed = False  # then a setting for one form holds for the datasets of that form
        self._served: set[str] = set()  # of those settings
        self.drop = DropFields(config.drop_fields)
        self._reading = FirstReading(tokenizer) if first else messages.Reading(self.drop)
        self._chats = Chats(tokenizer, stops, self._reading.checks)

    @property
    def columns(self) -> set[str]:
        """Those that some form reads."""
        return {*_COLUMNS, self._text_field, *(self._template.columns if self._template else ())}

    def choose(self, row: Row) -> Form:
        """The form of a dataset, from its first row."""
        config = self._config
        if config.prompt_format != "auto" and (not self.mixed or "instruction" in row):
            return self._instruction_form(row)
        if self._text_field != "text" or config.response_template is not None:
            return self._text_form(row)
        if "input_ids" in row:
            return self._ids_form(row)
        if "instruction" in row and "response" in row:
            return self._instruction_form(row)
        if "prompt" in row and "completion" in row:
            return self._completion_form(row)
        if name := next((name for name in CONVERSATIONS if name in row), None):
            return self._conversation_form(name)
        # TRL trains on the text column of Alpaca rows that have one.
        wants_text = "text" in row and not config.completion_only_loss
        if "instruction" in row and "output" in row and not wants_text:
            return self._instruction_form(row)
        return self._text_form(row)

    def convert(self, form: Form, row: Row) -> Converted:
        """Also heeds the columns that mean the same in every form."""
        if not self._reading.checks:
            return form.convert(row)
        rest = {name: value for name, value in row.items() if name not in form.columns}
        if not is_learned(rest, "this row"):
            return Dropped("with a weight of 0")
        self._refuse_unplaced(rest, _MEDIA, "only text is trained, but this row has")
        self._refuse_bad_replies(form, rest)
        converted = form.convert(row)
        first = converted.sequences[0] if isinstance(converted, Judged) else converted
        if isinstance(first, Draft):
            self._refuse_thoughts(rest, first.text)
        return converted

    def _refuse_bad_replies(self, form: Form, rest: Row) -> None:
        """As LlamaFactory and TRL mark them."""
        for name in ("kto_tag", "label") if "completion" in form.columns else ("kto_tag",):
            if str(rest.get(name)).strip().lower() == "false":
                raise RowError(
                    f'"{name}" is false, which marks a reply to avoid; give --objective kto, '
                    f"remove such rows, or to train on them, {way_out(name)}"
                )

    def take_unused_fields(self) -> list[str]:
        """The metadata of messages that the chat template has left out since the last call."""
        unused = self._chats.omissions.unused
        names = [f"{name} of messages" for name in sorted(unused)]
        unused.clear()
        return names

    def _refuse_thoughts(self, unused: Row, text: str) -> None:
        """Such a column may hold the reply's reasoning, or that of whoever judged the reply."""
        for name in _THOUGHTS if self._text_field == "text" else ():
            value = unused.get(name)
            is_prose = isinstance(value, str) and value.strip().lower() not in _SWITCHES
            if is_prose and not _holds(text, value):
                raise RowError(
                    f'"{name}" would not be trained; if it is the reasoning of a reply in a '
                    f"chat, add --dataset_columns {name}=reasoning_content, or else "
                    f"{way_out(name)}"
                )

    def _refuse_unplaced(self, row: Row, names: Iterable[str], why: str, text: str = "") -> None:
        """A column that `text` already holds is not lost."""
        for name in names if self._reading.checks else ():
            if name in row and not is_empty(row[name]) and not _holds(text, row[name]):
                raise RowError(f'{why} "{name}"; {way_out(name)}')

    def _refuse_assistant_only_loss(self) -> None:
        if self._config.assistant_only_loss and not self.mixed:
            raise InputError("assistant_only_loss needs rows of messages; leave it out")

    def require_served(self) -> None:
        """Once all datasets of a mixture have their form."""
        config = self._config
        wanted = {"assistant_only_loss": config.assistant_only_loss and config.objective == "sft"}
        wanted["prompt_format"] = config.prompt_format != "auto"
        for name in (name for name in wanted if wanted[name] and name not in self._served):
            rows = "with an instruction" if name == "prompt_format" else "of messages"
            raise InputError(f"{name} needs rows {rows}, but datasets has none; leave it out")

    def _ids_form(self, row: Row) -> Form:
        sources = token_ids.label_columns(self._config, row)
        loss = f"by {' and '.join(sources)}" if sources else "on every token"
        return Form(
            f"token ids, with loss {loss}",
            ("input_ids", "attention_mask", *sources),
            partial(token_ids.tokens_of, self._config, sources),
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
        self.prompt_format = name
        self._served.add("prompt_format")
        checks, template = self._reading.checks, self._template
        # LlamaFactory, whose column it is, learns the responses of a history too.
        with_history = self._config.completion_only_loss is None

        def convert(row: Row) -> Draft:
            reply, note = string(row, response), _if_empty(row, "instruction", response)
            if not (checks or template):
                row = {key: value for key, value in row.items() if key not in messages.COLUMNS}
            if name == "chat":
                asked = [{"role": "user", "content": instructions.request(row)}]
                chat = self._reading.chat(row, asked, [{"role": "assistant", "content": reply}])
                draft = self._chats.response(chat, string(row, "instruction"), with_history)
                return replace(draft, spans=draft.spans if self._masks_prompt else None, note=note)
            if template:
                written = template.write(response, row, reply)
                unplaced = [
                    key for key in (*CONTEXTS, *_PROMPTING) if not template.places(key, row)
                ]
                self._refuse_unplaced(row, unplaced, f"{name} does not place")
            else:
                why = f"the {name} format has no place for"
                self._refuse_unplaced(row, messages.FOR_TEMPLATES, why)
                written = instructions.plain(name, self._tokenizer.end_token, row, reply)
            text = self._tokenizer.ended(written.text)
            spans = [*(written.history if with_history else ()), (written.start, len(text))]
            return Draft(text, spans=spans if self._masks_prompt else None, note=note)

        description = (
            "rows in the prompt_format file" if template else f"{kind}, in the {name} format"
        )
        columns = template.columns if template else ("instruction", *CONTEXTS, *messages.COLUMNS)
        return Form(f"{description}, with loss on {self._loss}", (*columns, response), convert)

    def _completion_form(self, row: Row) -> Form:
        if not isinstance(row["prompt"], list):
            self._refuse_assistant_only_loss()
        loss = self._loss
        if self._config.assistant_only_loss and isinstance(row["prompt"], list):
            self._served.add("assistant_only_loss")
            loss = "the assistant's turns" + " of the completion" * self._masks_prompt
        columns = ("prompt", "completion", *messages.COLUMNS)
        return Form(f"prompt and completion, with loss on {loss}", columns, self._completion)

    def _completion(self, row: Row) -> Draft | Dropped:
        assistant_only = self._config.assistant_only_loss
        if isinstance(row.get("prompt"), list) or (assistant_only and not self.mixed):
            prompt, rest = (self._reading.turns(row, name) for name in ("prompt", "completion"))
            chat = self._reading.chat(row, prompt, rest)
            chat = chat if self._masks_prompt else chat._replace(prompt_turns=0)
            return self._chats.draft(chat, assistant_only)
        return self._text_completion(row, string(row, "prompt"), string(row, "completion"))

    def _text_completion(self, row: Row, text: str, completion: str) -> Draft:
        whole = text + self._tokenizer.ended(completion)
        renaming = " completion=output" * (self._config.objective == "sft")
        why = (
            f"without --dataset_columns prompt=instruction{renaming}, which makes a chat of "
            "the row, a prompt is trained as it is, and lacks"
        )
        self._refuse_unplaced(row, (*_PROMPTING, *self._contexts), why, whole)
        prompt_text = text if self._masks_prompt else None
        return Draft(whole, prompt=prompt_text, note=None if completion else _EMPTY)

    def _conversation_form(self, name: str) -> Form:
        assistant_only = self._config.assistant_only_loss
        if self._config.completion_only_loss:
            raise InputError(
                "completion_only_loss needs rows that have a prompt; for messages, the setting is "
                "assistant_only_loss"
            )
        self._served.add("assistant_only_loss")
        loss = "the assistant's turns" if assistant_only else "every token"

        def convert(row: Row) -> Draft | Dropped:
            turns = self._reading.turns(row, name)
            if turns and turns[-1]["role"] != "assistant":
                said = "\n".join(turn["content"] for turn in turns if turn["role"] == "assistant")
                why = "the messages do not end with the reply in"
                self._refuse_unplaced(row, _REPLIES, why, said)
            return self._chats.draft(self._reading.chat(row, [], turns), assistant_only)

        description = f"{CONVERSATIONS[name]}, with loss on {loss}"
        return Form(description, (name, *messages.COLUMNS), convert)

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
        if self._text_field == "text":  # or else the setting has left the other columns out
            parts = (*_PROMPTING, "completion", "response")
            self._refuse_unplaced(row, parts, "the text of this row lacks its", text)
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
        if {"chosen", "rejected"} <= row.keys():
            return (
                f"{columns} are those of a pair, which is for --objective dpo, kto or reward; sft "
                f"takes {_FORMS}, as with --dataset_columns chosen=completion"
            )
        for name, value in row.items():
            if isinstance(value, list) and value and isinstance(value[0], dict):
                return (
                    f'{columns} fit no form of row; if "{name}" holds messages, add '
                    f"--dataset_columns {name}=messages, and if it holds the rows, save it alone"
                )
        return f"{columns} fit no form of row; expected {_FORMS}. dataset_columns renames columns"
