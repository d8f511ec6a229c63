"""What a row says besides its text: its weight, and the fields that drop_fields leaves out."""

import re
from collections.abc import Iterable
from typing import Any

from trimtab.data.rows import OPAQUE, Row, RowError, excerpt, is_whole, unpacked

WEIGHTS = ("weight", "loss", "loss_weight")

# What logs and exports record about a message. It says nothing to a model, or about the loss.
_METADATA = re.compile(
    r"(\w+_)?(id|uuid|identifier|index|timestamp|time|date|at|count|meta|metadata|lang|language)"
    r"|created|model|model_name|finish_reason|stop_reason|usage|\w*logprobs|cache_control|status"
    r"|country|state|hashed_ip|header|toxic|redacted"
)


def is_metadata(field: str) -> bool:
    return bool(_METADATA.fullmatch(field))


def way_out(name: str) -> str:
    return f"leave it out on purpose with --drop_fields {name[:40]}"


class DropFields:
    def __init__(self, names: Iterable[str] | None) -> None:
        self.names = [name.strip().lower() for name in names or ()]
        self.met: set[str] = set()  # until whoever counts them clears it

    def drops(self, name: str) -> bool:
        if found := name.lower() in self.names:
            self.met.add(name.lower())
        return found

    def kept(self, fields: Row) -> Row:
        return {k: v for k, v in fields.items() if not self.drops(k)} if self.names else fields


def is_empty(value: Any) -> bool:
    """A table has no other way to say that a cell is absent."""
    return value.strip() in ("", "[]", "{}") if isinstance(value, str) else value in (None, [], {})


def is_learned(fields: Row, owner: str) -> bool:
    learned = True
    for name in WEIGHTS:
        if name in fields and not is_empty(value := fields[name]):
            if (weight := as_number(value)) not in (0, 1):
                raise RowError(
                    f'the "{name}" of {owner} is {excerpt(value)}, but a token is supervised '
                    f"or not; write 1 or 0, or {way_out(name)}"
                )
            learned &= weight == 1
    return learned


def as_number(value: Any) -> float | None:
    """In a table, it comes as text."""
    word = str(value).strip().lower()
    try:
        return float({"true": "1", "false": "0"}.get(word, word))
    except ValueError:
        return None


def structured(value: Any, keep_nulls: bool = False) -> Any:
    """Lists and objects, the same whether or not they were stored in Arrow.

    Arrow pads an object with nulls for the keys of others, and writes 1 as 1.0 beside a fraction.
    It leaves JSON in a string alone, so that is taken as it is.
    """
    return unpacked(value) if isinstance(value, str) else _unpadded(value, keep_nulls)


def _unpadded(value: Any, keep_nulls: bool) -> Any:
    if isinstance(value, dict):
        if OPAQUE in value:
            raise RowError(f"a {value[OPAQUE]} is no text, number, list or dict; convert it to one")
        return {
            key: _unpadded(item, keep_nulls)
            for key, item in value.items()
            if keep_nulls or item is not None
        }
    if isinstance(value, list | tuple):
        return [_unpadded(item, keep_nulls) for item in value]
    return int(value) if is_whole(value) else value


class Renaming:
    """Of dataset_columns."""

    def __init__(self, columns: dict[str, str] | None) -> None:
        pairs = (columns or {}).items()
        self.names = {old.strip().lower(): new.strip().lower() for old, new in pairs}

    def of(self, row: Row) -> Row:
        if not self.names:
            return row
        kept = {name: value for name, value in row.items() if name not in self.names}
        return kept | {new: row[old] for old, new in self.names.items() if old in row}
