"""What a trainer is given as `args`, and as settings among its own arguments, as one config."""

import dataclasses
from typing import Any

from trimtab.api.config import Config
from trimtab.api.plain import plain
from trimtab.errors import InputError
from trimtab.settings.entries import is_known
from trimtab.settings.sources import Entry, by_name

# Transformers fills these in from the machine or from other fields.
_DERIVED = (
    *("disable_tqdm", "dataloader_pin_memory", "pad_to_multiple_of", "do_eval", "local_rank"),
    *("activation_checkpointing", "activation_checkpointing_kwargs"),
)


def as_config(args: Any, kind: type[Config], beside: dict[str, Any]) -> Config:
    """`beside` are the settings that earlier TRL's trainers took themselves."""
    if isinstance(args, kind):
        Config.__post_init__(args)  # which a subclass's own may not have called
        config = kind(trimtab_settings=args.trimtab_settings, hub_token=args.hub_token)
    else:
        config = kind(**_chosen(args, kind))
    entries = [Entry(k, plain(v, k), origin=f"the trainer's {k}") for k, v in beside.items()]
    by_name([*config.entries(), *entries])
    config.trimtab_settings = beside
    return config


def shadowing_fields(args: Any, kind: type[Config]) -> list[str]:
    """Those that a subclass has added under a setting's name. As in TRL, they are the script's."""
    base = kind if isinstance(args, kind) else _library_class(args, kind)
    added = (name for name in args.__dataclass_fields__ if name not in base.__dataclass_fields__)
    return [name for name in added if is_known(name)]


def _library_class(args: Any, kind: type[Config]) -> Any:
    """The class of TRL's or of Transformers' that it is, or that the script's extends."""
    for base in type(args).__mro__:
        library = base.__module__.partition(".")[0]
        if (library, base.__name__) in (
            ("trl", kind.__name__),
            ("transformers", "TrainingArguments"),
        ):
            return base
        if library == "trl":
            break
    raise InputError(
        f"args is a {type(args).__module__}.{type(args).__name__}; give the same settings to "
        f"trimtab.{kind.__name__}"
    )


def _chosen(args: Any, kind: type[Config]) -> dict[str, Any]:
    """Such an object does not say what was given, so what differs from the default counts."""
    base = _library_class(args, kind)
    fields = [field for field in dataclasses.fields(base) if field.init]
    left_out = {field.name: field.default for field in fields} | kind.defaults()
    # Where the library's default would be a choice here, it is left to auto-fit.
    left_out |= {"gradient_checkpointing": base.__module__.startswith("trl")}
    left_out |= {"activation_offloading": False, "debug": [], "eval_strategy": None}
    left_out["accelerator_config"] = _default_like(args.accelerator_config)
    found = {field.name: getattr(args, field.name) for field in fields}
    return {
        name: value
        for name, value in found.items()
        if name not in _DERIVED and value != left_out[name]
        if value is not None or name == "max_length"
    }


def _default_like(value: Any) -> Any:
    return type(value)() if dataclasses.is_dataclass(value) else None  # type: ignore[misc]
