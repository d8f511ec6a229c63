"""Settings that configs written for TRL contain, and that have no field in SFTConfig."""

from typing import Any

ALIASES = {
    "max_seq_length": "max_length",
    "evaluation_strategy": "eval_strategy",
    "warmup_ratio": "warmup_steps",
    "torch_dtype": "dtype",
    "activation_checkpointing": "gradient_checkpointing",
}

# These change how fast TRL runs or what it prints, not its results. They get one notice.
SPEED_ONLY = frozenset(
    {
        "activation_checkpointing_kwargs",
        "attn_implementation",
        "bnb_4bit_quant_storage",
        "dataloader_num_workers",
        "dataloader_persistent_workers",
        "dataloader_pin_memory",
        "dataloader_prefetch_factor",
        "dataset_num_proc",
        "ddp_broadcast_buffers",
        "ddp_bucket_cap_mb",
        "ddp_find_unused_parameters",
        "disable_tqdm",
        "do_eval",
        "do_train",
        "eval_accumulation_steps",
        "eval_packing",
        "gradient_checkpointing_kwargs",
        "liger_kernel_config",
        "log_level",
        "logging_dir",
        "pad_to_multiple_of",
        "pad_token",
        "padding_free",
        "remove_unused_columns",
        "tf32",
        "torch_compile",
        "torch_compile_backend",
        "torch_compile_mode",
        "torch_empty_cache_steps",
        "use_cache",
        "use_liger_kernel",
    }
)

PARALLELISM = "ranks divide a job by zero_stage, tensor_parallel_size and sequence_parallel only"
_ONLY_NF4 = "weights are quantised to NF4 only, by load_in_4bit"
_PLAIN_LOSS = "the loss is plain cross-entropy"

# Settings that are accepted only at the value that trimtab has anyway: (value, why no other).
FIXED: dict[str, tuple[str, str]] = {
    "save_only_model": (
        "false",
        "a checkpoint can always be resumed; export one to keep its weights alone",
    ),
    "metric_for_best_model": ("eval_loss", "the best model is that of the lowest eval_loss"),
    "greater_is_better": ("false", "the best model is that of the lowest eval_loss"),
    "ignore_data_skip": (
        "false",
        "a resumed run goes on at its row, and skipping to it takes no time",
    ),
    "use_dora": ("false", "adapters are plain LoRA"),
    "lora_target_parameters": ("none", "LoRA is for the layers of lora_target_modules"),
    "lora_task_type": ("causal_lm", "trimtab trains causal language models"),
    "load_in_8bit": ("false", _ONLY_NF4),
    "bnb_4bit_quant_type": ("nf4", _ONLY_NF4),
    "packing_strategy": ("bfd", "rows are packed whole, by best-fit decreasing"),
    "report_to": ("none", "this version logs to metrics.jsonl only"),
    "push_to_hub": ("false", "upload the output folder with `hf upload`"),
    "trust_remote_code": ("false", "no code from a model's repository is run"),
    "overwrite_output_dir": ("false", "another run is never overwritten; move it away"),
    "use_cpu": ("true", "the setting for this is device"),
    "data_seed": ("none", "seed decides the order of the rows too"),
    "dataloader_drop_last": ("false", "an epoch's last rows are always trained"),
    "group_by_length": ("false", "rows are never padded, so grouping them saves nothing"),
    "label_smoothing_factor": ("0", _PLAIN_LOSS),
    "neftune_noise_alpha": ("none", _PLAIN_LOSS),
    "loss_type": ("nll", _PLAIN_LOSS),
}


def has_fixed_value(name: str, value: Any) -> bool:
    if name == "metric_for_best_model" and value == "loss":  # Transformers' short form
        return True
    words = value if isinstance(value, list) else [value]
    return all(str(word).lower().removesuffix(".0") == FIXED[name][0] for word in words)
