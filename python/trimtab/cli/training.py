"""Shows a run as the engine trains it, and passes its progress on to the listeners."""

import contextlib
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from trimtab import hub
from trimtab.cli.replies import Samples
from trimtab.engine import engine
from trimtab.errors import InputError, TrimtabError
from trimtab.host import signals
from trimtab.host.terminal import say, size_text
from trimtab.launch.slow_steps import SlowSteps
from trimtab.launch.stopping import StopRequest
from trimtab.launch.team import Team
from trimtab.report import profiling
from trimtab.report.metrics import read_metrics
from trimtab.report.progress import RunProgress
from trimtab.report.shapes import ShapeError
from trimtab.settings.config import SFTConfig
from trimtab.trackers.listeners import Listener, Metrics

_REPLIES_SHOWN = 3


def _name_the_best(folder: Path) -> None:
    """Unless that evaluation is the last."""
    losses = {}
    with contextlib.suppress(ShapeError, InputError):  # the run is saved, whatever became of it
        losses = read_metrics(folder / "metrics.jsonl").finite("eval_loss")
    best = min(losses, key=losses.__getitem__, default=0)
    if losses and losses[best] < (last := losses[max(losses)]):
        kept = folder / f"checkpoint-{best}"
        place = f"It is in {kept}." if kept.is_dir() else "load_best_model_at_end keeps the best."
        say(
            f"The best evaluation was at step {best}, with eval_loss {losses[best]:.4f} against "
            f"{last:.4f} at the end. {place if best else 'Training has not improved on it.'}"
        )


class Training:
    def __init__(
        self,
        run: engine.Run,
        config: SFTConfig,
        team: Team,
        listeners: Sequence[Listener],
        samples: Samples,
    ) -> None:
        self._samples = samples
        self._run = run
        self._config = config
        self._team = team
        self._listeners = listeners
        self._slow_steps = SlowSteps(team)
        self._stop = StopRequest(team)
        self._bar = RunProgress(config.run_name or "train", run.own_memory.now, run.step)

    def run(self) -> None:
        run, team, folder = self._run, self._team, Path(self._config.output_dir)
        profile = profiling.start(run, team) if self._config.profile else None
        team.last_actions.append(self._bar.stop)
        with signals.listening(self._stop.on_signal):
            try:
                with self._bar:
                    why_stopped = run.train(self._listener())
            finally:
                team.last_actions.remove(self._bar.stop)
            if profile and profile.steps:
                run.add_files(lambda partial: profiling.write(profile, team, Path(partial)))
                with contextlib.suppress(BrokenPipeError):  # which may be why the run has stopped
                    profiling.show(profile, team, folder)
        if why_stopped:
            with team.unanimous():
                raise TrimtabError(why_stopped)
        for listener in self._listeners:  # unguarded, as there is no run left to stop
            listener.on_finish(run.step, folder)
        peaks = [rank["measured_bytes"] for rank in run.memory]
        least, most = size_text(min(peaks)), size_text(max(peaks))
        say(
            f"Saved the {'adapter' if self._config.use_peft else 'model'} in {folder}. "
            f"Peak memory {most if least == most else f'{least} to {most}'}"
            f"{' a rank' if len(peaks) > 1 else ''}, of {size_text(run.peak_bytes)} planned."
        )
        if self._team.leads and not self._config.load_best_model_at_end:
            _name_the_best(folder)
        if self._config.objective != "reward" and hub.tokenizer_files(folder):
            name = shlex.quote(f"./{folder}" if str(folder).startswith("-") else str(folder))
            say(f"See a reply with: trimtab generate {name} --prompt TEXT")

    def _listener(self) -> engine.Listener:
        guard, events = self._stop.guard, engine.Listener()
        events.on_start = self._started
        events.on_step = guard(self._stepped)
        events.on_log = guard(self._logged)
        events.on_working = guard(self._bar.working)
        events.on_evaluating = guard(self._bar.evaluating)
        events.on_evaluated = guard(self._evaluated)
        events.on_samples = self._sampled
        events.on_save = lambda step, path: self._tell(lambda to: to.on_save(step, Path(path)))
        events.stop_reason = lambda: self._stop.reason
        if any(listener.steers for listener in self._listeners):
            events.requests = self._requests
        events.after_epoch = lambda: self._tell(lambda to: to.after_epoch())
        events.before_step = lambda step: self._tell(lambda to: to.before_step(step))
        return events

    def _tell(self, event: Callable[[Listener], None]) -> None:
        for listener in self._listeners:
            self._stop.guard(event)(listener)

    def _requests(self) -> engine.Requests:
        wanted = {request for listener in self._listeners for request in listener.requests()}
        return engine.Requests("evaluate" in wanted, "save" in wanted, "finish" in wanted)

    def _started(self, settings: dict[str, Any], step: int, steps: int, per_epoch: int) -> None:
        self._tell(lambda to: to.on_outline(dict(settings), steps, per_epoch))
        self._tell(lambda to: to.on_start(step))

    def _stepped(self, report: engine.StepReport, metrics: Metrics) -> None:
        seconds = report.seconds
        total = seconds.forward_backward + seconds.reduce + seconds.update
        self._slow_steps.note(report.step, report.tokens, total, seconds.waiting)
        self._tell(lambda to: to.on_step(dict(metrics)))
        self._bar.step(report)

    def _logged(self, report: engine.StepReport, metrics: Metrics) -> None:
        self._tell(lambda to: to.on_log(dict(metrics)))
        self._bar.log(report, metrics)

    def _sampled(self, replies: list[dict[str, Any]]) -> list[dict[str, Any]]:
        def show() -> None:
            replies[:] = self._samples.with_texts(replies)
            for reply in replies[:_REPLIES_SHOWN]:
                text = " ".join(str(reply.get("text", reply["output_ids"])).split())
                say(f"  reply {reply['row'] + 1}: {text[:200]}{'...' * (len(text) > 200)}")

        self._stop.guard(show)()
        return replies

    def _evaluated(self, metrics: Metrics) -> None:
        self._tell(lambda to: to.on_evaluate(dict(metrics)))
        self._bar.evaluated(metrics)
