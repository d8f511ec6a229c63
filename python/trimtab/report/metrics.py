"""metrics.jsonl, also while it is being written, and as a kill leaves it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trimtab.host.files import read_text
from trimtab.report.shapes import ShapeError, mismatch

Series = dict[int, float | None]  # by step; None where the value is no finite number

_NAMES = (
    *("loss", "eval_loss", "tokens_per_second", "learning_rate", "grad_norm", "epoch"),
    *("aux_loss", "expert_load_busiest", "expert_load_idlest"),
    *(
        prefix + name
        for prefix in ("", "eval_")
        for name in (
            *("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies", "kl"),
            *("accuracy", "margin", "mean_token_accuracy"),
        )
    ),
)
_BEYOND_FP32 = 1e39


@dataclass
class Metrics:
    series: dict[str, Series] = field(default_factory=lambda: {name: {} for name in _NAMES})
    cut_off: bool = False  # the last line is not whole

    def finite(self, name: str) -> dict[int, float]:
        """In the order of the steps."""
        return {step: v for step, v in sorted(self.series[name].items()) if v is not None}

    @property
    def last_step(self) -> int:
        return max(max(series, default=0) for series in self.series.values())


def read_metrics(path: Path) -> Metrics:
    """Of two lines for one step, the later counts."""
    metrics = Metrics()
    lines = read_text(path, limit=2**32).split("\n")
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            _add(json.loads(line), metrics)
        except ShapeError as error:
            raise ShapeError(f"line {number}: {error}") from None
        except (ValueError, RecursionError):
            # A machine that loses power can leave zeros where the end of a file was to be.
            if number < len(lines) or line[0] not in "{\0":
                raise ShapeError(f"line {number} is not valid JSON") from None
            metrics.cut_off = True
    return metrics


def _add(values: Any, metrics: Metrics) -> None:
    if not isinstance(values, dict):
        raise mismatch("it", values, "an object")
    if "step" not in values:
        raise ShapeError("step is missing")
    step = values["step"]
    if type(step) not in (int, float) or not 0 <= step < 2**53 or step % 1:
        raise mismatch("step", step, "a whole number, 0 or more")
    for name in values.keys() & _NAMES:
        value = values[name]
        if value is not None and type(value) not in (int, float):
            raise mismatch(name, value, "a number")
        finite = value is not None and abs(value) < _BEYOND_FP32
        metrics.series[name][int(step)] = value if finite else None
