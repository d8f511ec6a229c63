"""What settings mean for each other: defaults that follow from others, and clashes."""

from dataclasses import replace
from pathlib import Path

from trimtab.host import gpu
from trimtab.host.terminal import notice
from trimtab.settings import schedules
from trimtab.settings.config import (
    BATCH_SETTINGS,
    LORA_SETTINGS,
    SETTINGS,
    SFTConfig,
    evaluates,
    settings_with,
)
from trimtab.settings.given import Given
from trimtab.settings.launcher import MOST_RANKS
from trimtab.settings.presets import GPUS
from trimtab.settings.problems import Problems
from trimtab.settings.subject import base_of
from trimtab.settings.traits import Trait

__all__ = [
    "EVALUATION_SETTINGS",
    "checkpoint_limit",
    "evaluates",
    "gpus_have_bf16",
    "may_have_evaluation_rows",
    "note_unused",
    "plain_stage",
    "reconcile",
    "refuse_clashes",
    "unused_settings",
]

EVALUATION_SETTINGS = settings_with(Trait.EVALUATION)


def refuse_clashes(given: Given) -> None:
    """Between different settings, which may come from different sources."""
    said, refuse = given.statements, given.problems.add
    if given["bf16"] and given["fp16"]:
        refuse(f"{said['bf16']}, but {said['fp16']}; keep one precision")
    if given["hardware"] and given["device"] == "cpu":
        refuse(f"{said['hardware']}, a GPU, but {said['device']}; keep one")
    if given["hardware"] and given["bf16"] and not GPUS[given["hardware"]].has_bf16:
        refuse(f"{said['bf16']}, but {said['hardware']}, which has none; use --fp16")
    asks_for_tiles = "micro_batch_tokens" in given or given["context_parallel_size"] > 1
    if given["activation_offloading"] and not (given["gradient_checkpointing"] or asks_for_tiles):
        refuse(
            f"{said['activation_offloading']}, but {said['gradient_checkpointing']}; only the "
            "inputs of recomputed layers are offloaded, so drop one"
        )
    if given["response_template"] and given["completion_only_loss"] is False:
        refuse(f"{said['response_template']}, but {said['completion_only_loss']}; keep one")
    if given["chat_template"] and given["chat_template_path"]:
        refuse(f"{said['chat_template_path']}, but chat_template is given too; keep one")
    for name in ("dataset_config", "dataset_train_split", "dataset_test_split"):
        is_of_other = name == "dataset_test_split" and given["eval_dataset_name"]
        if given["datasets"] and given[name] != SETTINGS[name].default and not is_of_other:
            refuse(f"{said[name]}, but each of datasets has its own name and split; drop it")
    if given["prompt_format"] != "auto":
        for name in ("response_template", "dataset_text_field"):
            if given[name] != SETTINGS[name].default:
                refuse(
                    f"{said['prompt_format']}, but {said[name]}, which is for text rows; keep one"
                )
    for name in ("offload_optimizer", "offload_param", "activation_offloading"):
        if given[name] == "nvme" and "nvme_path" not in given:
            refuse(f"{said[name]}, but no folder is named; give --nvme_path one", ["nvme_path"])


