"""An SFTConfig in the engine's terms."""

import math
import os

from trimtab.engine import engine
from trimtab.errors import InputError
from trimtab.model import SourceModel
from trimtab.settings.config import SFTConfig
from trimtab.settings.rules import gpus_have_bf16

_DECAYS = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}


def kernels(config: SFTConfig) -> engine.Kernels:
    """The cuda set needs the cards that bf16 does. A launch checks that the build holds it."""
    has_own = config.device == "cpu" or gpus_have_bf16(config)
    return engine.Kernels[config.device if config.kernels == "auto" and has_own else "aten"]


def compute_dtype(config: SFTConfig) -> engine.DType:
    return engine.DType["float16" if config.fp16 else "bfloat16" if config.bf16 else "float32"]


def stream_order() -> int | None:
    """For tests: the seed of the order in which a CPU rehearses a GPU's streams."""
    word = os.environ.get("TRIMTAB_STREAM_ORDER", "")
    return int(word) if word.isdigit() else None


def target(config: SFTConfig, threads: int) -> engine.Target:
    target = engine.Target(engine.Device[config.device], kernels(config), threads)
    target.apart = stream_order() is not None
    return target


def job_settings(
    config: SFTConfig, model: SourceModel, longest_row: int, threads: int
) -> engine.JobSettings:
    rounds_frozen = config.dtype in ("bfloat16", "float16")
    settings = engine.JobSettings()
    settings.model = model.settings
    settings.target = target(config, threads)
    settings.distribution = distribution(config)
    settings.adam = engine.AdamSettings(
        config.adam_beta1,
        config.adam_beta2,
        config.adam_epsilon,
        config.weight_decay,
        config.recipe.decoupled_decay,
        config.recipe.decay_all,
    )
    settings.compute_dtype = compute_dtype(config)
    settings.source_dtype = engine.DType[config.dtype] if rounds_frozen else model.dtype
    settings.longest_row = longest_row
    settings.step_tokens = (
        config.per_device_eval_batch_size * longest_row
        if model.settings.frozen
        else math.ceil(config.rows_per_step / config.data_ranks)
        * (config.bin_tokens or longest_row)
    )
    settings.micro_batch_tokens = config.micro_batch_tokens
    settings.recomputed_layers = _recomputed_layers(config, model.description.layers)
    return settings


def distribution(config: SFTConfig) -> engine.Distribution:
    distribution = engine.Distribution()
    distribution.mesh = engine.Mesh(
        config.ranks, config.nproc_per_node, config.tensor_parallel_size
    )
    distribution.sequence_parallel = config.sequence_parallel
    distribution.zero_stage = config.zero_stage
    distribution.optimizer = engine.Offload[config.offload_optimizer]
    distribution.parameters = engine.Offload[config.offload_param]
    distribution.offload_activations = config.activation_offloading
    distribution.vocabulary_slices = config.vocabulary_slices
    return distribution


def _recomputed_layers(config: SFTConfig, layers: int) -> int | None:
    wanted = config.gradient_checkpointing
    if isinstance(wanted, str):
        return None
    if wanted > layers:
        raise InputError(f"gradient_checkpointing is {wanted}, but the model has {layers} layers")
    return layers if wanted is True else int(wanted)


def run_settings(config: SFTConfig) -> engine.RunSettings:
    def interval(strategy: str | None, steps: float | None) -> engine.Interval:
        return engine.Interval((steps or 0) if strategy == "steps" else 0, strategy == "epoch")

    settings = engine.RunSettings()
    settings.seed = config.seed
    settings.shuffle = config.shuffle
    settings.bin_tokens = config.bin_tokens or 0
    settings.batch_size = config.rows_per_step
    settings.eval_batch_size = config.per_device_eval_batch_size * config.data_ranks
    settings.epochs = config.num_train_epochs
    settings.max_steps = config.max_steps
    settings.learning_rate = config.learning_rate
    settings.schedule = engine.Schedule[config.lr_scheduler_type]
    settings.warmup = config.warmup_steps
    settings.max_grad_norm = config.max_grad_norm
    if schedule := config.recipe.schedule:
        settings.warmup_schedule = engine.WarmupSchedule(
            engine.Schedule[_DECAYS[schedule.kind]],
            schedule.peak,
            schedule.floor,
            schedule.end_ratio,
            schedule.warmup_steps,
            schedule.total_steps,
            schedule.logarithmic,
        )
    scaling = config.recipe.loss_scaling
    settings.loss_scaling = engine.LossScaling(
        scaling.initial,
        scaling.dynamic,
        scaling.window,
        scaling.hysteresis,
        scaling.consecutive_hysteresis,
        scaling.least,
        scaling.by_deepspeed,
    )
    settings.log = interval(config.logging_strategy, config.logging_steps)
    settings.evaluate = interval(config.eval_strategy, config.eval_steps)
    settings.save = interval(config.save_strategy, config.save_steps)
    settings.eval_on_start = config.eval_on_start
    settings.keep_best = config.load_best_model_at_end
    settings.poison = config.poison_buffers
    return settings
