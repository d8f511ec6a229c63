"""Every key of a DeepSpeed JSON, by its dotted path, and what becomes of it."""

from typing import Any

from trimtab.settings import values as v
from trimtab.settings.config import SETTINGS
from trimtab.settings.foreign import FIXED, PARALLELISM

ZERO = "zero_optimization."
ADAM = "optimizer.params."
WARMUP = "scheduler.params."

SCHEDULES = {
    "WarmupLR": ("warmup_min_lr", "warmup_max_lr"),
    "WarmupDecayLR": ("warmup_min_lr", "warmup_max_lr", "total_num_steps"),
    "WarmupCosineLR": ("warmup_min_ratio", "cos_min_ratio", "total_num_steps"),
}
"""The parameters that each schedule takes, besides those that all do."""

_AMOUNT = v.number(-1, 1e30)
_SCALE = v.number(0, 1e38)


def _named(*names: str, advice: str) -> v.Parser:
    def parse(value: Any) -> str:
        for name in names:
            if name.lower() == str(value).strip().lower():
                return name
        raise ValueError(f"trimtab implements {', '.join(names)}; choose one, or {advice}")

    return parse


def _betas(value: Any) -> tuple[float, ...]:
    if not isinstance(value, list) or len(value) != 2:
        raise ValueError("expected two numbers, such as [0.9, 0.999]")
    return tuple(map(SETTINGS["adam_beta1"].metadata["parse"], value))


def _cpu_if_true(value: Any) -> str:
    return "cpu" if v.boolean(value) else "none"


def _at_least_one(value: Any) -> int:
    return max(1, v.integer(0)(value))


def _section(value: Any) -> None:
    if not isinstance(value, dict):
        raise ValueError("expected an object, {...}")


def _each(prefix: str, names: str, value: Any) -> dict[str, Any]:
    return {prefix + name: value for name in names.split()}


# Keys that are settings by another name: (the setting, a parser to apply before the setting's).
AS_SETTINGS: dict[str, tuple[str, v.Parser | None]] = {
    "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", None),
    "gradient_accumulation_steps": ("gradient_accumulation_steps", None),
    "gradient_clipping": ("max_grad_norm", None),
    "bf16.enabled": ("bf16", None),
    "bfloat16.enabled": ("bf16", None),
    "fp16.enabled": ("fp16", None),
    "activation_checkpointing.cpu_checkpointing": ("activation_offloading", None),
    "sequence_parallel_size": ("context_parallel_size", _at_least_one),
    "tensor_parallel.autotp_size": ("tensor_parallel_size", _at_least_one),
    ADAM + "lr": ("learning_rate", None),
    ADAM + "eps": ("adam_epsilon", None),
    ADAM + "weight_decay": ("weight_decay", None),
    WARMUP + "warmup_max_lr": ("learning_rate", None),
    WARMUP + "warmup_num_steps": ("warmup_steps", v.integer(0)),
    ZERO + "stage": ("zero_stage", None),
    ZERO + "offload_optimizer.device": ("offload_optimizer", None),
    ZERO + "offload_optimizer.nvme_path": ("nvme_path", None),
    ZERO + "offload_param.device": ("offload_param", None),
    ZERO + "offload_param.nvme_path": ("nvme_path", None),
    ZERO + "cpu_offload": ("offload_optimizer", _cpu_if_true),
    ZERO + "cpu_offload_param": ("offload_param", _cpu_if_true),
    ZERO + "cpu_offload_params": ("offload_param", _cpu_if_true),
}

# Keys that are honoured in some other way.
HONOURED: dict[str, v.Parser] = {
    "train_batch_size": v.integer(),
    "wall_clock_breakdown": v.boolean,
    "optimizer.type": _named("Adam", "AdamW", advice="drop the optimizer"),
    ADAM + "betas": _betas,
    ADAM + "adam_w_mode": v.boolean,
    ADAM + "torch_adam": v.boolean,
    "scheduler.type": _named(*SCHEDULES, advice="drop the scheduler for lr_scheduler_type"),
    WARMUP + "warmup_type": v.choice("log", "linear"),
    WARMUP + "total_num_steps": v.integer(),
    **_each(WARMUP, "warmup_min_lr warmup_min_ratio cos_min_ratio", v.number()),
    "fp16.loss_scale": _SCALE,
    "fp16.initial_scale_power": v.integer(0, 126),
    "fp16.loss_scale_window": v.integer(),
    "fp16.hysteresis": v.integer(),
    "fp16.consecutive_hysteresis": v.boolean,
    "fp16.min_loss_scale": _SCALE,
}

_STAGE3_AMOUNTS = """prefetch_bucket_size param_persistence_threshold model_persistence_threshold
    max_live_parameters max_reuse_distance module_granularity_threshold"""
_STAGE3_SWITCHES = """gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save
    use_all_reduce_for_fetch_params allgather_sequential"""
_ZERO_AMOUNTS = """reduce_bucket_size allgather_bucket_size sub_group_size zero_hpz_partition_size
    mics_shard_size"""
_ZERO_SWITCHES = """contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce
    allgather_partitions overlap_comm compute_grad_norm retain_gpu_grad_partition_until_step
    load_from_fp32_weights elastic_checkpoint cpu_offload_use_pin_memory ignore_unused_parameters
    legacy_stage1 round_robin_gradients parameter_alignment mics_hierarchical_params_gather
    memory_efficient_linear pipeline_loading_checkpoint override_module_apply
    log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory"""
