"""Settings that configs written for TRL contain, and that have no field in SFTConfig."""

from typing import Any

ALIASES = {
    "max_seq_length": "max_length",
    "evaluation_strategy": "eval_strategy",
    "warmup_ratio": "warmup_steps",
    "torch_dtype": "dtype",
    "activation_checkpointing": "gradient_checkpointing",
}

# These say in other words what a setting says: (that setting, its value for each of theirs).
TRANSLATED: dict[str, tuple[str, dict[str, str | None]]] = {
    "train_sampling_strategy": ("shuffle", {"random": "true", "sequential": "false"}),
    "use_cpu": ("device", {"true": "cpu", "false": None}),
}

# The keys of model_init_kwargs, each with the setting that it stands for.
MODEL_INIT_KWARGS = {
    "dtype": "dtype",
    "torch_dtype": "dtype",
    "revision": "model_revision",
    **{name: name for name in ("attn_implementation", "use_cache", "trust_remote_code")},
}

# These change how fast TRL runs or what it prints, not its results. They get one notice.
SPEED_ONLY = frozenset(
    {
        "activation_checkpointing_kwargs",
        "attn_implementation",
        "bnb_4bit_quant_storage",
        "dataloader_multiprocessing_context",
        "dataloader_num_workers",
        "dataloader_persistent_workers",
        "dataloader_pin_memory",
        "dataloader_prefetch_factor",
        "dataset_num_proc",
        "ddp_backend",
        "ddp_broadcast_buffers",
        "ddp_bucket_cap_mb",
        "ddp_find_unused_parameters",
        "ddp_static_graph",
        "disable_tqdm",
        "do_eval",
        "do_train",
        "eval_accumulation_steps",
        "eval_packing",
        "gradient_checkpointing_kwargs",
        "hub_model_id",
        "hub_private_repo",
        "hub_strategy",
        "include_num_input_tokens_seen",
        "label_names",
        "liger_kernel_config",
        "log_level",
        "log_level_replica",
        "log_on_each_node",
        "logging_first_step",
        "logging_nan_inf_filter",
        "pad_to_multiple_of",
        "padding_free",
        "prediction_loss_only",
        "remove_unused_columns",
        "skip_memory_metrics",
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
    "truncation_mode": ("keep_start", "a long row keeps its start, or see overlong"),
    "shuffle_dataset": ("false", "the setting for this is shuffle"),
    "average_tokens_across_devices": ("true", "the loss is the mean over all tokens of a step"),
    "auto_find_batch_size": ("false", "micro-batches are fitted to memory at any batch size"),
    "eval_delay": ("0", "evaluation follows eval_steps from the start"),
    "save_safetensors": ("true", "weights are only written as safetensors"),
    "fsdp": ("none", PARALLELISM),
    "push_to_hub": ("false", "upload the output folder with `hf upload`"),
    "trust_remote_code": ("false", "no code from a model's repository is run"),
    "overwrite_output_dir": ("false", "another run is never overwritten; move it away"),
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
