"""Reads a YAML or JSON file of settings, within limits that bound the time and memory it takes."""

import re
from pathlib import Path
from typing import Any

import yaml

from trimtab.errors import InputError
from trimtab.host.files import read_json_object, read_text, unique_keys
from trimtab.settings.values import MOST_LEVELS, TOO_DEEP, is_too_deep

LARGEST_JSON = 4 * 2**20
LARGEST_YAML = 2**20
MOST_YAML_VALUES = 50_000


def read_settings(path: Path) -> dict[Any, Any]:
    content = read_json(path) if path.suffix.lower() == ".json" else _read_yaml(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold settings, one `name: value` a line")
    return content


def read_json(path: Path) -> dict[str, Any]:
    content = read_json_object(path, LARGEST_JSON)
    if is_too_deep(content):
        raise InputError(f"{path}: {TOO_DEEP}")
    return content


class _RefusedError(Exception):
    """Valid YAML, but past a limit or with a key written twice."""

    def __init__(self, problem: str, mark: Any) -> None:
        super().__init__(f"line {mark.line + 1}: {problem}")


class _Loader(yaml.SafeLoader):
    """An alias, also that of a merge key, counts for all that it stands for."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._levels = self._values = self._characters = 0
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        values, characters = self._values, self._characters
        self._levels += 1
        if self._levels > MOST_LEVELS + 1:
            raise _RefusedError(TOO_DEEP, event.start_mark)
        node: Any = super().compose_node(parent, index)
        self._levels -= 1
        if not isinstance(event, yaml.AliasEvent):
            self._values += 1
            self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
            self._sizes[node] = self._values - values, self._characters - characters
        elif node in self._sizes:
            self._values += self._sizes[node][0]
            self._characters += self._sizes[node][1]
        else:
            raise _RefusedError("an alias stands for a value that holds it", event.start_mark)
        if self._values > MOST_YAML_VALUES or self._characters > LARGEST_YAML:
            raise _RefusedError(
                f"with any aliases written out, the file passes the limit of {MOST_YAML_VALUES:,} "
                f"values or {LARGEST_YAML:,} characters; shorten it, or write it as JSON",
                event.start_mark,
            )
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Keys are compared as written, since a merge key may bring one that is then replaced."""
        node = super().compose_mapping_node(anchor)
        try:
            unique_keys([(key.value, None) for key, _ in node.value if isinstance(key.value, str)])
        except ValueError as error:
            raise _RefusedError(f"below here, {error}", node.start_mark) from None
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, OverflowError):  # as from `!!bool maybe`
            kind = node.tag.rpartition(":")[2]
            raise _RefusedError(f"the value is no {kind}; quote it", node.start_mark) from None


def _as_text(loader: _Loader, node: yaml.ScalarNode) -> str:
    return loader.construct_scalar(node)


# YAML 1.1 would read 0100 as octal, and 2025-01-31 as a date. The settings' parsers take the text.
_Loader.add_constructor("tag:yaml.org,2002:int", _as_text)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _as_text)


def _read_yaml(path: Path) -> Any:
    text = read_text(path, LARGEST_YAML)
    try:
        content = yaml.load(text, _Loader)
    except _RefusedError as error:
        raise InputError(f"{path}, {error}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        # A password that begins with * or ! would be quoted, as an alias or a tag.
        problem = re.sub(r"(alias|tag|handle) ['\"].*", r"\1", str(error.problem))
        hint = "; its no-break spaces are no spaces to YAML, so retype them" * ("\xa0" in text)
        raise InputError(f"{path}{line}: not valid YAML: {problem}{hint}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: {str(error).splitlines()[0]}") from None
    if is_too_deep(content):  # by aliases
        raise InputError(f"{path}: {TOO_DEEP}")
    return content
