"""What a run shows and writes as it goes. All ranks take part in saving; rank 0 does the rest."""

import contextlib
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from trimtab.engine import engine
from trimtab.errors import InputError
from trimtab.files import write_json
from trimtab.planning import Plan
from trimtab.progress import RunProgress
from trimtab.ranks.team import Team
from trimtab.run_folder import RunFolder
from trimtab.saving import Saver

_METRICS = ("step", "epoch", "loss", "grad_norm", "learning_rate", "tokens", "tokens_per_second")
_TIMES = ("forward_backward", "reduce", "update", "waiting")


class Recorder:
    def __init__(self, team: Team, folder: RunFolder, plan: Plan, saver: Saver) -> None:
        self._team = team
        self._folder = folder
        self._plan = plan
        self._saver = saver
        self._progress = RunProgress(plan.config.run_name or "train")
        self._session: engine.Session | None = None
        self._measured: list[dict[str, Any]] = []
        self._open = False

    def start(self, settings: dict[str, Any]) -> None:
        if self._team.leads:
            self._folder.start(settings, self._plan.to_json())
            self._open = True
        written = Path(self._team.gather(str(self._folder.path.absolute()))[0], "plan.json")
        deadline = time.monotonic() + 10  # a network file system may take a moment
        while not written.exists():
            if time.monotonic() > deadline:
                raise InputError(
                    f"cannot see {written.parent}, which rank 0 has just written to; every rank "
                    "saves its own part, so put output_dir on a file system that all nodes share"
                )
            time.sleep(0.1)

    def train(
        self, session: engine.Session, sampler: engine.Sampler, eval_rows: engine.RowFile | None
    ) -> None:
        """Trains, saves the model, and collects what every rank has measured."""
        self._session = session
        events = engine.Events()
        events.on_step = self._progress.step
        events.on_log = self._log
        events.on_evaluating = self._progress.evaluating
        events.on_evaluated = self._evaluated
        events.on_save = lambda step: self._save(lambda: self._folder.new_checkpoint(step))
        with self._progress:
            session.train(sampler, eval_rows, events)
        self._save(self._folder.final_model)
        self._measured = self._team.gather(self._memory())

    def close(self) -> None:
        """Leaves the folder in order, however the run has ended."""
        if not self._open:
            return
        self._open = False
        self._progress.stop()
        self._folder.remove_partial()
        if self._progress.steps_done:
            write_json(
                self._folder.path / "memory.json", {"ranks": self._measured or [self._memory()]}
            )
        else:
            self._folder.abandon()

    @property
    def peaks(self) -> list[int]:
        return [rank["measured_bytes"] for rank in self._measured]

    def _log(self, report: engine.StepReport) -> None:
        metrics = {name: getattr(report, name) for name in _METRICS}
        if report.loss_scale is not None:
            metrics["loss_scale"] = report.loss_scale
        if self._plan.config.recipe.time_breakdown:
            metrics["seconds"] = {name: getattr(report.seconds, name) for name in _TIMES}
        if self._team.leads:
            self._folder.log(metrics)
        self._progress.log(report, metrics.get("seconds", {}))

    def _evaluated(self, step: int, loss: float) -> None:
        perplexity = math.exp(loss) if loss < 700 else None  # JSON has no infinity
        if self._team.leads:
            self._folder.log({"step": step, "eval_loss": loss, "eval_perplexity": perplexity})
        self._progress.evaluated(step, loss)

    def _save(self, new_folder: Callable[[], AbstractContextManager[Path]]) -> None:
        assert self._session is not None
        with new_folder() if self._team.leads else contextlib.nullcontext(Path()) as own:
            destination = Path(self._team.gather(str(own.absolute()))[0])
            self._saver.write_weights(self._session, destination)
            if self._team.leads:
                self._saver.write_documents(destination)

    def _memory(self) -> dict[str, Any]:
        """The arenas are held through all phases, so each is planned at the whole job's peak."""
        assert self._session is not None
        plan = self._plan
        phases = {
            phase.name: {
                "planned_bytes": plan.peak_bytes,
                "measured_bytes": self._session.measured_bytes(phase),
                "device_bytes": plan.job.phase_bytes(phase),
            }
            for phase in engine.Phase
        }
        return {
            "rank": self._team.seat.rank,
            "planned_bytes": plan.peak_bytes,
            "measured_bytes": engine.peak_resident_bytes(),
            "phases": phases,
        }
