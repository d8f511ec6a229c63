"""The file of tokenised rows that the engine reads; src/data/row_file.h has the format."""

import os
from array import array
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from trimtab.settings.config import SFTConfig

NO_LABEL = -100


class Tokens(NamedTuple):
    ids: list[int]
    labels: list[int]  # unshifted; the first is never predicted

    @property
    def supervised(self) -> int:
        predicted = self.labels[1:]
        return len(predicted) - predicted.count(NO_LABEL)


class Example(NamedTuple):
    """A row for any objective."""

    sequences: list[Tokens]
    mark: float | None


def write_row(file: BinaryIO, *sequences: Tokens, mark: float | None = None) -> None:
    for ids, labels in sequences:
        file.write(array("i", [len(ids), *ids, *labels]))
    if mark is not None:
        file.write(array("f", [mark]))


def read_rows(file: BinaryIO) -> Iterator[Tokens]:
    """Of a file for sft."""
    while header := file.read(4):
        length = array("i", header)[0]
        words = array("i", file.read(8 * length)).tolist()
        yield Tokens(words[:length], words[length:])


def read_lengths(file: BinaryIO, config: SFTConfig) -> Iterator[int]:
    """Of each row's longest sequence."""
    if config.objective != "sft":
        rows = read_examples(file, config)
        yield from (max(len(sequence.ids) for sequence in row.sequences) for row in rows)
    while header := file.read(4):
        length = array("i", header)[0]
        file.seek(8 * length, os.SEEK_CUR)
        yield length


def read_examples(file: BinaryIO, config: SFTConfig) -> Iterator[Example]:
    """Without KTO's KL sequences."""
    sequences = read_rows(file)
    for first in sequences:
        others = [next(sequences)] if config.objective in ("dpo", "reward") else []
        if config.estimates_kl:
            next(sequences)
        mark = None if config.objective == "sft" else array("f", file.read(4))[0]
        yield Example([first, *others], mark)
