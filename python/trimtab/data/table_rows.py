"""Reads CSV and TSV. The header is found by its names, and shows the delimiter."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.data import text_file
from trimtab.data.rows import LONGEST_ROW, TOO_LONG, Placed, Row, RowError, tidied, unpacked
from trimtab.errors import InputError
from trimtab.files import open_text

HEADER_LINES = 20  # the header is among the first so many
_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\0"
_OPTIONAL = ("", "context", "input", "tools", "chat_template_kwargs")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_QUOTING = 'put a cell in "quotes" if it has the delimiter, a line break or a quote, written as ""'


class _Header(NamedTuple):
    line: int  # from 0
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell.strip().lower() for cell in self.cells]


def read(path: Path, known: Collection[str], notes: Counter[str]) -> Iterator[Placed]:
    """`known` are the names that mark a line as the header. Skipped lines go into `notes`."""
    csv.field_size_limit(LONGEST_ROW)
    with open_text(path) as file:
        lines = text_file.lines(file, path)
        first = list(itertools.islice(lines, HEADER_LINES))
        if (header := _find_header(first, known)) is None:
            return
        if titles := sum(bool(line.strip(_DELIMITERS + " \n")) for line in first[: header.line]):
            notes["skipped, as lines above the header"] += titles
        names = header.names
        for place, cells in _records(itertools.chain(first[header.line :], lines), header, path):
            if [cell.strip().lower() for cell in cells] == names:
                if place != f"{path}, line {header.line + 1}":
                    notes["skipped, as repeats of the header"] += 1
            elif any(cell.strip() for cell in cells):
                try:
                    row = _row(names, cells)
                except RowError as error:
                    raise InputError(f"{place}: {error}") from None
                yield place, row


def _find_header(lines: list[str], known: Collection[str]) -> _Header | None:
    """The line with most known names, or else the first, which then fits no form."""
    readings = [
        _Header(number, delimiter, next(csv.reader([line], delimiter=delimiter)))
        for number, line in enumerate(lines)
        if line.strip(_DELIMITERS + " \n")
        for delimiter in _DELIMITERS
    ]

    def merit(header: _Header) -> tuple[int, int, int]:
        matches = len({name.strip('"') for name in header.names}.intersection(known))
        # One match may be a cell of data, under a header that has no known name.
        if matches == 1 and any(
            other.line < header.line
            and other.delimiter == header.delimiter
            and sum(map(bool, other.names)) >= max(2, len(header.cells))
            for other in readings
        ):
            matches = 0
        return matches, -header.line, len(header.cells)

    header = max(readings, key=merit, default=None)
    if header is None or len(header.cells) == 1:
        return header and header._replace(delimiter=_NO_DELIMITER)
    if all(cell.startswith(" ") for cell in header.cells[1:]):
        spaced = csv.reader([lines[header.line]], delimiter=header.delimiter, skipinitialspace=True)
        return header._replace(cells=[f" {cell}" for cell in next(spaced)])
    return header


def _records(lines: Iterator[str], header: _Header, path: Path) -> Iterator[tuple[str, list[str]]]:
    size = 0

    def checked() -> Iterator[str]:
        nonlocal size
        for line in lines:
            text_file.check_encoding(line)
            size += len(line)
            if size > LONGEST_ROW:
                raise RowError(f"{TOO_LONG}; look for a quote that is never closed")
            yield line

    spaced = all(cell.startswith(" ") for cell in header.cells)
    reader = csv.reader(checked(), delimiter=header.delimiter, skipinitialspace=spaced, strict=True)
    while True:
        place, size = f"{path}, line {header.line + reader.line_num + 1}", 0
        try:
            cells = next(reader, None)
        except RowError as error:
            raise InputError(f"{place}: {error}") from None
        except csv.Error:
            raise InputError(
                f"{place}: a quote is not closed at a cell's end; {_QUOTING}"
            ) from None
        if cells is None:
            return
        yield place, cells


def _row(names: list[str], cells: list[str]) -> Row:
    if any(cells[len(names) :]) or any(name not in _OPTIONAL for name in names[len(cells) :]):
        raise RowError(f"the header has {len(names)} cells, but this row {len(cells)}; {_QUOTING}")
    return tidied(
        (name or f"column {number}", _value(name, cell))
        for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1)
    )


def _value(name: str, cell: str) -> Any:
    if not cell and name in _OPTIONAL:
        return None
    return unpacked(cell) if name in ("prompt", "completion") and _MESSAGES.match(cell) else cell
