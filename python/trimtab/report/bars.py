"""Rows of stacked bars: for phases, ranks, budgets and the estimated time."""

from dataclasses import dataclass

from trimtab.host.terminal import size_text
from trimtab.report.axes import Axis, bytes_axis
from trimtab.report.records import PHASES, MeasuredRank, PlanRecord
from trimtab.report.terms import PURPOSES

_MOST_ROWS = 8


@dataclass(frozen=True)
class Bar:
    label: str
    parts: dict[str, int]
    measured: tuple[int, int] | None = None  # the least and the most among its ranks

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    @property
    def measured_text(self) -> str:
        return " to ".join(dict.fromkeys(map(size_text, self.measured or ())))


@dataclass(frozen=True)
class Bars:
    rows: list[Bar]
    axis: Axis

    @property
    def parts(self) -> list[str]:
        """Those that some row has."""
        names = {name: None for row in self.rows for name in row.parts}
        return [name for name in names if any(row.parts.get(name) for row in self.rows)]


def _bars(title: str, rows: list[Bar]) -> Bars:
    sizes = [size for row in rows for size in (row.total, *(row.measured or ()))]
    return Bars(rows, bytes_axis(title, max(sizes, default=0)))


def phases(plan: PlanRecord) -> Bars:
    rank, rows = plan.ranks[0], []
    for phase in [*PHASES[:-1], *["generate"] * ("generate" in rank.phases), PHASES[-1]]:
        peak = rank.phases[phase]
        parts = {name: rank.purposes.get(phase, {}).get(name, 0) for name in PURPOSES}
        rows.append(Bar(phase, parts | {"gaps and library": max(0, peak - sum(parts.values()))}))
    return _bars("device arena", rows)


def ranks(plan: PlanRecord, measured: dict[int, MeasuredRank]) -> Bars:
    """Many ranks share a row, by whole nodes where there are several."""
    count, per_node = len(plan.ranks), plan.settings.get("nproc_per_node")
    unit = per_node if isinstance(per_node, int) and 0 < per_node < count > _MOST_ROWS else 1
    size = unit * -(-count // (unit * _MOST_ROWS))
    rows = []
    for first in range(0, count, size):
        group = range(first, min(first + size, count))
        peaks = [measured[rank].measured_bytes for rank in group if rank in measured]
        label = f"ranks {first:,}\N{EN DASH}{group[-1]:,}" if len(group) > 1 else f"rank {first:,}"
        parts = plan.promised(max(group, key=plan.peak))
        rows.append(Bar(label, parts, (min(peaks), max(peaks)) if peaks else None))
    return _bars("peak of a rank", rows)
