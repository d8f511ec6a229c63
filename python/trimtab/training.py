"""A run from its first step to its saved model. All ranks save; rank 0 shows and records."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from trimtab import meter, profiling
from trimtab.checkpoint import find_best
from trimtab.engine import engine
from trimtab.errors import CommunicationError, DamagedCheckpointError, Failure, TrimtabError
from trimtab.host import signals
from trimtab.host.terminal import notice, say, size_text
from trimtab.launch.team import Team
from trimtab.preparation import Prepared
from trimtab.progress import RunProgress
from trimtab.run_folder import RunFolder
from trimtab.settings.rules import checkpoint_limit
from trimtab.slow_steps import SlowSteps
from trimtab.steering import Steering
from trimtab.stopping import StopRequest
from trimtab.trackers.listeners import Listener

_METRICS = ("step", "epoch", "loss", "grad_norm", "learning_rate", "tokens", "tokens_per_second")
_TIMES = ("forward_backward", "reduce", "update", "waiting")


class Training:
    def __init__(
        self, prepared: Prepared, team: Team, folder: RunFolder, listeners: Sequence[Listener] = ()
    ) -> None:
        self._prepared = prepared
        self._config = prepared.plan.config
        self._session = prepared.session
        self._team = team
        self._folder = folder
        self._listeners = listeners
        self._steering = Steering(
            prepared, team, listeners, self._tell, self._evaluated, self._save_checkpoint
        )
        self._slow_steps = SlowSteps(team)
        self._logged_step = 0
        self._stop = StopRequest(team)
        self._bar = RunProgress(self._config.run_name or "train", self._config.device, self.step)
        self._awaits_sound_step = 0  # that of the newest checkpoint, while it may have diverged
        self._first_step = self.step
        self._measured: list[dict[str, Any]] = []

    @property
    def step(self) -> int:
        return self._session.progress.step

    def run(self) -> None:
        self._prune()  # the run may have been killed before it could

        profile = profiling.start(self._session, self._team) if self._config.profile else None
        guard = self._stop.guard
        events = engine.Events()
        events.on_step = guard(self._stepped)
        events.on_log = guard(self._log)
        events.on_evaluating = guard(self._bar.evaluating)
        events.on_evaluated = guard(self._evaluated)
        events.on_save = self._steering.on_save
        events.should_stop = lambda: self._steering.ends_run(self._stop)
        with signals.listening(self._stop.on_signal):
            self._tell(self._outline)
            self._tell(lambda listener: listener.on_start(self.step))
            with self._naming_sound_checkpoint(), self._bar:
                finished = self._session.train(
                    self._prepared.sampler, self._prepared.eval_rows, events
                )
                finished |= self._steering.finishing
                if finished and checkpoint_limit(self._config):
                    self._prune_at_end()
            if finished:
                self._save_final_model()
            if profile and profile.steps:
                self._write_profile(profile)
            self._measured = self._team.gather(self._memory())
        if not finished:
            with self._team.unanimous():
                raise TrimtabError(self._why_stopped())
        for listener in self._listeners:  # unguarded, as there is no run left to stop
            listener.on_finish(self.step, self._folder.path)
        least, most = (
            size_text(pick(rank["measured_bytes"] for rank in self._measured))
            for pick in (min, max)
        )
        say(
            f"Saved the {'adapter' if self._config.use_peft else 'model'} in {self._folder.path}. "
            f"Peak memory {most if least == most else f'{least} to {most}'}"
            f"{' a rank' if self._config.ranks > 1 else ''}, "
            f"of {size_text(self._prepared.plan.peak_bytes)} planned."
        )

    def close(self) -> None:
        """For rank 0, however the run has ended. It must not hide the reason."""
        with contextlib.suppress(OSError):
            self._bar.stop()
            self._folder.record("memory.json", {"ranks": self._measured or [self._memory()]})

    def _tell(self, event: Callable[[Listener], None]) -> None:
        for listener in self._listeners:
            self._stop.guard(event)(listener)

    def _why_stopped(self) -> str:
        reason = next(filter(None, self._team.gather(self._stop.reason)))
        if self.step == 0:
            return f"{reason}, before the first step"
        return (
            f"{reason}; step {self.step} is saved in {self._folder.path}/checkpoint-{self.step}, "
            "and --resume_from_checkpoint true goes on from there"
        )

    def _outline(self, listener: Listener) -> None:
        listener.on_outline(
            dict(self._prepared.job["settings"]),
            self.step + self._prepared.steps_left,
            self._prepared.steps_per_epoch,
        )

    def _stepped(self, report: engine.StepReport) -> None:
        seconds = report.seconds
        total = seconds.forward_backward + seconds.reduce + seconds.update
        self._slow_steps.note(report.step, report.tokens, total, seconds.waiting)
        metrics = {name: getattr(report, name) for name in _METRICS}
        self._tell(lambda listener: listener.on_step(dict(metrics)))
        self._bar.step(report)
        if report.step == 1 and self._config.logging_first_step:
            self._log(report)
        if self._awaits_sound_step and self._session.progress.sound_step >= self._awaits_sound_step:
            self._prune()

    def _log(self, report: engine.StepReport) -> None:
        if report.step == self._logged_step:
            return
        self._logged_step = report.step
        metrics = {name: getattr(report, name) for name in _METRICS}
        if report.loss_scale is not None:
            metrics["loss_scale"] = report.loss_scale
        if self._config.recipe.time_breakdown:
            metrics["seconds"] = {name: getattr(report.seconds, name) for name in _TIMES}
        if self._team.leads:
            self._folder.log(metrics)
        self._tell(lambda listener: listener.on_log(dict(metrics)))
        self._bar.log(report, metrics.get("seconds", {}))

    def _evaluated(self, step: int, loss: float) -> None:
        self._steering.evaluated_step = step
        metrics = {"step": step} | evaluation_metrics(loss)
        if self._team.leads:
            self._folder.log(metrics)
        self._tell(lambda listener: listener.on_evaluate(dict(metrics)))
        self._bar.evaluated(step, loss)

    @contextlib.contextmanager
    def _destination(self, new_folder: Callable[[], AbstractContextManager[Path]]) -> Iterator[str]:
        """Rank 0 opens the folder, adds the documents, and publishes it."""
        with new_folder() if self._team.leads else contextlib.nullcontext(Path()) as own:
            if self._team.leads:
                self._prepared.saver.write_documents(own, self.step)
            yield self._team.from_leader(lambda: str(own.absolute()))

    def _save_checkpoint(self, step: int) -> None:
        if self._team.from_leader(lambda: step in self._folder.checkpoints()):
            return  # the run has just resumed from it
        try:
            with self._destination(lambda: self._folder.new_checkpoint(step)) as folder:
                if self._prepared.saver.adapter:
                    self._session.save_model(folder, self._prepared.saver.format)
                self._session.save_checkpoint(folder, json.dumps(self._prepared.job))
        except CommunicationError:
            raise
        except (TrimtabError, OSError) as error:
            raise TrimtabError(
                f"checkpoint-{step} could not be saved: {Failure.of(error).message}. Earlier "
                "checkpoints are whole; mend that, and go on with --resume_from_checkpoint true"
            ) from None
        self._prune()
        path = Path(self._team.from_leader(lambda: str(self._folder.checkpoints()[step])))
        self._tell(lambda listener: listener.on_save(step, path))

    def _prune(self) -> None:
        progress = self._session.progress
        if self._team.leads:
            limit = checkpoint_limit(self._config)
            self._folder.prune(limit, progress.best_step, progress.sound_step)
            newest = max(self._folder.checkpoints(), default=0)
            self._awaits_sound_step = newest if newest > progress.sound_step else 0

    def _prune_at_end(self) -> None:
        self._session.judge_last_update(self._prepared.sampler)
        self._prune()
        if self._awaits_sound_step and (path := self._sound_checkpoint()):
            notice(f"{path} is kept too, as the loss has been far higher since")

    def _sound_checkpoint(self) -> Path | None:
        sound_step = self._session.progress.sound_step
        for folder in (self._folder.path, *self._prepared.job["earlier_folders"][:1]):
            if step := RunFolder(Path(folder)).sound_checkpoint(sound_step):
                return Path(folder, f"checkpoint-{step}")
            sound_step = min(sound_step, self._first_step)  # its later ones are of another run
        return None

    @contextlib.contextmanager
    def _naming_sound_checkpoint(self) -> Iterator[None]:
        """After a divergence the newest checkpoint may be of no use, whatever the rate."""
        try:
            yield
        except TrimtabError as error:
            if "try a lower learning_rate" in str(error):
                path = self._sound_checkpoint()
                error.args = (
                    f"{error}, with --resume_from_checkpoint {path}, the last from which a step "
                    "went well"
                    if path
                    else f"{error}, in a new run",
                )
            raise

    def _save_final_model(self) -> None:
        progress = self._session.progress
        if progress.best_step not in (0, progress.step):
            path = self._team.from_leader(
                lambda: find_best(progress, self._prepared.job, self._folder.path)
            )
            if path is None:
                raise TrimtabError(f"checkpoint-{progress.best_step}, the best, is gone or damaged")
            best = engine.Checkpoint(path)
            try:
                with self._team.sharing_damage():
                    self._session.load(self._prepared.model.weights(), best)
            except DamagedCheckpointError as damage:
                damage.args = (f"{damage}; that is the best checkpoint, so export another",)
                raise
        with self._destination(self._folder.final_model) as folder:
            self._session.save_model(folder, self._prepared.saver.format)
        if progress.best_step:
            say(f"The best is step {progress.best_step}, with eval_loss {progress.best_loss:.4f}")

    def _write_profile(self, profile: engine.Profile) -> None:
        leads = self._team.leads
        with self._folder.new_files() if leads else contextlib.nullcontext(Path()) as own:
            folder = Path(self._team.from_leader(lambda: str(own.absolute())))
            profiling.write(profile, self._team, folder)
        with contextlib.suppress(BrokenPipeError):  # which may be why the run has stopped
            profiling.show(profile, self._team, self._folder.path)

    def _memory(self) -> dict[str, Any]:
        """The arenas are held through all phases, so each is planned at the whole job's peak."""
        plan, device = self._prepared.plan, self._config.device
        phases = {
            phase.name: {
                "planned_bytes": plan.peak_bytes,
                "measured_bytes": meter.peak_in(device, self._session, phase),
                "device_bytes": plan.job.phase_bytes(phase),
            }
            for phase in engine.Phase
        }
        return {
            "rank": self._team.info.rank,
            "planned_bytes": plan.peak_bytes,
            "measured_bytes": meter.peak(device, self._session),
            "phases": phases,
        }


def evaluation_metrics(loss: float) -> dict[str, float | None]:
    perplexity = math.exp(loss) if loss < 700 else None  # JSON has no infinity
    return {"eval_loss": loss, "eval_perplexity": perplexity}
