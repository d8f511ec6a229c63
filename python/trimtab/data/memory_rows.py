"""Rows that a caller holds in memory, spooled to a JSON Lines file that has no name."""

import itertools
import json
import tempfile
from collections.abc import Iterable, Mapping
from typing import IO, Any, Self

from trimtab.data.rows import LONGEST_ROW, OPAQUE, TOO_DEEP, TOO_LONG, RowError, excerpt
from trimtab.errors import InputError, writing

Rows = Iterable[Mapping[str, Any]]


class SpooledRows:
    """Another process that inherits `file` can wrap it in turn. Messages call the rows `label`."""

    def __init__(self, file: IO[bytes], label: str) -> None:
        self.file = file
        self.label = label

    @classmethod
    def of(cls, rows: Rows, label: str, most: int | None = None) -> Self:
        """Takes a list of dicts, a datasets.Dataset or any other iterable, a row at a time."""
        if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable):
            raise InputError(
                f"{label} is a {type(rows).__name__}; give a list of dicts, or one split of a "
                "dataset, such as dataset['train']"
            )
        file = tempfile.TemporaryFile()  # noqa: SIM115
        name = f"the copy of {label} in {tempfile.gettempdir()}"
        for number, row in enumerate(itertools.islice(rows, most), 1):
            try:
                line = _line(row)
            except RowError as error:
                file.close()
                raise InputError(f"{label}, row {number}: {error}") from None
            with writing(name):
                file.write(line)
        with writing(name):
            file.flush()
        return cls(file, label)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.file.close()


def _line(row: Any) -> bytes:
    if not isinstance(row, Mapping):
        raise RowError(f"expected a dict of columns, not {excerpt(row)}")
    try:
        line = json.dumps(dict(row), default=_plain, ensure_ascii=False) + "\n"
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except (TypeError, ValueError) as error:
        raise RowError(f"cannot be written as JSON ({error})") from None
    if len(line) > LONGEST_ROW:
        raise RowError(f"{TOO_LONG}; split or remove it")
    return line.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


def _plain(value: Any) -> Any:
    """Arrays and tensors become lists. Anything else is refused if its column is used."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else {OPAQUE: type(value).__name__}
