"""A plan as people read it."""

from trimtab import choices
from trimtab.engine import engine
from trimtab.engine_settings import kernels
from trimtab.errors import DoesNotFitError
from trimtab.host.terminal import notice, say, seconds_text, size_text
from trimtab.plan import DEVICE_MEMORY, FREE_DISK, TIME_PARTS, Plan
from trimtab.plan_outline import method_of
from trimtab.plan_terms import PURPOSES

_WIDTHS = (11, 9, 7, 30, 9, 12, 13, 11)


def _parts(plan: Plan, phase: engine.Phase) -> dict[str, int]:
    """A phase's peak by purpose, at its fullest moment."""
    purposes = plan.job.purposes(phase)
    parts = {name: purposes[name] for name in PURPOSES}
    return parts | {"gaps and library": plan.job.phase_bytes(phase) - sum(parts.values())}


def _layout(plan: Plan) -> str:
    config, slices = plan.config, plan.job.vocabulary_slices
    tensor, threads = config.tensor_parallel_size, plan.site.threads
    parts = {
        f"{config.ranks}" + (f" on {config.nnodes} nodes" if config.nnodes > 1 else ""): True,
        f"{config.data_ranks} data by {tensor} tensor": tensor > 1,
        "sequence parallel": tensor > 1 and config.sequence_parallel,
        f"ZeRO stage {config.zero_stage}": True,
        f"optimizer offloaded to {config.offload_optimizer}": config.offload_optimizer != "none",
        f"weights offloaded to {config.offload_param}": config.offload_param != "none",
        "activations offloaded to cpu": config.activation_offloading,
        f"vocabulary in {slices} slices": slices > 1,
        f"{threads} thread{'s' * (threads > 1)} a rank": config.device == "cpu",
    }
    return ", ".join(part for part, applies in parts.items() if applies)


def print_plan(plan: Plan) -> None:
    config, job, model = plan.config, plan.job, plan.job.model
    method = method_of(config, model)
    say(f"Model  {config.model_name_or_path}: {model.family}, {model.parameters:,} parameters")
    say(
        f"Job    {method} of {model.trainable_parameters:,} parameters, "
        f"{'fp16' if config.fp16 else 'bf16' if config.bf16 else 'fp32'} on {config.device}, "
        f"{config.rows_per_step} {'bins' if config.packing else 'rows'} a step"
    )
    say(
        f"       micro-batches of {job.micro_batch_tokens:,} tokens, rows of up to "
        f"{plan.lengths.longest:,}, {job.recomputed_layers} of {model.layers} layers recomputed"
    )
    say(f"Ranks  {_layout(plan)}")
    if config.kernels == "auto" and kernels(config) == engine.Kernels.aten:
        notice("the fused kernels need a GPU of sm_80 or later, so the slower aten set runs")
    was_open = "tensor_parallel_size" in plan.chosen and config.nproc_per_node > 1
    if was_open and config.sequence_parallel and config.tensor_parallel_size == 1:
        notice("sequence_parallel has no effect, as the tensor size that was chosen is 1")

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
    _print_estimate(plan)
    for budget in plan.budgets:
        verdict = "Fits" if budget.needed <= budget.limit else "Does not fit"
        say(f"{verdict} {budget.name} of {size_text(budget.limit)}")
    if len(plan.fit.candidates) > 1:
        _print_candidates(plan)


def _print_estimate(plan: Plan) -> None:
    estimate = plan.choice.estimate
    shares = {part: getattr(estimate, part) / estimate.seconds for part in TIME_PARTS}
    parts = ", ".join(f"{part} {share:.0%}" for part, share in shares.items() if share >= 0.005)
    say(
        f"Estimated step time {seconds_text(estimate.seconds)}, {plan.tokens_per_second:,.0f} "
        f"tokens/s ({parts}), by {plan.site.hardware.name}"
    )


def _print_candidates(plan: Plan) -> None:
    """The choice, and the fastest of the others that fit and of those that do not."""
    first, *others = plan.fit.candidates
    fitting = sorted((other for other in others if other.fits), key=lambda c: c.estimate.seconds)
    too_large = [other for other in others if not other.fits]
    too_large.sort(key=lambda other: other.estimate.seconds)
    layers = plan.job.model.layers

    def row(*cells: object) -> None:
        say("".join(f"{cell:>{width}}" for cell, width in zip(cells, _WIDTHS, strict=True)))

    say()
    say(f"{'Auto-fit':<14}weighed {len(others) + 1} layouts for the settings that were left out")
    row("", "tensor", "stage", "offloaded", "tokens", "recomputed", "device", "estimate")
    for candidate in (first, *fitting[:3], *too_large[:2]):
        settings = choices.settings_of(candidate, layers)
        moved = {"optimizer": settings["offload_optimizer"], "weights": settings["offload_param"]}
        moved["inputs"] = "cpu" if settings["activation_offloading"] else "none"
        names = [name + ":disk" * (to == "nvme") for name, to in moved.items() if to != "none"]
        verdict = "fits" if candidate.fits else "too large"
        row(
            ("chosen" if plan.fits else "closest") if candidate is first else verdict,
            settings["tensor_parallel_size"],
            settings["zero_stage"],
            " ".join(names) or "-",
            f"{candidate.micro_batch_tokens:,}",
            candidate.recomputed_layers,
            size_text(candidate.needs.device + plan.runtime_bytes_of(candidate)),
            seconds_text(candidate.estimate.seconds),
        )
    if fitting and fitting[0].estimate.seconds < first.estimate.seconds:
        say("A plainer layout is kept where another's estimate is only a little better")


def require_fit(plan: Plan) -> None:
    """Refuses a job that does not fit, with its largest parts and what would make it fit."""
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
        raise DoesNotFitError(f"{shortage}; name a larger disk. {_advice(plan)}")

    parts = {"runtime": plan.site.process_bytes, "offloaded state": plan.host_bytes}
    if budget.name == DEVICE_MEMORY:
        parts = {"runtime": plan.runtime_bytes}
    if budget.name == DEVICE_MEMORY or plan.config.device == "cpu":
        parts |= _parts(plan, max(engine.Phase, key=plan.job.phase_bytes))
    largest = sorted((part for part in parts.items() if part[1]), key=lambda part: -part[1])[:4]
    if parts["runtime"] * (plan.config.nproc_per_node if of_a_node else 1) >= budget.limit:
        shortage += ", and the runtime alone needs more than that"
    raise DoesNotFitError(
        f"{shortage}. {'Largest parts of each rank' if of_a_node else 'Its largest parts'}: "
        f"{', '.join(f'{name} {size_text(size)}' for name, size in largest)}. {_advice(plan)}"
    )


def _advice(plan: Plan) -> str:
    if not plan.remedies:
        return "No change that was tried fits; it needs more memory, or a smaller model"
    lines = []
    for changes_result, heading in (
        (False, "It fits, and trains the same, with any of:"),
        (True, "It fits, with another result, with any of:"),
    ):
        if found := [one for one in plan.remedies if one.changes_result == changes_result]:
            lines += [heading, *(f"  {remedy.flags}" for remedy in found)]
    if any("--nproc_per_node" in line or "--nnodes" in line for line in lines):
        lines.append("More ranks need as many GPUs, and several nodes a launcher.")
    if plan.config.deepspeed is not None:
        lines.append("Where DeepSpeed's or Accelerate's config sets one of these, change it there.")
    return "\n".join(lines)
