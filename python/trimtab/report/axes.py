"""Axes with round ticks, and numbers as a page writes them."""

import math
from dataclasses import dataclass

_TINY = 1e-30


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: dict[float, str]

    def share(self, value: float) -> float:
        """In percent of the axis."""
        return round(100 * (value - self.low) / (self.high - self.low), 2)


def value_axis(title: str, low: float, high: float) -> Axis:
    """It starts and ends on a tick."""
    if high - low <= max(1e-6 * abs(high), _TINY):
        margin = 0.05 * abs(high) if abs(high) > _TINY else 1
        low, high = low - margin if low else 0, high + margin
    step = _round_step(high - low)
    marks = [step * i for i in range(math.floor(low / step), math.ceil(high / step) + 1)]
    return Axis(title, marks[0], marks[-1], _labels(marks, step))


def count_axis(title: str, low: int, high: int) -> Axis:
    """For steps and ops: its ticks are whole numbers, and it ends where they do."""
    high = max(high, low + 1)
    step = max(1, round(_round_step(high - low)))
    marks = range(-(-low // step) * step, high + 1, step)
    return Axis(title, low, high, {mark: f"{mark:,}" for mark in marks})


def bytes_axis(title: str, most: int) -> Axis:
    unit, name = (2**30, "GiB") if most >= 2**30 else (2**20, "MiB")
    axis = value_axis(title, 0, most / unit)
    ticks = {mark * unit: label for mark, label in axis.ticks.items()}
    return Axis(f"{title}, {name}", 0, axis.high * unit, ticks)


def _round_step(span: float) -> float:
    """1, 2 or 5 times a power of ten, of which at most six cover the span."""
    power = 10.0 ** math.floor(math.log10(span / 6))
    return next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 6.001)


def _labels(marks: list[float], step: float) -> dict[float, str]:
    largest = max(map(abs, marks))
    decimals = -math.floor(math.log10(step) + 1e-9)
    if 1e-2 <= largest < 1e6:
        return {mark: f"{mark:,.{max(decimals, 0)}f}" for mark in marks}
    digits = max(0, math.floor(math.log10(largest) + 1e-9) + decimals)
    return {mark: f"{mark:.{digits}e}".replace("e-0", "e-") if mark else "0" for mark in marks}


def number_text(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.4g}"
