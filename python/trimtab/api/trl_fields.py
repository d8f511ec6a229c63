"""The fields of TRL's configs with its defaults, which parsers of dataclasses turn into flags.

A parser refuses a name that two of its dataclasses have. So no field has a name of TRL's
ScriptArguments, ModelConfig or DatasetMixtureConfig, or one that scripts tend to define.
"""

from dataclasses import dataclass, field, fields
from types import MappingProxyType
from typing import Any

from trimtab.settings.config import SETTINGS

Keywords = dict[str, Any] | str | None  # a flag gives them as JSON


def _switch() -> Any:
    """None if left out. Its flag needs no value."""
    return field(default=None, metadata={"nargs": "?", "const": True})


@dataclass
class _TrainingArguments:
    output_dir: str = "trainer_output"
    per_device_train_batch_size: int = 8
    num_train_epochs: float = 3
    max_steps: int = -1
    learning_rate: float = 2e-5
    lr_scheduler_type: str = "linear"
    lr_scheduler_kwargs: Keywords = None
    warmup_steps: float = 0
    optim: str = "adamw_torch_fused"
    optim_args: str | None = None
    weight_decay: float = 0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    optim_target_modules: list[str] | None = None
    gradient_accumulation_steps: int = 1
    average_tokens_across_devices: bool = True
    max_grad_norm: float = 1
    label_smoothing_factor: float = 0
    bf16: bool | None = _switch()
    fp16: bool = False
    bf16_full_eval: bool = False
    fp16_full_eval: bool = False
    tf32: bool | None = _switch()
    activation_checkpointing: bool | None = _switch()
    activation_checkpointing_kwargs: Keywords = None
    gradient_checkpointing: bool | None = _switch()
    gradient_checkpointing_kwargs: Keywords = None
    torch_compile: bool = False
    torch_compile_backend: str | None = None
    torch_compile_mode: str | None = None
    use_liger_kernel: bool = False
    liger_kernel_config: Keywords = None
    use_cache: bool = False
    neftune_noise_alpha: float | None = None
    torch_empty_cache_steps: int | None = None
    auto_find_batch_size: bool = False
    logging_strategy: str = "steps"
    logging_steps: float = 10
    logging_first_step: bool = False
    log_on_each_node: bool = True
    logging_nan_inf_filter: bool = True
    include_num_input_tokens_seen: str = field(
        default="no", metadata={"nargs": "?", "const": "all"}
    )
    log_level: str = "passive"
    log_level_replica: str = "warning"
    disable_tqdm: bool | None = _switch()
    report_to: list[str] | None = None
    run_name: str | None = None
    project: str = "huggingface"
    trackio_space_id: str | None = None
    trackio_bucket_id: str | None = None
    trackio_static_space_id: str | None = None
    eval_strategy: str = "no"
    eval_steps: float | None = None
    eval_delay: float = 0
    per_device_eval_batch_size: int = 8
    prediction_loss_only: bool = False
    eval_on_start: bool = False
    eval_do_concat_batches: bool = True
    eval_use_gather_object: bool = False
    eval_accumulation_steps: int | None = None
    include_for_metrics: list[str] = field(default_factory=list)
    batch_eval_metrics: bool = False
    save_only_model: bool = False
    save_strategy: str = "steps"
    save_steps: float = 500
    save_on_each_node: bool = False
    save_total_limit: int | None = None
    enable_jit_checkpoint: bool = False
    push_to_hub: bool = False
    hub_token: str | None = None
    hub_private_repo: bool | None = _switch()
    hub_model_id: str | None = None
    hub_strategy: str = "every_save"
    hub_always_push: bool = False
    hub_revision: str | None = None
    load_best_model_at_end: bool = False
    metric_for_best_model: str | None = "eval_loss"  # callbacks read these two
    greater_is_better: bool | None = False
    ignore_data_skip: bool = False
    restore_callback_states_from_checkpoint: bool = False
    full_determinism: bool = False
    seed: int = 42
    data_seed: int | None = None
    use_cpu: bool = False
    accelerator_config: Keywords = None
    parallelism_config: Keywords = None
    dataloader_drop_last: bool = False
    dataloader_num_workers: int = 0
    dataloader_pin_memory: bool = True
    dataloader_persistent_workers: bool = False
    dataloader_prefetch_factor: int | None = None
    dataloader_multiprocessing_context: str | None = None
    dataloader_in_order: bool = True
    remove_unused_columns: bool = True
    label_names: list[str] | None = None
    train_sampling_strategy: str = "random"
    length_column_name: str = "length"
    ddp_find_unused_parameters: bool | None = _switch()
    ddp_bucket_cap_mb: int | None = None
    ddp_broadcast_buffers: bool | None = _switch()
    ddp_static_graph: bool | None = _switch()
    ddp_backend: str | None = None
    ddp_timeout: float = 1800
    fsdp: str | None = None
    fsdp_config: Keywords = None
    deepspeed: Keywords = None
    debug: str = ""
    skip_memory_metrics: bool = True
    do_train: bool = False
    do_eval: bool = False
    do_predict: bool = False
    resume_from_checkpoint: str | None = None
    local_rank: int = -1

    # Of Transformers 4, for which most recipes are written.
    warmup_ratio: float = 0
    logging_dir: str | None = None
    overwrite_output_dir: bool = False
    save_safetensors: bool = True
    group_by_length: bool = False


