"""A script's datasets, written out for the ranks."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from trimtab.api.config import Config
from trimtab.data.memory_rows import Rows, SpooledRows
from trimtab.errors import InputError

Formatter = Callable[[Any], str]


def spool(rows: Rows, label: str, config: Config, formatter: Formatter | None) -> SpooledRows:
    """A list of datasets gives the rows of one after the other."""
    if _is_dataset(rows):
        is_list = isinstance(rows, list | tuple) and rows and all(map(_has_rows, rows))
        parts: list[Any] = list(rows) if is_list else [rows]
        if config.max_samples is None and not all(isinstance(part, Sized) for part in parts):
            raise InputError(
                f"{label} has no length and may never end, but all rows are tokenized before the "
                "first step; set max_samples, or give a list"
            )
        rows = (row for part in parts for row in itertools.islice(part, config.max_samples))
        if formatter:
            rows = _formatted(rows, label, formatter, config.dataset_text_field)
    return SpooledRows.of(rows, label)


def prompt_rows(prompts: Any) -> tuple[list[Any], bool]:
    """With whether `prompts` is a single one."""

    def is_part(value: Any) -> bool:
        return isinstance(value, int) or (isinstance(value, dict) and "role" in value)

    def row_of(prompt: Any) -> Any:
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], int):
            return {"input_ids": prompt}
        return prompt if isinstance(prompt, Mapping) else {"prompt": prompt}

    many = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    is_one = isinstance(prompts, str | Mapping) or (bool(many) and is_part(many[0]))
    return list(map(row_of, [prompts] if is_one else many)), is_one


def _is_dataset(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, Mapping | str | bytes)


def _has_rows(value: Any) -> bool:
    """A list of tokens or of texts is a bad row, not a dataset."""
    is_plain = isinstance(value, list | tuple)
    return all(isinstance(row, Mapping) for row in value[:1]) if is_plain else _is_dataset(value)


def by_set(rows: Any) -> dict[str, Rows]:
    """The named sets of an eval_dataset that is a dict of them."""
    has_sets = isinstance(rows, Mapping) and all(map(_has_rows, rows.values()))
    return dict(rows) if has_sets else {}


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
