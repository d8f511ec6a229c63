"""Carries out, between steps and on all ranks alike, what any rank's listeners ask for."""

from collections.abc import Callable, Sequence

from trimtab.engine import engine
from trimtab.engine_settings import run_settings
from trimtab.host.terminal import notice
from trimtab.launch.team import Team
from trimtab.preparation import Prepared
from trimtab.stopping import StopRequest
from trimtab.trackers.listeners import Listener


class Steering:
    def __init__(
        self,
        prepared: Prepared,
        team: Team,
        listeners: Sequence[Listener],
        tell: Callable[[Callable[[Listener], None]], None],
        on_evaluated: Callable[[int, float], None],
        save: Callable[[int], None],
    ) -> None:
        self.finishing = False  # the run ends early, and well
        self.evaluated_step: int | None = None
        self._prepared = prepared
        self._progress = prepared.session.progress
        self._team = team
        self._listeners = listeners
        self._tell = tell
        self._on_evaluated = on_evaluated
        self._save = save
        self._steered = any(team.gather(any(listener.steers for listener in listeners)))
        self._settings = run_settings(prepared.plan.config)
        self._first_step = self._progress.step
        self._concluded: int | None = None
        self._stopped = False

    def ends_run(self, stop: StopRequest) -> bool:
        """The loop asks this between evaluation batches, and once or twice after each step."""
        step = self._progress.step
        if self._steered and not self._progress.evaluation_pending and self._concluded != step:
            self._concluded = step
            self._conclude(step, stop)
        return self.finishing or stop.reason is not None

    def on_save(self, step: int) -> None:
        """The loop asks for a checkpoint whenever it ends early, but a finished run needs none."""
        if not self.finishing or self._prepared.plan.config.save_strategy != "no":
            self._save(step)

    def _conclude(self, step: int, stop: StopRequest) -> None:
        wanted = self._carry_out(step, stop)
        if step > self._first_step and step % self._prepared.steps_per_epoch == 0:
            self._tell(lambda listener: listener.after_epoch())
            wanted |= self._carry_out(step, stop)
        self.finishing = "finish" in wanted and not self._stopped
        if not (self.finishing or self._stopped) and self._remainder(step).steps > 0:
            self._tell(lambda listener: listener.before_step(step + 1))

    def _carry_out(self, step: int, stop: StopRequest) -> set[str]:
        wanted = self._requests(stop)
        if "evaluate" in wanted and self.evaluated_step != step and not self._stopped:
            self._evaluate(step, stop)
            wanted |= self._requests(stop)
        # The loop would save only after this, and so after the listeners hear of the next step.
        if step > self._first_step and ("save" in wanted or self._checkpoint_is_due(step)):
            self._save(step)
            wanted |= self._requests(stop)
        return wanted

    def _requests(self, stop: StopRequest) -> set[str]:
        own = [request for listener in self._listeners for request in listener.requests()]
        answers = self._team.gather((own, stop.reason is not None))
        self._stopped = any(stopped for _, stopped in answers)
        return {request for requests, _ in answers for request in requests}

    def _remainder(self, step: int) -> engine.Remainder:
        return engine.Remainder(self._prepared.sampler, self._settings, step)

    def _checkpoint_is_due(self, step: int) -> bool:
        scheduled = self._remainder(step).checkpoints < self._remainder(step - 1).checkpoints
        return scheduled or self._progress.best_step == step

    def _evaluate(self, step: int, stop: StopRequest) -> None:
        if (rows := self._prepared.eval_rows) is None:
            stop.reason = "a callback set should_evaluate, which needs an eval_strategy"
            return
        loss = self._prepared.session.evaluate(rows, lambda _: True)
        assert loss is not None
        stop.guard(self._on_evaluated)(step, loss)
        if self._settings.keep_best:
            notice("only the evaluations of eval_strategy count for load_best_model_at_end")
