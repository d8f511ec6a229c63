"""trimtab plan"""

import itertools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.cli import reference, replies
from trimtab.cli.handover import Handover
from trimtab.data.preview import pieces
from trimtab.data.row_file import Tokens, read_examples
from trimtab.data.tokenizer import Tokenizer
from trimtab.engine import engine
from trimtab.host.terminal import notice, say
from trimtab.launch import site
from trimtab.report.plan_text import print_plan
from trimtab.settings.config import SETTINGS, SFTConfig
from trimtab.settings.for_engine import LAYOUT, console
from trimtab.settings.rules import evaluates

_ROWS_SHOWN = 2


class Planned(NamedTuple):
    plan: engine.Plan
    record: dict[str, Any]  # as plan.json
    tokenizer_folder: Path
    first_rows: list[Tokens]


def plan_of(config: SFTConfig, handover: Handover) -> Planned:
    model = handover.model(config)
    request = site.request_of(config, None)
    inputs = engine.RunInputs()  # whose rows count as runtime, as they do in a run
    if config.dataset_name is not None or handover.train_rows:
        with (
            handover.dataset(config, model) as dataset,
            Path(dataset.path("train")).open("rb") as file,
        ):
            inputs.train.open(dataset.path("train"), model.pretrained, request.objective)
            if evaluates(config) and "eval" in dataset.splits:
                inputs.eval.open(dataset.path("eval"), model.pretrained, request.objective)
            request.cache = replies.cache_for(config, [len(one["ids"]) for one in dataset.samples])
            examples = itertools.islice(read_examples(file, config), _ROWS_SHOWN)
            lengths, rows = inputs.lengths(), [row for one in examples for row in one.sequences]
    else:
        assert config.max_length is not None
        lengths, rows = engine.Lengths.up_to(config.max_length, request.objective), []
        request.cache = replies.cache_for(config, [config.max_length] * config.eval_samples)
    if config.resume_from_checkpoint:
        notice(
            "plan reads no checkpoint; a resumed run may keep that one's rows a step and choices"
        )
    plan = engine.plan_on_paper(request, model.pretrained, lengths, console)
    if own_reference := reference.of_training(config, model):
        plan.add_reference(model.pretrained, own_reference)
    return Planned(plan, plan.record(model.pretrained), model.tokenizer_folder, rows)


def _with_longest_rows(config: SFTConfig) -> SFTConfig:
    if config.dataset_name is not None or "max_length" in config.given:
        notice("--longest plans for rows of the length that it finds, not for the job's own")
    config = replace(config, dataset_name=None)
    model, request = Handover().model(config), site.request_of(config, None)
    request.cache = replies.cache_for(config, [0] * config.eval_samples)
    return replace(config, max_length=engine.longest_row(request, model.pretrained, console))


def run(config: SFTConfig, options: set[str], html: Path | None = None) -> None:
    if "longest" in options:
        config = _with_longest_rows(config)
    found = plan_of(config, Handover())
    if "longest" in options:
        found.record["settings"]["max_length"] = config.max_length
    if "program" in options:
        print(found.plan.program_text(), end="")
    elif "json" in options:
        print(json.dumps(found.record, indent=2))
    else:
        print_plan(found.record, found.plan, config)
        if "longest" in options and found.record["fits"]:
            say(f"The largest max_length that fits is {config.max_length}")
    if html:
        _write_page(html, found, config)
    found.plan.require_fit()


def _write_page(path: Path, found: Planned, config: SFTConfig) -> None:
    # Loaded only now, like the tokenizer: the plan counts what this process holds as runtime.
    from trimtab.report.page import plan_page, write_page
    from trimtab.report.records import PlanRecord
    from trimtab.report.shapes import shaped

    shown = []
    if found.first_rows:
        tokenizer = Tokenizer(found.tokenizer_folder, config)
        shown = [pieces(row, tokenizer) for row in found.first_rows]
    settings = {name: getattr(config, name) for name in SETTINGS}
    settings |= {name: found.record["settings"][name] for name in LAYOUT}
    write_page(path, plan_page(shaped(PlanRecord, found.record), settings, shown))
    notice(f"wrote {path}")
