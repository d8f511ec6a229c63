"""Reads JSON in which one object holds all rows: {"data": [...]}, and the orients of pandas."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from trimtab.data import json_rows
from trimtab.data.json_window import Window
from trimtab.data.rows import LONGEST_ROW, TOO_LONG, Placed, RowError
from trimtab.data.text_file import TextFile
from trimtab.errors import InputError

MOST_COLUMNS = 256


class _Member(NamedTuple):
    offset: int
    kind: str  # its first character
    first: Any  # of its values
    has_columns: bool  # among its own keys


class _Value(NamedTuple):
    key: str
    value: Any
    text: str


def read(source: TextFile, known: Collection[str], notes: Counter[str]) -> Iterator[Placed]:
    """`known` are the names of columns. A file in none of these layouts is read as plain rows."""
    members = _survey(source, known)
    kinds = {member.kind for member in members.values()}
    if _names_a_column(members, known):
        if kinds in ({"{"}, {"["}):
            return _placed(source, _by_column(source, members))
    elif members.keys() - {"index"} == {"columns", "data"} and kinds == {"["}:
        names = [str(name.value) for name in _values(source, members["columns"].offset)]
        rows = _values(source, members["data"].offset)
        return _placed(source, (_named(names, row) for row in rows))
    elif kinds == {"{"} and all(member.has_columns for member in members.values()):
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
        window = Window(file)
        if window.peek() != "{":
            return {}
        try:
            for key in window.children():
                if key in members:
                    raise RowError(f"{key!r} is given twice; keep one")
                after_column = _names_a_column(members, known)
                if (member := _survey_member(window, key, known, after_column)) is None:
                    return {}
                members[key] = member
                if len(members) > MOST_COLUMNS:  # these can only be rows, under their index
                    return members if all(m.has_columns for m in members.values()) else {}
        except RowError as error:
            if window.line == 1 and not members and window.offset < 2**10:
                return {}  # more likely a row, whose reader knows more of its place
            raise InputError(f"{source}, line {window.line}: {error}") from None
        return {} if window.peek() else members


def _survey_member(
    window: Window, key: str, known: Collection[str], after_column: bool
) -> _Member | None:
    """None if it shows the object to be a row."""
    kind, inner, is_column = window.peek(), window.peek_inside(), _names_a_column([key], known)
    offset, first, has_columns = window.offset, None, False
    of_numbers = kind == "[" and (inner.isdigit() or inner == "-")
    if is_column and kind != "{" and (kind != "[" or inner == "{"):
        return None
    if of_numbers and is_column and key.strip().lower().endswith("_ids"):
        return None
    may_hold_rows = inner == "{" or (
        not of_numbers and (is_column or after_column or key == "data")
    )
    if kind == "{" or (kind == "[" and may_hold_rows):
        for number, name in enumerate(window.children()):
            value = window.value()[0]
            first = first if number else value
            has_columns = has_columns or (kind == "{" and _names_a_column([name], known))
    else:
        window.value()  # at once, which is far quicker, but within a row's limit
    return _Member(offset, kind, first, has_columns)


def _key_of_rows(
    source: TextFile, members: dict[str, _Member], known: Collection[str]
) -> str | None:
    arrays = [key for key, m in members.items() if m.kind == "[" and isinstance(m.first, dict)]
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
        window = Window(file)
        window.skip_to(offset)
        for key in window.children():
            yield _Value(key, *window.value())
        if offset == 0 and window.peek():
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
            text = "".join(cell.text for cell in cells)
            if len(text) > LONGEST_ROW:
                raise RowError(f"{TOO_LONG}; split or remove it")
            yield _Value("", {n: cell.value for n, cell in zip(members, cells, strict=True)}, text)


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
            row = json_rows.as_row(found.value, found.text)
        except RowError as error:
            raise InputError(f"{place}: {error}") from None
        yield place, row
