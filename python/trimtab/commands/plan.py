"""trimtab plan"""

import json

from trimtab.data.dataset import Dataset
from trimtab.model import SourceModel
from trimtab.plan_report import print_plan, require_fit
from trimtab.planning import make_plan
from trimtab.settings.config import SFTConfig
from trimtab.terminal import notice


def run(config: SFTConfig, options: set[str]) -> None:
    model = SourceModel(config)
    longest_row = config.max_length
    if config.dataset_name is not None:
        with Dataset(config, model.tokenizer_folder, model.description.vocabulary) as dataset:
            longest_row = dataset.longest
    assert longest_row is not None
    if config.resume_from_checkpoint:
        notice(
            "plan reads no checkpoint; a resumed run may keep that one's rows a step and choices"
        )

    plan = make_plan(config, model, longest_row, launching=None)
    if "program" in options:
        print(plan.job.program_text(), end="")
    elif "json" in options:
        print(json.dumps(plan.to_json(), indent=2))
    else:
        print_plan(plan)
    require_fit(plan)
