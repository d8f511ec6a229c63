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

    def on_start(self, step: int) -> None:
        """The weights are loaded. `step` is that of the checkpoint, or 0."""

    def on_log(self, metrics: Metrics) -> None:
        """A step was logged."""

    def on_evaluate(self, metrics: Metrics) -> None:
        """An evaluation has ended."""

    def on_save(self, step: int, checkpoint: Path) -> None:
        """The checkpoint is whole, and has its final name."""

    def on_finish(self, step: int, model: Path) -> None:
        """The final model or adapter is saved."""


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
