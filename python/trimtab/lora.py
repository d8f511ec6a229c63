"""Which layers get adapters, by PEFT's rules, and PEFT's adapter_config.json."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab import hub, lora_extras
from trimtab.engine import engine
from trimtab.errors import InputError, suggestion
from trimtab.files import read_json_object
from trimtab.settings import values
from trimtab.settings.config import SFTConfig

# Each LoRA setting's key in adapter_config.json, and PEFT's default for it there.
_PEFT_KEYS: dict[str, tuple[str, Any]] = {
    "lora_r": ("r", 8),
    "lora_alpha": ("lora_alpha", 8),
    "lora_dropout": ("lora_dropout", 0.0),
    "lora_target_modules": ("target_modules", None),
    "use_rslora": ("use_rslora", False),
    "lora_bias": ("bias", "none"),
    "lora_modules_to_save": ("modules_to_save", None),
}
# Keys that are honoured or change nothing. Any other has to be unset, as it may change the numbers.
_UNDERSTOOD = {key for key, _ in _PEFT_KEYS.values()} | {
    *("exclude_modules", "layers_to_transform", "layers_pattern", "rank_pattern", "alpha_pattern"),
    *("auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version"),
    *("megatron_core", "qalora_group_size", "eva_config"),
    *("fan_in_fan_out", "trainable_token_indices"),
}
# Keys with the values that mean plain LoRA. Other initialisations also rewrite the base model.
_PLAIN: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


@dataclass(frozen=True)
class Lora:
    """A job's adapters."""

    peft_config: dict[str, Any]
    targets: list[engine.LoraTarget]
    extras: lora_extras.Extras
    folder: Path | None  # to start from; None for a new adapter

    @property
    def files(self) -> list[str]:
        if self.folder is None:
            return []
        name = hub.MANIFEST if hub.is_checkpoint(self.folder) else hub.ADAPTER_WEIGHTS
        return [str(self.folder / name)]

    def settings(self) -> dict[str, Any]:
        return {name: self.peft_config[key] for name, (key, _) in _PEFT_KEYS.items()}


def resolve_lora(
    config: SFTConfig,
    model: engine.Model,
    adapter: hub.Repository | None,
    tokens: list[int],
    tied: bool,
) -> Lora:
    """The rows of `tokens` have to train too."""
    if adapter is None:
        return _new_lora(config, model, tokens, tied)

    path = adapter.folder / hub.ADAPTER_CONFIG
    peft_config = dict(_PEFT_KEYS.values()) | read_json_object(path)
    try:
        _check_plain(peft_config)
        peft_config["target_modules"] = peft_config["target_modules"] or model.default_lora_targets
        extras = lora_extras.read_extras(peft_config, model, tied)
        targets = _targets(peft_config, model, extras.saved_modules)
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise InputError(f"{path}: {error}") from None
    _apply_given(config, peft_config, model)
    if not (adapter.folder / hub.ADAPTER_WEIGHTS).is_file():
        raise InputError(f"{adapter.name} has no {hub.ADAPTER_WEIGHTS}; only safetensors are read")
    if not extras.trains_rows(model, tokens):
        raise InputError(
            f"additional_special_tokens has tokens that the adapter {adapter.name} does not train; "
            "merge it with `trimtab export --merge`, and start a new one"
        )
    return Lora(peft_config, targets, extras, adapter.folder)


def _new_lora(config: SFTConfig, model: engine.Model, tokens: list[int], tied: bool) -> Lora:
    peft_config = {key: getattr(config, name) for name, (key, _) in _PEFT_KEYS.items()}
    peft_config["target_modules"] = _checked_targets(config, model)
    peft_config |= {"peft_type": "LORA", "task_type": "CAUSAL_LM"}
    peft_config["fan_in_fan_out"] = model.transposed
    lora_extras.check_saved(config.lora_modules_to_save or [], model)
    peft_config |= lora_extras.for_tokens(tokens, config.lora_modules_to_save, model, tied)
    extras = lora_extras.read_extras(peft_config, model, tied)
    if set(_matching(peft_config["target_modules"], model)) <= set(extras.saved_modules):
        raise InputError(
            "lora_modules_to_save covers all of lora_target_modules, which leaves LoRA no layer; "
            "name other modules in one of them"
        )
    return Lora(peft_config, _targets(peft_config, model, extras.saved_modules), extras, None)


