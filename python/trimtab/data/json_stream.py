"""Walks through JSON of any size with ijson, a value at a time."""

import itertools
import json
from collections.abc import Iterator
from typing import Any, TextIO

import ijson

from trimtab.data import json_text
from trimtab.data.json_pieces import Odd, pieces
from trimtab.data.rows import LONGEST_ROW, TOO_DEEP, TOO_LONG, RowError

OBJECT, ARRAY, NUMBER = "start_map", "start_array", "number"
END_OF_FILE = "end_of_file"
_ENDS = ("end_map", "end_array")
_OF_AN_ODD_TOKEN = 12  # characters more toward a row's limit, which so bounds the time too
_DEEPEST = 1000  # of a value that may be no row

Event = tuple[str, Any]


class Stream:
    """The values of a file, from an `offset` on, as the elements of one array.

    `line` and `offset` are those of the last value that was looked at, or of a RowError's fault.
    """

    def __init__(self, file: TextIO, offset: int = 0) -> None:
        for start in range(0, offset, 2**20):
            file.read(min(offset - start, 2**20))
        self.line, self.offset = 1, offset
        self.size = 0  # of the last value, as short as it could be written
        self.fed = offset  # how far ijson has read
        self._value_start: int | None = None  # at the latest
        self._value_line = 1
        self._ahead: list[Event] = []
        self._events = self._parse(file)

    def peek(self, ahead: int = 0) -> str:
        """The kind of an event to come."""
        while len(self._ahead) <= ahead:
            self._ahead.append(next(self._events))
        return self._ahead[ahead][0]

    def children(self) -> Iterator[str]:
        """Enters an object or array. The caller reads a value after each key, or "" in an array."""
        has_keys = self.peek() == OBJECT
        del self._ahead[0]
        while self.peek() not in _ENDS:
            yield self._ahead.pop(0)[1] if has_keys else ""
        del self._ahead[0]

    def value(self) -> Any:
        if self.peek() in _ENDS:
            raise _invalid("a ] that closes nothing")
        self._value_start, self._value_line = self.fed, self.line
        size, key = 0, ""
        inner: Any = []
        outer: list[Any] = []
        ahead = iter(self._ahead)
        for kind, value in itertools.chain(ahead, self._events):
            size += len(value) + 2 if type(value) is str else 1
            if kind == "map_key":
                if (key := value) in inner:
                    raise RowError(f"{key!r} is given twice; keep one")
            elif kind in _ENDS:
                inner = outer.pop()
            else:
                opens = kind in (OBJECT, ARRAY)
                if opens:
                    value = {} if kind == OBJECT else []
                if type(inner) is dict:
                    inner[key] = value
                else:
                    inner.append(value)
                if opens:
                    outer.append(inner)
                    inner = value
                    if len(outer) > _DEEPEST:
                        raise RowError(TOO_DEEP)
            if not outer:
                break
        if size > LONGEST_ROW:
            raise self._too_long()
        self._value_start, self.size, self._ahead = None, size, list(ahead)
        return inner[0]

    def _too_long(self) -> RowError:
        self.line = self._value_line
        return RowError(f"{TOO_LONG}; split or remove it")

    def _parse(self, file: TextIO) -> Iterator[Event]:
        events = ijson.sendable_list()
        parser = ijson.basic_parse_coro(events, use_float=True)
        parser.send(b"[")
        events.clear()
        for text, fed, *meant in self._mended(file):
            if self._value_start is not None and self.offset - self._value_start > LONGEST_ROW:
                raise self._too_long()
            self.fed += len(text)
            try:
                parser.send(fed.encode())
            except ijson.JSONError as error:
                yield from events  # which came before it
                raise _invalid(str(error).partition("\n")[0].partition(": ")[2]) from None
            yield from [(events[0][0], *meant)] if meant else events
            events.clear()
            self.line += text.count("\n")
            self.offset = self.fed
        try:
            parser.send(b"]")
            parser.close()
        except ijson.JSONError:
            raise RowError(
                "the file ends before its closing ] or }; it was cut short, so copy or write it "
                "again"
            ) from None
        yield END_OF_FILE, None

    def _mended(self, file: TextIO) -> Iterator[tuple[str, str] | tuple[str, str, Any]]:
        """Each piece, what ijson gets for it, and the value if that is only a stand-in."""
        for piece in pieces(file):
            if not isinstance(piece, Odd):
                yield piece, piece
                continue
            token, gap, following = piece
            if token in "[]{}:":
                yield token, token or " "
            else:
                stand_in = '""' if token[0] == '"' else "null " if token[0].isalpha() else "0 "
                yield token, stand_in, _decoded(token)
            if self._value_start is None:  # between rows, commas are put right
                yield gap, " " if token in "[{:" or following in "]}:" else ","
                continue
            self._value_start -= _OF_AN_ODD_TOKEN
            if "," in gap and following in ("]", "}"):
                raise _invalid(f"a comma before {following}")
            if gap:
                yield gap, gap


def _decoded(token: str) -> Any:
    try:
        return json_text.decode(token)
    except json.JSONDecodeError as error:
        raise _invalid(json_text.cause(error)) from None


def _invalid(cause: str) -> RowError:
    return RowError(f"not valid JSON ({cause.rstrip('.')}); correct it")
