"""Shows a run as it goes: a bar on a terminal, and a line for each log entry anywhere."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn

from trimtab.engine import engine
from trimtab.host.terminal import out, plain, say, size_text


class RunProgress:
    def __init__(
        self, label: str, memory: Callable[[], int], steps_before: int = 0, visible: bool = True
    ) -> None:
        self._label = plain(label)
        self._memory = memory
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[status]}", markup=False),
            console=out,
            expand=True,
            transient=True,
            refresh_per_second=2,
            disable=out.quiet or not (visible and out.is_terminal),
        )
        self._task = self._bar.add_task(self._label, total=None, status="")
        self._started = 0.0
        self._steps_before = steps_before

    def __enter__(self) -> Self:
        self._started = time.monotonic()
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

    def step(self, report: engine.StepReport) -> None:
        if report.grad_norm is None:
            say(f"step {report.step} is skipped: fp16 overflowed at scale {report.loss_scale:g}")
        self._bar.update(
            self._task,
            description=self._label,
            total=report.total_steps,
            completed=report.step,
            status=self._status(report),
        )

    def log(self, report: engine.StepReport, seconds: dict[str, float]) -> None:
        parts = "".join(f"  {name} {1000 * value:,.0f} ms" for name, value in seconds.items())
        say(f"step {self._status(report)}{parts}")

    def evaluating(self, rows_done: int, rows: int) -> None:
        self._bar.update(self._task, description=f"eval {rows_done}/{rows}")

    def evaluated(self, step: int, loss: float) -> None:
        say(f"step {step}  eval_loss {loss:.4f}")
        if step == self._steps_before:
            self._started = time.monotonic()
