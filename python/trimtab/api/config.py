"""The settings as a script writes them."""

import contextlib
import functools
import json
import logging
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from trimtab.api import ranks, trl_fields
from trimtab.api.plain import plain
from trimtab.errors import InputError
from trimtab.safe_text import HIDDEN
from trimtab.settings import config, values
from trimtab.settings.config import SETTINGS, settings_with
from trimtab.settings.entries import is_known, setting_of
from trimtab.settings.given import parsed
from trimtab.settings.objectives import DEFAULTS
from trimtab.settings.problems import Problems
from trimtab.settings.sources import Entry, checked
from trimtab.settings.traits import Trait

_OTHERS = "trimtab_settings"
# None until given, as any value is a choice.
_BY_THE_MACHINE = set(settings_with(Trait.AUTOMATIC))


class _Written(dict[str, Any]):
    """All that a config was given. In trimtab_settings, dataclasses.replace hands it on."""


class _Token(str):
    """It stays in the script, and is in no text that is made of a config."""

    def __repr__(self) -> str:
        return repr(HIDDEN)


class Config(trl_fields.Fields):
    """Takes every setting, and TRL's other names as a --config file does. None means left out.

    Each is checked when it is given, here or by assignment. As in TRL, what a subclass adds is the
    script's own.
    """

    _objective: ClassVar[str | None] = None  # that of the class, for all but SFTConfig
    _fields: ClassVar[type[trl_fields.Fields]]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, output_dir: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        self._start(settings if output_dir is None else settings | {"output_dir": output_dir})
        self.__post_init__()

    def __post_init__(self) -> None:
        """The __init__ that `dataclass` writes for a subclass has only stored the fields."""
        if "given" not in vars(self):
            stored = {name: value for name, value in vars(self).items() if self._takes(name)}
            self._start(self.defaults() | stored)

    def __setattr__(self, name: str, value: Any) -> None:
        if "given" not in vars(self) or not self._takes(name):
            super().__setattr__(name, value)
        elif name == "hub_token":
            vars(self)[name] = value and _Token(value)
        else:
            changes = _as_keywords(value) if name == _OTHERS else {name: value}
            self._take(_merged(self._written, changes))

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Of the fields that are no subclass's."""
        return vars(cls._fields())

    @classmethod
    def added_fields(cls) -> list[str]:
        return [name for name in cls.__dataclass_fields__ if not cls._has_field(name)]

    @classmethod
    def _has_field(cls, name: str) -> bool:
        return name in cls._fields.__dataclass_fields__

    @classmethod
    def _takes(cls, name: str) -> bool:
        """Whether an attribute is meant as a setting."""
        if name in cls.__dataclass_fields__:
            return cls._has_field(name)
        return is_known(name) or (cls.__module__ == __name__ and not name.startswith("_"))

    @property
    def _written(self) -> dict[str, Any]:
        written: dict[str, Any] = vars(self)[_OTHERS]
        return written

    def _start(self, settings: dict[str, Any]) -> None:
        """Parsers and dataclasses.replace pass every field, so there only a change is a choice."""
        before, settings = self.defaults(), dict(settings)
        is_complete = before.keys() <= settings.keys()
        others, token = settings.pop(_OTHERS, None), settings.pop("hub_token", None)
        if is_complete:
            if isinstance(others, _Written):
                before = self._reading(others)
            elif settings["eval_steps"]:  # which in TRL does not turn evaluation on
                del before["eval_strategy"]
            settings = {k: v for k, v in settings.items() if k not in before or v != before[k]}
        self._take(_merged(_as_keywords(others), settings))
        self.hub_token = token

    def _take(self, settings: dict[str, Any]) -> None:
        reading = self._reading(settings)
        kept = {*self.added_fields(), "hub_token"}
        for name in vars(self).keys() - kept:
            if is_known(name):
                del vars(self)[name]
        vars(self).update({name: reading[name] for name in reading if name not in kept})

    def _reading(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The attributes of a config that was given these."""
        problems, written = Problems(), _Written()
        if own := self._objective:
            if settings.get("objective", own) != own:
                raise InputError(f"the objective of a {type(self).__name__} is {own}; leave it out")
            settings = settings | {"objective": own}
        for name, value in settings.items():
            with problems.noting():
                is_json = name.endswith("_kwargs") and isinstance(value, str)
                written[name] = _as_keywords(value, name) if is_json else plain(value, name)
        given = checked(self._entries(written), problems)
        # As checked, they have lost any secret.
        written |= {name: given[name] for name in ("deepspeed", "run_name") if name in given}
        objective = given.get("objective", "sft")
        found = vars(config.SFTConfig(**DEFAULTS[objective] | given))
        found = {name: found[name] for name in SETTINGS}
        found |= dict.fromkeys(_BY_THE_MACHINE - given.keys())
        return _as_in_trl(self.defaults() | written | found) | {
            "given": frozenset(given),
            _OTHERS: written,
        }

    def entries(self) -> list[Entry]:
        return self._entries(self._written)

    def _entries(self, written: dict[str, Any]) -> list[Entry]:
        name = type(self).__name__
        return [Entry(key, value, origin=f"{name}'s {key}") for key, value in written.items()]

    def to_dict(self) -> dict[str, Any]:
        names = (name for name in (*self.__dataclass_fields__, *SETTINGS) if name != _OTHERS)
        found = {name: getattr(self, name) for name in names}
        return found | {"hub_token": self.hub_token and HIDDEN}

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2, default=str)

    # What scripts ask of Transformers' arguments. Callbacks are given the run's own values.
    @functools.cached_property
    def process_index(self) -> int:
        return ranks.own().rank

    @functools.cached_property
    def local_process_index(self) -> int:
        return ranks.own().local_rank

    @functools.cached_property
    def world_size(self) -> int:
        return ranks.own().ranks

    @property
    def n_gpu(self) -> int:
        return int(ranks.device_of(self).startswith("cuda"))

    @property
    def train_batch_size(self) -> int:
        return self.per_device_train_batch_size

    @property
    def eval_batch_size(self) -> int:
        return self.per_device_eval_batch_size

    @property
    def should_save(self) -> bool:
        return self.process_index == 0

    @property
    def should_log(self) -> bool:
        return (self.local_process_index if self.log_on_each_node else self.process_index) == 0

    def get_process_log_level(self) -> int:
        name = self.log_level if self.should_log else self.log_level_replica
        passive = logging.getLogger("transformers").getEffectiveLevel()
        return logging.getLevelNamesMapping().get(name.upper(), passive)

    @contextlib.contextmanager
    def main_process_first(self, local: bool = True, desc: str = "work") -> Iterator[None]:
        is_first = (self.local_process_index if local else self.process_index) == 0
        if not is_first:
            ranks.meet(self.ddp_timeout)
        yield
        if is_first:
            ranks.meet(self.ddp_timeout)


class SFTConfig(Config, trl_fields.SFTFields):
    _fields = trl_fields.SFTFields


class DPOConfig(Config, trl_fields.DPOFields):
    _objective, _fields = "dpo", trl_fields.DPOFields


class KTOConfig(Config, trl_fields.KTOFields):
    _objective, _fields = "kto", trl_fields.KTOFields


class RewardConfig(Config, trl_fields.RewardFields):
    _objective, _fields = "reward", trl_fields.RewardFields


def _as_keywords(value: Any, name: str = _OTHERS) -> dict[str, Any]:
    return {} if value is None else dict(parsed(values.keywords, value, name))


def _merged(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """A setting in any spelling replaces itself in any other."""
    replaced = set(map(setting_of, later))
    return {key: value for key, value in earlier.items() if setting_of(key) not in replaced} | later


def _as_in_trl(found: dict[str, Any]) -> dict[str, Any]:
    """Where TRL's field has another type than the setting, or follows from it."""
    strategy = found["eval_strategy"] or ("steps" if found["eval_steps"] else "no")
    trackers, losses, multiple = found["report_to"], found["loss_type"], found["pad_to_multiple_of"]
    return found | {
        "eval_strategy": strategy,
        "do_eval": found["do_eval"] or strategy != "no",
        "report_to": {"none": [], "all": ["all"]}.get(str(trackers), trackers),
        "loss_type": losses[0] if losses and found["objective"] != "dpo" else losses,
        "train_sampling_strategy": "random" if found["shuffle"] else "sequential",
        "pad_to_multiple_of": None if multiple == "auto" else multiple,
        "activation_checkpointing": found["gradient_checkpointing"],
    }
