"""Names the code page of text that is not Unicode, where chardet leaves no doubt."""

import re

import chardet

_WESTERN = "cp1252"
_PAGES = (
    *(_WESTERN, "cp1250", "cp1254", "cp1257", "mac-roman", "cp850"),
    *("cp1251", "koi8-r", "cp1253", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "big5hkscs"),
)
_CLOSE = 0.8  # of the best page's confidence
_USUAL = re.compile(rb"[\x80\x84\x85\x91-\x99\xa0\xa3\xab\xad\xb0\xb4\xb7\xbb\xdf-\xfc]")
_ENOUGH = 200  # bytes beyond ASCII, to tell any page but the commonest


def find(lines: list[bytes], least: int) -> str | None:
    """`lines` are those with bytes beyond ASCII. Fewer such bytes than `least` are damage."""
    data = b"\n".join(lines)
    text = data.decode(errors="replace")
    damaged, beyond_ascii = text.count("\ufffd"), len(text) - len(text.encode("ascii", "ignore"))
    if damaged < least or beyond_ascii >= 2 * damaged or any(map(_is_utf8, lines)):
        return None  # UTF-8 with some damage, or joined with something else
    if damaged == 1 and not _USUAL.search(data):
        return None  # alone, what is no Western letter or punctuation is more likely damage
    found = chardet.detect_all(
        data, ignore_threshold=True, include_encodings=_PAGES, compat_names=False
    )
    bar = _CLOSE * found[0]["confidence"]
    close = [page["encoding"] for page in found if page["confidence"] >= bar]
    if _WESTERN in close:
        return _WESTERN if damaged == beyond_ascii else None
    return close[0] if len(close) == 1 and damaged >= _ENOUGH else None


def _is_utf8(line: bytes) -> bool:
    return "\ufffd" not in line.decode(errors="replace")
