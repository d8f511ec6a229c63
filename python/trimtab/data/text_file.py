"""Reads a file of rows as text, never more than a row's limit at once."""

from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from trimtab.data.rows import LONGEST_ROW, TOO_LONG, RowError
from trimtab.errors import InputError


def lines(file: TextIO, label: str | Path) -> Iterator[str]:
    number = 0
    try:
        while line := file.readline(LONGEST_ROW + 1):
            number += 1
            if len(line) > LONGEST_ROW:
                raise InputError(f"{label}, line {number}: {TOO_LONG}; split or remove it")
            yield line.lstrip("\ufeff")  # files joined with `cat` have a mark where each began
    except UnicodeError:
        raise InputError(f"{label} is damaged after line {number}; save it as UTF-8") from None


def check_encoding(text: str) -> None:
    """Bytes that are not UTF-8 were read as lone surrogates. UTF-16 with no mark shows as NULs."""
    try:
        text.encode()
    except UnicodeError:
        raise RowError("not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise RowError("not UTF-8 text, as it has NUL bytes; save the file as UTF-8")
