"""An Axolotl config, with the meanings and defaults of Axolotl 0.21."""

from typing import Any

from trimtab.convert import trainer
from trimtab.convert.axolotl_data import add_data
from trimtab.convert.job import Kind
from trimtab.convert.section import Section, Verdict, matches, one_or_more, word
from trimtab.convert.verdicts import Verdicts
from trimtab.safe_text import without_credentials
from trimtab.settings import values

TOOL = "Axolotl"
OWN_KEYS = ("base_model", "sequence_len", "micro_batch_size", "num_epochs", "adapter", "rl")

_HARMLESS = """
    *_attention attention attn_* flash_* flex_attn_* sdpa_* experts_implementation fused_attn_kernel
    liger_* lora_*_kernel unsloth_* cut_cross_entropy chunked_cross_entropy* tiled_mlp* use_kernels
    dpo_padding_free dpo_use_liger_kernel dpo_use_logits_to_keep torch_compile* deepcompile
    pad_to_sequence_len batch_flattening eval_sample_packing sample_packing_bin_size
    sample_packing_group_size sample_packing_eff_est sample_packing_mp_start_method
    dataset_prepared_path dataset_processes dataset_keep_in_memory skip_prepare_dataset
    num_dataset_shards_to_save streaming streaming_multipack_buffer_size strict debug ddp device
    device_map max_memory gpu_memory_limit world_size fsdp_* dp_shard_size dp_replicate_size
    heads_k_stride ring_attn_func gc_* activation_checkpointing selective_checkpointing
    layer_offloading lora_on_cpu qlora_sharded_model_loading embeddings_skip_upcast
    experimental_skip_move_to_device model_type type_of_model tokenizer_type tokenizer_use_fast
    tokenizer_save_jinja_files processor_type is_*_derived_model hf_use_auth_token trust_remote_code
    save_first_step dynamic_checkpoint loss_watchdog_* profiler_* sync_profiler_* eval_table_*
    eval_max_new_tokens eval_causal_lm_metrics do_causal_lm_eval do_bench_eval bench_*
    generate_samples num_generation_samples generation_* wandb_* mlflow_* hf_mlflow_* comet_*
    use_comet use_otel_metrics otel_* gradio_* use_ray ray_* resources_per_worker merge_lora
"""
_SWITCHES = """
    gptq fp8 lora_fan_in_fan_out relora* resize_token_embeddings_to_32x shrink_embeddings
    mean_resizing_embeddings reinit_weights dataset_exact_deduplication dpo_use_weighting
    dpo_norm_loss shuffle_before_merging_datasets sample_packing_sequentially use_pose use_eaft
    use_dft scaling_softmax lr_quadratic_warmup fix_untrained_tokens tokenizer_use_mistral_common
    s2_attention early_stopping_patience quantize_moe_experts balance_labels train_on_inputs
    sample_packing
"""
_VARIABLES = ("wandb_project", "wandb_entity", "wandb_mode", "wandb_run_id", "wandb_api_key")
_VARIABLES_OF_MLFLOW = ("mlflow_tracking_uri", "mlflow_experiment_name")
_REMARKS = {
    "load_in_8bit": "the weights are not quantised; to save memory, set load_in_4bit",
    "gptq": "name the model that is not quantised, and set load_in_4bit",
    "unfrozen_parameters": "all weights are trained, unless use_peft is set",
    "early_stopping_patience": "training runs to its end; see load_best_model_at_end",
    "dataset_exact_deduplication": "repeated rows stay in",
    "tokenizer_config base_model_config": "the model's own is used",
    "chat_template_kwargs": "put them in a column of that name",
    "loraplus_* embedding_lr* lr_groups": "all weights have one learning rate",
    "use_ray": "see `trimtab ray`",
    "merge_lora": "see `trimtab export --merge`",
    "generate_samples": "see eval_samples",
}
_FAST_PLUGINS = "*.liger.* *.cut_cross_entropy.* *.kernels.* *.lm_eval.*"
_TRACKERS = {"wandb": "wandb_project", "mlflow": "mlflow_experiment_name"}
_TRACKERS |= {"trackio": "trackio_project_name", "tensorboard": ""}


def convert(source: Section) -> None:
    _add_objective(source)
    _add_model(source)
    _add_adapter(source)
    _add_length(source)
    add_data(source)
    _add_tokens(source)
    _add_training(source)
    _add_intervals(source)
    _add_reports(source)
    trainer.settle(source, "micro_batch_size")

    job = source.job
    unused = "" if job.settings.get("use_peft") else "lora_* peft_* "
    unused += "" if job.settings.get("load_in_4bit") else "bnb_config_kwargs "
    unused += "" if job.objective == "sft" else "train_on_inputs "
    unused += "" if job.objective == "dpo" else "dpo_* "
    unused += "" if job.objective == "kto" else "kto_* "
    variables = {key: key.upper() for key in (*_VARIABLES, *_VARIABLES_OF_MLFLOW)}
    variables |= {"hf_token": "HF_TOKEN", "hub_token": "HF_TOKEN"}
    verdicts = Verdicts(job.objective, _HARMLESS, _SWITCHES, unused, variables, _REMARKS)

    def judge(key: str, value: Any) -> Verdict | None:
        if key == "plugins" and isinstance(value, list):
            is_fast = all(matches(str(name), _FAST_PLUGINS) for name in value)
            return (Kind.HARMLESS if is_fast else Kind.LOST), ""
        if key == "s2_attention" and value is not False:
            return Kind.LOST, ""
        return verdicts(key, value)

    source.finish(judge)


