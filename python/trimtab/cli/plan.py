"""trimtab plan"""

import itertools
import json
from pathlib import Path

from trimtab.data.preview import pieces
from trimtab.data.row_file import Tokens, read_rows
from trimtab.data.tokenizer import Tokenizer
from trimtab.handover import Handover
from trimtab.host.terminal import notice
from trimtab.model import SourceModel
from trimtab.plan import Lengths, Plan
from trimtab.plan_report import print_plan, require_fit
from trimtab.planning import make_plan
from trimtab.settings.config import SETTINGS, SFTConfig

_ROWS_SHOWN = 2


def plan_of(config: SFTConfig, handover: Handover) -> Plan:
    return _plan_and_rows(config, handover, handover.model(config))[0]


def _plan_and_rows(
    config: SFTConfig, handover: Handover, model: SourceModel
) -> tuple[Plan, list[Tokens]]:
    if config.dataset_name is not None or handover.train_rows:
        with (
            handover.dataset(config, model) as dataset,
            Path(dataset.path("train")).open("rb") as file,
        ):
            lengths = Lengths.of(dataset)
            rows = list(itertools.islice(read_rows(file), _ROWS_SHOWN))
    else:
        assert config.max_length is not None
        lengths, rows = Lengths(config.max_length, config.max_length), []
    if config.resume_from_checkpoint:
        notice(
            "plan reads no checkpoint; a resumed run may keep that one's rows a step and choices"
        )
    return make_plan(config, model, lengths, launching=None), rows


def run(config: SFTConfig, options: set[str], html: Path | None = None) -> None:
    handover = Handover()
    model = handover.model(config)
    plan, rows = _plan_and_rows(config, handover, model)
    if "program" in options:
        print(plan.job.program_text(), end="")
    elif "json" in options:
        print(json.dumps(plan.to_json(), indent=2))
    else:
        print_plan(plan)
    if html:
        _write_page(html, plan, model, rows)
    require_fit(plan)


def _write_page(path: Path, plan: Plan, model: SourceModel, rows: list[Tokens]) -> None:
    # Loaded only now, like the tokenizer: the plan counts what this process holds as runtime.
    from trimtab.report.page import plan_page, write_page
    from trimtab.report.records import PlanRecord
    from trimtab.report.shapes import shaped

    shown = []
    if rows:
        tokenizer = Tokenizer(model.tokenizer_folder, plan.config)
        shown = [pieces(row, tokenizer) for row in rows]
    settings = {name: getattr(plan.config, name) for name in SETTINGS}
    write_page(path, plan_page(shaped(PlanRecord, plan.to_json()), settings, shown))
    notice(f"wrote {path}")
