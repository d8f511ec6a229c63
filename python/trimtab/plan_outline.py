"""What plan.json says of a job once for all ranks, so that a report needs no model or engine."""

from typing import Any

from trimtab.engine import engine
from trimtab.settings.config import SFTConfig

_TIMELINE_POINTS = 400


def method_of(config: SFTConfig, model: engine.Model) -> str:
    lora = "LoRA" if model.quantisation == engine.Quantisation.none else "QLoRA"
    return lora if config.use_peft else "full fine-tuning"


def outline(config: SFTConfig, job: engine.Job, longest_row: int) -> dict[str, Any]:
    sizes = ("family", "layers", "parameters", "trainable_parameters")
    facts = {name: getattr(job.model, name) for name in sizes} | {
        "method": method_of(config, job.model),
        "rows_per_step": config.rows_per_step,
        "longest_row": longest_row,
    }
    timeline = [
        {name: getattr(stretch, name) for name in ("segment", "name", "ops", "first_ops", "bytes")}
        for stretch in engine.step_timeline(job, _TIMELINE_POINTS)
    ]
    return {"job": facts, "timeline": timeline}
