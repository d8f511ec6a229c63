"""Reads CSV and TSV. The header is found by its names, and shows the delimiter."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from trimtab.data import quotes, text_file
from trimtab.data.rows import LONGEST_ROW, TOO_LONG, Placed, Row, RowError, tidied, unpacked
from trimtab.data.text_file import TextFile
from trimtab.errors import InputError

HEADER_LINES = 20  # the header is among the first so many
_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\0"
_OPTIONAL = ("", "context", "input", "tools", "chat_template_kwargs")
_MAY_BE_CUT = (*_OPTIONAL, "system", "history", "functions")  # from a row's end
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_QUOTING = 'put a cell in "quotes" if it has the delimiter, a line break or a quote, written as ""'


class _Header(NamedTuple):
    line: int  # from 0
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell.strip().lower() for cell in self.cells]


def read(
    source: TextFile, known: Collection[str], notes: Counter[str], first_reading: bool = False
) -> Iterator[Placed]:
    """`known` are the names that mark a line as the header. Skipped lines go into `notes`."""
    with source.open() as file:
        lines = text_file.lines(file, source, keep_marks=not first_reading)
        first = list(itertools.islice(lines, HEADER_LINES))
        if (header := _find_header([line.lstrip("\ufeff") for line in first], known)) is None:
            return
        titles = sum(bool(line.strip(_DELIMITERS + " \n")) for line in first[: header.line])
        quoting = quotes.Quoting(header.delimiter, len(header.cells))
        if not first_reading and header.delimiter != _NO_DELIMITER:
            quoting = quoting.judged(source, header.line)
        records = _records(itertools.chain(first[header.line :], lines), header, quoting, source)
        for place, row in rows_under(header.names, titles, records, notes):
            # With no delimiter, nothing tells such a cell from rows between two stray quotes.
            if len(header.cells) == 1 and "\n" in str(next(iter(row.values()), "")):
                notes["with several lines between quotes"] += 1
            yield place, row


def rows_under(
    names: list[str], titles: int, records: Iterable[tuple[str, list[str]]], notes: Counter[str]
) -> Iterator[Placed]:
    """The first of the `records` is the header, which has so many `titles` above it."""
    if titles:
        notes["skipped, as lines above the header"] += titles
    for number, (place, cells) in enumerate(records):
        if [cell.strip().lower() for cell in cells] == names:
            if number:
                notes["skipped, as repeats of the header"] += 1
        elif any(cell.strip() for cell in cells):
            try:
                row = _row(names, cells)
            except RowError as error:
                raise InputError(f"{place}: {error}") from None
            yield place, row


def is_table(source: TextFile, known: Collection[str]) -> bool:
    """Whether a .txt file is one, as Excel saves them, and not plain text."""
    header = _find_header(source.start(2**16).split("\n")[:HEADER_LINES], known)
    if header is None:
        return False
    matches, tabs = len(set(header.names).intersection(known)), header.delimiter == "\t"
    if header.line > 0:
        return tabs and matches > 1
    as_excel = source.encoding == "utf_16"
    return matches + tabs + as_excel > 1


def _find_header(lines: list[str], known: Collection[str]) -> _Header | None:
    """The line with most known names, or else the first, which then fits no form."""
    csv.field_size_limit(LONGEST_ROW)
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


def _records(
    lines: Iterator[str], header: _Header, quoting: quotes.Quoting, source: TextFile
) -> Iterator[tuple[str, list[str]]]:
    size = 0
    taken: list[str] = []

    def checked() -> Iterator[str]:
        nonlocal size
        for line in lines:
            text_file.check_encoding(line)
            size += len(line)
            if size > LONGEST_ROW:
                raise RowError(f"{TOO_LONG}; look for a quote that is never closed")
            taken.append(line)
            yield line if len(taken) > 1 else line.lstrip("\ufeff")  # inside a cell it is text

    spaced = all(cell.startswith(" ") for cell in header.cells)
    reader = quoting.reader(checked(), spaced)
    while True:
        place, size = f"{source}, line {header.line + reader.line_num + 1}", 0
        taken.clear()
        try:
            cells = next(reader, None)
            quoting.check(taken, cells or [])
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
    if cells == ["```"] and len(names) > 1:
        raise RowError("``` is a Markdown code fence; remove it")
    if any(cells[len(names) :]) or any(name not in _MAY_BE_CUT for name in names[len(cells) :]):
        raise RowError(f"the header has {len(names)} cells, but this row {len(cells)}; {_QUOTING}")
    return tidied(
        (name or f"column {number}", _value(name, cell))
        for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1)
    )


def _value(name: str, cell: str) -> Any:
    if not cell and name in _OPTIONAL:
        return None
    return unpacked(cell) if name in ("prompt", "completion") and _MESSAGES.match(cell) else cell
