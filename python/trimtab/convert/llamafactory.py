"""A LlamaFactory config, with the meanings and defaults of LlamaFactory 0.9.5."""

from typing import Any

from trimtab.convert import trainer
from trimtab.convert.job import Kind
from trimtab.convert.llamafactory_data import add_data
from trimtab.convert.section import Section, Verdict, one_or_more, word
from trimtab.convert.verdicts import Verdicts
from trimtab.safe_text import without_credentials
from trimtab.settings import values

TOOL = "LlamaFactory"
OWN_KEYS = ("stage", "finetuning_type", "template", "cutoff_len", "dataset", "lora_target")

_OBJECTIVES = {"pt": None, "sft": None, "dpo": "dpo", "kto": "kto", "rm": "reward"}
_TRACKERS = ("wandb", "tensorboard", "mlflow", "trackio")
_LORA = "lora_* loraplus_* additional_target use_rslora use_dora pissa_* create_new_adapter"
_HARMLESS = """
    flash_attn use_unsloth use_unsloth_gc enable_liger_kernel use_v1_kernels use_reentrant_gc
    upcast_layernorm upcast_lmhead_output pure_bf16 use_fast_tokenizer trust_remote_code
    offload_folder quantization_device_map overwrite_cache preprocessing_* streaming buffer_size
    data_shared_file_system tokenized_path plot_loss compute_accuracy print_param_status
    eval_on_each_dataset eval_num_beams predict_with_generate do_predict use_swanlab swanlab_*
    ray_* resources_per_worker placement_strategy master_addr master_port enable_torch_profiler
    profiler_* profile_modules project
"""
_SWITCHES = """
    use_* pissa_* shift_attn resize_vocab split_special_tokens train_from_scratch mask_history fp8
    pref_ftx pref_bco_weight dpo_label_smoothing create_new_adapter freeze_language_model
    preserve_thinking train_on_prompt packing neat_packing rope_scaling
"""
_UNUSED = """
    export_* infer_* vllm_* sglang_* ppo_* reward_model* simpo_gamma oft_* module_dropout image_*
    video_* audio_* media_dir freeze_trainable_* freeze_extra_modules do_sample temperature top_p
    top_k num_beams max_length max_new_tokens repetition_penalty length_penalty
"""
_REMARKS = {
    "mask_history": "every reply of a conversation is trained",
    "mix_strategy interleave_probs": "each row of each dataset is trained once an epoch",
    "early_stopping_steps": "training runs to its end; see load_best_model_at_end",
    "default_system": "give the rows a system column",
    "enable_thinking": "put it in a column chat_template_kwargs",
    "loraplus_*": "all weights have one learning rate",
    "pissa_init": "adapters start as in plain LoRA",
    "use_galore use_apollo use_badam use_muon use_adam_mini": "AdamW takes its place",
    "freeze_vision_tower freeze_multi_modal_projector": "only the language model is trained",
    "dpo_label_smoothing": "sigmoid takes none; the loss robust has one, of another formula",
    "rope_scaling": "the model's config.json decides it",
    "ray_num_workers": "see `trimtab ray`",
    "predict_with_generate": "see eval_samples",
}
_AS_ANYWAY = {"mix_strategy": "concat", "ignore_pad_token_for_loss": True, "resize_vocab": True}
_AS_ANYWAY |= {"freeze_vision_tower": True, "freeze_multi_modal_projector": True}


