"""Transformers' callbacks, driven by a run's events."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trimtab.errors import InputError
from trimtab.host.terminal import notice
from trimtab.trackers.listeners import Listener, Metrics

_NEVER_CALLED = ("on_substep_end", "on_prediction_step", "on_predict")
# These are where a callback changes gradients or weights, so without them the result is another.
_REFUSED = ("on_pre_optimizer_step", "on_optimizer_step")
_ABSENT = ("model", "optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")


@dataclass
class TrainerState:
    """The fields of Transformers' that have a meaning here."""

    epoch: float = 0
    global_step: int = 0
    max_steps: int = 0
    num_train_epochs: int = 0
    logging_steps: int = 0
    eval_steps: int = 0
    save_steps: int = 0
    train_batch_size: int | None = None
    log_history: list[dict[str, Any]] = field(default_factory=list)
    best_metric: float | None = None
    best_global_step: int | None = None
    best_model_checkpoint: str | None = None
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True
    is_hyper_param_search: bool = False


@dataclass
class TrainerControl:
    should_training_stop: bool = False
    should_epoch_stop: bool = False
    should_save: bool = False
    should_evaluate: bool = False
    should_log: bool = False


class Callbacks(Listener):
    """Also keeps the state, with or without callbacks."""

    def __init__(self, state: TrainerState, processing_class: Any) -> None:
        self.all: list[Any] = []
        self.args: Any = None
        self.state = state
        self.control = TrainerControl()
        self.losses: list[float] = []  # of each step since the start
        self._processing_class = processing_class
        self._steps_per_epoch = 1
        self._in_epoch = False

    def add(self, callback: Any) -> None:
        callback = callback() if isinstance(callback, type) else callback
        kinds = [kind for kind in type(callback).__mro__ if kind.__name__ != "TrainerCallback"]
        if not any(name.startswith("on_") for name in dir(callback)):
            raise InputError(
                f"callbacks holds a {kinds[0].__name__}, which has no method such as on_log; "
                "give a TrainerCallback"
            )
        if refused := [event for event in _REFUSED if any(event in vars(kind) for kind in kinds)]:
            raise InputError(
                f"{kinds[0].__name__}'s {' and '.join(refused)} would never be called: gradients "
                "and weights stay in the engine; use on_step_end, or max_grad_norm to clip"
            )
        for event in _NEVER_CALLED:
            if any(event in vars(kind) for kind in kinds):
                notice(f"{kinds[0].__name__}.{event} is never called: callbacks run between steps")
        self.all.append(callback)

    def call(self, event: str, **details: Any) -> None:
        details |= dict.fromkeys(_ABSENT) | {"processing_class": self._processing_class}
        for callback in self.all:
            if method := getattr(callback, event, None):
                self.control = (
                    method(self.args, self.state, self.control, **details) or self.control
                )

    def on_outline(self, settings: dict[str, Any], steps: int, steps_per_epoch: int) -> None:
        state = self.state
        state.max_steps, state.num_train_epochs = steps, math.ceil(steps / steps_per_epoch)
        state.train_batch_size = settings["per_device_train_batch_size"]
        for name in ("logging_steps", "eval_steps", "save_steps"):
            value = settings[name] or 0
            setattr(state, name, math.ceil(value * steps if value < 1 else value))
        self._steps_per_epoch = steps_per_epoch

    def on_start(self, step: int) -> None:
        self.control, self.losses, self._in_epoch = TrainerControl(), [], False
        state = self.state
        state.global_step, state.epoch = step, step / self._steps_per_epoch
        state.log_history = []
        state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        if step > 0:
            self._recall(Path(self.args.output_dir, "metrics.jsonl").read_text().splitlines())
        self.call("on_train_begin")

    def _recall(self, lines: Iterable[str]) -> None:
        for metrics in map(json.loads, lines):
            self.state.log_history.append(metrics)
            if "eval_loss" in metrics:
                self._note_best(metrics)

    def before_step(self, step: int) -> None:
        if not self._in_epoch:
            self._in_epoch = True
            self.call("on_epoch_begin")
        self.call("on_step_begin")

    def on_step(self, metrics: Metrics) -> None:
        self.state.global_step, self.state.epoch = metrics["step"], metrics["epoch"]
        self.losses.append(metrics["loss"])
        self.call("on_step_end")

    def after_epoch(self) -> None:
        if self._in_epoch:
            self._in_epoch = False
            self.call("on_epoch_end")

    def on_log(self, metrics: Metrics) -> None:
        logs = {name: value for name, value in metrics.items() if name != "step"}
        logs["epoch"] = self.state.epoch
        self.state.log_history.append(logs | {"step": self.state.global_step})
        self.call("on_log", logs=logs)

    def on_evaluate(self, metrics: Metrics) -> None:
        self.report_evaluation(metrics)
        self._note_best(metrics)  # only now: early stopping compares with the best before

    def report_evaluation(self, metrics: Metrics) -> None:
        self.on_log(metrics)
        shown = {name: value for name, value in metrics.items() if name != "step"}
        self.call("on_evaluate", metrics=shown | {"epoch": self.state.epoch})

    def _note_best(self, metrics: Metrics) -> None:
        state = self.state
        if state.best_metric is None or metrics["eval_loss"] < state.best_metric:
            state.best_metric, state.best_global_step = metrics["eval_loss"], metrics["step"]
            folder = Path(self.args.output_dir, f"checkpoint-{metrics['step']}")
            state.best_model_checkpoint = str(folder) if folder.is_dir() else None

    def on_save(self, step: int, checkpoint: Path) -> None:
        if step == self.state.best_global_step:
            self.state.best_model_checkpoint = str(checkpoint)
        self.call("on_save")

    def requests(self) -> list[str]:
        control = self.control
        if control.should_epoch_stop and not control.should_training_stop:
            raise InputError(
                "a callback set should_epoch_stop, but an epoch cannot be cut short; set "
                "should_training_stop, or max_samples"
            )
        if control.should_log:
            raise InputError("a callback set should_log, but only logging_steps says when to log")
        wanted = {
            "evaluate": control.should_evaluate,
            "save": control.should_save,
            "finish": control.should_training_stop,
        }
        control.should_evaluate = control.should_save = False
        return [request for request, is_wanted in wanted.items() if is_wanted]
