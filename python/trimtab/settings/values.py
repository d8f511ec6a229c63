"""Parsers of settings. Each takes a flag's text or a file's value, or raises ValueError."""

import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trimtab.errors import suggestion
from trimtab.host.files import unique_keys
from trimtab.safe_text import without_credentials

Parser = Callable[[Any], Any]

PROMPT_FORMATS = ("auto", "chat", "alpaca", "dolly")
TRACKERS = ("mlflow", "tensorboard", "trackio", "wandb")

LARGEST_TEMPLATE = 2**20
MOST_LEVELS = 32
TOO_DEEP = f"lists and objects are nested deeper than the limit of {MOST_LEVELS}"

_LARGEST = 2**31 - 1
_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_UNITS |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise ValueError("expected text")
    return str(value)


def identifier(value: Any) -> str:
    """Text that names something, and is recorded with the run."""
    if without_credentials(word := text(value)) != word:
        raise ValueError(
            "it holds a password or a token, which would be saved with the run; name a local "
            "copy, or for the hub set HF_TOKEN"
        )
    return word


def location(value: Any) -> str:
    """A file, a folder or a hub name."""
    path = os.fsencode(text(value))
    if b"\0" in path or len(path) > 4000 or any(len(part) > 255 for part in path.split(b"/")):
        raise ValueError("no file can have such a name")
    word = identifier(value)
    return str(Path(word).expanduser()) if word.startswith("~/") else word


def location_or_object(value: Any) -> str | dict[str, Any]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = json.loads(value, object_pairs_hook=unique_keys)
        except RecursionError:
            raise ValueError(TOO_DEEP) from None
    if isinstance(value, str):
        return location(value)
    if not isinstance(value, dict):
        raise ValueError("expected the name of a JSON file, or its content")
    if is_too_deep(value):
        raise ValueError(TOO_DEEP)
    return value


def keywords(value: Any) -> dict[str, Any]:
    found = location_or_object(value) if isinstance(value, str | dict) else None
    if not isinstance(found, dict):
        raise ValueError('expected an object, such as {"name": 1}')
    return found


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MOST_LEVELS + 1):
        level = [
            item
            for each in level
            if isinstance(each, dict | list | tuple)
            for item in (each.values() if isinstance(each, dict) else each)
        ]
    return bool(level)


def boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "1", "false", "no", "0"):
        raise ValueError("expected true or false")
    return word in ("true", "yes", "1")


def location_or_boolean(value: Any) -> bool | str:
    word = str(value).strip().lower()
    return boolean(word) if word in ("true", "yes", "false", "no") else location(value)


def number(
    least: float = 0, below: float = _LARGEST, *, positive: bool = False
) -> Callable[[Any], float]:
    lower = f"above {least}" if positive else f"of at least {least}"
    expected = f"expected a number {lower} and below {below:,}"

    def parse(value: Any) -> float:
        try:
            parsed = float(str(value))
        except ValueError:
            parsed = math.nan
        if not least <= parsed < below or (positive and parsed == least):
            raise ValueError(expected)
        return int(parsed) if parsed.is_integer() else parsed

    return parse


def share(value: Any) -> float:
    if (parsed := number(positive=True)(value)) > 1:
        raise ValueError("expected a number above 0 and up to 1")
    return parsed


def integer(least: int = 1, most: int = _LARGEST) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        try:
            parsed = number(least, most + 1)(value)
        except ValueError:
            parsed = math.nan
        if not isinstance(parsed, int):
            raise ValueError(f"expected a whole number from {least} to {most:,}")
        return parsed

    return parse


def count_or_fraction(*, zero: bool = False) -> Callable[[Any], float]:
    def parse(value: Any) -> float:
        parsed = number(positive=not zero)(value)
        if parsed > 1 and not isinstance(parsed, int):
            raise ValueError("expected a whole number, or a fraction below 1")
        return parsed

    return parse


