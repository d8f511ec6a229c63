"""What the user gave, through whichever source, and the clash of two that disagree."""

import json
import re
from pathlib import Path
from typing import Any

from trimtab.errors import InputError
from trimtab.safe_text import up_to_a_secret
from trimtab.settings.config import SETTINGS, SFTConfig
from trimtab.settings.problems import Problems
from trimtab.settings.recipe import Recipe
from trimtab.settings.values import Parser


def shown(value: Any) -> str:
    """Of an object, parsed or not, nothing is shown: it may hold a secret under any name."""
    if isinstance(value, list):
        return f"[{', '.join(map(shown, value[:40]))}]"[:80]
    if isinstance(value, dict) or (isinstance(value, str) and re.match(r"[\s\[]*\{", value)):
        return "{...}" if value else "{}"
    if isinstance(value, str):
        return json.dumps(up_to_a_secret(value[:2000]))[:200]
    if isinstance(value, int) and abs(value) >= 10**80:
        return "a number of over 80 digits"
    return json.dumps(value) if isinstance(value, int | float | None) else type(value).__name__


def parsed(parse: Parser, value: Any, statement: str) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise InputError(f"{statement}: {error}") from None


class Given:
    """Each value is kept with a statement of where it stands, such as "--seed is 1"."""

    def __init__(self, problems: Problems) -> None:
        self.problems = problems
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
                self._clash(name, statement, "one folder serves all offload, so keep one")
        elif value != self[name]:
            self._clash(name, statement, f"both set {name}, so make them agree or drop one")

    def parse_and_add(self, name: str, value: Any, statement: str) -> None:
        with self.problems.noting(name):
            self.add(name, parsed(SETTINGS[name].metadata["parse"], value, statement), statement)

    def set_default(self, name: str, value: Any) -> None:
        self._defaults[name] = value

    def _clash(self, name: str, statement: str, advice: str) -> None:
        self.problems.doubt([name])
        self.problems.add(f"{self.statements[name]}, but {statement}; {advice}")

    def config(self, recipe: Recipe, deepspeed: dict[str, Any] | None) -> SFTConfig:
        values: dict[str, Any] = self._defaults | self._values | {"deepspeed": deepspeed}
        return SFTConfig(**values, given=frozenset(self._values), recipe=recipe)
