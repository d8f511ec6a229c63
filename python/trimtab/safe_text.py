"""Users' text as it may be shown or recorded: nothing in it is invisible, and nothing is secret."""

import re
from typing import Any

HIDDEN = "***"

# Controls but tab and newline, surrogates, line separators, and what Unicode says to draw as
# nothing (Default_Ignorable_Code_Point and the format characters that have no glyph).
_INVISIBLE = (
    "\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f"
    "\u200b-\u200f\u2028-\u202e\u2060-\u206f\u3164\ud800-\udfff\ufe00-\ufe0f\ufeff\uffa0"
    "\ufff0-\ufffb\U00013430-\U0001343f\U0001bca0-\U0001bca3\U0001d173-\U0001d17a"
    "\U000e0000-\U000e0fff"
)
_SHAPED = f"[^\x00-\u05ff{_INVISIBLE}]"  # the scripts from Arabic on, symbols and emoji
_UNSPACED = "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17b3\u17b6-\u17ff]"  # Thai, Lao, Burmese, Khmer
_SELECTOR = "[\u180b-\u180f\ufe00-\ufe0f\U000e0100-\U000e01ef]"
_JOINER = "[\u200c\u200d](?![0-9A-Za-z])"
_FLAGS = (
    "".join(chr(0xE0000 + ord(letter)) for letter in f"gb{country}\x7f")
    for country in ("eng", "sct", "wls")
)
# Where one of them is part of the spelling of a word or an emoji.
_SPELLING = (
    f"(?<=\U0001f3f4)(?:{'|'.join(_FLAGS)})",
    f"(?<={_SHAPED})(?:{_SELECTOR}(?:{_JOINER})?|{_JOINER})",
    "(?<=[\xa9\xae])\ufe0f|(?<=[0-9#*])\ufe0f(?=\u20e3)",
    f"(?<={_UNSPACED})\u200b(?={_UNSPACED})",
)
_ESCAPED = re.compile(f"(?=[{_INVISIBLE}])(?:({'|'.join(_SPELLING)})|.)")

_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|signature|apikey"
    r"|(^|_)(key|auth|pwd|sig|token)$"
)
_OF_A_VOCABULARY = re.compile(r"(^|_)(bos|eos|pad|unk|sep|cls|mask)_token$")
_QUERY_PAIR = re.compile(r"""(?<=[?&])([\w.-]{1,64})=[^\s&"']+""")
_URL = re.compile(r"://\S+")
_HUB_TOKEN = re.compile(r"(?<![A-Za-z0-9])hf_[A-Za-z0-9]{30,}")
_PAIR = re.compile(r"""([\w.-]{1,64})["']?\s{0,8}[:=]""")


def plain(text: str) -> str:
    """Spells out what could drive a terminal, or hide or reorder text."""
    return _ESCAPED.sub(lambda match: match[1] or ascii(match[0])[1:-1], text)


def names_a_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _OF_A_VOCABULARY.search(words)


def without_credentials(text: str) -> str:
    """Those of URLs, and the hub's tokens."""

    def of_pair(pair: re.Match[str]) -> str:
        return f"{pair[1]}={HIDDEN}" if names_a_secret(pair[1]) else pair[0]

    def of_url(url: re.Match[str]) -> str:
        return _QUERY_PAIR.sub(of_pair, "://".join(map(_without_user, url[0].split("://"))))

    return _HUB_TOKEN.sub(HIDDEN, _URL.sub(of_url, text))


def _without_user(address: str) -> str:
    """A password may hold a slash or an @, and a path an @."""
    user, at, rest = address.rpartition("@")
    first, slash, _ = user.partition("/")
    if "@" in first and ":" not in first:
        return f"{HIDDEN}@{address[first.rindex('@') + 1 :]}"
    return f"{HIDDEN}@{rest}" if at and (":" in first or not slash) else address


def up_to_a_secret(text: str) -> str:
    """Of text that could not be understood, and may hold such as `api_key: 123`."""
    for pair in _PAIR.finditer(text):
        if names_a_secret(pair[1]):
            return without_credentials(text[: pair.end()] + HIDDEN)
    return without_credentials(text)


def for_display(text: str) -> str:
    return plain(without_credentials(text))


def redacted(value: Any) -> Any:
    """Parsed JSON, without the values whose keys call them secret, and without credentials."""
    if isinstance(value, dict):
        return {
            without_credentials(key): HIDDEN if item and names_a_secret(key) else redacted(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [redacted(item) for item in value]
    return without_credentials(value) if isinstance(value, str) else value
