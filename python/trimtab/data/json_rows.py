"""Reads JSON Lines and JSON arrays, a row at a time. The content says which, not the name."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from trimtab.data import text_file
from trimtab.data.json_window import Window, cause, decode
from trimtab.data.rows import DEEPEST_ROW, Placed, Row, RowError, check_depth, excerpt, tidied
from trimtab.data.text_file import TextFile
from trimtab.errors import InputError

_SPANS_LINES = re.compile(r"[\s\ufeff]*(\[|\{([^\n]*[,\[{])?[ \t]*\n)")


def read(source: TextFile) -> Iterator[Placed]:
    spans_lines = _SPANS_LINES.match(source.start(2**16))
    with source.open() as file:
        yield from _read_values(Window(file), source) if spans_lines else read_lines(file, source)


def read_lines(file: TextIO, label: object, unit: str = "line") -> Iterator[Placed]:
    for number, line in enumerate(text_file.lines(file, label), 1):
        if line := line.strip():
            place = f"{label}, {unit} {number}"
            try:
                row = _line_row(line)
            except RowError as error:
                raise InputError(f"{place}: {error}") from None
            yield place, row


def _line_row(line: str) -> Row:
    text_file.check_encoding(line)
    try:
        value, end = decode(line, 0)
        if end < len(line):
            raise json.JSONDecodeError("Extra data", line, end)
    except json.JSONDecodeError as error:
        raise RowError(
            f"not valid JSON ({cause(error)}: column {error.colno}); "
            "each line must hold one whole JSON object"
        ) from None
    return as_row(value, line)


def as_row(value: Any, text: str) -> Row:
    if not isinstance(value, dict):
        raise RowError(f"expected one JSON object, {{...}}, for each row, not {excerpt(value)}")
    if text.count("[") + text.count("{") > DEEPEST_ROW:
        check_depth(value)
    return tidied(value.items())


def _read_values(window: Window, source: TextFile) -> Iterator[Placed]:
    """Arrays of objects or of texts, or objects that span lines."""
    in_array = of_texts = False
    numbers = itertools.count(1)
    while character := window.peek():
        if character in (",", "]" if in_array else "["):
            in_array ^= character != ","
            window.take(character)
            continue
        number, line = next(numbers), window.line
        of_texts |= number == 1 and character == '"'
        try:
            value, text = window.value()
        except RowError as error:
            raise InputError(f"{source}, line {window.line} (row {number}): {error}") from None
        place = f"{source}, line {line} (row {number})"
        try:
            row = {"text": value} if of_texts and character == '"' else as_row(value, text)
        except RowError as error:
            raise InputError(f"{place}: {error}") from None
        yield place, row
    if in_array:
        raise InputError(
            f"{source}, line {window.line}: the file ends before the array's ]; it was cut "
            "short, so copy or write it again"
        )