def convert(source: Section) -> None:
    job = source.job
    stage = source.take("stage", word, "sft")
    if stage not in _OBJECTIVES:
        raise source.error(
            "stage", f"trimtab has no such stage; it converts {', '.join(_OBJECTIVES)}"
        )
    if not source.take(
        "do_train", values.boolean, not ("export_dir" in source or "do_predict" in source)
    ):
        raise source.error("do_train", "only training is converted; see eval, generate and export")
    job.set(objective=_OBJECTIVES[stage])
    _add_model(source)
    _add_adapter(source)
    _add_loss(source)
    add_data(source, is_text=stage == "pt")
    _add_length(source, stage)
    _add_training(source)
    _add_reports(source)
    trainer.settle(source, "per_device_train_batch_size")

    unused = _UNUSED + ("" if job.settings.get("use_peft") else _LORA)
    unused += "" if "quantization_bit" in source else " quantization_* double_quantization"
    unused += "" if job.objective in ("dpo", "kto") else " pref_* ref_model*"
    unused += "" if job.objective == "dpo" else " dpo_* ld_alpha pref_loss"
    unused += "" if job.objective == "kto" else " kto_*"
    unused += "" if job.objective == "sft" else " train_on_prompt packing"
    variables = dict.fromkeys(("hf_hub_token", "hub_token"), "HF_TOKEN")
    verdicts = Verdicts(job.objective, _HARMLESS, _SWITCHES, unused, variables, _REMARKS)

    def judge(key: str, value: Any) -> Verdict | None:
        if key in ("ms_hub_token", "om_hub_token") or _AS_ANYWAY.get(key) == value:
            return Kind.IDLE, ""
        return verdicts(key, value)

    source.finish(judge)


def _add_model(source: Section) -> None:
    job = source.job
    if "model_name_or_path" not in source:
        raise source.error("model_name_or_path", "name the model to tune")
    source.copy("model_name_or_path", "model_revision", moe_aux_loss_coef="router_aux_loss_coef")
    source.copy("bf16", "fp16")
    if source.is_on("pure_bf16"):
        job.set(bf16=True)
        source.note(Kind.HARMLESS, "pure_bf16", "bf16 is set, and trained weights stay in fp32")
    if bits := source.take("quantization_bit", values.integer()):
        method = source.take("quantization_method", word, "bnb")
        if bits <= 4:
            job.set(load_in_4bit=True, bnb_4bit_quant_type="nf4", use_bnb_nested_quant=True)
            source.copy(quantization_type="bnb_4bit_quant_type")
            source.copy(double_quantization="use_bnb_nested_quant")
            if bits < 4 or method not in ("bnb", "bitsandbytes"):
                key = "quantization_bit" if bits < 4 else "quantization_method"
                source.note(Kind.LOST, key, "bitsandbytes' 4 bits take its place")
        else:
            remark = "the weights are not quantised; to save memory, set load_in_4bit"
            source.note(Kind.LOST, "quantization_bit", remark)
    keys = ("add_tokens", "add_special_tokens", "new_special_tokens")
    tokens = [token for key in keys for token in source.take(key, one_or_more, [])]
    job.set(additional_special_tokens=list(dict.fromkeys(tokens)) or None)
    if "add_tokens" in source:
        source.note(Kind.INEXACT, "add_tokens", "they are added as special tokens")


def _add_adapter(source: Section) -> None:
    job = source.job
    kind = source.take("finetuning_type", word, "lora")
    if kind not in ("lora", "full"):
        raise source.error(
            "finetuning_type", "trimtab has no such method; it converts lora and full"
        )
    adapters = source.take("adapter_name_or_path", one_or_more, [])
    if adapters and (len(adapters) > 1 or kind == "full" or source.is_on("create_new_adapter")):
        raise source.error(
            "adapter_name_or_path",
            "LlamaFactory would first merge it into the model; do that with "
            "`trimtab export --merge`, and name the result as model_name_or_path",
        )
    if kind == "full":
        return
    job.set(use_peft=True)
    if adapters:
        job.set(adapter_name_or_path=source.take("adapter_name_or_path", _one_location))
        source.dismiss("lora_* additional_target use_rslora use_dora pissa_*")
        return
    job.set(lora_r=8, lora_dropout=0)
    source.copy("lora_alpha", "lora_dropout", "use_rslora", "use_dora", lora_rank="lora_r")
    job.default(lora_alpha=2 * job.settings["lora_r"])
    targets = source.take("lora_target", one_or_more, ["all"])
    job.set(lora_target_modules="all-linear" if targets == ["all"] else targets)
    grows = source.is_on("resize_vocab") or "additional_special_tokens" in job.settings
    tables = ["embed_tokens", "lm_head"] if grows else None
    job.set(lora_modules_to_save=source.take("additional_target", one_or_more, tables))


def _one_location(value: Any) -> str:
    return values.location(one_or_more(value)[0])


