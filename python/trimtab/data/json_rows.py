"""Reads JSON Lines and JSON arrays, a row at a time. The content says which, not the name."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from trimtab.data import json_text, text_file
from trimtab.data.json_stream import ARRAY, END_OF_FILE, Stream
from trimtab.data.rows import DEEPEST_ROW, Placed, Row, RowError, check_depth, excerpt, tidied
from trimtab.data.text_file import TextFile
from trimtab.errors import InputError

_SPANS_LINES = re.compile(r"[\s\ufeff]*(\[|\{([^\n]*[,\[{])?[ \t]*\n)")


def read(source: TextFile) -> Iterator[Placed]:
    spans_lines = _SPANS_LINES.match(source.start(2**16))
    with source.open() as file:
        yield from _read_values(Stream(file), source) if spans_lines else read_lines(file, source)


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
    try:
        value = json_text.decode(line)
    except json.JSONDecodeError as error:
        raise RowError(
            f"not valid JSON ({json_text.cause(error)}: column {error.colno}); "
            "each line must hold one whole JSON object"
        ) from None
    return as_row(value, line.count("[") + line.count("{") > DEEPEST_ROW)


def as_row(value: Any, may_be_deep: bool = True) -> Row:
    if not isinstance(value, dict):
        raise RowError(f"expected one JSON object, {{...}}, for each row, not {excerpt(value)}")
    if may_be_deep:
        check_depth(value)
    return tidied(value.items())


def _read_values(stream: Stream, source: TextFile) -> Iterator[Placed]:
    """Arrays of objects or of texts, or objects that span lines."""
    of_texts, number = False, 0
    try:
        while (kind := stream.peek()) != END_OF_FILE:
            for _ in stream.children() if kind == ARRAY else [""]:
                number, line = number + 1, stream.line
                try:
                    value = stream.value()
                except RowError as error:
                    place = f"{source}, line {stream.line} (row {number})"
                    raise InputError(f"{place}: {error}") from None
                of_texts |= number == 1 and isinstance(value, str)
                place = f"{source}, line {line} (row {number})"
                try:
                    row = {"text": value} if of_texts and isinstance(value, str) else as_row(value)
                except RowError as error:
                    raise InputError(f"{place}: {error}") from None
                yield place, row
    except RowError as error:
        raise InputError(f"{source}, line {stream.line}: {error}") from None
