"""PEFT's LoraConfig and Transformers' BitsAndBytesConfig, as settings."""

import dataclasses
from typing import Any

from trimtab.api.plain import plain
from trimtab.errors import InputError
from trimtab.host.terminal import notice
from trimtab.settings import entries as written
from trimtab.settings.config import SFTConfig
from trimtab.settings.problems import Problems
from trimtab.settings.sources import Entry, checked

_SETTINGS = {
    "r": "lora_r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "target_modules": "lora_target_modules",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
    "bias": "lora_bias",
    "modules_to_save": "lora_modules_to_save",
    "target_parameters": "lora_target_parameters",
    "task_type": "lora_task_type",
}
# These describe the model or the file. PEFT itself corrects fan_in_fan_out.
_INCIDENTAL = (
    *("peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision"),
    *("fan_in_fan_out", "runtime_config"),
)
_BY_ADAPTER = "give a model that get_peft_model has wrapped, or adapter_name_or_path"
_ADVICE = {
    **dict.fromkeys(
        ("exclude_modules", "layers_to_transform", "layers_pattern"),
        "name the layers in target_modules (lora_target_modules), which takes a regular expression",
    ),
    **dict.fromkeys(("rank_pattern", "alpha_pattern"), _BY_ADAPTER),
    "init_lora_weights": f"for gaussian or orthogonal factors, {_BY_ADAPTER}",
    "trainable_token_indices": "the rows of additional_special_tokens are trained",
    "lora_bias": "bias (the setting lora_bias) trains the model's own biases",
    "loftq_config": "load_in_4bit quantises the model, and the factors start as usual",
}
_OTHERWISE = "leave it out: trimtab trains plain LoRA, rsLoRA and DoRA"


def of_lora(peft_config: Any, objective: str) -> list[Entry]:
    if not any(kind.__name__ == "LoraConfig" for kind in type(peft_config).__mro__) or (
        peft_config.peft_type != "LORA"
    ):
        raise InputError(
            f"peft_config is a {type(peft_config).__name__}; give PEFT's LoraConfig, or the "
            "settings use_peft and lora_r"
        )
    entries = [Entry("use_peft", True, origin="the use_peft that peft_config means")]
    problems = Problems()
    for field in dataclasses.fields(peft_config):
        name, value = field.name, getattr(peft_config, field.name)
        if name in _SETTINGS:
            if value is not None:
                origin = f"peft_config's {name}"
                entries.append(Entry(_SETTINGS[name], plain(value, origin), origin=origin))
        elif name not in _INCIDENTAL and _meaning(value) != _meaning(_default(field)):
            problems.add(
                f"peft_config's {name} cannot be {value!r}; {_ADVICE.get(name, _OTHERWISE)}"
            )
    checked([*entries, Entry("objective", objective)], problems)
    return entries


def as_lora(config: SFTConfig) -> Any:
    from peft import LoraConfig

    fields = {name: getattr(config, own) for name, own in _SETTINGS.items() if name != "task_type"}
    return LoraConfig(
        **fields, task_type="SEQ_CLS" if config.objective == "reward" else "CAUSAL_LM"
    )


def _meaning(value: Any) -> Any:
    """False and what is empty ask for nothing. 0 does not: it is the number of the first layer."""
    return value if type(value) is int else value or None


def _default(field: "dataclasses.Field[Any]") -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return field.default


def of_quantisation(quantization_config: Any) -> list[Entry]:
    if not hasattr(quantization_config, "bnb_4bit_quant_type"):
        raise InputError(
            f"quantization_config is a {type(quantization_config).__name__}; give a "
            "BitsAndBytesConfig, or the setting load_in_4bit"
        )
    problems, keys = Problems(), quantization_config.to_dict()
    entries = written.of_quantisation(keys, "quantization_config", problems)
    checked(entries, problems)
    notice("bnb_4bit_compute_dtype has no effect, as bf16 and fp16 set the precision")
    return entries