def _add_objective(source: Section) -> None:
    job = source.job
    method = source.take("rl", lambda value: None if value is False else word(value))
    if method not in (None, "dpo", "ipo", "kto"):
        raise source.error("rl", "trimtab has no such method; it converts dpo, ipo and kto")
    if source.is_on("process_reward_model"):
        raise source.error("process_reward_model", "trimtab's reward models score whole answers")
    if source.is_on("reward_model"):
        job.set(objective="reward")
        source.copy("center_rewards_coefficient")
        if source.take("num_labels", values.integer(), 1) != 1:
            raise source.error("num_labels", "trimtab's reward models have one label")
    elif method:
        job.set(objective="kto" if method == "kto" else "dpo")
        trl = source.section("trl")
        source.copy(dpo_beta="beta", rl_beta="beta")
        trl.copy("beta")
        trl.finish()
    if method == "kto":
        source.copy(
            kto_desirable_weight="desirable_weight", kto_undesirable_weight="undesirable_weight"
        )
    elif method:
        source.copy(dpo_ld_alpha="ld_alpha")
        if method == "ipo":
            job.set(loss_type=["ipo"])
        else:
            source.copy(dpo_loss_type="loss_type", dpo_loss_weights="loss_weights")
            source.copy(dpo_label_smoothing="label_smoothing")


def _add_model(source: Section) -> None:
    job = source.job
    if "base_model" not in source:
        raise source.error("base_model", "name the model to tune")
    source.copy(base_model="model_name_or_path")
    source.copy(model_revision="model_revision", revision_of_model="model_revision")
    for key in ("base_model_config", "tokenizer_config"):
        if source.peek(key) == source.peek("base_model"):
            source.note(Kind.IDLE, key)
    if source.is_on("load_in_4bit") or source.peek("adapter") == "qlora":
        job.set(load_in_4bit=True, bnb_4bit_quant_type="nf4", use_bnb_nested_quant=True)
        bnb = source.section("bnb_config_kwargs")
        bnb.copy("bnb_4bit_quant_type", bnb_4bit_use_double_quant="use_bnb_nested_quant")
        rounding = "llm_int8_* bnb_4bit_quant_storage bnb_4bit_compute_dtype"
        bnb.finish(lambda key, _: (Kind.HARMLESS, "") if matches(key, rounding) else None)

    bf16 = source.take(
        "bf16", lambda value: value if value in ("auto", "full") else values.boolean(value)
    )
    is_on = {key: source.is_on(key) for key in ("bfloat16", "fp16", "float16", "float32")}
    if bf16 is True or is_on["bfloat16"]:
        job.set(dtype="bfloat16", bf16=True)
    elif is_on["fp16"] or is_on["float16"]:
        job.set(fp16=True)
    elif bf16 is False or is_on["float32"]:
        job.set(bf16=False)


def _add_adapter(source: Section) -> None:
    job = source.job
    adapter = source.take("adapter", word)
    if adapter is None:
        return
    if adapter not in ("lora", "qlora"):
        raise source.error("adapter", "trimtab has no such adapter; it converts lora and qlora")
    job.set(use_peft=True)
    if "lora_model_dir" in source:
        source.copy(lora_model_dir="adapter_name_or_path")
        source.dismiss("lora_r lora_alpha lora_dropout lora_target_* lora_modules_to_save peft_*")
        return
    job.set(lora_dropout=0)
    source.copy("lora_r", "lora_alpha", "lora_dropout", "lora_target_modules")
    source.copy("lora_target_parameters", "lora_modules_to_save")
    source.copy(peft_use_dora="use_dora", peft_use_rslora="use_rslora")
    for key in ("lora_r", "lora_alpha"):
        if key not in source:
            source.note(Kind.INEXACT, key, "Axolotl has no default, so trimtab's is used")
    if source.is_on("lora_target_linear"):
        named = source.take("lora_target_modules", one_or_more, [])
        if any(matches(name, "*embed* *lm_head*") for name in named):
            source.note(Kind.LOST, "lora_target_modules", "all-linear has no embedding or head")
        job.set(lora_target_modules="all-linear")


