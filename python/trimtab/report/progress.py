"""Shows a run as it goes: a bar on a terminal, and a line for each log entry anywhere."""

import contextlib
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, Self

from rich.progress import BarColumn, Progress, TextColumn

from trimtab.engine import engine
from trimtab.host.terminal import out, plain, say, seconds_text, size_text

_SECONDS_BETWEEN_LINES = 30


def _bar(visible: bool) -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None),
        TextColumn("{task.fields[status]}", markup=False),
        console=out,
        expand=True,
        transient=True,
        refresh_per_second=2,
        disable=out.quiet or not (visible and out.is_terminal),
    )


def _accuracy(metrics: Mapping[str, Any], prefix: str = "") -> str:
    """The share of pairs whose chosen answer is ahead."""
    names = (prefix + name for name in ("rewards/accuracies", "accuracy"))
    return "".join(f"  {prefix}accuracy {metrics[name]:.3f}" for name in names if name in metrics)


class ReferenceProgress(contextlib.ExitStack):
    """Shows nothing until there are rows to compute."""

    def __init__(self, visible: bool = True) -> None:
        super().__init__()
        self._visible = visible
        self._bar = _bar(visible)
        self._task = self._bar.add_task("reference", status="")
        self._started = self._told = 0.0

    def show(self, done: int, rows: int) -> None:
        now = time.monotonic()
        if done == 0:
            self._started = self._told = now
            self._say(f"Computing the reference's log-probabilities of {rows:,} rows")
            if not self._bar.disable:
                self.enter_context(self._bar)
        left = timedelta(seconds=round((now - self._started) * (rows - done) / max(done, 1)))
        status = f"{done:,}/{rows:,} rows" + f"  {left} left" * bool(done)
        self._bar.update(self._task, total=rows, completed=done, status=status)
        if done == rows:
            self.close()
            self._say(f"The reference took {seconds_text(now - self._started)}")
        elif self._bar.disable and now - self._told > _SECONDS_BETWEEN_LINES:
            self._told = now
            self._say(f"reference {status}")

    def _say(self, text: str) -> None:
        if self._visible:
            say(text)


class RunProgress:
    def __init__(
        self, label: str, memory: Callable[[], int], steps_before: int = 0, visible: bool = True
    ) -> None:
        self._label = plain(label)
        self._memory = memory
        self._bar = _bar(visible)
        self._task = self._bar.add_task(self._label, total=None, status="")
        self._started = self._told = 0.0
        self._step = self._steps_before = steps_before
        self._evaluation: str | None = None  # the label of one that is going on

    def __enter__(self) -> Self:
        self._started = self._told = time.monotonic()
        self._bar.start()
        return self

    def __exit__(self, *_exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def _status(self, report: engine.StepReport) -> str:
        per_step = (time.monotonic() - self._started) / (report.step - self._steps_before)
        left = timedelta(seconds=round(per_step * (report.total_steps - report.step)))
        return (
            f"{report.step}/{report.total_steps}  loss {report.loss:.4f}  "
            f"{report.tokens_per_second:,.0f} tokens/s  {size_text(self._memory())}  "
            f"{left} left"
        )

    def working(self, done: float) -> None:
        """Within a step, or a batch of an evaluation."""
        label = f"{self._evaluation or f'step {self._step + 1}'}: {done:.0%}"
        self._bar.update(self._task, description=label)
        if not self._evaluation:
            self._bar.update(self._task, completed=self._step + done)
        if self._bar.disable and time.monotonic() - self._told > _SECONDS_BETWEEN_LINES:
            self._told = time.monotonic()
            say(label)

    def step(self, report: engine.StepReport) -> None:
        self._step, self._told = report.step, time.monotonic()
        if report.grad_norm is None:
            say(f"step {report.step} is skipped: fp16 overflowed at scale {report.loss_scale:g}")
        self._bar.update(
            self._task,
            description=self._label,
            total=report.total_steps,
            completed=report.step,
            status=self._status(report),
        )

    def log(self, report: engine.StepReport, metrics: Mapping[str, Any]) -> None:
        seconds = metrics.get("seconds", {})
        parts = "".join(f"  {name} {1000 * value:,.0f} ms" for name, value in seconds.items())
        say(f"step {self._status(report)}{_accuracy(metrics)}{parts}")

    def evaluating(self, rows_done: int, rows: int) -> None:
        self._evaluation = f"eval {rows_done}/{rows}"
        self._bar.update(self._task, description=self._evaluation)

    def evaluated(self, metrics: Mapping[str, Any]) -> None:
        step, loss = metrics["step"], metrics["eval_loss"]
        self._evaluation, self._told = None, time.monotonic()
        say(f"step {step}  eval_loss {loss:.4f}{_accuracy(metrics, 'eval_')}")
        if step == self._steps_before:
            self._started = time.monotonic()
