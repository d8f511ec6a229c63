"""Settings that configs written for TRL contain, and that have no field in SFTConfig."""

from typing import Any

ALIASES = {
    "max_seq_length": "max_length",
    "evaluation_strategy": "eval_strategy",
    "warmup_ratio": "warmup_steps",
    "test_split_size": "test_size",
    "torch_dtype": "dtype",
    "activation_checkpointing": "gradient_checkpointing",
}

# Other tools' names that are not taken, each with the setting that means exactly the same.
COUNTERPARTS = {
    # Axolotl
    "base_model": "model_name_or_path",
    "revision_of_model": "model_revision",
    "sequence_len": "max_length",
    "sample_packing": "packing",
    "eval_sample_packing": "eval_packing",
    "micro_batch_size": "per_device_train_batch_size",
    "eval_batch_size": "per_device_eval_batch_size",
    "num_epochs": "num_train_epochs",
    "lr_scheduler": "lr_scheduler_type",
    "optimizer": "optim",
    "val_set_size": "test_size",
    "lora_model_dir": "adapter_name_or_path",
    "peft_use_rslora": "use_rslora",
    "auto_resume_from_checkpoints": "resume_from_checkpoint",
    "wandb_name": "run_name",
    # LlamaFactory
    "cutoff_len": "max_length",
    "neat_packing": "packing",
    "val_size": "test_size",
    "lora_rank": "lora_r",
    "lora_target": "lora_target_modules",
    "additional_target": "lora_modules_to_save",
    "add_special_tokens": "additional_special_tokens",
    "new_special_tokens": "additional_special_tokens",
    "double_quantization": "use_bnb_nested_quant",
    "preprocessing_num_workers": "dataset_num_proc",
    # Earlier TRL and Transformers
    "model_name": "model_name_or_path",
    "dataset_config_name": "dataset_config",
    "dataset_train_name": "dataset_train_split",
    "dataset_test_name": "dataset_test_split",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "peft_lora_r": "lora_r",
    "peft_lora_alpha": "lora_alpha",
    "no_cuda": "use_cpu",
    "log_with": "report_to",
    # PEFT, bitsandbytes and torch
    "target_modules": "lora_target_modules",
    "modules_to_save": "lora_modules_to_save",
    "target_parameters": "lora_target_parameters",
    "bnb_4bit_use_double_quant": "use_bnb_nested_quant",
    "lr": "learning_rate",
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
    **{name: name for name in ("device_map", "low_cpu_mem_usage")},
}
# The same for a BitsAndBytesConfig.
QUANTISATION = {
    "load_in_4bit": "load_in_4bit",
    "load_in_8bit": "load_in_8bit",
    "bnb_4bit_quant_type": "bnb_4bit_quant_type",
    "bnb_4bit_use_double_quant": "use_bnb_nested_quant",
}

# These change how fast TRL runs or what it prints, not its results. They get one notice.
SPEED_ONLY = frozenset(
    {
        "activation_checkpointing_kwargs",
        "attn_implementation",
        "auto_find_batch_size",
        "batch_eval_metrics",
        "bf16_full_eval",
        "bnb_4bit_quant_storage",
        "dataloader_in_order",
        "dataloader_multiprocessing_context",
        "dataloader_num_workers",
        "dataloader_persistent_workers",
        "dataloader_pin_memory",
        "dataloader_prefetch_factor",
        "dataset_kwargs",
        "dataset_num_proc",
        "dataset_streaming",
        "ddp_backend",
        "ddp_broadcast_buffers",
        "ddp_bucket_cap_mb",
        "ddp_find_unused_parameters",
        "ddp_static_graph",
        "device_map",
        "disable_tqdm",
        "do_eval",
        "do_predict",
        "do_train",
        "enable_jit_checkpoint",
        "eval_accumulation_steps",
        "eval_do_concat_batches",
        "eval_packing",
        "eval_use_gather_object",
        "fp16_full_eval",
        "full_determinism",
        "gradient_checkpointing_kwargs",
        "hub_always_push",
        "hub_strategy",
        "ignore_bias_buffers",
        "include_for_metrics",
        "include_num_input_tokens_seen",
        "length_column_name",
        "liger_kernel_config",
        "local_rank",
        "log_level",
        "log_level_replica",
        "log_on_each_node",
        "logging_nan_inf_filter",
        "low_cpu_mem_usage",
        "overwrite_output_dir",
        "pad_to_multiple_of",
        "padding_free",
        "precompute_ref_batch_size",
        "precompute_ref_log_probs",
        "prediction_loss_only",
        "remove_unused_columns",
        "save_on_each_node",
        "save_only_model",
        "skip_memory_metrics",
        "streaming",
        "tf32",
        "torch_compile",
        "torch_compile_backend",
        "torch_compile_mode",
        "torch_empty_cache_steps",
        "use_liger_kernel",
    }
)