_SWITCHES = """zero_allow_untested_optimizer zero_force_ds_cpu_optimizer prescale_gradients
    sparse_gradients disable_allgather dump_state disable_python_gc memory_breakdown
    graph_harvesting managed_gradient_accumulation use_data_before_expert_parallelism
    deterministic_mode"""
_CHECKPOINTING_SWITCHES = """partition_activations contiguous_memory_optimization
    synchronize_checkpoint_boundary profile"""
_BF16_SWITCHES = "immediate_grad_update check_grad_overflow check_overflow"
_DTYPE = v.choice("fp32", "bf16", "fp16")

# Keys that tune DeepSpeed's own buffers, kernels and reports. They get one notice.
UNNECESSARY: dict[str, v.Parser] = {
    **_each("", "steps_per_print gradient_predivide_factor allgather_size", _AMOUNT),
    **_each("", _SWITCHES, v.boolean),
    **_each("", "communication_data_type seq_parallel_communication_data_type", _DTYPE),
    **_each("", "aio checkpoint comms_logger compile data_types flops_profiler timers", _section),
    "vocabulary_size": _AMOUNT,
    "log_level": v.text,
    "fp16.auto_cast": v.boolean,
    **_each("bf16.", _BF16_SWITCHES, v.boolean),
    **_each("bfloat16.", _BF16_SWITCHES, v.boolean),
    "optimizer.legacy_fusion": v.boolean,
    **_each(ADAM, "set_grad_none foreach fused", v.boolean),
    **_each("activation_checkpointing.", _CHECKPOINTING_SWITCHES, v.boolean),
    "activation_checkpointing.number_checkpoints": _AMOUNT,
    **_each(ZERO, f"{_ZERO_AMOUNTS} {_STAGE3_AMOUNTS}", _AMOUNT),
    **_each(ZERO, f"{_ZERO_SWITCHES} {_STAGE3_SWITCHES}", v.boolean),
    **_each(ZERO + "stage3_", _STAGE3_AMOUNTS, _AMOUNT),
    **_each(ZERO + "stage3_", _STAGE3_SWITCHES, v.boolean),
    **_each(ZERO, "leaf_module reflow", _section),
    **_each(ZERO + "offload_param.", "buffer_count buffer_size max_in_cpu", _AMOUNT),
    ZERO + "offload_param.pin_memory": v.boolean,
    **_each(ZERO + "offload_optimizer.", "buffer_count ratio cpuadam_cores_perc", _AMOUNT),
    **_each(
        ZERO + "offload_optimizer.",
        "pin_memory pipeline_read pipeline_write fast_init super_offload",
        v.boolean,
    ),
}

_OFF = ("false",)
_FP32_STATE = "master weights and optimizer state stay in fp32"
_PLAIN_ADAM = "the update is Adam with bias correction, without AMSGrad"
_QUANTISED = "quantising or compressing changes the arithmetic, and trimtab does neither"
_ZERO_QUANTISED = """zero_quantized_weights zero_quantized_nontrainable_weights
    zero_quantized_gradients zeropp_loco_param"""
_COMPRESSED = "compression_training quantize_training quantization weight_quantization eigenvalue"
_BF16_STATE = "bf16_master_weights_and_grads bf16_optimizer_states"

# Features that trimtab lacks: (the values at which the feature is off, why no other).
# A section is off if it is empty, or if its `enabled` is false or "auto".
REFUSED: dict[str, tuple[tuple[str, ...], str]] = {
    **_each(ZERO, _ZERO_QUANTISED, (_OFF, _QUANTISED)),
    **_each("", _COMPRESSED, (_OFF, _QUANTISED)),
    **_each("bf16.", _BF16_STATE, (_OFF, _FP32_STATE)),
    **_each("bfloat16.", _BF16_STATE, (_OFF, _FP32_STATE)),
    "fp16.fp16_master_weights_and_grads": (_OFF, _FP32_STATE),
    ADAM + "fp32_optimizer_states": (("true",), _FP32_STATE),
    ADAM + "bias_correction": (("true",), _PLAIN_ADAM),
    ADAM + "amsgrad": (_OFF, _PLAIN_ADAM),
    ADAM + "max_grad_norm": ((), "the key for this is gradient_clipping"),
    WARMUP + "last_batch_iteration": (("-1",), "a schedule starts at its first step"),
    ZERO + "zenflow": (_OFF, "every weight is updated at every step"),
    "gradient_allreduce_op": (("mean",), "the gradient is the mean over a step's tokens"),
    "dataloader_drop_last": (_OFF, FIXED["dataloader_drop_last"][1]),
    **_each("", "amp torch_autocast", (_OFF, "enable bf16 or fp16 instead")),
    **_each("", "pipeline expert_parallel", (_OFF, PARALLELISM)),
    **_each("", "sparse_attention progressive_layer_drop", (_OFF, "the whole model always runs")),
    **_each("", "curriculum_learning data_efficiency", (_OFF, "rows are whole, in seed's order")),
    **_each("", "elasticity autotuning", (_OFF, "the batch and the ranks are as given")),
    **_each("", "tensorboard wandb csv_monitor comet", (_OFF, "the setting for this is report_to")),
    **_each("", "nebula datastates", (_OFF, "trimtab writes its own checkpoints")),
    "hybrid_engine": (_OFF, "trimtab does not generate text"),
}

LEAVES = (*AS_SETTINGS, *HONOURED, *UNNECESSARY, *REFUSED)
SECTIONS = tuple(dict.fromkeys(key.rpartition(".")[0] for key in LEAVES if "." in key))
