"""trimtab eval, as each rank runs it."""

import json
import math
from dataclasses import replace
from typing import Any

from trimtab import identity, offload
from trimtab.adapter_base import require_its_base
from trimtab.data.dataset import summary_lines
from trimtab.engine import engine
from trimtab.engine_settings import run_settings
from trimtab.handover import Handover
from trimtab.host.terminal import notice, say, size_text
from trimtab.hub.provenance import OF_ROWS, Provenance
from trimtab.launch import agreement
from trimtab.launch.team import Team
from trimtab.plan import Lengths
from trimtab.plan_report import require_fit
from trimtab.planning import plan_for_launch
from trimtab.progress import RunProgress
from trimtab.settings.config import SETTINGS, SFTConfig
from trimtab.settings.subject import ONLY_FOR_TRAINING
from trimtab.training import evaluation_metrics


def run(config: SFTConfig, options: set[str], team: Team) -> None:
    metrics = evaluate(config, team, Handover(), shown="json" not in options)
    if "json" in options:
        say(json.dumps(metrics))


def evaluate(config: SFTConfig, team: Team, handover: Handover, shown: bool) -> dict[str, Any]:
    agreement.same_settings(team, config)
    given = [name for name in ONLY_FOR_TRAINING if name in config.given]
    if unused := [name for name in given if getattr(config, name) != SETTINGS[name].default]:
        notice(f"not used by eval: {', '.join(unused)}")
    split = "train" if config.test_size is None else "eval"

    model = handover.model(config, frozen=True)
    if handover.tokenizer_folder is None:
        recorded = Provenance.of(model.tokenizer_folder).settings
        unset = [name for name in OF_ROWS if getattr(config, name) is None]
        config = replace(config, **{name: recorded[name] for name in unset if name in recorded})
    vocabulary = model.description.vocabulary
    with handover.dataset(config, model, evaluating=True) as dataset:
        agreement.same_rows(team, identity.of_rows(dataset, split))
        rows = engine.RowFile(dataset.path(split), vocabulary)
    summary = dataset.splits[split]
    plan = plan_for_launch(config, model, Lengths.of(dataset, split), team)
    with team.unanimous():
        require_fit(plan)
    if model.adapter_folder or team.info.ranks > 1:
        facts = identity.of_model(model, team)
        agreement.same_model(team, facts | identity.of_adapter(model))
        with team.unanimous():
            require_its_base(model, facts, handover.origin)
    if shown:
        for line in summary_lines("Rows", summary, dataset.files.get("train", ())):
            say(line)
        say(f"Planned peak {size_text(plan.peak_bytes)}")

    session = offload.load_session(
        plan.config, plan.job, team, model.weights(), run_settings(config)
    )
    with RunProgress("eval", config.device, visible=shown) as bar:

        def go_on(done: int) -> bool:
            bar.evaluating(done, summary.rows)
            return True

        loss = session.evaluate(rows, go_on)
    assert loss is not None
    metrics = evaluation_metrics(loss)
    if shown:
        say(f"eval_loss {loss:.6f}  eval_perplexity {metrics['eval_perplexity'] or math.inf:.4f}")
    return metrics | {"rows": summary.rows, "supervised_tokens": summary.supervised}
