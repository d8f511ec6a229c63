"""A plan as people read it."""

from typing import Any

from trimtab.engine import engine
from trimtab.host.terminal import notice, say, seconds_text, size_text
from trimtab.settings.config import SFTConfig
from trimtab.settings.for_engine import kernels

Record = dict[str, Any]  # as plan.json

_WIDTHS = (11, 9, 7, 28, 11, 12, 13, 11)


def print_plan(record: Record, plan: engine.Plan, config: SFTConfig) -> None:
    job, settings, rank = record["job"], record["settings"], record["ranks"][0]
    method = f"{config.objective}, " * (config.objective != "sft") + job["method"]
    say(f"Model  {config.model_name_or_path}: {job['family']}, {job['parameters']:,} parameters")
    say(
        f"Job    {method} of {job['trainable_parameters']:,} parameters, "
        f"{'fp16' if config.fp16 else 'bf16' if config.bf16 else 'fp32'} on {config.device}, "
        f"{job['rows_per_step']} {'bins' if config.packing else 'rows'} a step"
    )
    say(
        f"       micro-batches of {settings['micro_batch_tokens']:,} tokens, rows of up to "
        f"{job['longest_row']:,}, {settings['recomputed_layers']} of {job['layers']} layers "
        "recomputed"
    )
    if job["longest_row"] > settings["micro_batch_tokens"]:
        say("       a longer row goes in tiles of that size, with all layers recomputed")
    say(f"Ranks  {_layout(settings, config)}")
    if config.kernels == "auto" and kernels(config) == engine.Kernels.aten:
        notice("the fused kernels need a GPU of sm_80 or later, so the slower aten set runs")
    was_open = "tensor_parallel_size" in record["chosen"] and config.nproc_per_node > 1
    if was_open and settings["sequence_parallel"] and settings["tensor_parallel_size"] == 1:
        notice("sequence_parallel has no effect, as the tensor size that was chosen is 1")

    _print_phases(rank, "Each rank" if config.ranks > 1 else "Rank 0")
    host, disk = rank["host_bytes"], rank["disk_bytes"]
    say(
        f"Planned peak {size_text(plan.peak_bytes)} = {size_text(rank['device_bytes'])} "
        f"{f'+ {size_text(host)} offloaded ' if host and config.device == 'cpu' else ''}"
        f"+ {size_text(rank['runtime_bytes'])} of runtime"
    )
    if config.ranks > 1 or host or disk:
        of_disk = f", and {size_text(record['node']['disk_bytes'])} of disk" if disk else ""
        say(f"A node needs {size_text(record['node']['host_bytes'])} of host memory{of_disk}")
    if config.ranks > 1:
        sent = rank["sent_bytes"]
        axes = (f"{size_text(size)} along the {axis} axis" for axis, size in sent.items() if size)
        say(f"In a step of the longest rows, each rank sends {' and '.join(axes)}")
    _print_estimate(record["estimate"])
    for budget in record["budgets"]:
        verdict = "Fits" if budget["needed"] <= budget["limit"] else "Does not fit"
        say(f"{verdict} {budget['name']} of {size_text(budget['limit'])}")
    if len(record["candidates"]) > 1:
        _print_candidates(record, plan.candidate_totals)


def _inputs(settings: Record) -> str:
    """Where the inputs of recomputed layers are offloaded to."""
    return {False: "none", True: "cpu", "nvme": "nvme"}[settings["activation_offloading"]]


def _layout(settings: Record, config: SFTConfig) -> str:
    tensor, threads = settings["tensor_parallel_size"], settings["threads"]
    experts, context = settings["expert_parallel_size"], settings["context_parallel_size"]
    optimizer, weights = settings["offload_optimizer"], settings["offload_param"]
    parts = {
        f"{config.ranks}" + (f" on {config.nnodes} nodes" if config.nnodes > 1 else ""): True,
        f"{config.ranks // tensor} data by {tensor} tensor": tensor > 1,
        f"experts divided among {experts}": experts > 1,
        f"long rows divided among {context}": context > 1,
        "sequence parallel": tensor > 1 and settings["sequence_parallel"],
        f"ZeRO stage {settings['zero_stage']}": True,
        f"optimizer offloaded to {optimizer}": optimizer != "none",
        f"weights offloaded to {weights}": weights != "none",
        f"activations offloaded to {_inputs(settings)}": settings["activation_offloading"],
        f"vocabulary in {settings['vocabulary_slices']} slices": settings["vocabulary_slices"] > 1,
        f"{threads} thread{'s' * (threads > 1)} a rank": config.device == "cpu",
    }
    return ", ".join(part for part, applies in parts.items() if applies)


