"""Alpaca and Dolly rows as text, in each prompt_format."""

import string as strings
from collections.abc import Callable
from pathlib import Path

from trimtab.data.drafts import common_prefix
from trimtab.data.rows import Row, RowError, string
from trimtab.data.tokenizer import Tokenizer
from trimtab.errors import InputError, reason_of
from trimtab.files import read_text

Written = tuple[str, int]  # a row's text, and where its response starts

CONTEXTS = ("context", "input")
RESPONSES = ("response", "output", "completion")

_TASK = "Below is an instruction that describes a task"
_PAIRED = ", paired with an input that provides further context"
_REQUEST = "Write a response that appropriately completes the request."
_MARK = "\U0010fffdresponse\U0010fffd"


def _context(row: Row) -> str:
    given = [text for name in CONTEXTS if name in row and (text := string(row, name))]
    if len(given) > 1:
        raise RowError(
            'this row has both "context" and "input"; leave one out, as with --dataset_columns '
            "input=unused, or place both in a prompt_format file"
        )
    return given[0] if given else ""


def alpaca(row: Row, response: str) -> Written:
    context = _context(row)
    prompt = (
        f"{_TASK}{_PAIRED if context else ''}. {_REQUEST}\n\n"
        f"### Instruction:\n{string(row, 'instruction')}\n\n"
        + (f"### Input:\n{context}\n\n" if context else "")
        + "### Response:\n"
    )
    return prompt + response, len(prompt)


def dolly(row: Row, response: str) -> Written:
    context = _context(row)
    prompt = (
        f"{_TASK}. {_REQUEST}\n\n### Instruction:\n{string(row, 'instruction')}\n\n"
        + (f"Input:\n{context}\n\n" if context else "")
        + "### Response:\n"
    )
    return f"{prompt}{response}\n\n### End", len(prompt)


def chat(tokenizer: Tokenizer, row: Row, response: str) -> Written:
    instruction, context = string(row, "instruction"), _context(row)
    request = {"role": "user", "content": f"{instruction}\n\n{context}" if context else instruction}
    prompt = tokenizer.render([request], True, {})
    text = tokenizer.render([request, {"role": "assistant", "content": response}], False, {})
    start = common_prefix(prompt, text)
    if instruction.strip() and instruction.strip() in prompt[start:]:  # the request was rewritten
        marked = tokenizer.render([request, {"role": "assistant", "content": _MARK}], False, {})
        start = common_prefix(marked, text)
    # Templates put a newline after the end token, which a model never gets to write.
    return text.rstrip() if text.rstrip().endswith(tokenizer.end_token) else text, start


class TemplateFile:
    """Text with {column} fields, or Jinja. A response that it does not place is appended."""

    def __init__(self, path: Path) -> None:
        self._path = path
        source = read_text(path)
        parse = _jinja if path.suffix.lower() in (".jinja", ".j2") else _fields
        try:
            self._names, self._fill = parse(source)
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
        try:
            prompt, placed, ending = self._fill(values).partition(_MARK)
        except Exception as error:  # a template can raise anything
            raise RowError(f"{self._path} fails on this row: {reason_of(error)}") from None
        if not placed and _MARK in values.values():
            raise RowError(f"{self._path} must write the response as it is, with no filter")
        # The newline that ends a file is not part of the row.
        return prompt + response + ending.removesuffix("\n").replace(_MARK, response), len(prompt)

    def _value(self, name: str, response_column: str, row: Row) -> object:
        if name == response_column or (name in RESPONSES and name not in row):
            return _MARK
        if name in CONTEXTS and name not in row:
            return "" if set(CONTEXTS) <= set(self.columns) else _context(row)
        if name not in row:
            raise RowError(f'{self._path} places "{name}", which is missing or null in this row')
        return row[name]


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
