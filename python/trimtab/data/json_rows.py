"""Reads JSON Lines and JSON arrays, a row at a time. The content says which, not the name."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from trimtab.data import text_file
from trimtab.data.rows import (
    DEEPEST_ROW,
    LONGEST_ROW,
    TOO_DEEP,
    TOO_LONG,
    Placed,
    Row,
    RowError,
    check_depth,
    excerpt,
    tidied,
)
from trimtab.errors import InputError
from trimtab.files import open_text, unique_keys

_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)
_CHUNK = 2**16
_VISIBLE = re.compile(r"[^\s\ufeff]")
_SPANS_LINES = re.compile(r"[\s\ufeff]*(\[|\{([^\n]*[,\[{])?[ \t]*\n)")


def read(path: Path) -> Iterator[Placed]:
    try:
        with open_text(path) as file:
            spans_lines = _SPANS_LINES.match(file.read(_CHUNK))
            file.seek(0)
            yield from _Document(file, path).rows() if spans_lines else read_lines(file, path)
    except UnicodeError:
        raise InputError(f"{path} is damaged or cut short; save it as UTF-8") from None


def read_lines(file: TextIO, label: str | Path, unit: str = "line") -> Iterator[Placed]:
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
        value, end = _decode(line, 0)
        if end < len(line):
            raise json.JSONDecodeError("Extra data", line, end)
    except json.JSONDecodeError as error:
        raise RowError(
            f"not valid JSON ({error.msg}: column {error.colno}); "
            "each line must hold one whole JSON object"
        ) from None
    return _row(value, line)


def _decode(text: str, start: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except ValueError as error:
        raise RowError(str(error)) from None


def _row(value: Any, text: str) -> Row:
    if not isinstance(value, dict):
        raise RowError(f"expected one JSON object, {{...}}, for each row, not {excerpt(value)}")
    if text.count("[") + text.count("{") > DEEPEST_ROW:
        check_depth(value)
    return tidied(value.items())


class _Document:
    """Arrays of objects, or objects that span lines, of which only a window is in memory."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._text = ""
        self._position = 0
        self._line = 1

    def rows(self) -> Iterator[Placed]:
        in_array = False
        numbers = itertools.count(1)
        while character := self._next_visible():
            if character in (",", "]" if in_array else "["):
                in_array ^= character != ","
                self._advance(self._position + 1)
                continue
            number = next(numbers)
            place = f"{self._path}, line {self._line} (row {number})"
            try:
                row = self._next_row(number)
            except RowError as error:
                raise InputError(f"{place}: {error}") from None
            yield place, row
        if in_array:
            raise InputError(
                f"{self._path}, line {self._line}: the file ends before the array's ]; it was cut "
                "short, so copy or write it again"
            )

    def _next_row(self, number: int) -> Row:
        while True:
            try:
                value, end = _decode(self._text, self._position)
                break
            except json.JSONDecodeError as error:
                window = len(self._text) - self._position
                # A word that the window cuts, such as -Infinity, fails at its start.
                cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if cut and window > LONGEST_ROW:
                    raise RowError(f"{TOO_LONG}; split or remove it") from None
                if not (cut and self._extend(max(window, _CHUNK))):
                    text_file.check_encoding(self._text[self._position : error.pos + 1])
                    self._advance(error.pos)
                    raise InputError(
                        f"{self._path}, line {self._line} (row {number}): not valid JSON "
                        f"({error.msg.removesuffix(' at')}); correct it"
                    ) from None
        text = self._text[self._position : end]
        if len(text) > LONGEST_ROW:
            raise RowError(f"{TOO_LONG}; split or remove it")
        text_file.check_encoding(text)
        self._advance(end)
        return _row(value, text)

    def _next_visible(self) -> str:
        while not (match := _VISIBLE.search(self._text, self._position)):
            self._advance(len(self._text))
            if not self._extend(_CHUNK):
                return ""
        self._advance(match.start())
        return match[0]

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _extend(self, characters: int) -> bool:
        more = self._file.read(characters)
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)
