"""The model, adapter or checkpoint that `eval` and `export` are about, as settings."""

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from trimtab import hub
from trimtab.errors import InputError
from trimtab.host.terminal import notice
from trimtab.hub.provenance import Provenance, run_settings
from trimtab.settings import accelerate, values
from trimtab.settings.config import LORA_SETTINGS, LOSS_SETTINGS, SETTINGS, settings_with
from trimtab.settings.config_file import read_settings
from trimtab.settings.entries import setting_of
from trimtab.settings.flags import Flags
from trimtab.settings.traits import Trait

EXPORT_SETTINGS = settings_with(Trait.EXPORT)
ONLY_FOR_TRAINING = settings_with(Trait.TRAINING_ONLY)
NOT_FOR_EVALUATION = settings_with(Trait.TRAINING_ONLY | Trait.GENERATION | Trait.OF_A_COMMAND)
NOT_FOR_GENERATION = (*ONLY_FOR_TRAINING, *LOSS_SETTINGS, "test_size", "format", "quantization")

_OF_A_BASE = ("model_name_or_path", "model_revision", "load_in_4bit")
# What `eval` takes from the run that saved its subject. The saved tokenizer has the rest.
_CHOOSING_ROWS = settings_with(Trait.CHOOSES_ROWS)
_READING_ROWS = settings_with(Trait.READS_ROWS)
_OF_A_RUN = settings_with(Trait.CHOOSES_ROWS | Trait.READS_ROWS | Trait.KEPT_BY_EVAL | Trait.LOSS)
_NAMING_ROWS = ("dataset_name", "datasets", "eval_dataset_name")
_HOLDING_OUT = ("eval_dataset_name", "test_size", "dataset_test_split")
# Each of the run's settings gives way to these of the user's, with which it could clash.
_RIVALS = {
    **dict.fromkeys(_CHOOSING_ROWS, _NAMING_ROWS),
    **dict.fromkeys(_HOLDING_OUT, ("dataset_name", *_HOLDING_OUT)),
    **dict.fromkeys(("bf16", "fp16"), ("bf16", "fp16", "deepspeed")),
    "prompt_format": ("dataset_text_field", "response_template"),
    "dataset_text_field": ("prompt_format",),
    "response_template": ("prompt_format",),
    "completion_only_loss": ("response_template",),
}


class Settings(NamedTuple):
    flags: Flags
    superseded: Collection[str] = ()  # of a --config file, which may be that of a training run
    recorded: Mapping[str, Any] = MappingProxyType({})  # by the run that saved the subject


def _is_adapter(name: str) -> bool:
    return Path(name, hub.ADAPTER_CONFIG).is_file()


def _names(flags: Flags) -> list[str]:
    return [key.replace("-", "_") for key, _ in flags]


def as_settings(subject: str | None, flags: Flags) -> Settings:
    names = _names(flags)
    # The total stays, as a DeepSpeed JSON's batch may add up only with it.
    superseded = [name for name in ONLY_FOR_TRAINING if name != "total_train_batch_size"]
    if not set(_NAMING_ROWS).isdisjoint(names):
        superseded += [name for name in _CHOOSING_ROWS if name != "dataset_name"]
    if subject is None and "model_name_or_path" in names:
        position = names.index("model_name_or_path")
        if len(words := flags[position][1]) == 1 and _is_adapter(words[0]):
            subject, flags = words[0], flags[:position] + flags[position + 1 :]
    if subject is None:
        return Settings(flags, superseded)

    name = "adapter_name_or_path" if _is_adapter(subject) else "model_name_or_path"
    if name in _names(flags):
        raise InputError(f"{subject} and --{name} both say what to use; keep one")
    superseded += ["use_peft", "adapter_name_or_path", *LORA_SETTINGS]
    if name == "model_name_or_path":
        superseded += ["random_weights", "model_revision"]
    return Settings([*flags, (name, [subject])], superseded)


