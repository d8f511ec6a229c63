"""A plan as people read it."""

from trimtab.engine import engine
from trimtab.errors import DoesNotFitError
from trimtab.planning import DEVICE_MEMORY, FREE_DISK, Budget, Plan
from trimtab.terminal import say, size_text

_PURPOSES = ("weights", "gradients", "optimizer", "activations", "logits", "scratch")


def _parts(plan: Plan, phase: engine.Phase) -> dict[str, int]:
    """A phase's peak by purpose, at its fullest moment."""
    purposes = plan.job.purposes(phase)
    parts = {name: purposes[name] for name in _PURPOSES}
    return parts | {"gaps and library": plan.job.phase_bytes(phase) - sum(parts.values())}


def _layout(plan: Plan) -> str:
    config, slices = plan.config, plan.job.vocabulary_slices
    tensor = config.tensor_parallel_size
    parts = {
        f"{config.ranks}" + (f" on {config.nnodes} nodes" if config.nnodes > 1 else ""): True,
        f"{config.data_ranks} data by {tensor} tensor": tensor > 1,
        "sequence parallel": tensor > 1 and config.sequence_parallel,
        f"ZeRO stage {config.zero_stage}": True,
        f"optimizer offloaded to {config.offload_optimizer}": config.offload_optimizer != "none",
        f"weights offloaded to {config.offload_param}": config.offload_param != "none",
        "activations offloaded to cpu": config.activation_offloading,
        f"vocabulary in {slices} slices": slices > 1,
        f"{plan.threads} thread{'s' * (plan.threads > 1)} a rank": config.device == "cpu",
    }
    return ", ".join(part for part, applies in parts.items() if applies)


def print_plan(plan: Plan) -> None:
    config, job, model = plan.config, plan.job, plan.job.model
    lora = "LoRA" if model.quantisation == engine.Quantisation.none else "QLoRA"
    method = lora if config.use_peft else "full fine-tuning"
    say(f"Model  {config.model_name_or_path}: {model.family}, {model.parameters:,} parameters")
    say(
        f"Job    {method} of {model.trainable_parameters:,} parameters, "
        f"{'fp16' if config.fp16 else 'bf16' if config.bf16 else 'fp32'} on {config.device}, "
        f"{config.rows_per_step} {'bins' if config.packing else 'rows'} a step"
    )
    say(
        f"       micro-batches of {job.micro_batch_tokens:,} tokens, rows of up to "
        f"{plan.longest_row:,}, {job.recomputed_layers} of {model.layers} layers recomputed"
    )
    say(f"Ranks  {_layout(plan)}")

    def row(label: str, cells: list[str]) -> None:
        say(f"{label:<18}" + "".join(f"{cell:>13}" for cell in cells))

    say()
    row("Each rank" if config.ranks > 1 else "Rank 0", [phase.name for phase in engine.Phase])
    parts = [_parts(plan, phase) for phase in engine.Phase]
    for name in parts[0]:
        if any(part[name] for part in parts):
            row(f"  {name}", [size_text(part[name]) if part[name] else "-" for part in parts])
    row("  phase peak", [size_text(job.phase_bytes(phase)) for phase in engine.Phase])
    say()
    host = f"+ {size_text(plan.host_bytes)} offloaded "
    say(
        f"Planned peak {size_text(plan.peak_bytes)} = {size_text(job.device_bytes)} "
        f"{host if plan.host_bytes and config.device == 'cpu' else ''}"
        f"+ {size_text(plan.runtime_bytes)} of runtime"
    )
    if config.ranks > 1 or plan.host_bytes or plan.disk_bytes:
        disk = f", and {size_text(plan.node_disk_bytes)} of disk" if plan.disk_bytes else ""
        say(f"A node needs {size_text(plan.node_bytes)} of host memory{disk}")
    if config.ranks > 1:
        sent = {"data": job.traffic.data, "tensor": job.traffic.tensor}
        axes = (f"{size_text(size)} along the {axis} axis" for axis, size in sent.items() if size)
        say(f"In a step of the longest rows, each rank sends {' and '.join(axes)}")
    for budget in plan.budgets:
        verdict = "Fits" if budget.needed <= budget.limit else "Does not fit"
        say(f"{verdict} {budget.name} of {size_text(budget.limit)}")


def require_fit(plan: Plan) -> None:
    """Refuses a job that does not fit, with its largest parts and what would shrink them."""
    if plan.fits:
        return
    budget = max(plan.budgets, key=lambda budget: budget.needed - budget.limit)
    of_a_node = plan.config.ranks > 1 and budget.name != DEVICE_MEMORY
    shortage = (
        f"{'a node' if of_a_node else 'the job'} needs {size_text(budget.needed)}, which is "
        f"{size_text(budget.needed - budget.limit)} more than the {budget.name} of "
        f"{size_text(budget.limit)}"
    )
    if budget.name == FREE_DISK:
        raise DoesNotFitError(f"{shortage}; name a larger disk, or offload less to it")

    parts = {"runtime": plan.process_bytes, "offloaded state": plan.host_bytes}
    if budget.name == DEVICE_MEMORY:
        parts = {"runtime": plan.runtime_bytes}
    if budget.name == DEVICE_MEMORY or plan.config.device == "cpu":
        parts |= _parts(plan, max(engine.Phase, key=plan.job.phase_bytes))
    largest = sorted((part for part in parts.items() if part[1]), key=lambda part: -part[1])[:4]
    advice = f"These would shrink it: {', '.join(_remedies(plan, budget))}"
    if parts["runtime"] * (plan.config.nproc_per_node if of_a_node else 1) >= budget.limit:
        advice = "The runtime alone needs more than that, so the budget has to grow"
    raise DoesNotFitError(
        f"{shortage}. {'Largest parts of each rank' if of_a_node else 'Its largest parts'}: "
        f"{', '.join(f'{name} {size_text(size)}' for name, size in largest)}. {advice}"
    )


def _remedies(plan: Plan, budget: Budget) -> list[str]:
    config, job = plan.config, plan.job
    # Offloading to host memory relieves only the device; a node's memory, only the disk does.
    place = "cpu" if budget.name == DEVICE_MEMORY else "nvme"
    counts_device = budget.name == DEVICE_MEMORY or config.device == "cpu"
    movable = ("none",) if place == "cpu" else ("none", "cpu") if counts_device else ("cpu",)
    remedies = {
        "--use_peft": not config.use_peft,
        f"--offload_optimizer {place}": not config.use_peft and config.offload_optimizer in movable,
        f"--offload_param {place}": config.offload_param in movable,
        "a higher --zero_stage": config.data_ranks > 1 and config.zero_stage < 3 and counts_device,
        "--sequence_parallel": config.tensor_parallel_size > 1
        and not config.sequence_parallel
        and counts_device,
        "--gradient_checkpointing true": job.recomputed_layers < job.model.layers and counts_device,
        "a smaller --micro_batch_tokens": job.micro_batch_tokens > plan.longest_row
        and counts_device,
        "--bf16": config.use_peft and not (config.bf16 or config.fp16),
        "--load_in_4bit": config.use_peft
        and job.model.quantisation == engine.Quantisation.none
        and not job.model.transposed,
        "a smaller --max_length": counts_device or config.activation_offloading,
    }
    return [name for name, helps in remedies.items() if helps]
