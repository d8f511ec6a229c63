"""What the user gave, through whichever source, and the clash of two that disagree."""

import json
from pathlib import Path
from typing import Any

from trimtab.errors import InputError
from trimtab.settings.config import SETTINGS, SFTConfig
from trimtab.settings.recipe import Recipe
from trimtab.settings.values import Parser


def shown(value: Any) -> str:
    try:
        text = json.dumps(value, default=str, skipkeys=True)
    except ValueError:  # a YAML anchor that contains itself
        text = repr(value)
    return text[: 200 if isinstance(value, str) else 80]


def parsed(parse: Parser, value: Any, statement: str) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise InputError(f"{statement}: {error}") from None


class Given:
    """Each value is kept with a statement of where it stands, such as "--seed is 1"."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._defaults: dict[str, Any] = {}
        self.statements: dict[str, str] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __getitem__(self, name: str) -> Any:
        """The given value, or else the default."""
        return self._values.get(name, self._defaults.get(name, SETTINGS[name].default))

    def add(self, name: str, value: Any, statement: str) -> None:
        if name not in self:
            self._values[name], self.statements[name] = value, statement
        elif name == "nvme_path":
            if Path(value).resolve() != Path(self[name]).resolve():
                raise self._clash(name, statement, "one folder serves all offload, so keep one")
        elif value != self[name]:
            raise self._clash(name, statement, f"both set {name}, so make them agree or drop one")

    def parse_and_add(self, name: str, value: Any, statement: str) -> None:
        self.add(name, parsed(SETTINGS[name].metadata["parse"], value, statement), statement)

    def set_default(self, name: str, value: Any) -> None:
        self._defaults[name] = value

    def _clash(self, name: str, statement: str, advice: str) -> InputError:
        return InputError(f"{self.statements[name]}, but {statement}; {advice}")

    def config(self, recipe: Recipe, deepspeed: dict[str, Any] | None) -> SFTConfig:
        values: dict[str, Any] = self._defaults | self._values | {"deepspeed": deepspeed}
        return SFTConfig(**values, given=frozenset(self._values), recipe=recipe)
