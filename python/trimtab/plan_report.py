"""A plan as people read it."""

from trimtab.engine import engine
from trimtab.errors import DoesNotFitError
from trimtab.planning import Plan
from trimtab.terminal import say, size_text

_PURPOSES = ("weights", "gradients", "optimizer", "activations", "logits", "scratch")


def _parts(plan: Plan, phase: engine.Phase) -> dict[str, int]:
    """A phase's peak by purpose, at its fullest moment."""
    purposes = plan.job.purposes(phase)
    parts = {name: purposes[name] for name in _PURPOSES}
    return parts | {"gaps and library": plan.job.phase_bytes(phase) - sum(parts.values())}


def print_plan(plan: Plan) -> None:
    config, job, model = plan.config, plan.job, plan.job.model
    method = "LoRA" if config.use_peft else "full fine-tuning"
    say(f"Model  {config.model_name_or_path}: {model.family}, {model.parameters:,} parameters")
    say(
        f"Job    {method} of {model.trainable_parameters:,} parameters, "
        f"{'bf16' if config.bf16 else 'fp32'} on {config.device}, "
        f"{config.rows_per_step} {'bins' if config.packing else 'rows'} a step"
    )
    say(
        f"       micro-batches of {job.micro_batch_tokens:,} tokens, rows of up to "
        f"{plan.longest_row:,}, {job.recomputed_layers} of {model.layers} layers recomputed"
    )

    def row(label: str, cells: list[str]) -> None:
        say(f"{label:<18}" + "".join(f"{cell:>13}" for cell in cells))

    say()
    row("Rank 0", [phase.name for phase in engine.Phase])
    parts = [_parts(plan, phase) for phase in engine.Phase]
    for name in parts[0]:
        if any(part[name] for part in parts):
            row(f"  {name}", [size_text(part[name]) if part[name] else "-" for part in parts])
    row("  phase peak", [size_text(job.phase_bytes(phase)) for phase in engine.Phase])
    say()
    say(
        f"Planned peak {size_text(plan.peak_bytes)} = {size_text(job.device_bytes)} "
        f"+ {size_text(plan.runtime_bytes)} of runtime"
    )
    for budget in plan.budgets:
        verdict = "Fits" if budget.needed <= budget.limit else "Does not fit"
        say(f"{verdict} {budget.name} of {size_text(budget.limit)}")


def require_fit(plan: Plan) -> None:
    """Refuses a job that does not fit, with its largest parts and what would shrink them."""
    if plan.fits:
        return
    config, job = plan.config, plan.job
    budget = max(plan.budgets, key=lambda budget: budget.needed - budget.limit)
    parts = _parts(plan, max(engine.Phase, key=job.phase_bytes)) | {"runtime": plan.runtime_bytes}
    largest = sorted(parts.items(), key=lambda part: -part[1])[:4]
    remedies = {
        "--use_peft": not config.use_peft,
        "--gradient_checkpointing true": job.recomputed_layers < job.model.layers,
        "a smaller --micro_batch_tokens": job.micro_batch_tokens > plan.longest_row,
        "--bf16": config.use_peft and not config.bf16,
        "a smaller --max_length": True,
    }
    advice = (
        f"These would shrink it: {', '.join(name for name, helps in remedies.items() if helps)}"
    )
    if budget.needed - budget.limit >= job.device_bytes:
        advice = "The runtime alone needs more than that, so the budget has to grow"
    raise DoesNotFitError(
        f"the job needs {size_text(budget.needed)}, which is "
        f"{size_text(budget.needed - budget.limit)} more than the {budget.name} of "
        f"{size_text(budget.limit)}. Its largest parts: "
        f"{', '.join(f'{name} {size_text(size)}' for name, size in largest)}. "
        f"{advice}"
    )