def _add_loss(source: Section) -> None:
    job = source.job
    if job.objective == "reward":
        source.note(
            Kind.INEXACT, "stage", "the result is a classifier, not a model with a value head"
        )
        job.set(disable_dropout=False)
    if job.objective not in ("dpo", "kto"):
        return
    source.copy(pref_beta="beta", ref_model="ref_model_name_or_path")
    if "adapter_name_or_path" in job.settings:  # LlamaFactory's reference has the adapter off
        job.default(ref_model_name_or_path=job.settings["model_name_or_path"])
    if job.objective == "kto":
        source.copy(kto_chosen_weight="desirable_weight", kto_rejected_weight="undesirable_weight")
        return
    loss = source.take("pref_loss", word, "sigmoid")
    if loss not in ("sigmoid", "hinge", "ipo"):
        raise source.error(
            "pref_loss", "trimtab has no such loss; it converts sigmoid, hinge and ipo"
        )
    job.set(loss_type=[loss])
    source.copy("ld_alpha")
    if weight := source.take("pref_ftx", values.number()):
        job.set(loss_type=[loss, "sft"], loss_weights=[1, weight])
        source.note(
            Kind.INEXACT, "pref_ftx", "its mean is over a batch's tokens, not over its rows"
        )


def _add_length(source: Section, stage: str) -> None:
    job = source.job
    job.set(max_length=2048)
    source.copy(cutoff_len="max_length")
    if stage == "rm":
        job.set(overlong="truncate")
    if job.objective == "sft":
        is_neat = source.is_on("neat_packing")
        if source.take("packing", values.boolean, stage == "pt") or is_neat:
            job.set(packing=True)
            if not is_neat:
                source.note(Kind.INEXACT, "packing", "rows of a bin do not attend to each other")
    remark = "a long row keeps its start; LlamaFactory shortens both its prompt and its answer"
    if stage == "pt":
        remark = "a long text is cut, not split into several rows"
    source.note(Kind.INEXACT, "cutoff_len", remark)
    is_shuffled = not source.is_on("disable_shuffling")
    if is_shuffled == (stage == "kto"):
        job.set(shuffle=is_shuffled)
    elif stage == "kto":
        source.note(Kind.LOST, "disable_shuffling", "kto shuffles its rows once")


def _add_training(source: Section) -> None:
    job, settings = source.job, source.job.settings
    job.set(learning_rate=5e-5, logging_steps=500, per_device_train_batch_size=8)
    source.copy("per_device_train_batch_size", "per_device_eval_batch_size", "num_train_epochs")
    source.copy("logging_strategy", "logging_first_step", "logging_dir", "gradient_checkpointing")
    if source.is_on("disable_gradient_checkpointing"):
        job.set(gradient_checkpointing=False)
    trainer.add_shared(source)
    trainer.add_optimizer(source, "optim")
    trainer.add_schedule(source, "lr_scheduler_type", "linear")
    steps = source.take("warmup_steps", values.count_or_fraction(zero=True))
    trainer.add_warmup(source, steps or None)
    # Transformers evaluates by eval_strategy alone, and LlamaFactory at the end by do_eval.
    at_the_end = source.is_on("do_eval")
    if settings.get("eval_strategy", "no") == "no":
        if settings.pop("eval_steps", None):
            source.note(Kind.IDLE, "eval_steps")
        settings.pop("eval_strategy", None)
        if not at_the_end and settings.keys() & {"test_size", "eval_dataset_name"}:
            job.set(eval_strategy="no")


def _add_reports(source: Section) -> None:
    job = source.job
    named = source.take("report_to", values.words, [])
    job.set(report_to="all" if "all" in named else [n for n in named if n in _TRACKERS] or None)
    if not set(named) <= {"all", "none", *_TRACKERS}:
        source.note(Kind.HARMLESS, "report_to", f"trimtab reports to {', '.join(_TRACKERS)}")
    if {"all", "trackio"} & set(named):
        source.copy("project", "trackio_space_id")
    if name := source.take("run_name", values.text):
        job.set(run_name=without_credentials(name))
    if source.is_on("push_to_hub"):
        job.set(push_to_hub=True, hub_model_id=source.take("hub_model_id", values.identifier))
        job.set(hub_private_repo=source.take("hub_private_repo", values.boolean))
