"""Tokenises a job's files into row files, and counts what happened to each row."""

import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from trimtab.data import jsonl
from trimtab.data.forms import Form, Forms, Row
from trimtab.data.jsonl import RowError
from trimtab.data.row_file import NO_LABEL, Tokens, write_row
from trimtab.data.tokenizer import Tokenizer
from trimtab.errors import InputError
from trimtab.settings.config import SFTConfig


@dataclass
class Summary:
    """What became of the rows of one split."""

    form: str = ""
    unused_columns: list[str] = field(default_factory=list)
    rows: int = 0
    tokens: int = 0
    supervised: int = 0
    longest: int = 0
    truncated: int = 0
    dropped: dict[str, int] = field(default_factory=dict)  # by reason


class _Split:
    def __init__(self, config: SFTConfig, file: BinaryIO) -> None:
        self._config = config
        self._file = file
        self.summary = Summary(dropped=Counter())

    def add(self, row: Tokens) -> None:
        summary, limit = self.summary, self._config.max_length
        overlong = limit is not None and len(row.ids) > limit
        kept = Tokens(row.ids[:limit], row.labels[:limit])
        if overlong and self._config.overlong == "drop":
            summary.dropped[f"longer than max_length {limit}"] += 1
        elif (supervised := kept.supervised) == 0:
            where = f" within max_length {limit}" if overlong else ""
            summary.dropped[f"with no supervised token{where}"] += 1
        else:
            write_row(self._file, kept)
            summary.rows += 1
            summary.tokens += len(kept.ids)
            summary.supervised += supervised
            summary.longest = max(summary.longest, len(kept.ids))
            summary.truncated += overlong


class _Preparer:
    def __init__(self, config: SFTConfig, folder: Path, vocabulary: int) -> None:
        self._config = config
        self._vocabulary = vocabulary
        self._renamed = {
            old.lower(): new.lower() for old, new in (config.dataset_columns or {}).items()
        }
        self.tokenizer = Tokenizer(folder, config)
        self._forms = Forms(config, self.tokenizer)

    def held_out(self, path: Path) -> set[int]:
        """The line numbers of the rows that test_size takes."""
        size = self._config.test_size
        if size is None:
            return set()
        numbers = [
            number for number, _ in itertools.islice(jsonl.lines(path), self._config.max_samples)
        ]
        count = math.ceil(size * len(numbers)) if size < 1 else int(size)
        if count >= len(numbers):
            raise InputError(
                f"test_size takes {count} rows, but {path} gives only {len(numbers)}; lower it"
            )
        return set(random.Random(self._config.seed).sample(numbers, count))

    def read(self, path: Path, split: _Split, held_split: _Split, held_out: set[int]) -> None:
        form: Form | None = None
        columns: dict[str, None] = {}
        for number, line in itertools.islice(jsonl.lines(path), self._config.max_samples):
            try:
                original = jsonl.parse_row(line)
                row = self._rename(original)
                form = form or self._forms.choose(row)
                tokens = form.encode(row)
                self._check_vocabulary(tokens)
            except RowError as error:
                raise InputError(f"{path}, line {number}: {error}") from None
            columns |= dict.fromkeys(original)
            (held_split if number in held_out else split).add(tokens)
        if form is None:
            raise InputError(f"{path} has no rows")
        if missing := [old for old in self._renamed if old not in columns]:
            raise InputError(f"dataset_columns renames {missing[0]}, but {path} has no such column")
        split.summary.form = form.description
        split.summary.unused_columns = [
            name for name in columns if self._renamed.get(name, name) not in form.columns
        ]

    def _rename(self, row: Row) -> Row:
        kept = {name: value for name, value in row.items() if name not in self._renamed}
        return kept | {new: row[old] for old, new in self._renamed.items() if old in row}

    def _check_vocabulary(self, tokens: Tokens) -> None:
        for token in itertools.chain(
            tokens.ids, (label for label in tokens.labels if label != NO_LABEL)
        ):
            if not 0 <= token < self._vocabulary:
                raise RowError(
                    f"token id {token} is outside the model's vocabulary, 0 to "
                    f"{self._vocabulary - 1}; use the tokenizer that belongs to this model"
                )


def prepare(
    settings: dict[str, Any], folder: str, vocabulary: int, outputs: list[str]
) -> dict[str, Any]:
    """Writes the training and evaluation rows to the two `outputs`. Runs in a child process."""
    config = SFTConfig(**settings)
    assert config.dataset_name is not None
    preparer = _Preparer(config, Path(folder), vocabulary)
    path = Path(config.dataset_name)
    with Path(outputs[0]).open("wb") as train_file, Path(outputs[1]).open("wb") as eval_file:
        splits = {"train": _Split(config, train_file), "eval": _Split(config, eval_file)}
        preparer.read(path, splits["train"], splits["eval"], preparer.held_out(path))
        if config.eval_dataset_name is not None:
            preparer.read(Path(config.eval_dataset_name), splits["eval"], splits["eval"], set())
        elif config.test_size is None:
            del splits["eval"]

    for name, split in splits.items():
        if split.summary.rows == 0:
            source = (
                config.eval_dataset_name if name == "eval" and config.eval_dataset_name else path
            )
            reasons = ", ".join(f"{count} {why}" for why, count in split.summary.dropped.items())
            advice = "raise max_length" if "max_length" in reasons else "check its labels"
            raise InputError(
                f"{source} leaves no supervised token to {name} on "
                f"(dropped rows: {reasons}); {advice}"
            )
    overridden = config.eos_token is not None or config.chat_template_path is not None
    return {
        "splits": {name: vars(split.summary) for name, split in splits.items()},
        "eos_token_id": preparer.tokenizer.backend.eos_token_id if overridden else None,
    }
