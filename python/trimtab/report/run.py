"""What an output folder records of a run: one that has ended, was killed, or is still going."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.errors import InputError
from trimtab.host.files import read_json_object
from trimtab.report.metrics import Metrics, read_metrics
from trimtab.report.records import MeasuredRank, MemoryRecord, PlanRecord
from trimtab.report.samples import Reply, read_samples
from trimtab.report.shapes import ShapeError, shaped
from trimtab.safe_text import redacted
from trimtab.settings.deepspeed.document import without_free_text
from trimtab.settings.values import TOO_DEEP, is_too_deep

LARGEST_RECORD = 16 * 2**20


@dataclass(frozen=True)
class Run:
    plan: PlanRecord
    settings: dict[str, Any]
    metrics: Metrics
    measured: dict[int, MeasuredRank]
    running: bool
    measured_earlier: bool  # memory.json is from before the run was resumed, and is left out
    samples: list[list[Reply]]

    @property
    def reached_its_end(self) -> bool:
        steps, epochs = (self.settings.get(name) for name in ("max_steps", "num_train_epochs"))
        if isinstance(steps, int | float) and steps > 0:
            return self.metrics.last_step >= steps
        done = max(self.metrics.finite("epoch").values(), default=0)
        return isinstance(epochs, int | float) and done + 1e-9 >= epochs


def read_run(folder: Path) -> Run:
    _require_run(folder)
    running = _is_claimed(folder)  # first: a run writes memory.json before it lets go
    with _reading(folder / "plan.json") as path:
        plan = shaped(PlanRecord, _read_record(path))
    settings, metrics, ranks = {}, Metrics(), []
    with _reading(folder / "training_config.json") as path:
        if path.exists():
            settings = _read_record(path)
    if isinstance(settings.get("deepspeed"), dict):
        settings["deepspeed"] = without_free_text(settings["deepspeed"])
    with _reading(folder / "metrics.jsonl") as path:
        if path.exists():
            metrics = read_metrics(path)
    with _reading(folder / "samples.jsonl") as path:
        samples = read_samples(path) if path.exists() else []
    with _reading(folder / "memory.json") as path:
        if path.exists():
            ranks = shaped(MemoryRecord, _read_record(path)).ranks
    # Each start measures its runtime anew, so a plan's bytes tell the starts apart.
    earlier = any(
        rank.rank >= len(plan.ranks) or rank.planned_bytes != plan.peak(rank.rank) for rank in ranks
    )
    measured = {} if earlier else {rank.rank: rank for rank in ranks}
    return Run(plan, settings, metrics, measured, running, earlier, samples)


def _read_record(path: Path) -> dict[str, Any]:
    """The folder of an earlier release may hold a secret, and a page is there to be passed on."""
    content = read_json_object(path, LARGEST_RECORD)
    if is_too_deep(content):
        raise ShapeError(TOO_DEEP)
    return dict(redacted(content))


def _require_run(folder: Path) -> None:
    if os.path.isfile(folder / "plan.json"):  # noqa: PTH113, as Path's raises for some names
        return
    advice = "give the output_dir of `trimtab train`"
    if os.path.isfile(folder.absolute().parent / "plan.json"):  # noqa: PTH113
        advice += f", which may be {folder.absolute().parent}"
    try:
        next(folder.iterdir(), None)
    except OSError as error:
        raise InputError(f"cannot read the folder {folder}: {error.strerror}; {advice}") from None
    raise InputError(f"{folder} holds no run, as it has no plan.json; {advice}")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except ShapeError as error:
        advice = "restore it" if path.name == "plan.json" else "mend it, or move it away"
        raise InputError(f"{path} is damaged: {error}; {advice}") from None


def _is_claimed(folder: Path) -> bool:
    """Whether a run holds the lock of `RunFolder.claim`, which outwaits this short look."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