def _print_phases(rank: Record, heading: str) -> None:
    """Each phase's peak by purpose, at its fullest moment."""

    def row(label: str, cells: list[str]) -> None:
        say(f"{label:<18}" + "".join(f"{cell:>13}" for cell in cells))

    peaks = rank["phases"]
    parts = [
        purposes | {"gaps and library": peaks[phase] - sum(purposes.values())}
        for phase, purposes in rank["purposes"].items()
    ]
    say()
    row(heading, list(peaks))
    for name in parts[0]:
        if any(part[name] for part in parts):
            row(f"  {name}", [size_text(part[name]) if part[name] else "-" for part in parts])
    row("  phase peak", [size_text(peak) for peak in peaks.values()])
    say()


def _print_estimate(estimate: Record) -> None:
    seconds = estimate["step_seconds"]
    shares = {part: own / seconds for part, own in estimate["seconds"].items()}
    parts = ", ".join(f"{part} {share:.0%}" for part, share in shares.items() if share >= 0.005)
    say(
        f"Estimated step time {seconds_text(seconds)}, {estimate['tokens_per_second']:,.0f} "
        f"tokens/s ({parts}), by {estimate['hardware']}"
    )
    if in_bf16 := estimate["bf16_step_seconds"]:
        gain = seconds / in_bf16
        verdict = f"{gain:.1f} times as fast" if gain >= 1.1 else "no faster"
        say(f"With --bf16, a step would be {verdict} on this CPU")


def _print_candidates(record: Record, totals: list[int]) -> None:
    """The choice, and the fastest of the others that fit and of those that do not."""
    every = [
        one | {"total": total} for one, total in zip(record["candidates"], totals, strict=True)
    ]
    first = next(one for one in every if one["chosen"])
    fitting = [one for one in every if one["fits"] and not one["chosen"]]
    too_large = [one for one in every if not one["fits"] and not one["chosen"]]
    sizes = ["tensor"] + [
        axis
        for axis in ("expert", "context")
        if any(one["settings"][f"{axis}_parallel_size"] > 1 for one in every)
    ]
    widths = (_WIDTHS[0], _WIDTHS[1] + sum(len(axis) + 1 for axis in sizes[1:]), *_WIDTHS[2:])

    def row(*cells: object) -> None:
        say("".join(f" {cell:>{width - 1}}" for cell, width in zip(cells, widths, strict=True)))

    say()
    say(f"{'Auto-fit':<14}weighed {len(every)} layouts for the settings that were left out")
    row("", "/".join(sizes), "stage", "offloaded", "tokens", "recomputed", "device", "estimate")
    for candidate in (first, *fitting[:3], *too_large[:2]):
        settings = candidate["settings"]
        moved = {"optimizer": settings["offload_optimizer"], "weights": settings["offload_param"]}
        moved["inputs"] = _inputs(settings)
        names = [name + ":disk" * (to == "nvme") for name, to in moved.items() if to != "none"]
        verdict = "fits" if candidate["fits"] else "too large"
        recomputed = settings["gradient_checkpointing"]
        row(
            ("chosen" if record["fits"] else "closest") if candidate is first else verdict,
            "/".join(str(settings[f"{axis}_parallel_size"]) for axis in sizes),
            settings["zero_stage"],
            " ".join(names) or "-",
            f"{settings['micro_batch_tokens']:,}",
            record["job"]["layers"] if recomputed is True else int(recomputed),
            size_text(candidate["total"]),
            seconds_text(candidate["step_seconds"]),
        )
    if fitting and fitting[0]["step_seconds"] < first["step_seconds"]:
        say("A plainer layout is kept where another's estimate is only a little better")
