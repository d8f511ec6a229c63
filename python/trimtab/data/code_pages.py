"""Names the Windows code page of text that is not Unicode, where that is beyond doubt.

charset-normalizer says which pages are plausible. It cannot tell the Latin ones apart: left to
itself, it takes most English and Spanish in Windows-1252 for another. Their alphabets can.
"""

import re

from charset_normalizer import from_bytes

_WESTERN = "cp1252"
_ALPHABETS = {  # what each language adds to a to z
    _WESTERN: "àâæçéèêëîïôœùûüÿ äöüß áéíóúüñ áàâãçéêíóôõúº àèéìòóù åæøé åäöé",
    "cp1250": "ąćęłńóśźż áčďéěíňóřšťúůýž áäčďéíĺľňóôŕšťúýž áéíóöőúüű ăâîşţ čćđšž",
    "cp1254": "âçğıİîöşûü",
    "cp1257": "ąčęėįšųūž āčēģīķļņšūž",
}
_OTHER_SCRIPTS = ["cp1251", "cp1253", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "cp950"]
_PUNCTUATION = "‘’“”„–—…«»•·\xa0\xad´€®©™°"  # noqa: RUF001
_IN_A_WORD = re.compile(rf"(?<=[a-z])[^\0-\x7f{_PUNCTUATION}]|[^\0-\x7f{_PUNCTUATION}¿¡](?=[a-z])")
# What the code pages of DOS and old Macs, other scripts and damaged UTF-8 look like in Western.
_GARBLED = re.compile(
    r"[a-z][À-ÞŠŽŒŸ]|[a-z][‚ƒ„“”†‡ˆ‰‹›˜§³¹º¼¾¿][a-z]|[ÃÂ](?!\w)|â€"  # noqa: RUF001
    rf"|[^\0-\x7f{_PUNCTUATION}]{{3}}|[À-Þ][^\0-\x7fÀ-Þ{_PUNCTUATION}](?![a-z])"
)
_SAMPLE = 2**18
_ENOUGH = 200  # bytes beyond ASCII, for the statistics of another script


def find(lines: list[bytes], least: int) -> str | None:
    """`lines` are those with bytes beyond ASCII. Fewer such bytes than `least` are damage."""
    data = b"\n".join(lines)
    unread = data.decode(errors="replace")
    damaged = unread.count("\ufffd")
    if damaged < least or _beyond_ascii(unread) >= 2 * damaged or any(map(_is_utf8, lines)):
        return None  # UTF-8 with some damage, or joined with something else
    data = data[: data.rfind(b"\n", 0, _SAMPLE) + 1 or _SAMPLE] if len(data) > _SAMPLE else data
    if _beyond_ascii(unread) == damaged and _is_western(data):
        return _WESTERN
    matches = from_bytes(data, cp_isolation=[*_OTHER_SCRIPTS, "koi8_r", *_ALPHABETS])
    best = matches.best()
    if best is None or best.encoding not in _OTHER_SCRIPTS or damaged < _ENOUGH:
        return None
    if re.search(rb"[\x80-\xff]{4}", data) is None:
        return None  # Latin letters, in a page of DOS or an old Mac
    close = [
        m for m in matches if m.chaos < best.chaos + 0.1 and m.coherence > best.coherence - 0.1
    ]
    return best.encoding if len(close) == 1 else None


def _beyond_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))


def _is_utf8(line: bytes) -> bool:
    return "\ufffd" not in line.decode(errors="replace")


def _is_western(data: bytes) -> bool:
    text = data.decode(_WESTERN, "replace")
    if "\ufffd" in text or 50 * len(_GARBLED.findall(text)) > _beyond_ascii(text):
        return False
    if _beyond_ascii(text) == 1 and not re.search(f"[à-ü£ß{_PUNCTUATION}](?<![©®])", text):
        return False  # one odd byte is more likely damage
    fits = {page: _fit(data.decode(page, "replace"), _ALPHABETS[page]) for page in _ALPHABETS}
    return max(fits.values()) < max(0.95, fits[_WESTERN] + 0.02)


def _fit(text: str, alphabets: str) -> float:
    """The largest share of its letters beyond ASCII that one language has."""
    letters = _IN_A_WORD.findall(text)
    shares = (
        sum(letter in known or letter.lower() in known for letter in letters) / len(letters)
        for known in alphabets.split()
    )
    return max(shares) if letters else 1