def _add_length(source: Section) -> None:
    job = source.job
    job.set(max_length=512)
    source.copy(sequence_len="max_length")
    key = "excess_length_strategy"
    overlong = source.take(key, values.choice("drop", "truncate", "raise"), "drop")
    job.set(overlong="truncate" if overlong == "truncate" else "drop")
    if overlong == "raise":
        source.note(Kind.INEXACT, key, "long rows are dropped and counted, not refused")
    if job.objective == "sft":
        source.copy(sample_packing="packing")
    if source.is_on("curriculum_sampling"):
        job.set(shuffle=False)
    if not source.take("shuffle_merged_datasets", values.boolean, True) and job.objective == "kto":
        source.note(Kind.LOST, "shuffle_merged_datasets", "kto shuffles its rows once")


def _add_tokens(source: Section) -> None:
    special = source.section("special_tokens")
    special.copy("eos_token", "pad_token")
    added = special.take("additional_special_tokens", values.tokens, [])
    if plain := source.take("tokens", values.tokens, []):
        source.note(Kind.INEXACT, "tokens", "they are added as special tokens")
    source.job.set(additional_special_tokens=list(dict.fromkeys([*added, *plain])) or None)
    special.finish(lambda key, value: (Kind.LOST, "the tokenizer's own stays"))


def _add_training(source: Section) -> None:
    job = source.job
    job.set(per_device_train_batch_size=1, num_train_epochs=1, output_dir="model-out")
    source.copy(micro_batch_size="per_device_train_batch_size", num_epochs="num_train_epochs")
    if "gradient_accumulation_steps" not in source and "batch_size" in source:
        size = job.settings["per_device_train_batch_size"]
        rows = source.take("batch_size", values.integer(size))
        job.set(gradient_accumulation_steps=rows // size)
    if "learning_rate" not in source:
        source.note(Kind.INEXACT, "learning_rate", "Axolotl has no default, so trimtab's is used")
    source.copy("tensor_parallel_size", "expert_parallel_size", "context_parallel_size")
    source.copy(sequence_parallel_degree="context_parallel_size")
    source.copy(noisy_embedding_alpha="neftune_noise_alpha")
    # Axolotl has words for where the activations go.
    for key in ("gradient_checkpointing", "activation_offloading"):
        if str(source.peek(key)).startswith(("offload", "unsloth", "disk", "legacy", "hidden")):
            source.take(key, word)
            job.set(activation_offloading=True)
        else:
            source.copy(key)
    if job.settings.get("activation_offloading"):
        job.set(gradient_checkpointing=True)
    trainer.add_shared(source)
    if "resume_from_checkpoint" not in source and source.is_on("auto_resume_from_checkpoints"):
        job.set(resume_from_checkpoint=True)
    trainer.add_optimizer(source, "optimizer")
    trainer.add_schedule(source, "lr_scheduler", "cosine")
    if job.settings["lr_scheduler_type"] == "cosine" and "cosine_min_lr_ratio" in source:
        floor = {"min_lr_rate": source.take("cosine_min_lr_ratio", values.number())}
        job.set(lr_scheduler_type="cosine_with_min_lr", lr_scheduler_kwargs=floor)
    steps = source.take("warmup_steps", values.count_or_fraction(zero=True))
    trainer.add_warmup(source, 2 if steps == 1 else steps)
    if "warmup_steps" not in job.settings and job.settings["lr_scheduler_type"] != "constant":
        job.set(warmup_steps=0.03)
        source.note(
            Kind.INEXACT, "warmup_steps", "Axolotl's 3% of the steps stop at 100; ours do not"
        )


def _add_intervals(source: Section) -> None:
    job, settings = source.job, source.job.settings

    def add(action: str, key: str) -> None:
        if count := source.take(key, values.number()):
            share = 1 / (count * settings["num_train_epochs"])
            if share >= 1 or (count == 1 and "max_steps" not in settings):
                job.set(**{f"{action}_strategy": "epoch"})
            else:
                job.set(**{f"{action}_strategy": "steps", f"{action}_steps": share})

    add("save", "saves_per_epoch")
    job.default(save_strategy="steps" if "save_steps" in settings else "epoch", save_total_limit=4)
    if "test_size" not in settings and "eval_dataset_name" not in settings:
        source.dismiss("evals_per_epoch eval_batch_size")
        for name in ("eval_strategy", "eval_steps", "eval_on_start", "load_best_model_at_end"):
            if settings.pop(name, None):
                source.note(Kind.IDLE, name)
        return
    add("eval", "evals_per_epoch")
    source.copy(eval_batch_size="per_device_eval_batch_size")
    if settings.get("eval_strategy", "steps" if "eval_steps" in settings else "no") != "no":
        job.default(eval_on_start=True)


def _add_reports(source: Section) -> None:
    job = source.job
    used = [name for name, key in _TRACKERS.items() if source.is_on(f"use_{name}") or key in source]
    job.set(report_to=used or None)
    if "trackio" in used:
        source.copy("trackio_space_id", trackio_project_name="project")
    for key in ("wandb_name", "mlflow_run_name", "trackio_run_name"):
        if key in source and "run_name" not in job.settings:
            job.set(run_name=without_credentials(source.take(key, values.text)))
    if name := source.take("hub_model_id", values.identifier):
        job.set(push_to_hub=True, hub_model_id=name, hub_private_repo=True)