def _check_plain(peft_config: dict[str, Any]) -> None:
    for key, value in peft_config.items():
        if value and key not in _UNDERSTOOD and value not in _PLAIN.get(key, ()):
            raise ValueError(f"{key} is {value!r}; only plain LoRA adapters can be continued")
    values.number(0, 1)(peft_config["lora_dropout"])
    if peft_config["bias"] not in engine.LoraBias.__members__:
        raise ValueError(f"bias is {peft_config['bias']!r}; expected none, all or lora_only")


def _apply_given(config: SFTConfig, peft_config: dict[str, Any], model: engine.Model) -> None:
    """Dropout can be changed. The other settings describe the adapter, and have to agree."""
    if "lora_dropout" in config.given:
        peft_config["lora_dropout"] = config.lora_dropout
    for name, (key, _) in _PEFT_KEYS.items():
        given, stored = getattr(config, name), peft_config[key]
        if name not in config.given or given == stored:
            continue
        named = {"target_modules": _matching, "modules_to_save": lora_extras.saved_by}.get(key)
        if named is None or named(given, model) != named(stored, model):
            raise InputError(
                f"{name} is {given}, but the adapter {config.adapter_name_or_path} has {stored}; "
                f"leave {name} out"
            )


def _matches(pattern: list[str] | str, module: str) -> bool:
    """A string is a regular expression for the whole name; a list holds dotted suffixes."""
    if isinstance(pattern, str):
        return re.fullmatch(pattern, module) is not None
    return any(module == name or module.endswith(f".{name}") for name in pattern)


def _matching(pattern: list[str] | str, model: engine.Model) -> list[str]:
    if pattern == "all-linear":
        return model.linear_modules[:-1]  # all but the head
    return [module for module in model.linear_modules if _matches(pattern, module)]


def _checked_targets(config: SFTConfig, model: engine.Model) -> list[str]:
    """The targets as a list of names, each of which names a linear layer."""
    pattern = config.lora_target_modules or model.default_lora_targets
    known = list(dict.fromkeys(module.rpartition(".")[2] for module in model.linear_modules))
    if pattern == "all-linear":
        return known[:-1]
    for part in [pattern] if isinstance(pattern, str) else [[name] for name in pattern]:
        name = part if isinstance(part, str) else part[0]
        if name == "all-linear":
            raise InputError(
                "lora_target_modules: all-linear stands alone; list the layers instead"
            )
        try:
            found = _matching(part, model)
        except re.error as error:
            raise InputError(
                f"lora_target_modules: {name} is not a valid pattern: {error}"
            ) from None
        if _matches(part, model.embedding_module):
            raise InputError(
                f"lora_target_modules: {name} names the embedding; LoRA is for linear layers, "
                "and lora_modules_to_save trains a module whole"
            )
        if not found:
            advice = suggestion(name, [*known, "all-linear"], f"they are {', '.join(known)}")
            raise InputError(f"lora_target_modules: {name} names no linear layer; {advice}")
    return _matching(pattern, model) if isinstance(pattern, str) else pattern


def _targets(
    peft_config: dict[str, Any], model: engine.Model, saved: list[str]
) -> list[engine.LoraTarget]:
    def value_for(module: str, patterns: str, key: str) -> Any:
        for pattern, value in (peft_config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return peft_config[key]

    layers = peft_config.get("layers_to_transform")
    layers = [layers] if isinstance(layers, int) else layers
    targets = []
    for module in _matching(peft_config["target_modules"], model):
        if module in saved or _matches(peft_config.get("exclude_modules") or [], module):
            continue
        named_in_full = module in peft_config["target_modules"]
        if layers and not named_in_full and not any(f".{layer}." in module for layer in layers):
            continue
        rank = values.integer(1, 2**16)(value_for(module, "rank_pattern", "r"))
        alpha = values.number()(value_for(module, "alpha_pattern", "lora_alpha"))
        scale = alpha / (math.sqrt(rank) if peft_config["use_rslora"] else rank)
        targets.append(engine.LoraTarget(module, rank, scale))
    if not targets:
        raise ValueError("target_modules names no linear layer of this model")
    return targets
