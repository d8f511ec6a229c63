"""The settings as a script writes them."""

import os
from collections.abc import Mapping
from enum import Enum
from typing import Any, ClassVar

from trimtab.errors import InputError
from trimtab.settings import config
from trimtab.settings.config import SETTINGS, settings_with
from trimtab.settings.entries import setting_of
from trimtab.settings.objectives import DEFAULTS
from trimtab.settings.problems import Problems
from trimtab.settings.sources import Entry, checked
from trimtab.settings.traits import Trait

_DERIVED = config.SFTConfig.__dataclass_fields__.keys() - SETTINGS.keys()
# None until given, as any value is a choice.
_BY_THE_MACHINE = set(settings_with(Trait.AUTOMATIC))


class SFTConfig(config.SFTConfig):
    """Takes every setting, and TRL's other names as a --config file does. None means left out.

    Each is checked when it is given, here or by assignment.
    """

    # Callbacks read these.
    metric_for_best_model = "eval_loss"
    greater_is_better = False

    _objective: ClassVar[str | None] = None  # that of the class, for all but this one
    _written: dict[str, Any]

    def __init__(self, output_dir: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        if output_dir is not None:
            settings["output_dir"] = output_dir
        if "given" in settings:  # dataclasses.replace passes every field
            settings = {
                name: value
                for name, value in settings.items()
                if name not in _DERIVED
                and (name in settings["given"] or _differs_from_default(name, value))
            }
        self._take(settings)

    def __setattr__(self, name: str, value: Any) -> None:
        same = setting_of(name)
        others = {key: old for key, old in self._written.items() if setting_of(key) != same}
        self._take(others | {name: value})

    def _take(self, settings: dict[str, Any]) -> None:
        problems, written = Problems(), {}
        if own := self._objective:
            if settings.get("objective", own) != own:
                raise InputError(f"the objective of a {type(self).__name__} is {own}; leave it out")
            settings = settings | {"objective": own}
        for name, value in settings.items():
            with problems.noting():
                written[name] = plain(value, name)
        values = checked(self._entries(written), problems)
        # As checked, they have lost any secret.
        written |= {name: values[name] for name in ("deepspeed", "run_name") if name in values}
        defaults = DEFAULTS[values.get("objective", "sft")]
        fields = vars(config.SFTConfig(**defaults | values, given=frozenset(values)))
        vars(self).clear()
        fields |= dict.fromkeys(_BY_THE_MACHINE - values.keys())
        vars(self).update(written | fields, _written=written)

    def entries(self) -> list[Entry]:
        return self._entries(self._written)

    def _entries(self, written: dict[str, Any]) -> list[Entry]:
        name = type(self).__name__
        return [Entry(key, value, origin=f"{name}'s {key}") for key, value in written.items()]

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTINGS}


class DPOConfig(SFTConfig):
    _objective = "dpo"


class KTOConfig(SFTConfig):
    _objective = "kto"


class RewardConfig(SFTConfig):
    _objective = "reward"


def _differs_from_default(name: str, value: Any) -> bool:
    if name in _BY_THE_MACHINE:
        return value is not None
    return name not in SETTINGS or value != SETTINGS[name].default


def plain(value: Any, name: str) -> Any:
    """As a JSON file would hold it."""
    if isinstance(value, Enum):
        return plain(value.value, name)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item, f"{name}'s {key}") for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(plain(item, name) for item in value)
    if isinstance(value, list | tuple):
        return [plain(item, name) for item in value]
    if type(value).__name__ == "dtype":  # torch's
        return str(value).removeprefix("torch.")
    if hasattr(value, "tolist"):  # NumPy's numbers
        return value.tolist()
    if hasattr(value, "to_dict"):
        return plain(value.to_dict(), name)
    raise InputError(f"{name} is a {type(value).__name__}; give text, a number, a list or a dict")
