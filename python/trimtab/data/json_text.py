"""Decodes JSON that is in memory whole."""

import json
from typing import Any

from trimtab.data import text_file
from trimtab.data.rows import TOO_DEEP, RowError
from trimtab.host.files import unique_keys

_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)


def decode(text: str) -> Any:
    """A JSONDecodeError is left to the caller, who knows the place and what to advise."""
    text_file.check_encoding(text)
    try:
        return _DECODER.decode(text)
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
