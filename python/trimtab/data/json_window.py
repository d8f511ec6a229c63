"""Walks through JSON of which only a window is in memory."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from trimtab.data import text_file
from trimtab.data.rows import LONGEST_ROW, TOO_DEEP, TOO_LONG, RowError
from trimtab.host.files import unique_keys

_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)
_CHUNK = 2**16
_VISIBLE = re.compile(r"[^\s\ufeff]")


def decode(text: str, start: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except ValueError as error:
        raise RowError(str(error)) from None


def cause(error: json.JSONDecodeError) -> str:
    """The parser says only what it expected."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 3]
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if rest == "```":
        return "``` is a Markdown code fence"
    if before.endswith(",") and rest.startswith(("]", "}")):
        return f"a comma before {rest[0]}"
    if error.msg == "Extra data" and rest == ",":
        return "a comma after the row"
    return error.msg.removesuffix(" at")


class Window:
    """After a RowError, `line` is that of the fault."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._text = ""
        self._position = 0
        self.line = 1
        self.offset = 0  # in characters

    def skip_to(self, offset: int) -> None:
        while len(self._text) - self._position < offset - self.offset:
            self._advance(len(self._text))
            if not self._extend(_CHUNK):
                return
        self._advance(self._position + offset - self.offset)

    def peek(self) -> str:
        """The next visible character, or nothing at the end."""
        while not (match := _VISIBLE.search(self._text, self._position)):
            self._advance(len(self._text))
            if not self._extend(_CHUNK):
                return ""
        self._advance(match.start())
        return match[0]

    def peek_inside(self) -> str:
        """The visible character after the next."""
        self.peek()
        while not (match := _VISIBLE.search(self._text, self._position + 1)):
            if len(self._text) - self._position > _CHUNK + 2**10 or not self._extend(_CHUNK):
                return ""
        return match[0]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._advance(self._position + 1)
        return found

    def children(self) -> Iterator[str]:
        """Enters an object or array. The caller reads a value after each key, or "" in an array."""
        closing = "}" if self.take("{") else "]"
        if closing == "]":
            self.take("[")
        while not self.take(closing):
            if not self.peek():
                raise RowError(
                    f"the file ends before the closing {closing}; it was cut short, so copy or "
                    "write it again"
                )
            key = self.value()[0] if closing == "}" else ""
            if closing == "}" and not (isinstance(key, str) and self.take(":")):
                raise RowError('not valid JSON (expected a "key" and a colon); correct it')
            yield key
            self.take(",")

    def value(self) -> tuple[Any, str]:
        """The next value, and its text."""
        self.peek()
        while True:
            window = len(self._text) - self._position
            try:
                value, end = decode(self._text, self._position)
                # A number may go on beyond the window.
                if len(self._text) - end > 2 or not self._extend(_CHUNK):
                    break
            except json.JSONDecodeError as error:
                # A word that the window cuts, such as -Infinity, fails at its start.
                cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if cut and window > LONGEST_ROW:
                    raise RowError(f"{TOO_LONG}; split or remove it") from None
                if not (cut and self._extend(max(min(window, LONGEST_ROW - window), _CHUNK))):
                    text_file.check_encoding(self._text[self._position : error.pos + 1])
                    self._advance(error.pos)
                    raise RowError(f"not valid JSON ({cause(error)}); correct it") from None
        text = self._text[self._position : end]
        if len(text) > LONGEST_ROW:
            raise RowError(f"{TOO_LONG}; split or remove it")
        text_file.check_encoding(text)
        self._advance(end)
        return value, text

    def _advance(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self.offset += position - self._position
        self._position = position

    def _extend(self, characters: int) -> bool:
        more = self._file.read(characters)
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)
