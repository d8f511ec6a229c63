"""The geometry of the charts, in percent of the plot: they stretch, and their text does not."""

import itertools
import operator
from dataclasses import dataclass, field
from statistics import fmean

from trimtab.host.terminal import size_text
from trimtab.report.axes import Axis, bytes_axis, count_axis, value_axis
from trimtab.report.metrics import Series
from trimtab.report.records import PlanRecord, Stretch
from trimtab.report.terms import PURPOSES

_MOST_POINTS = 400
_MOST_MARKERS = 40

Point = tuple[float, float]


@dataclass(frozen=True)
class Line:
    name: str
    path: str
    band: str  # from the least to the most of the values that each point is the mean of
    markers: list[tuple[float, float, int, float]]  # x, y, step and value


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    areas: dict[str, str] = field(default_factory=dict)  # the lowest first
    lines: list[Line] = field(default_factory=list)
    levels: dict[str, tuple[float, str]] = field(default_factory=dict)  # by style: value and label
    spans: list[tuple[str, int, int]] = field(default_factory=list)  # name, ops and width


def _path(points: list[Point], x: Axis, y: Axis) -> str:
    return "M" + " ".join(f"{x.share(a):g},{100 - y.share(b):g}" for a, b in points)


def step_memory(plan: PlanRecord) -> Chart:
    """The purposes lie on top of the runtime, so that the heights compare with device_memory."""
    rank = plan.ranks[0]
    x, edges, widths = _along_ops(plan.timeline)
    layers = {"runtime": [rank.runtime_bytes] * (len(edges) - 1)}
    for name in ("optimizer", *PURPOSES):  # the steady one lowest, where nothing makes it ripple
        layers[name] = [size for stretch in plan.timeline for size in stretch.bytes[name]]

    planned = rank.device_bytes + rank.runtime_bytes
    levels: dict[str, tuple[float, str]] = {"planned": (planned, f"planned, {size_text(planned)}")}
    for budget in plan.budgets:
        if budget.name == "device_memory" and budget.limit <= 2 * planned:  # or it dwarfs the rest
            levels["budget"] = (budget.limit, f"device_memory, {size_text(budget.limit)}")
    y = bytes_axis("memory of a rank", int(max(level for level, _ in levels.values())))

    def outline(heights: list[int]) -> list[Point]:
        corners: list[Point] = []
        ranges = zip(heights, itertools.pairwise(edges), strict=True)
        for height, group in itertools.groupby(ranges, operator.itemgetter(0)):
            same = [ops for _, ops in group]
            corners += [(same[0][0], height), (same[-1][1], height)]
        return corners

    areas, floor = {}, [0] * (len(edges) - 1)
    for name, sizes in layers.items():
        if any(sizes):
            top = list(map(operator.add, floor, sizes))
            areas[name] = _path(outline(top) + outline(floor)[::-1], x, y) + "Z"
            floor = top
    spans = [
        (_title(each), each.ops, width) for each, width in zip(plan.timeline, widths, strict=True)
    ]
    return Chart(x, y, areas, levels=levels, spans=spans)


def _along_ops(timeline: list[Stretch]) -> tuple[Axis, list[float], list[int]]:
    """The axis, where each point starts and the last one ends, and each stretch's width.

    Short stretches are widened and the ticks moved to suit: the loss, often the peak, is one op.
    """
    plain = count_axis("ops of one step, in program order", 0, sum(each.ops for each in timeline))
    widths = [max(stretch.ops, int(plain.high) // 80) for stretch in timeline]
    edges: list[float] = []
    ticks: dict[float, str] = {}
    done = start = 0
    for stretch, width in zip(timeline, widths, strict=True):
        scale = width / stretch.ops
        edges += [start + op * scale for op in stretch.first_ops]
        ticks |= {
            start + (op - done) * scale: label
            for op, label in plain.ticks.items()
            if done <= op < done + stretch.ops
        }
        done, start = done + stretch.ops, start + width
    return Axis(plain.title, 0, start, ticks), [*edges, start], widths


def _title(stretch: Stretch) -> str:
    return f"last {stretch.name}" if stretch.segment.startswith("last_") else stretch.name


def curves(title: str, named: dict[str, Series], last_step: int, from_zero: bool) -> Chart | None:
    """None if there is nothing to draw."""
    values = [value for series in named.values() for value in series.values() if value is not None]
    if not values:
        return None
    x = count_axis("step", 0, last_step)
    y = value_axis(title, min(0, *values) if from_zero else min(values), max(values))
    lines = [_line(name, series, x, y) for name, series in named.items()]
    return Chart(x, y, lines=[line for line in lines if line.path])


def _line(name: str, series: Series, x: Axis, y: Axis) -> Line:
    """A long series is cut into equal groups. The line breaks where a group has no value."""
    items = sorted(series.items())
    size = max(1, -(-len(items) // _MOST_POINTS))
    groups = [
        {step: value for step, value in items[first : first + size] if value is not None}
        for first in range(0, len(items), size)
    ]
    path = band = ""
    for drawn, run in itertools.groupby(groups, bool):
        if drawn:
            unbroken = [(fmean(group), group.values()) for group in run]
            means, least, most = (
                [(step, pick(values)) for step, values in unbroken] for pick in (fmean, min, max)
            )
            path += _path(means, x, y) + "h0"  # with round caps, a lone point is then a dot
            band += _path(most + least[::-1], x, y) + "Z" if size > 1 else ""
    markers = [
        (x.share(step), round(100 - y.share(value), 2), step, value)
        for step, value in (items if len(items) <= _MOST_MARKERS else [])
        if value is not None
    ]
    return Line(name, path, band, markers)
