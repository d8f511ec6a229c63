"""Reads a file of rows as text, never more than a row's limit at once."""

import codecs
import contextlib
import io
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from trimtab.data.content import Content
from trimtab.data.rows import LONGEST_ROW, TOO_LONG, Placed, RowError
from trimtab.errors import InputError
from trimtab.host.files import unicode_encoding

SAMPLE = 16 * 2**20  # bytes at a file's start that show its encoding
_UTF8 = "utf_8_sig"


class TextFile(NamedTuple):
    content: Content
    encoding: str = _UTF8

    @staticmethod
    def of(content: Content, notes: Counter[str], is_json: bool) -> "TextFile":
        """What is in doubt is taken for UTF-8, and so refused at the first line that is not."""
        start = content.start(SAMPLE)
        encoding = unicode_encoding(start)
        if encoding != _UTF8 or start.startswith(codecs.BOM_UTF8) or b"\0" in start:
            return TextFile(content, encoding)
        try:
            codecs.utf_8_decode(start, "strict", len(start) < SAMPLE)
        except UnicodeError:
            from trimtab.data import code_pages

            whole = start if len(start) < SAMPLE else start[: start.rfind(b",")]
            beyond_ascii = [line for line in whole.split(b"\n") if not line.isascii()]
            if page := code_pages.find(beyond_ascii, least=1 + is_json):  # JSON is rarely in one
                text = start.decode(page, "replace")
                first = next(re.finditer(r"[^\0-\x7f]", text)).start()
                example = " ".join(text[max(first - 10, 0) : first + 10].split())
                notes[f'file read as {page}, as in "{example}"'] += 1
                return TextFile(content, page)
        return TextFile(content)

    def __str__(self) -> str:
        return str(self.content)

    @contextlib.contextmanager
    def open(self) -> Iterator[TextIO]:
        """Undecodable bytes become lone surrogates, for `check_encoding` to find."""
        wide = self.encoding.startswith(("utf_16", "utf_32"))
        errors = "strict" if wide else "surrogateescape"
        with self.content.open() as raw, io.TextIOWrapper(raw, self.encoding, errors) as file:
            try:
                yield file
            except UnicodeError:
                raise InputError(f"{self} is damaged or cut short; save it as UTF-8") from None

    def start(self, characters: int) -> str:
        with self.open() as file:
            return file.read(characters)


def lines(file: TextIO, label: object, keep_marks: bool = False) -> Iterator[str]:
    """Files joined with `cat` have a byte-order mark where each began."""
    number = 0
    while line := file.readline(LONGEST_ROW + 1):
        number += 1
        if len(line) > LONGEST_ROW:
            raise InputError(f"{label}, line {number}: {TOO_LONG}; split or remove it")
        yield line if keep_marks else line.lstrip("\ufeff")


def read(source: TextFile, notes: Counter[str]) -> Iterator[Placed]:
    """Plain text has a row a line."""
    with source.open() as file:
        for number, line in enumerate(lines(file, source), 1):
            place = f"{source}, line {number}"
            try:
                check_encoding(line)
            except RowError as error:
                raise InputError(f"{place}: {error}") from None
            if (text := line.removesuffix("\n")).strip():
                if text[-1].isspace():
                    notes["with spaces at the end, which are kept"] += 1
                yield place, {"text": text}
            else:
                notes["skipped, as blank lines"] += 1


def check_encoding(text: str) -> None:
    """UTF-16 with no mark shows as NULs."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowError(
            f"not UTF-8 text, at the byte 0x{ord(text[error.start]) & 0xFF:02X}: it is damaged, or "
            "in an encoding that cannot be told for sure; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise RowError(
            "not UTF-8 text, as it has NUL bytes; remove them, or save the file as UTF-8"
        )
