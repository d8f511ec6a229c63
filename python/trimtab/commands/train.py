"""trimtab train"""

import math
import os
from pathlib import Path
from typing import Any

from trimtab.data.dataset import Dataset
from trimtab.engine import engine
from trimtab.errors import InputError
from trimtab.files import write_json
from trimtab.model import SourceModel
from trimtab.plan_report import print_plan, require_fit
from trimtab.planning import Plan, make_plan
from trimtab.progress import RunProgress
from trimtab.run_folder import RunFolder
from trimtab.saving import Saver
from trimtab.settings.config import SETTINGS, SFTConfig
from trimtab.settings.rules import evaluates, unused_settings
from trimtab.settings.sources import INPUT_PATHS
from trimtab.terminal import say, size_text


def run(config: SFTConfig, _options: set[str]) -> None:
    _check_can_train(config)
    folder = RunFolder(Path(config.output_dir), config.save_total_limit)
    model = SourceModel(config)
    vocabulary = model.description.vocabulary
    with Dataset(config, model.repository.folder, vocabulary) as dataset:
        rows = engine.RowFile(dataset.path("train"), vocabulary)
        eval_rows = engine.RowFile(dataset.path("eval"), vocabulary) if evaluates(config) else None
    # All that grows with the data exists before the plan measures the runtime.
    run_settings = _run_settings(config)
    sampler = engine.Sampler(rows, run_settings)

    plan = make_plan(config, model, dataset.longest, launching=True)
    if plan.fits and not model.has_weights:
        model.weights()  # only now, so that nothing is downloaded for a job that cannot run
        plan = make_plan(config, model, dataset.longest, launching=True)
    for line in dataset.describe():
        say(line)
    print_plan(plan)
    require_fit(plan)
    say()

    saver = Saver(config, model, dataset.eos_token_id)
    folder.start(_resolved_settings(plan, model, saver), plan.to_json())
    progress = RunProgress(config.run_name or "train")
    try:
        session = engine.Session(plan.job, model.weights(), run_settings)
        with progress:
            session.train(sampler, eval_rows, _events(session, folder, saver, progress))
        with folder.final_model() as destination:
            saver.write(session, destination)
    finally:
        if progress.steps_done:
            write_json(folder.path / "memory.json", _memory_report(plan, session))
        else:
            folder.abandon()
    say(
        f"Saved the {'adapter' if model.lora else 'model'} in {folder.path}. Peak memory "
        f"{size_text(engine.peak_resident_bytes())}, of {size_text(plan.peak_bytes)} planned."
    )


def _check_can_train(config: SFTConfig) -> None:
    if config.device != "cpu":
        raise InputError("device is cuda, but this version trains on the CPU only; set it to cpu")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError(
            "WORLD_SIZE asks for several ranks, but this version trains on one; "
            "start it without a launcher"
        )
    if evaluates(config) and config.test_size is None and config.eval_dataset_name is None:
        raise InputError("evaluation is on, but has no rows; give test_size or eval_dataset_name")


def _run_settings(config: SFTConfig) -> engine.RunSettings:
    def interval(strategy: str | None, steps: float | None) -> engine.Interval:
        return engine.Interval((steps or 0) if strategy == "steps" else 0, strategy == "epoch")

    settings = engine.RunSettings()
    settings.seed = config.seed
    settings.shuffle = config.shuffle
    settings.bin_tokens = config.bin_tokens or 0
    settings.batch_size = config.rows_per_step
    settings.eval_batch_size = config.per_device_eval_batch_size
    settings.epochs = config.num_train_epochs
    settings.max_steps = config.max_steps
    settings.learning_rate = config.learning_rate
    settings.schedule = engine.Schedule[config.lr_scheduler_type]
    settings.warmup = config.warmup_steps
    settings.max_grad_norm = config.max_grad_norm
    settings.log = interval(config.logging_strategy, config.logging_steps)
    settings.evaluate = interval(config.eval_strategy, config.eval_steps)
    settings.save = interval(config.save_strategy, config.save_steps)
    settings.eval_on_start = config.eval_on_start
    settings.poison = config.poison_buffers
    return settings


def _events(
    session: engine.Session, folder: RunFolder, saver: Saver, progress: RunProgress
) -> engine.Events:
    def log(report: engine.StepReport) -> None:
        names = (
            "step",
            "epoch",
            "loss",
            "grad_norm",
            "learning_rate",
            "tokens",
            "tokens_per_second",
        )
        folder.log({name: getattr(report, name) for name in names})
        progress.log(report)

    def evaluated(step: int, loss: float) -> None:
        perplexity = math.exp(loss) if loss < 700 else None  # JSON has no infinity
        folder.log({"step": step, "eval_loss": loss, "eval_perplexity": perplexity})
        progress.evaluated(step, loss)

    def save(step: int) -> None:
        with folder.new_checkpoint(step) as destination:
            saver.write(session, destination)

    events = engine.Events()
    events.on_step = progress.step
    events.on_log = log
    events.on_evaluating = progress.evaluating
    events.on_evaluated = evaluated
    events.on_save = save
    return events


def _resolved_settings(plan: Plan, model: SourceModel, saver: Saver) -> dict[str, Any]:
    """Every setting as it was used, so that the file repeats the run from any folder."""
    settings = {name: getattr(plan.config, name) for name in SETTINGS}
    for name in INPUT_PATHS:
        if settings[name] is not None and Path(settings[name]).exists():
            settings[name] = str(Path(settings[name]).absolute())
    settings |= dict.fromkeys(unused_settings(plan.config))
    settings |= model.lora.settings() if model.lora else {}
    return settings | plan.chosen_settings() | {"save_dtype": saver.dtype.name}


def _memory_report(plan: Plan, session: engine.Session) -> dict[str, Any]:
    """The arena is held through all phases, so each is planned at the whole job's peak."""
    phases = {
        phase.name: {
            "planned_bytes": plan.peak_bytes,
            "measured_bytes": session.measured_bytes(phase),
            "device_bytes": plan.job.phase_bytes(phase),
        }
        for phase in engine.Phase
    }
    peak = engine.peak_resident_bytes()
    rank = {"rank": 0, "planned_bytes": plan.peak_bytes, "measured_bytes": peak, "phases": phases}
    return {"ranks": [rank]}