def for_eval(subject: str | None, flags: Flags) -> Settings:
    found = as_settings(subject, flags)
    flagged = dict(zip(_names(found.flags), (words for _, words in found.flags), strict=True))
    folder = flagged.get("adapter_name_or_path") or flagged.get("model_name_or_path")
    if not folder:
        return found
    stated = _stated(flagged)
    recorded = _as_trained(folder[0], stated)
    reading = [name for name in _READING_ROWS if recorded.get(name) is not None]
    if reading and not stated.keys().isdisjoint(_NAMING_ROWS):
        notice(f"the rows are read with the run's {', '.join(reading)}; flags win over it")
    return found._replace(recorded=recorded)


def for_generate(subject: str | None, flags: Flags) -> Settings:
    """Of the run's settings, it takes those that say how the model computes and reads a row."""
    found = for_eval(subject, flags)
    kept = {"dtype", "bf16", "fp16", *_READING_ROWS} - {"max_length", *NOT_FOR_GENERATION}
    return found._replace(recorded={k: v for k, v in found.recorded.items() if k in kept})


def _stated(flagged: dict[str, list[str]]) -> dict[str, Any]:
    """What the user sets, by flags, a --config file or Accelerate."""
    written: dict[Any, Any] = {}
    for name in flagged.get("config", [])[:1]:
        with contextlib.suppress(InputError, ValueError):  # which `load_config` reports
            written = read_settings(Path(values.location(name)))
    written |= {key: words[0] if words else True for key, words in flagged.items()}
    if (precision := os.environ.get("ACCELERATE_MIXED_PRECISION")) in ("bf16", "fp16"):
        written[precision] = True
    if accelerate.uses_deepspeed():
        written["deepspeed"] = True
    return {
        setting_of(str(key).replace("-", "_")): value
        for key, value in written.items()
        if value is not None
    }


def _as_trained(subject: str, stated: dict[str, Any]) -> dict[str, Any]:
    """The settings that give the loss that training reported, less any that the user's replace."""
    run = run_settings(Path(subject)) | Provenance.of(Path(subject)).settings
    if str(stated.get("objective", own := run.get("objective", "sft"))).lower() != own:
        run = {name: run[name] for name in run.keys() - {*LOSS_SETTINGS, "overlong"}}
    found = {
        name: run[name]
        for name in (*_OF_A_RUN, *["dtype"] * _is_adapter(subject))
        if run.get(name, SETTINGS[name].default) != SETTINGS[name].default
        and stated.keys().isdisjoint((name, *_RIVALS.get(name, ())))
    }
    with contextlib.suppress(ValueError):  # which `load_config` reports
        if not values.boolean(stated.get("completion_only_loss", True)):
            found.pop("response_template", None)
    if found.get("eval_dataset_name"):
        found.pop("dataset_train_split", None)  # of rows that are not read
    return found


def for_export(subject: str | None, flags: Flags) -> Settings:
    usage = "trimtab export CHECKPOINT --output_dir FOLDER [--merge | --format gguf]"
    if subject is None or "output_dir" not in _names(flags):
        raise InputError(f"export needs a checkpoint and a folder: {usage}")
    usable = [name for name in EXPORT_SETTINGS if name not in _OF_A_BASE or _is_adapter(subject)]
    if others := [name for name in _names(flags) if name not in usable]:
        raise InputError(f"export has no use for --{others[0]} here; it takes {', '.join(usable)}")
    dtype = _as_trained(subject, {}).get("dtype")
    return as_settings(subject, flags)._replace(recorded={"dtype": dtype})


def base_of(adapter: str) -> tuple[str | None, str | None]:
    """The name and revision of the model that an adapter in a folder says it belongs to."""
    config = hub.read_adapter_config(Path(adapter)) if _is_adapter(adapter) else {}
    found = (config.get(key) for key in ("base_model_name_or_path", "revision"))
    name, revision = (text if text and isinstance(text, str) else None for text in found)
    return name, revision
