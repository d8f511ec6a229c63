"""Reads a DeepSpeed JSON, and checks each of its keys."""

import json
import re
from pathlib import Path
from typing import Any

from trimtab.errors import InputError, intended
from trimtab.safe_text import up_to_a_secret
from trimtab.settings.config import SETTINGS
from trimtab.settings.config_file import read_json
from trimtab.settings.deepspeed import keys
from trimtab.settings.given import parsed, shown
from trimtab.settings.problems import Problems


class Document:
    """A checked JSON. Keys are dotted paths."""

    def __init__(
        self, content: dict[str, Any], name: str, folder: Path, problems: Problems
    ) -> None:
        self.content = without_free_text(content)
        self.name = name
        self.written: dict[str, Any] = {}
        """Every key but those that are null, with its value as it was written."""
        self.values: dict[str, Any] = {}
        """The parsed values of the honoured keys that are not "auto"."""
        self._folder = folder
        self._problems = problems
        self._read_section(self.content, "")

    @classmethod
    def from_file(cls, path: Path, problems: Problems) -> "Document":
        return cls(read_json(path), str(path), path.parent, problems)

    @classmethod
    def from_object(
        cls, content: dict[str, Any], name: str, folder: Path, problems: Problems
    ) -> "Document":
        try:
            copy = json.loads(json.dumps(content), object_hook=_with_numbers)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{name} is not JSON: {error}") from None
        return cls(copy, name, folder, problems)

    def statement(self, key: str) -> str:
        return f"{self.name}: {key} is {shown(self.written[key])}"

    def _read_section(self, section: dict[str, Any], prefix: str) -> None:
        for name in section:
            key = prefix + name
            if "." not in name and key in (*keys.LEAVES, *keys.SECTIONS):
                with self._problems.noting(*_at_stake(key)):
                    self._read_key(section, name, key)
                continue
            meant, advice = _advice(prefix, name)
            self._problems.doubt(doubted for each in meant for doubted in _at_stake(each))
            self._problems.add(f"{self.name}: {up_to_a_secret(key[:200])} is not a key; {advice}")

    def _read_key(self, section: dict[str, Any], name: str, key: str) -> None:
        value = section[name]
        if value is None or (key.endswith("nvme_path") and value == "none"):
            return
        if key == "zero_optimization" and isinstance(value, bool):  # its oldest form
            value = {"stage": int(value)}
        self.written[key] = value
        if key in keys.SECTIONS:
            if not isinstance(value, dict):
                raise InputError(f"{self.statement(key)}: expected an object, {{...}}")
            self._read_section(value, key + ".")
        elif str(value).strip().lower() != "auto":
            self._read_value(key, value)
            if key.endswith("nvme_path"):  # so that the content means the same from any folder
                section[name] = self.values[key] = self._absolute(self.values[key])

    def _read_value(self, key: str, value: Any) -> None:
        statement = self.statement(key)
        if key in keys.AS_SETTINGS:
            setting, parse = keys.AS_SETTINGS[key]
            value = parsed(parse, value, statement) if parse else value
            self.values[key] = parsed(SETTINGS[setting].metadata["parse"], value, statement)
        elif key in keys.HONOURED:
            self.values[key] = parsed(keys.HONOURED[key], value, statement)
        elif key in keys.UNNECESSARY:
            parsed(keys.UNNECESSARY[key], value, statement)
        elif not _is_off(key, value):
            raise InputError(f"{statement}, but {keys.REFUSED[key][1]}; remove the key")

    def _absolute(self, path: str) -> str:
        beside = self._folder / path
        return str((beside if beside.exists() else Path(path)).absolute())


def without_free_text(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """A copy with the same meaning here, and with no place left for a secret.

    Of a section that is unnecessary or refused, such as comet with its api_key, all that is read is
    whether it is on.
    """
    kept = dict(section)
    for name, value in section.items():
        if not isinstance(value, dict):
            continue
        if (key := f"{prefix}{name}") in keys.SECTIONS:
            kept[name] = without_free_text(value, key + ".")
        elif key in keys.REFUSED and value:
            kept[name] = {"enabled": not _is_off(key, value)}
        else:
            kept[name] = {}
    return kept


def _at_stake(key: str) -> list[str]:
    """A key, and the settings that it or its section gives."""
    within = (each for each in keys.AS_SETTINGS if f"{each}.".startswith(f"{key}."))
    return [key, *(keys.AS_SETTINGS[each][0] for each in within)]


def _is_off(key: str, value: Any) -> bool:
    if not isinstance(value, dict):
        return str(value).lower() in keys.REFUSED[key][0]
    if key.endswith("zenflow"):  # on as soon as it is present
        return False
    return not value or str(value.get("enabled")).lower() in ("false", "auto")


def _advice(prefix: str, name: str) -> tuple[list[str], str]:
    """The keys that an unknown one may stand for, and what to say of it."""
    paths = [key.rpartition(".") for key in (*keys.SECTIONS, *keys.LEAVES)]
    siblings = [last for section, dot, last in paths if section + dot == prefix]
    if meant := intended(name, siblings):
        return [prefix + meant], f"did you mean {meant}?"
    homes = [(section, section + dot + last) for section, dot, last in paths if last == name]
    if 0 < len(homes) <= 2:
        places = (f"in {section}" if section else "at the top level" for section, _ in homes)
        return [key for _, key in homes], f"it belongs {' or '.join(places)}"
    return [], "docs/deepspeed.md lists them"


def _with_numbers(section: dict[str, Any]) -> dict[str, Any]:
    """The YAML reader leaves whole numbers, and such as 1e-5, as text."""
    for name, value in section.items():
        if isinstance(value, str) and re.fullmatch(r"-?\d+(\.\d*)?([eE][-+]?\d{1,2})?", value):
            section[name] = int(value) if value.lstrip("-").isdigit() else float(value)
    return section