def choice(*options: str, **spellings: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        word = "no" if value is False else str(value).strip().lower()  # YAML reads `no` as false
        word = spellings.get(word, word)
        if word not in options:
            advice = suggestion(word, options, "")
            raise ValueError(f"expected one of {', '.join(options)}" + (advice and f"; {advice}"))
        return word

    return parse


def size(value: Any) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]*)", str(value).strip().lower())
    if not match or match[2] not in _UNITS or float(match[1]) * _UNITS[match[2]] < 10**3:
        raise ValueError("expected a size with its unit, such as 800MiB or 24GB")
    return int(min(float(match[1]) * _UNITS[match[2]], 2**62))


def offloading(value: Any) -> bool | str:
    """True is the host's memory."""
    word = str(value).strip().lower()
    try:
        return word if word == "nvme" else boolean({"cpu": True, "none": False}.get(word, word))
    except ValueError:
        raise ValueError("expected true, false or nvme") from None


def checkpointing(value: Any) -> bool | int | str:
    word = str(value).strip().lower()
    if word == "auto":
        return word
    try:
        return integer(0)(word) if word.isdigit() else boolean(word)
    except ValueError:
        raise ValueError("expected true, false, auto or a number of layers") from None


def modules(value: Any) -> list[str] | str:
    """Names, or as one string "all-linear" or a regular expression."""
    words = [text(word) for word in (value if isinstance(value, list) else [value])]
    if len(words) == 1 and not re.fullmatch(r"[\w., ]+", words[0]):
        return words[0]
    names = [name for word in words for name in word.replace(",", " ").split()]
    if words and not names:
        raise ValueError("expected at least one module name")
    return names


def module_names(value: Any) -> list[str]:
    names = modules(value)
    if isinstance(names, str):
        raise ValueError("expected names of modules, not a pattern")
    return names


def words(value: Any) -> list[str]:
    given = [text(word) for word in (value if isinstance(value, list) else [value])]
    if not (found := " ".join(given).lower().replace(",", " ").split()):
        raise ValueError("expected at least one")
    return found


def numbers(value: Any) -> list[float]:
    given = value if isinstance(value, list) else [value]
    return [number(-_LARGEST)(word) for word in words([str(item) for item in given])]


def renaming(value: Any) -> dict[str, str]:
    """A mapping, or `old=new` words."""
    if isinstance(value, dict):
        return {text(old): text(new) for old, new in value.items()}
    words = value if isinstance(value, list) else [value]
    pairs = [pair.split("=") for word in words for pair in text(word).split(",")]
    if any(len(pair) != 2 or not all(pair) for pair in pairs):
        raise ValueError("expected pairs such as question=prompt answer=completion")
    return dict(pairs)


def tokens(value: Any) -> list[str]:
    """Each is taken whole, with its spaces, commas and line breaks."""
    words = [exact_text(word) for word in (value if isinstance(value, list) else [value])]
    if len(set(words)) < len(words):
        raise ValueError("a token is given twice; keep one")
    return words


def exact_text(value: Any) -> str:
    """Text that is looked for in rows."""
    if not isinstance(value, str) or not value or re.search("[\ud800-\udfff]", value):
        raise ValueError('expected text; in a YAML file, put it in "quotes"')
    return value


def template(value: Any) -> str:
    if not re.search(r"\{[{%]", source := exact_text(value)):
        raise ValueError("expected Jinja text; chat_template_path takes a file or a tokenizer")
    if len(source.encode()) > LARGEST_TEMPLATE:
        raise ValueError(f"it is larger than the limit of {LARGEST_TEMPLATE:,} bytes")
    return source


def prompt_format(value: Any) -> str:
    """One of PROMPT_FORMATS, or a file."""
    word = location(value)
    if word.strip().lower() in PROMPT_FORMATS or not (
        set(word) & set("./") or Path(word).is_file()
    ):
        return choice(*PROMPT_FORMATS)(word)
    return word


def trackers(value: Any) -> list[str] | str:
    """Some of TRACKERS, or as one string "none" or "all"."""
    words = [text(word) for word in (value if isinstance(value, list) else [value])]
    parse = choice("none", "all", *TRACKERS)
    names = sorted({parse(name) for word in words for name in word.replace(",", " ").split()})
    if not {"none", "all"} & set(names):
        return names or "none"
    if len(names) > 1:
        raise ValueError("none and all stand alone")
    return names[0]


LIST_PARSERS = (modules, module_names, renaming, tokens, trackers, words, numbers)
