"""trimtab train, as each rank runs it."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from datetime import date
from pathlib import Path
from typing import Any

from trimtab import trackers
from trimtab.cli import publish, reference, replies
from trimtab.cli.handover import Handover
from trimtab.cli.source_model import SourceModel
from trimtab.cli.training import Training
from trimtab.data import resumed_rows
from trimtab.data.saved_tokenizer import add_tokenizer
from trimtab.engine import engine
from trimtab.host.terminal import notice, say
from trimtab.launch import agreement, site, visibility
from trimtab.launch.spawn import EVENTS
from trimtab.launch.team import Team
from trimtab.report.plan_text import print_plan
from trimtab.report.progress import ReferenceProgress
from trimtab.settings import for_engine
from trimtab.settings.config import (
    BATCH_SETTINGS,
    LOSS_SETTINGS,
    SETTINGS,
    SFTConfig,
    settings_with,
)
from trimtab.settings.rules import evaluates, unused_settings
from trimtab.settings.sources import INPUT_PATHS
from trimtab.settings.traits import Trait
from trimtab.trackers.listeners import EventWriter, Listener


def run(
    config: SFTConfig, _options: set[str], team: Team, listeners: Sequence[Listener] = ()
) -> Callable[[], None] | None:
    """Returns what is left for this rank to do once the others have gone."""
    repository = publish.prepare(config) if config.push_to_hub and team.leads else None
    if EVENTS in os.environ:
        listeners = [*listeners, EventWriter(int(os.environ[EVENTS]))]
    with trackers.in_child(trackers.chosen(config) if team.leads else []) as reporting:
        train(config, team, [*listeners, *reporting] if team.leads else [], Handover())
    return (
        functools.partial(publish.send, Path(config.output_dir), repository) if repository else None
    )


def train(config: SFTConfig, team: Team, listeners: Sequence[Listener], handover: Handover) -> None:
    """The `listeners` are this rank's own."""
    agreement.same_settings(team, config)
    job = engine.Run(for_engine.output(config), team.for_engine(), for_engine.console)
    team.last_actions.append(close := job.close)
    try:
        samples = load(job, config, team, handover)
        Training(job, config, team, listeners, samples).run()
    finally:
        team.last_actions.remove(close)
        close()


def load(job: engine.Run, config: SFTConfig, team: Team, handover: Handover) -> replies.Samples:
    """Reads the model and the rows, and has the engine plan and load the job."""
    unused = settings_with(Trait.OF_A_COMMAND)
    unused += () if config.eval_samples else settings_with(Trait.GENERATION)
    if given := [name for name in unused if getattr(config, name) != SETTINGS[name].default]:
        notice(f"not used by train: {', '.join(given)}")
    visibility.require_shared_output(team, Path(config.output_dir))
    if isinstance(config.resume_from_checkpoint, str):
        checkpoint = Path(config.resume_from_checkpoint).absolute()
        visibility.require_shared_checkpoint(team, Path(team.from_leader(checkpoint.as_posix)))
    inputs = for_engine.inputs(config, site.request_of(config, team))
    inputs.job.require_offload_folder()  # refused now, not after tokenising
    earlier = job.to_resume()
    model = handover.model(_pinned(config, earlier.job["settings"] if earlier else {}))
    inputs.model = pretrained = model.pretrained
    pretrained.require_fits_origin()
    if own_reference := reference.of_training(config, model):
        inputs.reference = own_reference
    config = replace(config, template_date=team.from_leader(date.today().isoformat))
    read = functools.partial(handover.dataset, model=model)
    config, dataset = (
        resumed_rows.read(config, earlier, read) if earlier else (config, read(config))
    )
    del earlier
    for line in dataset.describe():
        say(line)

    def show(plan: engine.Plan) -> None:
        print_plan(record := plan.record(pretrained), plan, config)
        if record["fits"]:
            say()

    inputs.on_plan = show
    inputs.settings_record = lambda decided: _as_used(config, decided) | handover.origin
    inputs.reading = {"first_reading": config.first_reading, "template_date": dataset.template_date}
    inputs.job.objective = objective = for_engine.objective(config)  # with a checkpoint's batches
    if config.objective != "sft":
        inputs.reading |= {"batch_rows": config.rows_per_batch}
    asked = [sample["ids"] for sample in dataset.samples]
    inputs.samples = replies.generation_of(config, asked)
    inputs.job.cache = replies.cache_for(config, list(map(len, asked)))
    with contextlib.ExitStack() as opened:
        with dataset:
            inputs.train.facts, inputs.eval.facts = dataset.facts("train"), dataset.facts("eval")
            inputs.train.open(dataset.path("train"), pretrained, objective)
            if evaluates(config):
                inputs.eval.open(dataset.path("eval"), pretrained, objective)
        add_tokenizer(inputs.save, config, model.tokenizer_folder, dataset, opened, model.folder)
        inputs.save.of_rows |= _of_objective(config, model, handover)
        inputs.on_reference = opened.enter_context(ReferenceProgress()).show
        job.prepare(inputs)
        job.load()
    return replies.Samples(dataset.samples, replies.setup_of(config, model.tokenizer_folder))


def _of_objective(config: SFTConfig, model: SourceModel, handover: Handover) -> dict[str, Any]:
    """What `eval` needs to give the loss that training reported, wherever the result goes."""
    if config.objective == "sft":
        return {}
    unused = unused_settings(config)
    found = {name: getattr(config, name) for name in LOSS_SETTINGS if name not in unused}
    if config.has_reference:
        own = reference.record(config, model, handover)
        found["reference"] = own and asdict(own)
    return found


def _pinned(config: SFTConfig, before: dict[str, Any]) -> SFTConfig:
    """A resumed run takes its hub model at the commit that it was started on."""
    name, commit = config.model_name_or_path, before.get("model_revision")
    named_commit = _is_commit(config.model_revision)
    if before.get("model_name_or_path") == name and _is_commit(commit) and not named_commit:
        if config.model_revision is not None:
            notice(f"model_revision gives way to {commit}, the commit that the run started on")
        return replace(config, model_revision=commit)
    return config


def _is_commit(revision: Any) -> bool:
    return re.fullmatch("[0-9a-f]{40}", str(revision)) is not None


def _as_used(config: SFTConfig, decided: dict[str, Any]) -> dict[str, Any]:
    """Every setting as it was used, so that the file repeats the run from any folder."""
    config = replace(config, **decided, given=config.given.union(for_engine.LAYOUT))
    settings = {name: getattr(config, name) for name in SETTINGS}
    for name in (*INPUT_PATHS, "output_dir"):
        if isinstance(path := settings[name], str) and (
            name == "output_dir" or Path(path).exists()
        ):
            settings[name] = str(Path(path).absolute())
    # Named again, the same checkpoint would take the run back there.
    settings["resume_from_checkpoint"] = bool(config.resume_from_checkpoint) or None
    return settings | dict.fromkeys(unused_settings(config).keys() - BATCH_SETTINGS)
