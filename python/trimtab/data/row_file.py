"""The file of tokenised rows that the engine reads; src/data/row_file.h has the format."""

import os
from array import array
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

NO_LABEL = -100


class Tokens(NamedTuple):
    ids: list[int]
    labels: list[int]  # unshifted; the first is never predicted

    @property
    def supervised(self) -> int:
        predicted = self.labels[1:]
        return len(predicted) - predicted.count(NO_LABEL)


def write_row(file: BinaryIO, row: Tokens) -> None:
    file.write(array("i", [len(row.ids), *row.ids, *row.labels]))


def read_lengths(file: BinaryIO) -> Iterator[int]:
    while header := file.read(4):
        length = array("i", header)[0]
        file.seek(8 * length, os.SEEK_CUR)
        yield length


def read_rows(file: BinaryIO) -> Iterator[Tokens]:
    while header := file.read(4):
        length = array("i", header)[0]
        words = array("i", file.read(8 * length)).tolist()
        yield Tokens(words[:length], words[length:])
