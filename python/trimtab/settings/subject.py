"""The model, adapter or checkpoint that `eval` and `export` are about, as settings."""

from collections.abc import Collection, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from trimtab import hub
from trimtab.errors import InputError
from trimtab.provenance import Provenance, run_settings
from trimtab.settings.config import LORA_SETTINGS, SETTINGS

Flags = list[tuple[str, list[str]]]

EXPORT_SETTINGS = (
    "output_dir",
    "save_dtype",
    "max_shard_size",
    "model_name_or_path",
    "model_revision",
    "load_in_4bit",
)


ONLY_FOR_TRAINING = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs"),
    "total_train_batch_size",
    *("max_steps", "learning_rate", "lr_scheduler_type", "warmup_steps", "optim", "weight_decay"),
    *("max_grad_norm", "adam_beta1", "adam_beta2", "adam_epsilon", "packing", "shuffle"),
    *("offload_optimizer", "gradient_checkpointing", "activation_offloading", "output_dir"),
    *("logging_strategy", "logging_steps", "eval_strategy", "eval_steps", "eval_on_start"),
    *("save_strategy", "save_steps", "save_total_limit", "save_dtype", "max_shard_size"),
    *("load_best_model_at_end", "resume_from_checkpoint", "run_name", "report_to", "logging_dir"),
)

# What `eval` takes from the run that saved its subject. The saved tokenizer has the rest.
_CHOOSING_ROWS = (
    *("dataset_name", "eval_dataset_name", "test_size", "max_samples", "dataset_config"),
    *("dataset_train_split", "dataset_test_split"),
)
_PRECISION = ("bf16", "fp16")
_OF_A_RUN = (
    *_CHOOSING_ROWS,
    *("seed", "dataset_text_field", "dataset_columns", "drop_fields", "prompt_format"),
    *("completion_only_loss", "assistant_only_loss", "response_template", "max_length", "overlong"),
    *_PRECISION,
)


class Settings(NamedTuple):
    flags: Flags
    superseded: Collection[str] = ()  # of a --config file, which may be that of a training run
    recorded: Mapping[str, Any] = MappingProxyType({})  # by the run that saved the subject


def _is_adapter(name: str) -> bool:
    return Path(name, hub.ADAPTER_CONFIG).is_file()


def _names(flags: Flags) -> list[str]:
    return [key.replace("-", "_") for key, _ in flags]


def for_eval(subject: str | None, flags: Flags) -> Settings:
    names = _names(flags)
    # The total stays, as a DeepSpeed JSON's batch may add up only with it.
    superseded = [name for name in ONLY_FOR_TRAINING if name != "total_train_batch_size"]
    if {"dataset_name", "eval_dataset_name"} & set(names):
        superseded += _CHOOSING_ROWS[1:]
    if subject is None and "model_name_or_path" in names:
        position = names.index("model_name_or_path")
        if len(words := flags[position][1]) == 1 and _is_adapter(words[0]):
            subject, flags = words[0], flags[:position] + flags[position + 1 :]
    if subject is None:
        named = dict(zip(names, (words for _, words in flags), strict=True))
        folder = named.get("adapter_name_or_path") or named.get("model_name_or_path")
        return Settings(flags, superseded, _as_trained(folder[0], set(names)) if folder else {})

    name = "adapter_name_or_path" if _is_adapter(subject) else "model_name_or_path"
    if name in _names(flags):
        raise InputError(f"{subject} and --{name} both say what to use; keep one")
    superseded += ["use_peft", "adapter_name_or_path", *LORA_SETTINGS]
    if name == "model_name_or_path":
        superseded += ["random_weights", "model_revision"]
    return Settings([*flags, (name, [subject])], superseded, _as_trained(subject, set(names)))


def _as_trained(subject: str, flagged: set[str]) -> dict[str, Any]:
    """The settings that give the loss that training reported, less any that flags clash with."""
    run = run_settings(Path(subject)) | Provenance.of(Path(subject)).settings
    wanted = {*_OF_A_RUN, *["dtype"] * _is_adapter(subject)}
    if "config" in flagged:  # whose rows are chosen by it alone
        wanted -= set(_CHOOSING_ROWS)
    for group in (
        _PRECISION,
        ("eval_dataset_name", "test_size", "dataset_test_split"),
        ("prompt_format", "dataset_text_field", "response_template"),
    ):
        wanted -= set(group) if flagged & set(group) else set()
    found = {name: run[name] for name in wanted & run.keys() if run[name] != SETTINGS[name].default}
    if found.get("eval_dataset_name") and flagged.isdisjoint(_CHOOSING_ROWS):
        found.pop("dataset_train_split", None)  # of rows that are not read
    return found


def for_export(subject: str | None, flags: Flags) -> Settings:
    usage = "trimtab export CHECKPOINT --output_dir FOLDER [--merge]"
    if subject is None or "output_dir" not in _names(flags):
        raise InputError(f"export needs a checkpoint and a folder: {usage}")
    usable = EXPORT_SETTINGS if _is_adapter(subject) else EXPORT_SETTINGS[:3]
    if others := [name for name in _names(flags) if name not in usable]:
        raise InputError(f"export has no use for --{others[0]} here; it takes {', '.join(usable)}")
    found = for_eval(subject, flags)
    return found._replace(recorded={"dtype": found.recorded.get("dtype")})


def base_of(adapter: str) -> tuple[str | None, str | None]:
    """The name and revision of the model that an adapter in a folder says it belongs to."""
    config = hub.read_adapter_config(Path(adapter)) if _is_adapter(adapter) else {}
    name, revision = (config.get(key) for key in ("base_model_name_or_path", "revision"))
    return name if name and isinstance(name, str) else None, revision if isinstance(
        revision, str
    ) else None
