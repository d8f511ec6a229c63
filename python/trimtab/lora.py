"""Which layers get adapters, by PEFT's rules, and PEFT's adapter_config.json."""

import math
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab import hub, lora_extras
from trimtab.engine import engine
from trimtab.errors import InputError, suggestion
from trimtab.hub.module_names import first_matches, named_by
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
    *("fan_in_fan_out", "trainable_token_indices", "merge_weights"),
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
    folder: Path | None = None  # to start from; None for a new adapter
    weights: str | None = None  # its factors, as safetensors

    @property
    def files(self) -> list[str]:
        if self.folder and hub.is_checkpoint(self.folder):
            return [str(self.folder / hub.MANIFEST)]
        return [self.weights] if self.weights else []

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
    peft_config = dict(_PEFT_KEYS.values()) | {"peft_type": "LORA"}
    peft_config |= hub.read_adapter_config(adapter.folder)
    try:
        _check_plain(peft_config)
        peft_config |= _parsed(peft_config)
        peft_config["target_modules"] = peft_config["target_modules"] or model.default_lora_targets
        extras = lora_extras.read_extras(peft_config, model, tied)
        targets = _targets(peft_config, model, extras.saved_modules)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    _apply_given(config, peft_config, model)
    if not extras.trains_rows(model, tokens):
        raise InputError(
            f"additional_special_tokens has tokens that the adapter {adapter.name} does not train; "
            "merge it with `trimtab export --merge`, and start a new one"
        )
    return Lora(peft_config, targets, extras, adapter.folder, adapter.adapter_file())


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
    return Lora(peft_config, _targets(peft_config, model, extras.saved_modules), extras)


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
        "bias": _bias,
        "target_modules": _names,
        "exclude_modules": _names,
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
    if value not in list(engine.LoraBias.__members__):
        raise ValueError("expected none, all or lora_only")
    return value


def _names(value: Any) -> Any:
    names = value if isinstance(value, list) else [value]
    if value is not None and not all(isinstance(name, str) for name in names):
        raise ValueError("expected a list of names, or a regular expression")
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


def _apply_given(config: SFTConfig, peft_config: dict[str, Any], model: engine.Model) -> None:
    """Dropout can be changed. The other settings describe the adapter, and have to agree."""
    if "lora_dropout" in config.given:
        peft_config["lora_dropout"] = config.lora_dropout
    for name, (key, _) in _PEFT_KEYS.items():
        given, stored = getattr(config, name), peft_config[key]
        if name not in config.given or given == stored:
            continue
        named = {"target_modules": _matching, "modules_to_save": lora_extras.saved_by}.get(key)
        try:
            same = named is not None and named(given, model) == named(stored, model)
        except ValueError as error:
            raise InputError(f"{name}: {error}") from None
        if not same:
            raise InputError(
                f"{name} is {given}, but the adapter {config.adapter_name_or_path} has {stored}; "
                f"leave {name} out"
            )


def _matching(pattern: list[str] | str, model: engine.Model) -> list[str]:
    if pattern == "all-linear":
        return model.linear_modules[:-1]  # all but the head
    return named_by(pattern, model.linear_modules)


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
            found = named_by(part, [*model.linear_modules, model.embedding_module])
        except ValueError as error:
            raise InputError(f"lora_target_modules: {error}") from None
        if model.embedding_module in found:
            raise InputError(
                f"lora_target_modules: {name} names the embedding; LoRA is for linear layers, "
                "and lora_modules_to_save trains a module whole"
            )
        if not found:
            advice = suggestion(name, [*known, "all-linear"], f"they are {', '.join(known)}")
            raise InputError(f"lora_target_modules: {name} names no linear layer; {advice}")
    return found if isinstance(pattern, str) else pattern


def _targets(
    peft_config: dict[str, Any], model: engine.Model, saved: list[str]
) -> list[engine.LoraTarget]:
    modules = _adapted(peft_config, model, saved)
    if not modules:
        raise ValueError("target_modules names no linear layer of this model")

    def of_each(key: str, otherwise: Any) -> list[Any]:
        by_pattern = peft_config.get(key) or {}
        try:
            found = first_matches(tuple(by_pattern), tuple(modules), r"(.*\.)?({})")
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
        numbers = list(by_pattern.values())
        return [otherwise if index is None else numbers[index] for index in found]

    ranks = of_each("rank_pattern", peft_config["r"])
    alphas = of_each("alpha_pattern", peft_config["lora_alpha"])
    divisor = math.sqrt if peft_config["use_rslora"] else float
    return [
        engine.LoraTarget(module, rank, alpha / divisor(rank))
        for module, rank, alpha in zip(modules, ranks, alphas, strict=True)
    ]


def _adapted(peft_config: dict[str, Any], model: engine.Model, saved: list[str]) -> list[str]:
    def named(key: str) -> list[str]:
        try:
            return _matching(peft_config.get(key) or [], model)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None

    left_out = {*saved, *named("exclude_modules")}
    modules = [module for module in named("target_modules") if module not in left_out]
    layers = peft_config.get("layers_to_transform")
    if layers in (None, []):
        return modules
    numbers = set(map(str, layers if isinstance(layers, list) else [layers]))
    in_full = set(peft_config["target_modules"])
    return [m for m in modules if m in in_full or not numbers.isdisjoint(m.split("."))]