PARALLELISM = (
    "ranks divide a job by zero_stage, tensor_parallel_size, expert_parallel_size, "
    "context_parallel_size and sequence_parallel only"
)
_FIXED_REFERENCE = "the reference is computed once, before the first step"
_PLAIN_LOSS = "the loss is plain cross-entropy"

# Settings that are accepted only at the value that trimtab has anyway: (value, why no other).
FIXED: dict[str, tuple[str, str]] = {
    "metric_for_best_model": ("eval_loss", "the best model is that of the lowest eval_loss"),
    "greater_is_better": ("false", "the best model is that of the lowest eval_loss"),
    "ignore_data_skip": (
        "false",
        "a resumed run goes on at its row, and skipping to it takes no time",
    ),
    "lora_task_type": (
        "causal_lm",
        "trimtab trains causal language models, and with reward seq_cls too",
    ),
    "load_in_8bit": ("false", "weights are quantised to 4 bits only, by load_in_4bit"),
    "packing_strategy": ("bfd", "rows are packed whole, by best-fit decreasing"),
    "truncation_mode": ("keep_start", "a long row keeps its start, or see overlong"),
    "max_prompt_length": ("none", "only max_length cuts a row, as in today's TRL"),
    "shuffle_dataset": ("false", "the setting for this is shuffle"),
    "average_tokens_across_devices": ("true", "the loss is the mean over all tokens of a step"),
    "optim_args": ("none", "AdamW has only adam_beta1, adam_beta2, adam_epsilon and weight_decay"),
    "optim_target_modules": ("none", "the one optimizer, AdamW, updates all that is trained"),
    "restore_callback_states_from_checkpoint": ("false", "no callback's fields are saved"),
    "debug": ("none", "see the settings profile and poison_buffers"),
    "eval_delay": ("0", "evaluation follows eval_steps from the start"),
    "save_safetensors": ("true", "weights are only written as safetensors"),
    "fsdp": ("none", PARALLELISM),
    "fsdp_config": ("none", PARALLELISM),
    "parallelism_config": ("none", PARALLELISM),
    "accelerator_config": ("none", "batches follow per_device_train_batch_size on every rank"),
    "hub_revision": ("main", "the result is uploaded to the main branch"),
    "trackio_bucket_id": ("none", "trackio chooses the bucket of trackio_space_id"),
    "trackio_static_space_id": ("none", "no copy of the metrics is published; see `trackio sync`"),
    "hub_token": ("none", "a run's settings are saved with it, so set HF_TOKEN instead"),
    "label_names": ("labels", "the loss is taken on the column labels; see dataset_columns"),
    "trust_remote_code": ("false", "no code from a model's repository is run"),
    "data_seed": ("none", "seed decides the order of the rows too"),
    "dataloader_drop_last": ("false", "an epoch's last rows are always trained"),
    "group_by_length": ("false", "rows are never padded, so grouping them saves nothing"),
    "label_smoothing_factor": ("0", _PLAIN_LOSS),
    "use_weighting": ("false", "pairs are not weighed by the policy's own probabilities"),
    "sync_ref_model": ("false", _FIXED_REFERENCE),
    "ref_model_mixup_alpha": ("0.6", _FIXED_REFERENCE),
    "ref_model_sync_steps": ("512", _FIXED_REFERENCE),
}


def has_fixed_value(name: str, value: Any, objective: str) -> bool:
    if name == "lora_task_type" and objective == "reward" and str(value).lower() == "seq_cls":
        return True
    if name == "metric_for_best_model" and value == "loss":  # Transformers' short form
        return True
    if name == "accelerator_config" and isinstance(value, dict):  # the rest is how batches travel
        return not (value.get("split_batches") or value.get("gradient_accumulation_kwargs"))
    if FIXED[name][0] == "none" and (value is False or value in ("", {})):
        return True
    words = value if isinstance(value, list) else [value]
    return all(str(word).lower().removesuffix(".0") == FIXED[name][0] for word in words)
