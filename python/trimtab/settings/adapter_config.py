"""Reads PEFT's adapter_config.json, and refuses what is not plain LoRA or DoRA."""

import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trimtab import hub
from trimtab.errors import InputError
from trimtab.settings import values

_DEFAULTS: dict[str, Any] = {
    "r": 8,
    "lora_alpha": 8,
    "lora_dropout": 0.0,
    "target_modules": None,
    "use_rslora": False,
    "use_dora": False,
    "bias": "none",
    "modules_to_save": None,
    "peft_type": "LORA",
}
# Keys that are honoured or change nothing. Any other has to be unset, as it may change the numbers.
_UNDERSTOOD = (_DEFAULTS.keys() - {"peft_type"}) | {
    *("exclude_modules", "layers_to_transform", "layers_pattern", "rank_pattern", "alpha_pattern"),
    *("auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version"),
    *("megatron_core", "qalora_group_size", "eva_config"),
    *("fan_in_fan_out", "trainable_token_indices", "merge_weights", "target_parameters"),
}
# Keys with the values that mean plain LoRA. Other initialisations also rewrite the base model.
_PLAIN: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "SEQ_CLS"),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


def read(folder: Path) -> dict[str, Any]:
    peft_config = _DEFAULTS | hub.read_adapter_config(folder)
    try:
        _check_plain(peft_config)
        return peft_config | _parsed(peft_config)
    except ValueError as error:
        raise InputError(f"{folder / hub.ADAPTER_CONFIG}: {error}") from None


def _check_plain(peft_config: dict[str, Any]) -> None:
    for key, value in peft_config.items():
        if value and key not in _UNDERSTOOD and value not in _PLAIN.get(key, ()):
            raise ValueError(
                f"{key[:100]} is {reprlib.repr(value)}; only plain LoRA adapters can be continued"
            )


def _parsed(peft_config: dict[str, Any]) -> dict[str, Any]:
    """The keys that are honoured, each with the type that PEFT needs to load the result."""
    rank, alpha = values.integer(1, 2**16), values.number()
    parsers: dict[str, values.Parser] = {
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": values.number(0, 1),
        "use_rslora": _switch,
        "use_dora": _switch,
        "bias": _bias,
        "target_modules": _names,
        "exclude_modules": _names,
        "target_parameters": _list_of_names,
        "layers_to_transform": _layers,
        "rank_pattern": _by_pattern(rank),
        "alpha_pattern": _by_pattern(alpha),
    }
    parsed = {}
    for key in filter(peft_config.__contains__, parsers):
        try:
            parsed[key] = parsers[key](peft_config[key])
        except ValueError as error:
            raise ValueError(f"{key} is {reprlib.repr(peft_config[key])}; {error}") from None
    return parsed


def _switch(value: Any) -> bool:
    """PEFT would take the text "false" for true."""
    if value not in (True, False, None):
        raise ValueError("expected true or false, without quotes")
    return bool(value)


def _bias(value: Any) -> Any:
    if value not in ("none", "all", "lora_only"):
        raise ValueError("expected none, all or lora_only")
    return value


def _names(value: Any) -> Any:
    names = value if isinstance(value, list) else [value]
    if value is not None and not all(isinstance(name, str) for name in names):
        raise ValueError("expected a list of names, or a regular expression")
    return value


def _list_of_names(value: Any) -> Any:
    if value is not None and not (isinstance(value, list) and all(type(v) is str for v in value)):
        raise ValueError("expected a list of names")
    return value


def _layers(value: Any) -> Any:
    layers = value if isinstance(value, list) else [value]
    if value is not None and not all(type(layer) is int for layer in layers):
        raise ValueError("expected a layer's number, or a list of them")
    return value


def _by_pattern(parse: values.Parser) -> Callable[[Any], dict[str, Any]]:
    def parse_each(value: Any) -> dict[str, Any]:
        if not isinstance(value or {}, dict):
            raise ValueError("expected an object, with a number for each pattern")
        return {pattern: parse(number) for pattern, number in (value or {}).items()}

    return parse_each
