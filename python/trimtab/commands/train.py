"""trimtab train, as each rank runs it."""

from pathlib import Path
from typing import Any

from trimtab import offload
from trimtab.data.dataset import Dataset
from trimtab.engine import engine
from trimtab.engine_settings import run_settings
from trimtab.model import SourceModel
from trimtab.plan_report import print_plan, require_fit
from trimtab.planning import Plan, make_plan
from trimtab.ranks import agreement
from trimtab.ranks.team import Team
from trimtab.recorder import Recorder
from trimtab.run_folder import RunFolder
from trimtab.saving import Saver
from trimtab.settings.config import SETTINGS, SFTConfig
from trimtab.settings.rules import evaluates, unused_settings
from trimtab.settings.sources import INPUT_PATHS
from trimtab.terminal import say, size_text


def run(config: SFTConfig, team: Team) -> None:
    agreement.same_settings(team, config)
    folder = RunFolder(Path(config.output_dir), config.save_total_limit)
    if team.leads:
        folder.check()
    offload.disk_folder(config)  # refused now, not after tokenising
    model = SourceModel(config)
    vocabulary = model.description.vocabulary
    with Dataset(config, model.repository.folder, vocabulary) as dataset:
        agreement.same_rows(team, dataset)
        rows = engine.RowFile(dataset.path("train"), vocabulary)
        eval_rows = engine.RowFile(dataset.path("eval"), vocabulary) if evaluates(config) else None
    # All that grows with the data exists before the plan measures the runtime.
    settings = run_settings(config)
    sampler = engine.Sampler(rows, settings)

    plan = _plan_with_weights(config, model, dataset.longest, team)
    for line in dataset.describe():
        say(line)
    print_plan(plan)
    require_fit(plan)
    agreement.same_model(team, model)
    say()

    saver = Saver(config, model, dataset.eos_token_id)
    recorder = Recorder(team, folder, plan, saver)
    team.at_failure(recorder.close)
    try:
        recorder.start(_resolved_settings(plan, model, saver))
        with offload.arena_files(config, plan.job, team) as files:
            seat = engine.Seat(team.communicator, files)
            session = engine.Session(plan.job, model.weights(), settings, seat)
        recorder.train(session, sampler, eval_rows)
    finally:
        recorder.close()
    least, most = (size_text(pick(recorder.peaks)) for pick in (min, max))
    peak = most if least == most else f"{least} to {most}"
    say(
        f"Saved the {'adapter' if model.lora else 'model'} in {folder.path}. Peak memory {peak}"
        f"{' a rank' if config.ranks > 1 else ''}, of {size_text(plan.peak_bytes)} planned."
    )


def _plan_with_weights(config: SFTConfig, model: SourceModel, longest_row: int, team: Team) -> Plan:
    """Weights are fetched only once the job is known to fit. Their dtype may change the plan."""
    plan = make_plan(config, model, longest_row, launching=team)
    if all(team.gather(model.has_weights)) or not any(team.gather(plan.fits)):
        return plan
    del plan
    model.weights()
    return make_plan(config, model, longest_row, launching=team)


def _resolved_settings(plan: Plan, model: SourceModel, saver: Saver) -> dict[str, Any]:
    """Every setting as it was used, so that the file repeats the run from any folder."""
    settings = {name: getattr(plan.config, name) for name in SETTINGS}
    for name in INPUT_PATHS:
        if settings[name] is not None and Path(settings[name]).exists():
            settings[name] = str(Path(settings[name]).absolute())
    settings |= dict.fromkeys(unused_settings(plan.config))
    settings |= model.lora.settings() if model.lora else {}
    return settings | plan.chosen_settings() | {"save_dtype": saver.dtype.name}
