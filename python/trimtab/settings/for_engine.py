"""An SFTConfig in the engine's terms."""

import os

from trimtab.engine import engine
from trimtab.host.terminal import notice, say, warn
from trimtab.settings import schedules
from trimtab.settings.config import ADAMW_8BIT, LOSS_SETTINGS, SFTConfig
from trimtab.settings.rules import checkpoint_limit, gpus_have_bf16, unused_settings

# The settings that change only memory and speed, and that the engine chooses if they are left out.
LAYOUT = (
    *("tensor_parallel_size", "expert_parallel_size", "context_parallel_size"),
    *("sequence_parallel", "zero_stage"),
    *("offload_optimizer", "offload_param", "activation_offloading"),
    *("micro_batch_tokens", "gradient_checkpointing", "vocabulary_slices"),
)
_DECAYS = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}


def console(severity: engine.Severity, text: str) -> None:
    if severity == engine.Severity.warning:
        warn("warning", text)
    else:
        (notice if severity == engine.Severity.note else say)(text)


def kernels(config: SFTConfig) -> engine.Kernels:
    """The cuda set needs the GPUs that bf16 does. A launch checks that the build holds it."""
    has_own = config.device == "cpu" or gpus_have_bf16(config)
    return engine.Kernels[config.device if config.kernels == "auto" and has_own else "aten"]


def _stream_order() -> int | None:
    """For tests: the seed of the order in which a CPU rehearses a GPU's streams."""
    word = os.environ.get("TRIMTAB_STREAM_ORDER", "")
    return int(word) if word.isdigit() else None


def objective(config: SFTConfig) -> engine.ObjectiveSettings:
    settings = engine.ObjectiveSettings()
    settings.kind = engine.ObjectiveKind[config.objective]
    settings.batch_rows = config.rows_per_batch
    settings.eval_batch_rows = config.per_device_eval_batch_size
    settings.loss_types = config.loss_type or []
    unused = unused_settings(config)
    for name in set(LOSS_SETTINGS) - {"objective", "loss_type", *unused}:
        if (value := getattr(config, name)) is not None:
            setattr(settings, name, value)
    return settings


def request(config: SFTConfig, threads: int) -> engine.JobRequest:
    """But for its machine."""
    job = engine.JobRequest()
    job.target = engine.Target(engine.Device[config.device], kernels(config), threads)
    job.asks_for_aten = config.kernels == "aten"
    job.simulates_gpu = _stream_order() is not None
    dtype = "float16" if config.fp16 else "bfloat16" if config.bf16 else "float32"
    job.compute_dtype = engine.DType[dtype]
    job.adam = engine.AdamSettings(
        config.adam_beta1,
        config.adam_beta2,
        config.adam_epsilon,
        config.weight_decay,
        config.recipe.decoupled_decay,
        config.recipe.decay_all,
        config.optim in ADAMW_8BIT and "optim" not in unused_settings(config),
    )
    job.objective = objective(config)
    job.nodes, job.ranks_per_node = config.nnodes, config.nproc_per_node
    given = config.given.intersection(LAYOUT)
    job.layout = engine.LayoutSettings.of({name: getattr(config, name) for name in given})
    job.rows_per_step = config.rows_per_step
    job.eval_rows = config.per_device_eval_batch_size
    job.bin_tokens = config.bin_tokens or 0
    job.device_memory, job.host_memory = config.device_memory, config.host_memory
    job.nvme_path = config.nvme_path
    if config.deepspeed is not None:
        job.advice_note = (
            "Where DeepSpeed's or Accelerate's config sets one of these, change it there."
        )
    return job


def output(config: SFTConfig) -> engine.OutputSettings:
    settings, resumed = engine.OutputSettings(config.output_dir), config.resume_from_checkpoint
    settings.resume = bool(resumed)
    settings.checkpoint = resumed if isinstance(resumed, str) else None
    settings.checkpoint_limit = checkpoint_limit(config)
    settings.logs_first_step = config.logging_first_step
    settings.logs_times = config.recipe.time_breakdown
    return settings


def saving(config: SFTConfig) -> engine.SaveSettings:
    """But for the tokenizer."""
    settings = engine.SaveSettings()
    settings.dtype = engine.DType[config.save_dtype] if config.save_dtype else None
    settings.shard_bytes = config.max_shard_size
    settings.seed = config.seed
    settings.use_cache = config.use_cache
    return settings


def inputs(config: SFTConfig, job: engine.JobRequest) -> engine.RunInputs:
    """But for the model and the rows."""
    found = engine.RunInputs()
    found.job, found.settings, found.save = job, _run_settings(config), saving(config)
    found.checks.poison = config.poison_buffers
    found.checks.stream_order = _stream_order() if config.device == "cpu" else None
    return found


def _run_settings(config: SFTConfig) -> engine.RunSettings:
    def interval(strategy: str | None, steps: float | None) -> engine.Interval:
        return engine.Interval((steps or 0) if strategy == "steps" else 0, strategy == "epoch")

    settings = engine.RunSettings()
    settings.seed = config.seed
    settings.shuffle = config.shuffle
    settings.epochs = config.num_train_epochs
    settings.max_steps = config.max_steps
    settings.learning_rate = config.learning_rate
    settings.schedule = engine.Schedule[config.lr_scheduler_type]
    arguments = schedules.arguments(config.lr_scheduler_type, config.lr_scheduler_kwargs)
    for name, value in arguments.items():
        ramp = name.endswith("_type") and engine.Ramp[value.replace("1-", "one_minus_")]
        setattr(settings.schedule_arguments, name, value if ramp is False else ramp)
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
    return settings
