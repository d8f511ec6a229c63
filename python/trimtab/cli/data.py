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

from rich.text import Text

from trimtab.cli.source_model import SourceModel
from trimtab.data.dataset import Dataset
from trimtab.data.preview import pieces
from trimtab.data.row_file import Tokens, read_lengths, read_rows
from trimtab.data.tokenizer import Tokenizer
from trimtab.host.terminal import notice, out, say
from trimtab.settings.config import SFTConfig

_ROWS_SHOWN = 3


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
                for row in _rows(dataset, split):
                    print(json.dumps({"input_ids": row.ids, "labels": row.labels, "split": split}))
            return

        for line in dataset.describe():
            say(line)
        with Path(dataset.path("train")).open("rb") as file:
            _print_lengths(Counter(read_lengths(file)))
        tokenizer = Tokenizer(model.tokenizer_folder, config)
        for number, row in enumerate(itertools.islice(_rows(dataset, "train"), _ROWS_SHOWN), 1):
            say(
                f"\nRow {number}: {len(row.ids):,} tokens, of which {row.supervised:,} «supervised»"
            )
            out.print(_highlighted(row, tokenizer))


def _rows(dataset: Dataset, split: str) -> Iterator[Tokens]:
    with Path(dataset.path(split)).open("rb") as file:
        yield from read_rows(file)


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


def _highlighted(row: Tokens, tokenizer: Tokenizer) -> Text:
    """The marks stay where colour does not, as in a pipe."""
    text = Text()
    for piece, marked in pieces(row, tokenizer):
        text.append(f"«{piece}»" if marked else piece, "green" if marked else "dim")
    return text
