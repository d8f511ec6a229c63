"""trimtab plan"""

import json

from trimtab.handover import Handover
from trimtab.plan_report import print_plan, require_fit
from trimtab.planning import Plan, make_plan
from trimtab.settings.config import SFTConfig
from trimtab.terminal import notice


def plan_of(config: SFTConfig, handover: Handover) -> Plan:
    model = handover.model(config)
    longest_row = config.max_length
    if config.dataset_name is not None or handover.train_rows:
        with handover.dataset(config, model) as dataset:
            longest_row = dataset.longest
    assert longest_row is not None
    if config.resume_from_checkpoint:
        notice(
            "plan reads no checkpoint; a resumed run may keep that one's rows a step and choices"
        )
    return make_plan(config, model, longest_row, launching=None)


def run(config: SFTConfig, options: set[str]) -> None:
    plan = plan_of(config, Handover())
    if "program" in options:
        print(plan.job.program_text(), end="")
    elif "json" in options:
        print(json.dumps(plan.to_json(), indent=2))
    else:
        print_plan(plan)
    require_fit(plan)