def reconcile(config: SFTConfig, problems: Problems) -> SFTConfig:
    refuse = problems.add
    if config.model_name_or_path is None and config.adapter_name_or_path is not None:
        with problems.noting("adapter_name_or_path"):
            name, revision = base_of(config.adapter_name_or_path)
            config = replace(
                config, model_name_or_path=name, model_revision=config.model_revision or revision
            )
    if config.model_name_or_path is None:
        refuse(
            "no model is named; give --model_name_or_path a folder or hub name",
            ["model_name_or_path", "adapter_name_or_path"],
        )
    if config.test_size is not None and config.eval_dataset_name is not None:
        refuse("test_size and eval_dataset_name both choose the evaluation rows; keep one")
    if config.datasets:  # so that dataset_name alone tells whether rows are named
        config = replace(config, dataset_name=config.datasets[0]["path"])
    has_rows = config.dataset_name is not None or bool(config.rows_in_memory)
    if config.max_length is None and (config.packing or not has_rows):
        refuse(
            "max_length is null, but packing, or a plan without data, needs a number",
            [] if config.packing else ["dataset_name", "datasets"],
        )
    with problems.noting("lr_scheduler_kwargs"):
        if not (config.recipe.schedule or problems.doubts(["lr_scheduler_type"])):
            schedules.arguments(config.lr_scheduler_type, config.lr_scheduler_kwargs)
    if config.max_steps == 0:
        refuse("max_steps is 0; give a positive number, or -1 to count epochs instead")

    if config.ranks > MOST_RANKS:
        refuse(f"nproc_per_node x nnodes is {config.ranks:,}; the most is {MOST_RANKS:,}")

    config = replace(
        config,
        zero_stage=plain_stage(config),
        use_peft=_uses_lora(config, problems),
        bf16=_prefers_bf16(config) if config.bf16 is None else config.bf16,
        eval_strategy=config.eval_strategy or ("steps" if config.eval_steps else None),
    )
    if config.eval_strategy == "steps" and config.eval_steps is None:
        config.eval_steps = config.logging_steps
    if config.load_best_model_at_end and not evaluates(config):
        refuse(
            "load_best_model_at_end needs evaluation; give eval_steps, and rows to evaluate on",
            EVALUATION_SETTINGS,
        )
    if config.eval_samples and not evaluates(config):
        refuse(
            "eval_samples needs evaluation; give test_size or eval_dataset_name",
            EVALUATION_SETTINGS,
        )
    if config.eval_samples and config.objective == "reward":
        refuse("a reward model gives scores, and no replies; leave eval_samples out")
    return config


def note_unused(config: SFTConfig) -> None:
    for name, reason in unused_settings(config).items():
        differs = getattr(config, name) != SETTINGS[name].default or name == BATCH_SETTINGS[0]
        changed = name in config.given and differs
        if changed or name == "lr_scheduler_type":  # whose default is a schedule too
            notice(f"{name} has no effect, as {reason}")
    if config.test_size is not None and not evaluates(config):
        notice("test_size holds rows out of training, though eval_strategy is no")


def plain_stage(config: SFTConfig) -> int:
    """The one given, or else the one that auto-fit starts from."""
    can_shard = config.ranks > config.tensor_parallel_size
    return config.zero_stage if "zero_stage" in config.given else int(can_shard)


def gpus_have_bf16(config: SFTConfig) -> bool:
    return GPUS[config.hardware].has_bf16 if config.hardware else gpu.has_bf16()


def _prefers_bf16(config: SFTConfig) -> bool:
    if config.fp16:
        return False
    return gpus_have_bf16(config) if config.device == "cuda" else config.dtype == "bfloat16"


def _uses_lora(config: SFTConfig, problems: Problems) -> bool:
    if config.adapter_name_or_path is not None:
        if "use_peft" in config.given and not config.use_peft:
            problems.add("adapter_name_or_path is given, but use_peft is false; keep one")
        return True
    asks_nothing = {"lora_bias": config.lora_bias == "none"}
    asks_nothing["use_dora"] = not config.use_dora
    asks_nothing["lora_modules_to_save"] = not config.lora_modules_to_save
    asks_nothing["lora_target_parameters"] = not config.lora_target_parameters
    lora = [name for name in LORA_SETTINGS if name in config.given and not asks_nothing.get(name)]
    if lora and "use_peft" not in config.given:
        problems.add(
            f"{lora[0]} is given, but LoRA is off; add --use_peft",
            ["use_peft", "adapter_name_or_path"],
        )
    return config.use_peft


def unused_settings(config: SFTConfig) -> dict[str, str]:
    """The settings that others leave nothing to do, each with the reason."""
    reasons = {name: setting.metadata["unused"](config) for name, setting in SETTINGS.items()}
    return {name: reason for name, reason in reasons.items() if reason}


def checkpoint_limit(config: SFTConfig) -> int | None:
    return None if "save_total_limit" in unused_settings(config) else config.save_total_limit


def may_have_evaluation_rows(config: SFTConfig) -> bool:
    """Whether a folder or a hub dataset has its dataset_test_split shows when it is read."""
    has_splits = config.dataset_name is not None and not Path(config.dataset_name).is_file()
    named = config.test_size is not None or config.eval_dataset_name is not None
    return (has_splits and not config.datasets) or named or "eval" in config.rows_in_memory
