"""The forms of rows for dpo, kto and reward. Each answer is read as a row for sft would be."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from trimtab.data import messages, token_ids
from trimtab.data.drafts import Draft, Dropped, Judged, common_prefix
from trimtab.data.fields import as_number, is_empty, way_out
from trimtab.data.forms import CONVERSATIONS, Form, Forms
from trimtab.data.instructions import CONTEXTS, RESPONSES
from trimtab.data.row_file import NO_LABEL, Tokens
from trimtab.data.rows import Row, RowError, excerpt, present, string, unpacked
from trimtab.data.stops import Stops
from trimtab.data.tokenizer import Tokenizer
from trimtab.errors import InputError
from trimtab.settings.config import SFTConfig

_PAIR = ("chosen", "rejected")
_PAIRS_OF_IDS = (("chosen_ids", "rejected_ids"), ("chosen_input_ids", "rejected_input_ids"))
_LABELS = ("label", "kto_tag")
_QUESTIONS = ("question", "query", "problem", *CONTEXTS)
_PAIRS = (
    "chosen and rejected, as text or messages, which follow a prompt, conversations or an "
    "instruction, or else begin with the same one; or chosen_ids and rejected_ids"
)
_LABELLED = "label or kto_tag with prompt and completion, messages, or instruction and output"

# A row's answers, each with all that comes before it.
Reader = Callable[[Row, tuple[str, ...]], list[Draft] | list[Tokens] | Dropped]


def _as_messages(value: Any) -> list[Any] | None:
    """None for a text, which may well be JSON of another kind."""
    found = unpacked(value)
    turns = found if isinstance(found, list) else [found]
    spelled = all(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in turns)
    return turns if (turns and spelled) or isinstance(value, list | dict) else None


def _shared_text(chosen: str, rejected: str) -> int:
    """As in TRL, a space before the first difference belongs to the answers."""
    shared = common_prefix(chosen, rejected)
    if shared == min(len(chosen), len(rejected)):
        return max(shared - 1, 0)
    return shared - chosen[:shared].endswith(" ")


def _label(row: Row, name: str) -> float:
    if (label := as_number(present(row, name))) not in (0, 1):
        raise RowError(f'"{name}" must be true or false, but is {excerpt(row[name])}')
    return float(label or 0)


def _margin(row: Row) -> float:
    margin = as_number(present(row, "margin"))
    if margin is None or not math.fabs(margin) < 1e30:
        raise RowError(f'"margin" must be a number, but is {excerpt(row["margin"])}')
    return margin


class PreferenceForms(Forms):
    def __init__(self, config: SFTConfig, tokenizer: Tokenizer, stops: Stops) -> None:
        super().__init__(replace(config, completion_only_loss=True), tokenizer, stops)
        self._objective = config.objective

    @property
    def columns(self) -> set[str]:
        ids = (name for pair in _PAIRS_OF_IDS for name in pair)
        return {*super().columns, *_PAIR, *_LABELS, *ids, "prompt_ids", "completion_ids"}

    def choose(self, row: Row) -> Form:
        label = next((name for name in _LABELS if name in row), None)
        answers = self._answers(row, label if self._objective == "kto" else None)
        description, columns, read = self._reader(row, answers)
        is_pair = len(answers) == 2
        margin = "margin" if self._objective == "reward" and "margin" in row else None
        mark = margin if is_pair else label

        def convert(row: Row) -> Judged | Dropped:
            if self._objective == "reward" and not margin and not is_empty(row.get("margin")):
                raise RowError('this row has "margin", but the first has none; give all or none')
            value = 0 if mark is None else _margin(row) if is_pair else _label(row, mark)
            found = read(row, answers)
            return found if isinstance(found, Dropped) else Judged(found, value)

        kind = "pairs" if is_pair else "labelled rows"
        columns = (*columns, *answers, *filter(None, [mark]))
        return Form(f"{kind} of {description}" + " and a margin" * bool(margin), columns, convert)

    def _refuse_bad_replies(self, form: Form, rest: Row) -> None:
        """A label is no reason to refuse a row here."""

    def _answers(self, row: Row, label: str | None) -> tuple[str, ...]:
        """The columns that hold them."""
        for pair in (_PAIR, *_PAIRS_OF_IDS):
            if any(name in row for name in pair) and not label:
                return pair
        single = ("completion_ids", "completion", *RESPONSES, *CONVERSATIONS)
        if label and (name := next((name for name in single if name in row), None)):
            return (name,)
        if all(name in row for name in _PAIR):
            return _PAIR
        forms = f"{_LABELLED}; or {_PAIRS}" if self._objective == "kto" else _PAIRS
        other = "kto" if self._objective != "kto" and row.keys() & _LABELS else "sft"
        raise RowError(
            f"the columns that are not null ({', '.join(row)[:200]}) fit no form of row for "
            f"{self._objective}; expected {forms}. dataset_columns renames columns, and "
            f"--objective {other} takes other rows"
        )

    def _reader(self, row: Row, answers: tuple[str, ...]) -> tuple[str, tuple[str, ...], Reader]:
        """With its description, and the columns that it reads besides the answers."""
        if answers[0].endswith("_ids"):
            if "prompt_ids" not in row and self._objective != "reward":
                raise RowError(f"{self._objective} needs prompt_ids beside {answers[0]}")
            return "token ids", ("prompt_ids",), self._ids_reader("prompt_ids" in row)
        turns = _as_messages(present(row, answers[0]))
        if "instruction" in row and "prompt" not in row and turns is None:
            first = self._instruction_form(self._with_output(row, answers[0]))

            def instructed(row: Row, names: tuple[str, ...]) -> list[Draft]:
                drafts = [first.convert(self._with_output(row, name)) for name in names]
                return [draft for draft in drafts if isinstance(draft, Draft)]

            return first.description.partition(", with")[0], first.columns[:-1], instructed
        if self._config.prompt_format != "auto" and not self.mixed:
            raise InputError("prompt_format is for rows with an instruction; leave it out")
        before = ("prompt", *CONVERSATIONS, "instruction")
        prompt = next((name for name in before if name in row and name not in answers), None)
        if turns and prompt in CONVERSATIONS and self._turns(row, answers[0])[0]["role"] == "user":
            prompt = None  # the answers are whole conversations, of which that is a copy
        as_chat = turns is not None or (prompt and _as_messages(row[prompt]) is not None)
        source = f"after their {prompt}" if prompt else "that begin with their prompt"
        columns = (*filter(None, [prompt]), *(messages.COLUMNS if as_chat else ()))
        read = self._chats_of if as_chat else self._texts_of
        kind = "messages" if as_chat else "texts"
        return f"{kind} {source}", columns, lambda row, names: read(row, names, prompt)

    @staticmethod
    def _with_output(row: Row, answer: str) -> Row:
        rest = {name: value for name, value in row.items() if name not in RESPONSES}
        return rest | {"output": string(row, answer)}

    @staticmethod
    def _ids_reader(has_prompt: bool) -> Reader:
        def read(row: Row, names: tuple[str, ...]) -> list[Tokens]:
            if "prompt_ids" in row and not has_prompt:
                raise RowError('this row has "prompt_ids", but the first has none')
            prompt = token_ids.integers(row, "prompt_ids") if has_prompt else []
            answers = (token_ids.integers(row, name) for name in names)
            return [Tokens(prompt + ids, [NO_LABEL] * len(prompt) + ids) for ids in answers]

        return read

    def _texts_of(self, row: Row, names: tuple[str, ...], source: str | None) -> list[Draft]:
        for name in (*names, *filter(None, [source])):
            if _as_messages(present(row, name)) is not None:
                raise RowError(f'"{name}" holds messages, but the first row has text; use one form')
        answers = [string(row, name) for name in names]
        if source:
            prompt = string(row, source)
        elif len(answers) == 1:
            raise RowError('"prompt" is missing or null; a completion needs one')
        else:
            for name in (name for name in ("prompt", *_QUESTIONS) if not is_empty(row.get(name))):
                if string(row, name).strip() not in answers[0]:
                    raise RowError(
                        f'the answers lack this row\'s "{name}"; add --dataset_columns '
                        f"{name}=instruction to make a chat of it, or {way_out(name)}"
                    )
            shared = _shared_text(*answers)
            prompt, answers = answers[0][:shared], [text[shared:] for text in answers]
        return [self._text_completion(row, prompt, answer) for answer in answers]

    def _turns(self, row: Row, name: str, role: str = "assistant") -> list[Row]:
        """A text is one message of that role."""
        turns = _as_messages(present(row, name))
        turns = [{"role": role, "content": string(row, name)}] if turns is None else turns
        return self._reading.turns({name: turns}, name)

    def _chats_of(
        self, row: Row, names: tuple[str, ...], source: str | None
    ) -> list[Draft] | Dropped:
        prompt = self._turns(row, source, "user") if source else []
        answers = [self._turns(row, name) for name in names]
        if not all(answers):
            return Dropped("with no message left by drop_fields")
        # Many datasets have the prompt in a column of its own, and in each answer too.
        said = [turn["content"].strip() for turn in answers[0][:-1]]
        if prompt and all(turn["content"].strip() in said for turn in prompt):
            prompt = []
        if not prompt:
            shared = min(common_prefix(answers[0], answers[-1]), *(len(a) - 1 for a in answers))
            prompt, answers = answers[0][:shared], [turns[shared:] for turns in answers]
        if self._objective != "reward":
            if not prompt:
                raise RowError(
                    "this row has no prompt: give that column, or begin each answer with the same "
                    "messages"
                )
            for name, turns in zip(names, answers, strict=True):
                if all(turn["role"] != "assistant" for turn in turns):
                    raise RowError(f'"{name}" has no message of the assistant after the prompt')
        chats = (self._reading.chat(row, [dict(turn) for turn in prompt], rest) for rest in answers)
        drafts = [self._chats.draft(chat, assistant_only=False) for chat in chats]
        return [draft for draft in drafts if isinstance(draft, Draft)]
