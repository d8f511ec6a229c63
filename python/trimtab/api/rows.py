"""A script's datasets, written out for the ranks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from trimtab.data.memory_rows import Rows, SpooledRows
from trimtab.errors import InputError
from trimtab.settings.config import SFTConfig

Formatter = Callable[[Any], str]


def spool(rows: Rows, label: str, config: SFTConfig, formatter: Formatter | None) -> SpooledRows:
    if isinstance(rows, Iterable) and not isinstance(rows, Mapping | str | bytes):
        if not isinstance(rows, Sized) and config.max_samples is None:
            raise InputError(
                f"{label} has no length and may never end, but all rows are tokenized before the "
                "first step; set max_samples, or give a list"
            )
        if formatter:
            rows = _formatted(rows, label, formatter, config.dataset_text_field)
    return SpooledRows.of(rows, label, config.max_samples)


def _formatted(rows: Rows, label: str, formatter: Formatter, column: str) -> Iterator[Any]:
    for number, row in enumerate(rows, 1):
        if isinstance(row, Mapping) and "input_ids" in row:
            raise InputError(
                f"{label}, row {number}: has input_ids, which leaves formatting_func nothing to "
                "do; drop one"
            )
        if not isinstance(text := formatter(row), str):
            raise InputError(
                f"{label}, row {number}: formatting_func gave a {type(text).__name__}; it is "
                "called with one row, and has to return that row's text"
            )
        yield {column: text}
