"""The settings that change only memory and speed, and the values that are open to auto-fit."""

import itertools
from dataclasses import replace
from typing import Any

from trimtab.engine import engine
from trimtab.settings.config import SETTINGS, SFTConfig
from trimtab.settings.rules import plain_stage

LAYOUT = (
    *("tensor_parallel_size", "sequence_parallel", "zero_stage"),
    *("offload_optimizer", "offload_param", "activation_offloading"),
)
CHOOSABLE = (*LAYOUT, "micro_batch_tokens", "gradient_checkpointing")

Settings = dict[str, Any]


def left_open(config: SFTConfig) -> list[str]:
    automatic = {"gradient_checkpointing"} if config.gradient_checkpointing == "auto" else set()
    return [name for name in CHOOSABLE if name not in config.given - automatic]


def with_given(config: SFTConfig, settings: Settings) -> SFTConfig:
    """As if the user had given them, but that another tensor size keeps the rows of a step."""
    tensor = settings.get("tensor_parallel_size", config.tensor_parallel_size)
    if tensor != config.tensor_parallel_size:
        settings = settings | {"total_train_batch_size": config.rows_per_step}
    return replace(config, **settings, given=config.given | settings.keys())


def without(config: SFTConfig, names: tuple[str, ...]) -> SFTConfig:
    """As if the user had left these out."""
    config = with_given(config, {name: SETTINGS[name].default for name in names})
    config = replace(config, given=config.given - set(names))
    return replace(config, zero_stage=plain_stage(config))


def other_layouts(
    config: SFTConfig, model: engine.Model, frozen: bool, limits_device: bool
) -> list[Settings]:
    """Those that the settings allow besides their own, the nearest first."""
    own = {name: getattr(config, name) for name in LAYOUT}
    values = _values(config, model, frozen, limits_device)
    axes = [[own[name]] if name in config.given else values[name] for name in LAYOUT]
    layouts = (dict(zip(LAYOUT, layout, strict=True)) for layout in itertools.product(*axes))
    others = [layout for layout in layouts if layout != own and _is_worth_trying(config, layout)]
    return sorted(others, key=lambda layout: sum(layout[name] != own[name] for name in LAYOUT))


def _values(
    config: SFTConfig, model: engine.Model, frozen: bool, limits_device: bool
) -> dict[str, list[Any]]:
    local = config.nproc_per_node
    most = min(local, model.vocabulary // (config.vocabulary_slices or 1))
    sizes = [size for size in range(1, most + 1) if local % size == 0]
    disk = ["nvme"] if config.nvme_path else []
    # A CPU's device and host are one memory. Offload saves none, but for the weights that ranks
    # then share, and must not serve to get round device_memory.
    on_gpu = config.device == "cuda"
    shares = on_gpu or (local > 1 and not limits_device)
    recomputes = config.gradient_checkpointing not in (False, 0) and not frozen
    return {
        "tensor_parallel_size": [size for size in sizes if model.divides_among(size)],
        "sequence_parallel": [False, True],
        "zero_stage": [0, 3] if frozen else [0, 1, 2, 3],
        "offload_optimizer": ["none"] if frozen else ["none", *["cpu"] * on_gpu, *disk],
        "offload_param": ["none", *["cpu"] * shares, *disk],
        "activation_offloading": [False, *[True] * (on_gpu and recomputes)],
    }


def _is_worth_trying(config: SFTConfig, layout: Settings) -> bool:
    """Leaves out those that are another under a second name, or would void a given setting."""
    tensor, stage = layout["tensor_parallel_size"], layout["zero_stage"]
    chosen_size = tensor != config.tensor_parallel_size
    # A size that is chosen comes with sequence parallelism, for the memory that it saves.
    follows_size = "sequence_parallel" not in config.given and (chosen_size or tensor == 1)
    if follows_size and layout["sequence_parallel"] != (tensor > 1):
        return False
    if tensor < config.ranks:
        return True
    if "zero_stage" in config.given:
        return not chosen_size
    # Without data-parallel ranks, a stage decides only whether gradients follow the optimizer.
    return bool(stage == 0 or (stage == 2 and layout["offload_optimizer"] != "none"))


def settings_of(candidate: engine.Candidate, layers: int) -> Settings:
    layout, recomputed = candidate.distribution, candidate.recomputed_layers
    return {
        "tensor_parallel_size": layout.mesh.tensor_ranks,
        "sequence_parallel": layout.sequence_parallel,
        "zero_stage": layout.zero_stage,
        "offload_optimizer": layout.optimizer.name,
        "offload_param": layout.parameters.name,
        "activation_offloading": layout.offload_activations,
        "micro_batch_tokens": candidate.micro_batch_tokens,
        "gradient_checkpointing": recomputed if 0 < recomputed < layers else recomputed > 0,
    }
