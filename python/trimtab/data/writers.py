"""Cuts tokenised rows to max_length, counts them, and writes them as their objective needs."""

import pickle
import tempfile
from array import array
from collections.abc import Sequence
from typing import BinaryIO

from trimtab.data.drafts import Draft
from trimtab.data.row_file import NO_LABEL, Tokens, write_row
from trimtab.data.stops import Stops
from trimtab.data.summary import Summary
from trimtab.settings.config import SFTConfig

Drafts = Sequence[Draft | None]

EQUAL, MADE_EQUAL = "with equal answers", "with answers that max_length makes equal"
_UNPAIRED_AT_ONCE = 1000  # by TRL, which puts their chosen answers before their rejected ones


def _start(row: Tokens) -> int:
    """Of the answer."""
    return next((i for i, label in enumerate(row.labels) if label != NO_LABEL), len(row.ids))


def _answering_from(start: int, row: Tokens) -> Tokens:
    own = _start(row)
    if own == len(row.ids):  # it has no answer
        return row
    return Tokens(row.ids, row.labels[:start] + row.ids[start:own] + row.labels[own:])


class Writer:
    """Of rows for sft."""

    def __init__(self, config: SFTConfig, file: BinaryIO, stops: Stops | None) -> None:
        self._config = config
        self._limit = config.max_length
        self._file = file
        self._stops = stops
        self.summary = Summary()

    def add(self, rows: Sequence[Tokens], drafts: Drafts, mark: float) -> None:
        if kept := self._kept(rows):
            write_row(self._file, *kept)
            self._note_stop(rows[0], drafts[0])

    def finish(self) -> None:
        """Writes what it has held back."""

    def _cut(self, row: Tokens) -> Tokens:
        return Tokens(row.ids[: self._limit], row.labels[: self._limit])

    def _kept(self, rows: Sequence[Tokens]) -> list[Tokens]:
        """Counts the sequences of a row. There are none if it is dropped."""
        summary, limit = self.summary, self._limit
        overlong = limit is not None and any(len(row.ids) > limit for row in rows)
        kept = list(map(self._cut, rows) if overlong else rows)
        if overlong and self._config.overlong == "drop":
            summary.dropped[f"longer than max_length {limit}"] += 1
        elif not all(supervised := [row.supervised for row in kept]):
            what = "no supervised token" if self._config.objective == "sft" else "no answer"
            summary.dropped[f"with {what}{f' within max_length {limit}' * overlong}"] += 1
        else:
            summary.rows += 1
            summary.tokens += sum(len(row.ids) for row in kept)
            summary.supervised += sum(supervised)
            summary.truncated += overlong
            return kept
        return []

    def _note_stop(self, row: Tokens, draft: Draft | None) -> None:
        if self._stops:
            self._stops.add(row, draft)


class PairWriter(Writer):
    def add(self, rows: Sequence[Tokens], drafts: Drafts, mark: float) -> None:
        # The prompt ends where its tokens stop agreeing with either sequence's.
        start = min(map(_start, rows))
        rows = [_answering_from(start, row) for row in rows]
        if self._write(self._kept(rows), rows, mark):
            self._note_stop(rows[0], drafts[0])

    def _write(self, kept: Sequence[Tokens], whole: Sequence[Tokens], mark: float) -> bool:
        """As in TRL, a pair stays though it teaches nothing."""
        if kept:
            if kept[0].ids == kept[1].ids:
                self.summary.notes[EQUAL if whole[0].ids == whole[1].ids else MADE_EQUAL] += 1
            write_row(self._file, *kept, mark=mark)
        return bool(kept)


class ScoredWriter(PairWriter):
    """Transformers scores the last token that is not padding, so a sequence ends there."""

    def __init__(self, config: SFTConfig, file: BinaryIO, padding: int | None) -> None:
        super().__init__(config, file, None)
        self._padding = padding

    def add(self, rows: Sequence[Tokens], drafts: Drafts, mark: float) -> None:
        before = self.summary.supervised
        kept = self._kept([Tokens(row.ids, row.ids) for row in rows])
        self.summary.supervised = before + len(kept)
        self._write([self._scored(row.ids) for row in kept], rows, mark)

    def _scored(self, ids: list[int]) -> Tokens:
        end = len(ids)
        while end > 1 and ids[end - 1] == self._padding:
            end -= 1
        return Tokens(ids[:end], [NO_LABEL] * end)


class LabelledWriter(Writer):
    """KTO's rows wait in a file, to be ordered and given their KL sequences as TRL does."""

    def __init__(
        self, config: SFTConfig, file: BinaryIO, stops: Stops | None, shuffles: bool
    ) -> None:
        super().__init__(config, file, stops)
        self._shuffles = shuffles
        self._waiting = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets, self._places = array("q"), array("q")
        self._met = 0

    def add(self, rows: Sequence[Tokens], drafts: Drafts, mark: float) -> None:
        block, within = divmod(self._met, _UNPAIRED_AT_ONCE)
        self._met += 1
        for side, (row, draft) in enumerate(zip(rows, drafts, strict=True)):
            if not self._kept([row]):
                continue
            desirable = side == 0 if len(rows) == 2 else bool(mark)
            self.summary.notes["desirable" if desirable else "undesirable"] += 1
            if desirable:
                self._note_stop(row, draft)
            self._offsets.append(self._waiting.tell())
            self._places.append((2 * block + side) * _UNPAIRED_AT_ONCE + within)
            pickle.dump((row, desirable), self._waiting)

    def finish(self) -> None:
        import numpy as np

        offsets = np.array(self._offsets)[np.argsort(self._places)]
        if self._shuffles:
            offsets = offsets[np.random.default_rng(self._config.seed).permutation(len(offsets))]
        size = self._config.batch_rows  # None without a KL term
        with self._waiting:
            for first in range(0, len(offsets), size or 1):
                batch = [self._read(offset) for offset in offsets[first : first + (size or 1)]]
                for index, (row, desirable) in enumerate(batch):
                    others = [self._mismatched(row, batch[index - 1][0])] if size else []
                    write_row(self._file, self._cut(row), *others, mark=desirable)

    def _read(self, offset: int) -> tuple[Tokens, bool]:
        self._waiting.seek(offset)
        row, desirable = pickle.load(self._waiting)
        return row, desirable

    def _mismatched(self, row: Tokens, other: Tokens) -> Tokens:
        asked, answered = _start(row), _start(other)
        return self._cut(
            Tokens(*(a[:asked] + b[answered:] for a, b in zip(row, other, strict=True)))
        )
