"""How a run tells others of its progress."""

import json
import os
from pathlib import Path
from typing import Any

Metrics = dict[str, Any]  # a line of metrics.jsonl


class Listener:
    """Override what you need. Rank 0 calls these between steps, and the run waits for them.

    An exception stops the run as a signal does: it saves a checkpoint, and ends with that message.
    """

    steers = False
    """Whether it has `requests`, for which the ranks then meet after every step."""

    def on_outline(self, settings: dict[str, Any], steps: int, steps_per_epoch: int) -> None:
        """The run's resolved settings and its length. This comes first."""

    def on_start(self, step: int) -> None:
        """The weights are loaded. `step` is that of the checkpoint, or 0."""

    def before_step(self, step: int) -> None:
        """All that belongs to the step before is done. Called only in a steered run."""

    def on_step(self, metrics: Metrics) -> None:
        """A step has ended, logged or not. The values are those of that step alone."""

    def after_epoch(self) -> None:
        """All that belongs to an epoch's last step is done. Called only in a steered run."""

    def on_log(self, metrics: Metrics) -> None:
        """A step was logged."""

    def on_evaluate(self, metrics: Metrics) -> None:
        """An evaluation has ended."""

    def on_save(self, step: int, checkpoint: Path) -> None:
        """The checkpoint is whole, and has its final name."""

    def on_finish(self, step: int, model: Path) -> None:
        """The final model or adapter is saved."""

    def requests(self) -> list[str]:
        """What it has come to want since it was last asked: any of evaluate, save and finish."""
        return []


class EventWriter(Listener):
    """Passes all on to another process, as lines of JSON in a file that both have open."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def on_start(self, step: int) -> None:
        self._write("start", {"step": step})

    def on_log(self, metrics: Metrics) -> None:
        self._write("log", metrics)

    def on_evaluate(self, metrics: Metrics) -> None:
        self._write("evaluate", metrics)

    def on_save(self, step: int, checkpoint: Path) -> None:
        self._write("save", {"step": step}, checkpoint)

    def on_finish(self, step: int, model: Path) -> None:
        self._write("finish", {"step": step}, model)

    def _write(self, kind: str, metrics: Metrics, folder: Path | None = None) -> None:
        event = {"kind": kind, "metrics": metrics, "folder": folder and str(folder.absolute())}
        os.write(self._descriptor, (json.dumps(event) + "\n").encode())
