"""Reads a DeepSpeed JSON, and checks each of its keys."""

import json
import re
from pathlib import Path
from typing import Any

from trimtab.errors import InputError, suggestion
from trimtab.files import read_json_object
from trimtab.settings.config import SETTINGS
from trimtab.settings.deepspeed import keys
from trimtab.settings.given import parsed, shown


class Document:
    """A checked JSON. Keys are dotted paths."""

    def __init__(self, content: dict[str, Any], name: str, folder: Path) -> None:
        self.content = content
        self.name = name
        self.written: dict[str, Any] = {}
        """Every key but those that are null, with its value as it was written."""
        self.values: dict[str, Any] = {}
        """The parsed values of the honoured keys that are not "auto"."""
        self._folder = folder
        self._read_section(content, "")

    @classmethod
    def from_file(cls, path: Path) -> "Document":
        return cls(read_json_object(path), str(path), path.parent)

    @classmethod
    def from_object(cls, content: dict[str, Any], name: str, folder: Path) -> "Document":
        try:
            copy = json.loads(json.dumps(content), object_hook=_with_numbers)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{name} is not JSON: {error}") from None
        return cls(copy, name, folder)

    def statement(self, key: str) -> str:
        return f"{self.name}: {key} is {shown(self.written[key])}"

    def _read_section(self, section: dict[str, Any], prefix: str) -> None:
        for name, value in section.items():
            key = prefix + name
            if "." in name or key not in (*keys.LEAVES, *keys.SECTIONS):
                raise InputError(f"{self.name}: {key} is not a key; {_advice(prefix, name)}")
            if value is None or (key.endswith("nvme_path") and value == "none"):
                continue
            if key == "zero_optimization" and isinstance(value, bool):  # its oldest form
                value = {"stage": int(value)}
            self.written[key] = value
            if key in keys.SECTIONS:
                if not isinstance(value, dict):
                    raise InputError(f"{self.statement(key)}: expected an object, {{...}}")
                self._read_section(value, key + ".")
            elif value != "auto":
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


def _is_off(key: str, value: Any) -> bool:
    if not isinstance(value, dict):
        return str(value).lower() in keys.REFUSED[key][0]
    if key.endswith("zenflow"):  # on as soon as it is present
        return False
    return not value or str(value.get("enabled")).lower() in ("false", "auto")


def _advice(prefix: str, name: str) -> str:
    paths = [key.rpartition(".") for key in (*keys.SECTIONS, *keys.LEAVES)]
    for section, _, last in paths:
        if name == last:
            return f"it belongs in {section}" if section else "it belongs at the top level"
    siblings = [last for section, dot, last in paths if section + dot == prefix]
    return suggestion(name, siblings, "docs/deepspeed.md lists them")


def _with_numbers(section: dict[str, Any]) -> dict[str, Any]:
    """The YAML reader leaves whole numbers, and such as 1e-5, as text."""
    for name, value in section.items():
        if isinstance(value, str) and re.fullmatch(r"-?\d+(\.\d*)?([eE][-+]?\d{1,2})?", value):
            section[name] = int(value) if value.lstrip("-").isdigit() else float(value)
    return section
