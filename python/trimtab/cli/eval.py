"""trimtab eval, as each rank runs it."""

import json
import math
from dataclasses import replace
from typing import Any

from trimtab.cli import reference
from trimtab.cli.handover import Handover
from trimtab.data.dataset import summary_lines
from trimtab.engine import engine
from trimtab.host.terminal import notice, say, size_text
from trimtab.hub.provenance import Provenance
from trimtab.launch import agreement, site
from trimtab.launch.team import Team
from trimtab.report.progress import ReferenceProgress, RunProgress
from trimtab.settings import for_engine
from trimtab.settings.config import SETTINGS, SFTConfig
from trimtab.settings.subject import NOT_FOR_EVALUATION


def run(config: SFTConfig, options: set[str], team: Team) -> None:
    metrics = evaluate(config, team, Handover(), shown="json" not in options)
    if "json" in options:
        say(json.dumps(metrics))


def evaluate(config: SFTConfig, team: Team, handover: Handover, shown: bool) -> dict[str, Any]:
    agreement.same_settings(team, config)
    given = [name for name in NOT_FOR_EVALUATION if name in config.given]
    if unused := [name for name in given if getattr(config, name) != SETTINGS[name].default]:
        notice(f"not used by eval: {', '.join(unused)}")
    split = "train" if config.test_size is None else "eval"

    model = handover.model(config, frozen=True)
    if handover.tokenizer_folder is None:
        config = replace(config, **Provenance.of(model.tokenizer_folder).of_rows(config))
    inputs = for_engine.inputs(config, site.request_of(config, team))
    with handover.dataset(config, model, evaluating=True) as dataset:
        inputs.eval.open(dataset.path(split), model.pretrained, inputs.job.objective)
    inputs.model, inputs.eval.facts = model.pretrained, dataset.facts(split)
    if own_reference := reference.of_evaluation(config, model, handover):
        inputs.reference = own_reference
    inputs.on_reference = (progress := ReferenceProgress(shown)).show
    job = engine.Run(None, team.for_engine(), for_engine.console)
    job.prepare(inputs)
    summary = dataset.splits[split]
    if shown:
        for line in summary_lines("Rows", summary, dataset.files.get("train", ())):
            say(line)
        say(f"Planned peak {size_text(job.peak_bytes)}")

    with progress:
        job.load()
    with RunProgress("eval", job.own_memory.now, visible=shown) as bar:
        metrics: dict[str, Any] = job.evaluate(bar.evaluating)
    loss = metrics["eval_loss"]
    if shown:
        others = {name: math.inf if value is None else value for name, value in metrics.items()}
        del others["eval_loss"]
        say("  ".join([f"eval_loss {loss:.6f}", *(f"{k} {v:.4f}" for k, v in others.items())]))
    return metrics | {"rows": summary.rows, "supervised_tokens": summary.supervised}
