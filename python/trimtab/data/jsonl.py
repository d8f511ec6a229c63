"""Reads JSON Lines, a row at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trimtab.errors import InputError
from trimtab.files import open_text, unique_keys

LONGEST_LINE = 16 * 2**20


class RowError(Exception):
    """What is wrong with a row. Whoever knows the file and the line adds them."""


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, each with its number."""
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise InputError(
            f"{path} {problem}; name a JSON Lines file: folders and hub names are not read"
        )
    with open_text(path) as file:
        number = 0
        try:
            while line := file.readline(LONGEST_LINE + 1):
                number += 1
                if len(line) > LONGEST_LINE:
                    raise InputError(
                        f"{path}, line {number}: longer than the limit of {LONGEST_LINE:,} "
                        "characters; put one JSON object on each line"
                    )
                # Files that were joined with `cat` have a byte-order mark where each began.
                if line := line.lstrip("\ufeff").strip():
                    yield number, line
        except UnicodeError:
            raise InputError(f"{path} is damaged after line {number}; save it as UTF-8") from None


def parse_row(line: str) -> dict[str, Any]:
    """A line's object, with column names in lower case and null values left out."""
    if line.startswith("["):
        raise RowError(
            "a JSON array starts here, but this version reads one JSON object on each line; "
            "`jq -c '.[]'` converts such a file"
        )
    try:
        line.encode()
        row = json.loads(line, object_pairs_hook=unique_keys)
        if not isinstance(row, dict):
            raise RowError("expected one JSON object, {...}, on each line")
        columns = unique_keys([(name.strip().lower(), value) for name, value in row.items()])
    except UnicodeError:
        raise RowError("not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise RowError(
            f"not valid JSON ({error.msg}: column {error.colno}); "
            "each line must hold one whole JSON object"
        ) from None
    except RecursionError:
        raise RowError("nested too deeply") from None
    except ValueError as error:
        raise RowError(str(error)) from None
    return {name: value for name, value in columns.items() if value is not None}
