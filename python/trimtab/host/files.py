"""Reading users' text files however they were saved, and writing JSON."""

import codecs
import io
import json
import os
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trimtab.errors import InputError, writing

LARGEST_TEXT = 128 * 2**20  # bytes of a file that is read whole


def unicode_encoding(start: bytes) -> str:
    """UTF-8, or what the byte-order mark at a file's start names."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf_32"
    return "utf_16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf_8_sig"


def read_text(path: Path, limit: int = LARGEST_TEXT) -> str:
    """`limit` is in bytes."""
    try:
        status = path.stat()
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            raise InputError(f"{path} is a pipe or a device; save its text in a file")
        if status.st_size > limit:
            raise InputError(f"{path} is larger than the limit of {limit:,} bytes; check the name")
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), unicode_encoding(data)).read()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def unique_keys(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """A parser's hook that refuses a key given twice, since one value would be lost."""
    values: dict[Any, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"{key!r} is given twice; keep one")
        values[key] = value
    return values


def read_json_object(path: Path, limit: int = LARGEST_TEXT) -> dict[str, Any]:
    try:
        values = json.loads(read_text(path, limit), object_pairs_hook=unique_keys)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON: {_cause(error)}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold a JSON object, {{...}}")
    return values


def _cause(error: json.JSONDecodeError) -> str:
    """The parser says only what it expected."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :].strip()
    if not rest:
        return "the file is cut short" if before else "the file is empty"
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments; remove it"
    if before.endswith(",") and rest[0] in "]}":
        return f"remove the comma before {rest[0]}"
    # No more than a character is quoted, as the rest may be a secret.
    return f"{error.msg.removesuffix(' at')} at {rest[0]!a}, column {error.colno}"


def write_json(path: Path, values: dict[str, Any]) -> None:
    with writing(path):
        path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
    sync(path)


def sync(path: Path) -> None:
    """Returns once a file, or the names in a folder, are on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with writing(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def copy_matching(source: Path, patterns: Iterable[str], destination: Path) -> None:
    for path in (path for pattern in patterns for path in source.glob(pattern)):
        copied = destination / path.relative_to(source)
        copied.parent.mkdir(exist_ok=True)
        with writing(copied):
            shutil.copyfile(path, copied)
