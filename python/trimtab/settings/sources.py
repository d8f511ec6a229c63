"""Turns flags and a --config file into an SFTConfig."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from trimtab.errors import InputError, suggestion
from trimtab.files import read_json_object, read_text, unique_keys
from trimtab.settings import values
from trimtab.settings.config import SETTINGS, SFTConfig
from trimtab.settings.foreign import ALIASES, FIXED, SPEED_ONLY, has_fixed_value
from trimtab.settings.rules import reconcile
from trimtab.terminal import notice

INPUT_PATHS = frozenset(
    name
    for name, setting in SETTINGS.items()
    if setting.metadata["parse"] is values.location and name != "output_dir"
)


@dataclass(frozen=True)
class Entry:
    """A setting as the user wrote it."""

    key: str
    value: Any
    file: Path | None = None

    @property
    def spelling(self) -> str:
        return self.key.replace("-", "_")

    @property
    def name(self) -> str:
        return ALIASES.get(self.spelling, self.spelling)

    def error(self, problem: str) -> InputError:
        return InputError(
            f"{self.file}: {self.key} {problem}" if self.file else f"--{self.key} {problem}"
        )


def split_flags(arguments: list[str]) -> list[tuple[str, list[str]]]:
    """Each flag, without its dashes, and the words that follow it."""
    flags: list[tuple[str, list[str]]] = []
    for argument in arguments:
        if argument.startswith("--"):
            key, equals, word = argument[2:].partition("=")
            flags.append((key, [word] if equals else []))
        elif flags:
            flags[-1][1].append(argument)
        else:
            raise InputError(f"unexpected {argument!r}; settings are written as --name value")
    return flags


def load_config(flags: list[tuple[str, list[str]]]) -> SFTConfig:
    """Flags win over the file, and a later flag over an earlier one."""
    files = [words for key, words in flags if key == "config"]
    if len(files) > 1 or any(len(words) != 1 for words in files):
        raise InputError("--config takes one YAML or JSON file")
    entries = _by_name(_file_entries(Path(files[0][0]))) if files else {}
    entries |= _by_name(_flag_entry(key, words) for key, words in flags if key != "config")

    given: dict[str, Any] = {}
    for name, entry in entries.items():
        if entry.value is None:
            if name == "max_length":  # TRL's way to say no limit
                given[name] = None
        elif name in SETTINGS:
            given[name] = _parse(entry)
        elif name in FIXED and not has_fixed_value(name, entry.value):
            raise entry.error(f"cannot be {_shown(entry.value)}: {FIXED[name][1]}")
    if unneeded := [name for name in entries if name in SPEED_ONLY]:
        notice(f"not needed here, as they do not change TRL's results: {', '.join(unneeded)}")
    return reconcile(SFTConfig(**given, given=frozenset(given)))


def _shown(value: Any) -> str:
    return json.dumps(value, default=str, skipkeys=True)[:80]


def _by_name(entries: Iterable[Entry]) -> dict[str, Entry]:
    found: dict[str, Entry] = {}
    known = [*SETTINGS, *ALIASES, *FIXED, *sorted(SPEED_ONLY)]
    for entry in entries:
        if entry.spelling not in known:
            advice = suggestion(entry.spelling, known, "`trimtab train --help` lists them")
            raise entry.error(f"is not a setting; {advice}")
        other = found.get(entry.name, entry)
        if other.spelling != entry.spelling and other.value != entry.value:
            # Transformers 4 wrote both warm-ups out, with 0 for the one not in use.
            unset = ("None", "0", "0.0") if entry.name == "warmup_steps" else ("None",)
            if str(entry.value) in unset or str(other.value) in unset:
                found[entry.name] = other if str(entry.value) in unset else entry
                continue
            raise entry.error(
                f"is {_shown(entry.value)}, but {other.key}, the same setting, is "
                f"{_shown(other.value)}; keep one"
            )
        found[entry.name] = entry
    return found


def _flag_entry(key: str, words: list[str]) -> Entry:
    setting = SETTINGS.get(Entry(key, None).name)
    parse = setting.metadata["parse"] if setting else None
    if not words and parse not in (None, values.boolean, values.checkpointing):
        raise Entry(key, None).error("needs a value")
    if len(words) > 1 and parse not in (None, *values.LIST_PARSERS):
        raise Entry(key, None).error(f"takes one value, but got {_shown(words)}")
    return Entry(key, words if len(words) > 1 else words[0] if words else True)


def _parse(entry: Entry) -> Any:
    parse = SETTINGS[entry.name].metadata["parse"]
    if entry.spelling == "warmup_ratio":
        parse = values.number(0, 1)
    try:
        value = parse(entry.value)
    except ValueError as error:
        raise entry.error(f"is {_shown(entry.value)}: {error}") from None
    if entry.file and entry.name in INPUT_PATHS and (entry.file.parent / value).exists():
        return str(entry.file.parent / value)
    return value


class _Loader(yaml.SafeLoader):
    """Refuses a key that is written twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        unique_keys([(str(key.value), None) for key, _ in node.value])
        return super().construct_mapping(node, deep)


# YAML 1.1 would read 0100 as octal. The settings' own parsers take the text instead.
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _loader, node: node.value)


def _file_entries(path: Path) -> Iterator[Entry]:
    if path.suffix.lower() == ".json":
        content = read_json_object(path)
    else:
        try:
            content = yaml.load(read_text(path), _Loader)
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise InputError(f"{path}{line}: not valid YAML: {error.problem}") from None
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise InputError(f"{path}: {str(error).splitlines()[0]}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold settings, one `name: value` a line")
    for key, value in content.items():
        yield Entry(str(key), value, path)
