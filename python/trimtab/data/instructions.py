"""Alpaca and Dolly rows as text, in each prompt_format."""

import string as strings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from trimtab.data.fields import structured
from trimtab.data.messages import SYSTEMS, opening
from trimtab.data.rows import Row, RowError, string
from trimtab.data.template_limits import TemplateLimits, failing_on_a_row
from trimtab.data.tokenizer import Span
from trimtab.errors import InputError, reason_of
from trimtab.settings.chat_template import read_template_file

CONTEXTS = ("context", "input")
RESPONSES = ("response", "output", "completion")

_TASK = "Below is an instruction that describes a task"
_PAIRED = ", paired with an input that provides further context"
_REQUEST = "Write a response that appropriately completes the request."
_MARK = "\U0010fffdresponse\U0010fffd"


class Written(NamedTuple):
    text: str
    start: int  # of the response
    history: Sequence[Span] = ()  # its responses


def _context(row: Row) -> str:
    given = [text for name in CONTEXTS if name in row and (text := string(row, name))]
    if len(given) > 1:
        raise RowError(
            'this row has both "context" and "input"; leave one out, as with --dataset_columns '
            "input=unused, or place both in a prompt_format file"
        )
    return given[0] if given else ""


def request(row: Row) -> str:
    """The user's turn."""
    instruction, context = string(row, "instruction"), _context(row)
    return f"{instruction}\n\n{context}" if context else instruction


def plain(name: str, end_token: str, row: Row, response: str) -> Written:
    """The formats alpaca and dolly. A system prompt comes first, and a history after the task."""
    context = _context(row)
    is_alpaca = name == "alpaca"
    ending = "" if is_alpaca else "\n\n### End"
    text = f"{_TASK}{_PAIRED if context and is_alpaca else ''}. {_REQUEST}\n\n"
    spans = []
    for turn in opening(row, []):
        if turn["role"] == "system":
            text = f"{turn['content']}\n\n{text}"
        elif turn["role"] == "user":
            text += f"### Instruction:\n{turn['content']}\n\n### Response:\n"
        else:
            reply = turn["content"] + ending + end_token
            spans.append((len(text), len(text) + len(reply)))
            text += f"{reply}\n\n"
    text += f"### Instruction:\n{string(row, 'instruction')}\n\n"
    if context:
        text += f"{'### ' if is_alpaca else ''}Input:\n{context}\n\n"
    text += "### Response:\n"
    return Written(text + response + ending, len(text), spans)


class TemplateFile:
    """Text with {column} fields, or Jinja. A response that it does not place is appended."""

    def __init__(self, path: Path, as_given: bool) -> None:
        """With `as_given`, a value is placed as its reader gave it."""
        self._path = path
        self._as_given = as_given
        self._limits = TemplateLimits(str(path))
        source = read_template_file(path)
        parse = _jinja if path.suffix.lower() in (".jinja", ".j2") else _fields
        try:
            with self._limits.running():
                self._names, self._fill = parse(source)
        except InputError:
            raise
        except Exception as error:  # Jinja's errors, or the ValueError of an unpaired brace
            raise InputError(
                f"{path} is not a valid prompt_format ({reason_of(error)}); write columns as "
                "{name} and braces as {{ and }}, or Jinja in a file named .jinja"
            ) from None
        self.columns = tuple(name.lower() for name in self._names)
        if not set(self.columns) - set(RESPONSES):
            raise InputError(f"{path} places no column of the prompt; write one as {{instruction}}")

    def write(self, response_column: str, row: Row, response: str) -> Written:
        values = {name: self._value(name.lower(), response_column, row) for name in self._names}
        with self._limits.running(), failing_on_a_row(str(self._path)):
            text = self._fill(values)
        prompt, placed, ending = text.partition(_MARK)
        self._limits.check_length(len(text) + len(response) * ending.count(_MARK), row)
        if not placed and _MARK in values.values():
            raise RowError(f"{self._path} must write the response as it is, with no filter")
        # The newline that ends a file is not part of the row.
        ending = ending.removesuffix("\n").replace(_MARK, response)
        return Written(prompt + response + ending, len(prompt))

    def places(self, name: str, row: Row) -> bool:
        stands_in = name in CONTEXTS and any(c in self.columns and c not in row for c in CONTEXTS)
        return name in self.columns or stands_in

    def _value(self, name: str, response_column: str, row: Row) -> object:
        if name == response_column or (name in RESPONSES and name not in row):
            return _MARK
        if name in CONTEXTS and name not in row:
            return "" if set(CONTEXTS) <= set(self.columns) else _context(row)
        if name not in row and name in (*SYSTEMS, "history", "tools"):
            return ""
        if name not in row:
            raise RowError(f'{self._path} places "{name}", which is missing or null in this row')
        is_text = isinstance(row[name], str) and name not in ("history", "tools")
        return row[name] if is_text or self._as_given else structured(row[name])


def _fields(source: str) -> tuple[list[str], Callable[[Row], str]]:
    pieces = [(text, name) for text, name, _, _ in strings.Formatter().parse(source)]
    for _, name, style, conversion in strings.Formatter().parse(source):
        if name == "" or style or conversion:
            raise ValueError(f"the field {{{name}...}} is not a column's name alone")

    def fill(values: Row) -> str:
        return "".join(text + (str(values[name]) if name else "") for text, name in pieces)

    return [name for _, name in pieces if name], fill


def _jinja(source: str) -> tuple[list[str], Callable[[Row], str]]:
    from jinja2 import meta, sandbox

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    names = sorted(meta.find_undeclared_variables(environment.parse(source)))
    return names, environment.from_string(source).render
