"""Reads JSON in which one object holds all rows: {"data": [...]}, and the orients of pandas."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from trimtab.data import json_rows
from trimtab.data.json_stream import ARRAY, END_OF_FILE, NUMBER, OBJECT, Stream
from trimtab.data.rows import LONGEST_ROW, TOO_LONG, Placed, RowError
from trimtab.data.text_file import TextFile
from trimtab.errors import InputError

MOST_COLUMNS = 256


class _Member(NamedTuple):
    offset: int
    kind: str
    first: Any  # of its values
    has_columns: bool  # among its own keys


class _Value(NamedTuple):
    key: str
    value: Any
    size: int


def read(source: TextFile, known: Collection[str], notes: Counter[str]) -> Iterator[Placed]:
    """`known` are the names of columns. A file in none of these layouts is read as plain rows."""
    members = _survey(source, known)
    kinds = {member.kind for member in members.values()}
    if _names_a_column(members, known):
        if kinds in ({OBJECT}, {ARRAY}):
            return _placed(source, _by_column(source, members))
    elif members.keys() - {"index"} == {"columns", "data"} and kinds == {ARRAY}:
        names = [str(name.value) for name in _values(source, members["columns"].offset)]
        rows = _values(source, members["data"].offset)
        return _placed(source, (_named(names, row) for row in rows))
    elif kinds == {OBJECT} and all(member.has_columns for member in members.values()):
        return _placed(source, _values(source, 0))
    elif (key := _key_of_rows(source, members, known)) is not None:
        for other in sorted(members.keys() - {key}):
            notes[f'key skipped, "{other}", as the rows are in "{key}"'] += 1
        return _placed(source, _values(source, members[key].offset))
    return json_rows.read(source)


def _names_a_column(keys: Iterable[str], known: Collection[str]) -> bool:
    return any(key.strip().lower() in known for key in keys)


def _survey(source: TextFile, known: Collection[str]) -> dict[str, _Member]:
    """The members of a file's only object. Nothing, as soon as that proves to be a row."""
    members: dict[str, _Member] = {}
    with source.open() as file:
        stream = Stream(file)
        if not _comes(stream, OBJECT):
            return {}
        try:
            for key in stream.children():
                if key in members:
                    raise RowError(f"{key!r} is given twice; keep one")
                after_column = _names_a_column(members, known)
                if (member := _survey_member(stream, key, known, after_column)) is None:
                    return {}
                members[key] = member
                if len(members) > MOST_COLUMNS:  # these can only be rows, under their index
                    return members if all(m.has_columns for m in members.values()) else {}
        except RowError as error:
            if stream.line == 1 and not members and stream.fed < 2**10:
                return {}  # more likely a row, whose reader knows more of its place
            raise InputError(f"{source}, line {stream.line}: {error}") from None
        return members if _comes(stream, END_OF_FILE) else {}


def _comes(stream: Stream, kind: str) -> bool:
    try:
        return stream.peek() == kind
    except RowError:
        return False


def _survey_member(
    stream: Stream, key: str, known: Collection[str], after_column: bool
) -> _Member | None:
    """None if it shows the object to be a row."""
    kind, is_column = stream.peek(), _names_a_column([key], known)
    offset, first, has_columns = stream.offset, None, False
    inner = stream.peek(1) if kind == ARRAY else None
    of_numbers = inner == NUMBER
    if is_column and kind != OBJECT and (kind != ARRAY or inner == OBJECT):
        return None
    if of_numbers and key.strip().lower() == "input_ids":
        return None
    may_hold_rows = inner == OBJECT or (
        not of_numbers and (is_column or after_column or key == "data")
    )
    if kind == OBJECT or (kind == ARRAY and may_hold_rows):
        for number, name in enumerate(stream.children()):
            value = stream.value()
            first = first if number else value
            has_columns = has_columns or (kind == OBJECT and _names_a_column([name], known))
    else:
        stream.value()  # within a row's limit
    return _Member(offset, kind, first, has_columns)


def _key_of_rows(
    source: TextFile, members: dict[str, _Member], known: Collection[str]
) -> str | None:
    arrays = [key for key, m in members.items() if m.kind == ARRAY and isinstance(m.first, dict)]
    keys = [key for key in arrays if _names_a_column(members[key].first, known)] or arrays
    if len(keys) > 1:
        raise InputError(
            f'{source} has rows under both "{keys[0]}" and "{keys[1]}"; save each in a file of '
            "its own"
        )
    return keys[0] if keys else None


def _values(source: TextFile, offset: int) -> Iterator[_Value]:
    """Those in the array or object at an offset."""
    with source.open() as file:
        stream = Stream(file, offset)
        for key in stream.children():
            yield _Value(key, stream.value(), stream.size)
        if offset == 0 and not _comes(stream, END_OF_FILE):
            raise RowError("more follows the object that holds the rows; remove it")


def _by_column(source: TextFile, members: dict[str, _Member]) -> Iterator[_Value]:
    """Each column is read at its own place in the file."""
    with contextlib.ExitStack() as opened:
        columns = [_values(source, member.offset) for member in members.values()]
        for column in columns:
            opened.callback(column.close)  # type: ignore[attr-defined]
        for cells in itertools.zip_longest(*columns):
            if None in cells or len({cell.key for cell in cells}) > 1:
                raise RowError("the columns differ in their length or index; write it again")
            if (size := sum(cell.size for cell in cells)) > LONGEST_ROW:
                raise RowError(f"{TOO_LONG}; split or remove it")
            yield _Value("", {n: cell.value for n, cell in zip(members, cells, strict=True)}, size)


def _named(names: list[str], row: _Value) -> _Value:
    if not isinstance(row.value, list) or not len(row.value) == len(names) == len(set(names)):
        raise RowError(f'expected a value for each of the "columns", {len(names)} distinct names')
    return row._replace(value=dict(zip(names, row.value, strict=True)))


def _placed(source: TextFile, rows: Iterator[_Value]) -> Iterator[Placed]:
    for number in itertools.count(1):
        place = f"{source}, row {number}"
        try:
            if (found := next(rows, None)) is None:
                return
            row = json_rows.as_row(found.value)
        except RowError as error:
            raise InputError(f"{place}: {error}") from None
        yield place, row
