"""What plan.json says once for all ranks, so that a report needs neither model nor engine."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from trimtab.engine import engine

if TYPE_CHECKING:
    from trimtab.planning import Plan

_TIMELINE_POINTS = 400


def outline(plan: "Plan") -> dict[str, Any]:
    model = plan.job.model
    lora = "LoRA" if model.quantisation == engine.Quantisation.none else "QLoRA"
    job = {
        name: getattr(model, name)
        for name in ("family", "layers", "parameters", "trainable_parameters")
    }
    job |= {
        "method": lora if plan.config.use_peft else "full fine-tuning",
        "rows_per_step": plan.config.rows_per_step,
        "longest_row": plan.longest_row,
    }
    timeline = [
        {name: getattr(stretch, name) for name in ("segment", "name", "ops", "first_ops", "bytes")}
        for stretch in engine.step_timeline(plan.job, _TIMELINE_POINTS)
    ]
    return {
        "job": job,
        "node": {"host_bytes": plan.node_bytes, "disk_bytes": plan.node_disk_bytes},
        "budgets": [asdict(budget) for budget in plan.budgets],
        "timeline": timeline,
    }
