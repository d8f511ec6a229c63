"""Which rows each dataset gives to a mixture. Runs in a child process."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from trimtab.data import split_names
from trimtab.data.rows import Placed
from trimtab.data.sources import Source
from trimtab.errors import InputError, reason_of


class Share(NamedTuple):
    """Consecutive rows of a source that has no parts."""

    source: Source
    start: int
    stop: int | None

    def rows(self, known: Collection[str], notes: Counter[str]) -> Iterator[Placed]:
        rows = itertools.islice(self.source.rows(known, notes), self.start, self.stop)
        return self._selected(rows) if self.source.columns else rows

    def _selected(self, rows: Iterator[Placed]) -> Iterator[Placed]:
        """A null counts as absent, so a column is missing only if it is in no row."""
        wanted = {name.strip().lower() for name in self.source.columns}
        met: dict[str, None] = {}
        for place, row in rows:
            met |= dict.fromkeys(row)
            if wanted.isdisjoint(met):
                break
            yield place, {name: value for name, value in row.items() if name in wanted}
        if met and (missing := wanted.difference(met)):
            raise InputError(
                f"columns names {min(missing)}, but those of {self.source.label} are: "
                f"{', '.join(met)}; correct it in datasets"
            )

    def count(self, known: Collection[str]) -> int:
        return sum(1 for _ in self.rows(known, Counter()))


def shares(source: Source, known: Collection[str], most: int | None) -> list[Share]:
    """In their order. `most` bounds each split, before fractions are taken."""
    if not source.parts:
        start, stop = _bounds(source, known) if source.span else (0, None)
        if most is not None:
            stop = start + most if stop is None else min(stop, start + most)
        return [Share(source, start, stop)]
    parts = [shares(part, known, most) for part in source.parts]
    if source.parts[0].fraction is None:
        return [share for part in parts for share in part]

    fractions = [part.fraction or 0 for part in source.parts]
    weights = [fraction / sum(fractions) for fraction in fractions]
    counts = [[share.count(known) for share in part] for part in parts]
    for own, count, weight in zip(source.parts, counts, weights, strict=True):
        if weight and not sum(count):
            raise InputError(f"{own.label} has no rows")
    total = min(sum(n) / weight for n, weight in zip(counts, weights, strict=True) if weight)
    taken = []
    for part, sizes, weight in zip(parts, counts, weights, strict=True):
        left = round(weight * total)
        for share, size in zip(part, sizes, strict=True):
            taken.append(share._replace(stop=share.start + min(size, left)))
            left -= min(size, left)
    return taken


def _bounds(source: Source, known: Collection[str]) -> tuple[int, int]:
    rows = Share(source, 0, None).count(known)
    try:
        instruction = split_names.import_datasets().ReadInstruction.from_spec(f"all{source.span}")
        (found,) = instruction.to_absolute({"all": rows})
    except ValueError as error:
        raise InputError(f"{source.label} cannot be sliced so ({reason_of(error)})") from None
    if found.from_ >= found.to:
        raise InputError(f"{source.label} takes none of its {rows:,} rows; widen the slice")
    return found.from_, found.to