@dataclass
class Fields(_TrainingArguments):
    """Those of every trainer."""

    model_init_kwargs: Keywords = None
    trust_remote_code: bool = False
    dataset_num_proc: int | None = None
    max_length: int | None = 1024
    pad_to_multiple_of: str | None = "auto"
    activation_offloading: bool | None = _switch()
    router_aux_loss_coef: float | None = None
    pad_token: str | None = None

    # trimtab's own.
    total_train_batch_size: int | None = None
    device_memory: str | None = None
    host_memory: str | None = None
    micro_batch_tokens: int | None = None
    nproc_per_node: int = 1
    tensor_parallel_size: int | None = None
    expert_parallel_size: int | None = None
    context_parallel_size: int | None = None
    zero_stage: int | None = None
    offload_optimizer: str | None = None
    offload_param: str | None = None
    nvme_path: str | None = None
    eval_samples: int = 0
    trimtab_settings: Keywords = field(
        default=None, repr=False, metadata={"help": 'Any others, as in {"overlong": "drop"}.'}
    )


@dataclass
class SFTFields(Fields):
    chat_template_path: str | None = None
    dataset_text_field: str = "text"
    dataset_kwargs: Keywords = None
    eos_token: str | None = None
    truncation_mode: str = "keep_start"
    shuffle_dataset: bool = False
    packing: bool = False
    packing_strategy: str = "bfd"
    padding_free: bool = False
    eval_packing: bool | None = _switch()
    completion_only_loss: bool | None = _switch()
    assistant_only_loss: bool = False
    loss_type: str = "nll"


@dataclass
class _WithReference(Fields):
    learning_rate: float = 1e-6
    disable_dropout: bool = True
    precompute_ref_log_probs: bool = False
    precompute_ref_batch_size: int | None = None
    beta: float = 0.1
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512


@dataclass
class DPOFields(_WithReference):
    truncation_mode: str = "keep_start"
    padding_free: bool = False
    loss_type: list[str] = field(default_factory=lambda: ["sigmoid"])
    loss_weights: list[float] | None = None
    ld_alpha: float | None = None
    f_divergence_type: str = "reverse_kl"
    f_alpha_divergence_coef: float = 0.5
    label_smoothing: float = 0
    use_weighting: bool = False
    discopop_tau: float = 0.05


@dataclass
class KTOFields(_WithReference):
    train_sampling_strategy: str = "sequential"
    loss_type: str = "kto"
    desirable_weight: float = 1
    undesirable_weight: float = 1


@dataclass
class RewardFields(Fields):
    learning_rate: float = 1e-4
    chat_template_path: str | None = None
    disable_dropout: bool = True
    eos_token: str | None = None
    center_rewards_coefficient: float | None = None


def _add_help(*kinds: type[Fields]) -> None:
    for own in (own for kind in kinds for own in fields(kind) if own.name in SETTINGS):
        doc = SETTINGS[own.name].metadata["doc"].replace("%", "%%")
        own.metadata = MappingProxyType({**own.metadata, "help": doc})


_add_help(SFTFields, DPOFields, KTOFields, RewardFields)
