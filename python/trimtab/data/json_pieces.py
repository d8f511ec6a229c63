"""Cuts JSON text into what ijson reads rightly, and the odd tokens between.

ijson refuses NaN, which Python writes, and any slip with a comma between rows. It turns half a
surrogate pair into other text without a word, and cannot hold a long number.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from trimtab.data.rows import LONGEST_ROW, TOO_LONG, RowError

_CHUNK = 2**16
_GAP = r"\s,\ufeff"
_ESCAPE = r'\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F]'
_TEXT = rf'"(?:[^"\\\0\ud800-\udfff]++|{_ESCAPE})*+"'
_NUMBER = r"-?[0-9]{1,18}(?:\.[0-9]++)?(?:[eE][-+]?[0-9]{1,2})?"
_VALUE_END = rf"(?:{_TEXT}|[\]}}]|{_NUMBER}|true|false|null)[ \t\n]*+"
_SEPARATOR = rf"(?:,[ \t\n]*+(?=[^\]}}{_GAP}])|(?=[\]}}:]))"
_PLAIN = re.compile(rf"(?:(?:{_VALUE_END}{_SEPARATOR}|[\[{{:][ \t\n]*+(?=[^{_GAP}]))){{0,4096}}+")
# An event's place is that of its piece, so a line ends one, and so does the key of a container.
_PLACED = re.compile(r'(?:"(?:[^"\\]++|\\.)*+"|[^\n:"]++|:(?!\s*+[\[{]))*+:?\s*+')
_ODD = re.compile(rf'("(?:[^"\\\n]++|\\.?)*+"?|[^][{{}}":{_GAP}]++|[][{{}}:]?)([{_GAP}]*+)')


class Odd(NamedTuple):
    token: str
    gap: str  # the commas and spaces after it
    following: str  # the next character, or nothing at the end


def pieces(file: TextIO) -> Iterator[str | Odd]:
    text, position, ended = "", 0, False
    while not ended or position < len(text):
        plain = _PLAIN.match(text, position)
        assert plain
        yield from filter(None, _PLACED.findall(text, position, plain.end()))
        odd = _ODD.match(text, position := plain.end())
        assert odd
        if odd.end() < len(text) or ended:
            position = odd.end()
            yield Odd(odd[1], odd[2], text[position : position + 1])
        elif (held := len(text) - position) > LONGEST_ROW:
            raise RowError(f"{TOO_LONG}; split or remove it")
        else:
            more = file.read(max(min(held, LONGEST_ROW - held), _CHUNK))
            text, position, ended = text[position:] + more, 0, not more
