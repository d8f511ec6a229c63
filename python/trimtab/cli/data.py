"""trimtab data"""

import bisect
import io
import itertools
import json
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from trimtab.cli.source_model import SourceModel
from trimtab.data.dataset import Dataset
from trimtab.data.drafts import common_prefix
from trimtab.data.preview import pieces
from trimtab.data.row_file import NO_LABEL, Example, Tokens, read_examples, read_lengths
from trimtab.data.tokenizer import Tokenizer
from trimtab.host.terminal import notice, out, say
from trimtab.settings.config import SFTConfig

_ROWS_SHOWN = 3
_LABELS = {None: "", 0.0: ", undesirable", 1.0: ", desirable"}


def run(config: SFTConfig, options: set[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale may lack the characters of a row
        sys.stdout.reconfigure(errors="backslashreplace")
    model = SourceModel(replace(config, tensor_parallel_size=1), frozen=True)  # rows need neither
    vocabulary = model.vocabulary
    with Dataset(config, model.tokenizer_folder, vocabulary, previewing=True) as dataset:
        if dataset.never_stops:
            notice(f"training refuses these rows: {dataset.never_stops}")
        if "json" in options:
            for line in dataset.describe():
                notice(" ".join(line.split()))
            for split in dataset.splits:
                for row in _rows(dataset, split, config):
                    print(json.dumps(_as_json(row, config.objective) | {"split": split}))
            return

        for line in dataset.describe():
            say(line)
        with Path(dataset.path("train")).open("rb") as file:
            _print_lengths(Counter(read_lengths(file, config)))
        tokenizer = Tokenizer(model.tokenizer_folder, config)
        rows = itertools.islice(_rows(dataset, "train", config), _ROWS_SHOWN)
        for number, row in enumerate(rows, 1):
            if len(row.sequences) == 2:
                _print_pair(number, row, tokenizer)
                continue
            (own,), label = row.sequences, _LABELS[row.mark]
            counts = f"{len(own.ids):,} tokens, of which {own.supervised:,} «supervised»"
            say(f"\nRow {number}{label}: {counts}")
            out.print(_highlighted(own, tokenizer))


def _rows(dataset: Dataset, split: str, config: SFTConfig) -> Iterator[Example]:
    with Path(dataset.path(split)).open("rb") as file:
        yield from read_examples(file, config)


def _as_json(row: Example, objective: str) -> dict[str, Any]:
    first, *others = ({"input_ids": ids, "labels": labels} for ids, labels in row.sequences)
    if not others:
        return first if row.mark is None else {**first, "label": bool(row.mark)}
    pair = {"chosen": first, "rejected": others[0]}
    return {**pair, "margin": row.mark} if objective == "reward" else pair


def _print_pair(number: int, row: Example, tokenizer: Tokenizer) -> None:
    """What both begin with, and under it the rest of each."""
    chosen, rejected = row.sequences
    unlabelled = len(list(itertools.takewhile(NO_LABEL.__eq__, chosen.labels)))
    shared = min(common_prefix(chosen.ids, rejected.ids), unlabelled)
    margin = f", and a margin of {row.mark:g}" if row.mark else ""
    say(f"\nPair {number}: {shared:,} tokens before its answers{margin}")
    out.print(_highlighted(Tokens(chosen.ids[:shared], chosen.labels[:shared]), tokenizer))
    table = Table(box=box.ASCII, expand=True)
    for name, own in (("chosen", chosen), ("rejected", rejected)):
        table.add_column(f"{name}, {len(own.ids) - shared:,} tokens", ratio=1, overflow="fold")
    table.add_row(*(_highlighted(own, tokenizer, shared) for own in row.sequences))
    out.print(table)


def _print_lengths(counts: Counter[int]) -> None:
    """`counts` has the rows of each length."""
    lengths, rows = sorted(counts), counts.total()
    up_to = list(itertools.accumulate(counts[length] for length in lengths))
    marks = {"shortest": 0, "median": 0.5, "90%": 0.9, "99%": 0.99, "longest": 1}
    parts = [
        f"{name} {lengths[bisect.bisect(up_to, round(mark * (rows - 1)))]:,}"
        for name, mark in marks.items()
    ]
    mean = sum(length * count for length, count in counts.items()) / rows
    say(f"Length {', '.join(parts)}; mean {mean:,.1f}")


def _highlighted(row: Tokens, tokenizer: Tokenizer, start: int = 0) -> Text:
    """The marks stay where colour does not, as in a pipe."""
    text = Text()
    for piece, marked in pieces(row, tokenizer, start):
        text.append(f"«{piece}»" if marked else piece, "green" if marked else "dim")
    return text
