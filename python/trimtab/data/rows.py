"""A row as every reader gives it, its limits, and typed access to its columns."""

import ast
import json
import math
import warnings
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from trimtab.host.files import unique_keys

Row = dict[str, Any]
Placed = tuple[str, Row]  # with where it stands, such as "rows.jsonl, line 3"

LONGEST_ROW = 16 * 2**20  # characters
DEEPEST_ROW = 64  # levels of lists and objects
TOO_LONG = f"longer than the limit of {LONGEST_ROW:,} characters a row"
TOO_DEEP = f"nested too deeply; the limit is {DEEPEST_ROW} levels of lists and objects"
OPAQUE = "object of type"  # the key of what stands for a value that JSON cannot hold

_LONGEST_PYTHON = 2**20  # its parser takes hundreds of bytes a character


class RowError(Exception):
    """What is wrong with a row. Whoever knows its place adds that."""


def tidied(fields: Iterable[tuple[str, Any]]) -> Row:
    """Names in lower case. Nulls are left out, and so is NaN, which is how pandas writes them."""
    try:
        named = unique_keys([(name.strip().lower(), value) for name, value in fields])
    except ValueError as error:
        raise RowError(str(error)) from None
    return {
        name: value
        for name, value in named.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(DEEPEST_ROW):
        level = [
            item
            for outer in level
            for item in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(item, dict | list)
        ]
        if not level:
            return
    raise RowError(TOO_DEEP)


def excerpt(value: Any) -> str:
    return json.dumps(value, default=repr, skipkeys=True)[:40]


def unpacked(value: Any) -> Any:
    """The list or object that a text spells in JSON, or in Python as pandas writes it in a cell."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    for parse in (json.loads, ast.literal_eval) if len(value) <= _LONGEST_PYTHON else (json.loads,):
        try:
            with warnings.catch_warnings(action="ignore"):
                parsed = parse(value.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
        check_depth(parsed)
        return parsed
    return value


def is_whole(value: Any) -> bool:
    """Whether a float may have been an integer before Arrow, pandas or a workbook stored it."""
    return isinstance(value, float) and value.is_integer() and abs(value) < 2**53


def as_text(value: Any) -> str | None:
    """A text, or a number written out. None for anything else."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return None
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(int(value) if is_whole(value) else value)


def present(row: Row, name: str) -> Any:
    if name not in row:
        raise RowError(f'"{name}" is missing or null; every row needs the columns of the first')
    return row[name]


def column(row: Row, name: str, kind: type, expected: str) -> Any:
    value = unpacked(present(row, name))
    if not isinstance(value, kind):
        raise RowError(f'"{name}" must be {expected}, but is {excerpt(value)}')
    return value


def string(row: Row, name: str) -> str:
    if (text := as_text(present(row, name))) is None:
        raise RowError(f'"{name}" must be a string or a number, but is {excerpt(row[name])}')
    return text
