"""Runs contenders in turn, round after round, and keeps each result as it comes."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from harness import markdown, spread

Figures = dict[str, float]
Contender = Callable[[], Figures]

SPEED, RATE, PEAK, LOSS = "tokens/s", "GFLOP/s", "peak MiB", "mean loss"
ESTIMATE = "estimated over measured time"
STEP_BEGUN, STEP_DONE = "seconds to the first step", "seconds to its end"
_FORMS = {ESTIMATE: "{:.0%}", LOSS: "{:.4f}", STEP_BEGUN: "{:.1f}", STEP_DONE: "{:.1f}"}


class Results:
    """With a `path`, they are read from that JSON Lines file and appended to it."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self.setup: dict[str, Any] | None = None
        self._figures: dict[str, dict[int, Figures]] = {}
        self._failed: set[tuple[str, int]] = set()
        if path and path.exists():
            for line in path.read_text().splitlines():
                self._take(json.loads(line))

    def _take(self, entry: dict[str, Any]) -> None:
        if "setup" in entry:
            self.setup = entry["setup"]
        elif "error" in entry:
            self._failed.add((entry["contender"], entry["round"]))
        else:
            self._figures.setdefault(entry["contender"], {})[entry["round"]] = entry["figures"]
            self._failed.discard((entry["contender"], entry["round"]))

    def add(self, **entry: Any) -> None:
        self._take(entry)
        if self._path:
            with self._path.open("a") as file:
                file.write(json.dumps(entry) + "\n")

    def rounds(self, contender: str) -> dict[int, Figures]:
        return self._figures.get(contender, {})

    def tried(self, contender: str) -> bool:
        return contender in self._figures or any(name == contender for name, _ in self._failed)

    def of(self, contender: str, figure: str) -> dict[int, float]:
        """By round."""
        rounds = self.rounds(contender).items()
        return {number: figures[figure] for number, figures in rounds if figure in figures}

    def median(self, contender: str, figure: str) -> float | None:
        values = self.of(contender, figure).values()
        return statistics.median(values) if values else None

    def cell(self, contender: str, figure: str) -> str:
        values = list(self.of(contender, figure).values())
        return spread(values, _FORMS.get(figure, "{:,.0f}")) if values else ""

    def failures(self) -> list[str]:
        return [f"{contender} failed in round {n}." for contender, n in sorted(self._failed)]

    def table(self, *figures: str) -> str:
        """A contender with none of the `figures` is left out."""
        rows = ([name, *(self.cell(name, figure) for figure in figures)] for name in self._figures)
        return markdown(["", *figures], [row for row in rows if any(row[1:])])


def take_turns(
    contenders: Mapping[str, Contender], rounds: int, results: Results, once: Collection[str] = ()
) -> None:
    """Runs what `results` lacks. A failure is recorded, and the others go on."""
    for number in range(1, rounds + 1):
        for name, contender in contenders.items():
            if number in results.rounds(name) or (number > 1 and name in once):
                continue
            started = time.monotonic()
            try:
                figures = contender()
            except Exception as error:
                results.add(contender=name, round=number, error=str(error))
                outcome = str(error)
            else:
                results.add(contender=name, round=number, figures=figures)
                outcome = ", ".join(f"{figure} {value:.5g}" for figure, value in figures.items())
            took = time.monotonic() - started
            print(f"round {number}, {took:.0f} s: {name}: {outcome}", file=sys.stderr, flush=True)
