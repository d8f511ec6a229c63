"""Turns flags, a --config file and what they and the launcher point to into an SFTConfig."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import yaml

from trimtab import card
from trimtab.errors import InputError, suggestion
from trimtab.files import read_json_object, read_text, unique_keys
from trimtab.settings import accelerate, values
from trimtab.settings.chat_template import with_borrowed_template
from trimtab.settings.config import SETTINGS, SFTConfig
from trimtab.settings.deepspeed import meaning
from trimtab.settings.deepspeed.document import Document
from trimtab.settings.foreign import (
    ALIASES,
    FIXED,
    MODEL_INIT_KWARGS,
    SPEED_ONLY,
    TRANSLATED,
    has_fixed_value,
)
from trimtab.settings.given import Given, parsed, shown
from trimtab.settings.launcher import launched
from trimtab.settings.recipe import Recipe
from trimtab.settings.rules import reconcile, refuse_clashes
from trimtab.terminal import notice

INPUT_PATHS = frozenset(
    name
    for name, setting in SETTINGS.items()
    if setting.metadata["parse"] in (values.location, values.location_or_boolean)
    and name not in ("output_dir", "logging_dir")
)


DOCTOR_SETTINGS = ("device", "nproc_per_node", "nnodes", "ddp_timeout")


@dataclass(frozen=True)
class Entry:
    """A setting as the user wrote it."""

    key: str
    value: Any
    file: Path | None = None
    origin: str | None = None  # what to call it, if it is no flag or key of a file

    @property
    def spelling(self) -> str:
        return self.key.replace("-", "_")

    @property
    def name(self) -> str:
        return ALIASES.get(self.spelling, self.spelling)

    @property
    def place(self) -> str:
        return self.origin or (f"{self.file}: {self.key}" if self.file else f"--{self.key}")

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.place} {problem}")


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


def load_config(
    flags: list[tuple[str, list[str]]],
    superseded: Collection[str] = (),
    recorded: Mapping[str, Any] = MappingProxyType({}),
) -> SFTConfig:
    """Flags win over the file, the file over a run's `recorded` settings, and a later flag over an
    earlier one. Settings that are `superseded` are taken from flags only.
    """
    files = [words for key, words in flags if key == "config"]
    if len(files) > 1 or any(len(words) != 1 for words in files):
        raise InputError("--config takes one YAML or JSON file")
    entries = by_name(Entry(key, recorded[key], origin=f"the run's {key}") for key in recorded)
    entries |= by_name(_file_entries(Path(files[0][0]))) if files else {}
    entries = {name: entry for name, entry in entries.items() if name not in superseded}
    entries |= by_name(_flag_entry(key, words) for key, words in flags if key != "config")
    return config_of(entries.values())


def checked(entries: Iterable[Entry]) -> dict[str, Any]:
    """The value of each setting that the entries give. They are not yet held against each other."""
    given = Given()
    _add_entries(given, by_name(entries))
    return {name: given[name] for name in given.statements}


def config_of(written: Iterable[Entry], rows_in_memory: Collection[str] = ()) -> SFTConfig:
    entries = by_name(written)
    given = Given()
    _add_entries(given, entries)
    if unneeded := [name for name in entries if name in SPEED_ONLY]:
        notice(f"not needed here, as they do not change TRL's results: {', '.join(unneeded)}")
    _add_ranks(given)
    accelerate.add_settings(given)
    document = _deepspeed_document(given, entries.get("deepspeed"))
    recipe = meaning.apply(document, given) if document else Recipe()
    if "device" not in given:
        given.set_default("device", "cuda" if given["hardware"] else card.best_device())
    refuse_clashes(given)
    config = given.config(recipe, document.content if document else None)
    config = reconcile(replace(config, rows_in_memory=frozenset(rows_in_memory)))
    config = with_borrowed_template(config)
    if config.bf16 and "bf16" not in given and accelerate.may_mean_fp32():
        notice("bf16 is on, as Accelerate's mixed_precision no counts as left out; see --bf16")
    return config


def load_doctors_config(flags: list[tuple[str, list[str]]]) -> SFTConfig:
    """It has no job. Left to itself it takes every GPU, or two ranks of a CPU."""
    entries = by_name(_flag_entry(key, words) for key, words in flags)
    if others := [entry for name, entry in entries.items() if name not in DOCTOR_SETTINGS]:
        raise InputError(
            f"doctor has no use for {others[0].place}; it takes {', '.join(DOCTOR_SETTINGS)}"
        )
    given = Given()
    _add_entries(given, entries)
    _add_ranks(given)
    if "device" not in given:
        given.set_default("device", card.best_device())
    given.set_default("nproc_per_node", 2 if given["device"] == "cpu" else max(1, card.count()))
    return given.config(Recipe(), None)


def _add_entries(given: Given, entries: dict[str, Entry]) -> None:
    for name, entry in entries.items():
        if entry.value is None:
            if name == "max_length":  # TRL's way to say no limit
                given.add(name, None, f"{entry.place} is null")
        elif name in SETTINGS:
            value = _parse(entry)
            given.add(name, value, f"{entry.place} is {shown(value)}")
        elif name in FIXED and not has_fixed_value(name, entry.value):
            raise entry.error(f"cannot be {shown(entry.value)}: {FIXED[name][1]}")


def _add_ranks(given: Given) -> None:
    if seat := launched():
        local, nodes = seat.local_ranks, seat.ranks // seat.local_ranks
        given.add("nproc_per_node", local, f"the launcher started {local} on each node")
        given.add("nnodes", nodes, f"the launcher's number of nodes is {nodes}")


def _deepspeed_document(given: Given, entry: Entry | None) -> Document | None:
    own, document = given["deepspeed"], None
    if isinstance(own, str):
        document = Document.from_file(Path(own))
    elif entry and own is not None:
        folder = entry.file.parent if entry.file else Path()
        document = Document.from_object(own, entry.place, folder)

    if path := accelerate.deepspeed_file():
        other = Document.from_file(Path(path))
        if document and document.content not in ({}, other.content):
            raise InputError(
                f"{given.statements['deepspeed']}, but Accelerate's deepspeed_config_file is "
                f"{path}, which differs; keep one"
            )
        return other
    if document is None and accelerate.uses_deepspeed():
        # An empty JSON stands for DeepSpeed's defaults, also where the settings are saved.
        return Document({}, "Accelerate's config", Path())
    return document


def by_name(entries: Iterable[Entry]) -> dict[str, Entry]:
    found: dict[str, Entry] = {}
    known = [*SETTINGS, *ALIASES, *FIXED, *sorted(SPEED_ONLY)]
    for entry in (own for written in entries for own in _translated(written)):
        if entry.spelling not in known:
            advice = suggestion(entry.spelling, known, "`trimtab train --help` lists them")
            raise entry.error(f"is not a setting; {advice}")
        other = found.get(entry.name, entry)
        respelled = (other.spelling, other.origin) != (entry.spelling, entry.origin)
        if respelled and _comparable(other.value) != _comparable(entry.value):
            # Transformers 4 wrote both warm-ups out, with 0 for the one not in use.
            unset = ("None", "0", "0.0") if entry.name == "warmup_steps" else ("None",)
            if str(entry.value) in unset or str(other.value) in unset:
                found[entry.name] = other if str(entry.value) in unset else entry
                continue
            raise entry.error(
                f"is {shown(entry.value)}, but {other.origin or other.key}, the same setting, is "
                f"{shown(other.value)}; keep one"
            )
        found[entry.name] = entry
    return found


def _comparable(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else value


def _translated(entry: Entry) -> Iterator[Entry]:
    """Where TRL has other words for a setting, the entry of that setting."""
    if entry.spelling not in (*TRANSLATED, "model_init_kwargs"):
        yield entry
    elif entry.value is None:
        return
    elif entry.spelling in TRANSLATED:
        name, meanings = TRANSLATED[entry.spelling]
        word = parsed(values.choice(*meanings), str(entry.value), f"{entry.place} is {entry.value}")
        if meanings[word] is not None:
            yield Entry(name, meanings[word], origin=f"the {name} of {entry.place}")
    else:
        keys = parsed(values.location_or_object, entry.value, entry.place)
        if not isinstance(keys, dict):
            raise entry.error('has to be an object, such as {"dtype": "bfloat16"}')
        for key, value in keys.items():
            if value is None:
                continue
            if key not in MODEL_INIT_KWARGS:
                raise entry.error(
                    f"cannot hold {key}, only {', '.join(MODEL_INIT_KWARGS)}; see the settings "
                    "device and load_in_4bit"
                )
            yield Entry(MODEL_INIT_KWARGS[key], value, origin=f"{entry.place}'s {key}")


def _flag_entry(key: str, words: list[str]) -> Entry:
    setting = SETTINGS.get(Entry(key, None).name)
    parse = setting.metadata["parse"] if setting else None
    if not words and parse not in (
        None,
        values.boolean,
        values.checkpointing,
        values.location_or_boolean,
    ):
        raise Entry(key, None).error("needs a value")
    if len(words) > 1 and parse not in (None, *values.LIST_PARSERS):
        raise Entry(key, None).error(f"takes one value, but got {shown(words)}")
    return Entry(key, words if len(words) > 1 else words[0] if words else True)


def _parse(entry: Entry) -> Any:
    parse = SETTINGS[entry.name].metadata["parse"]
    if entry.spelling == "warmup_ratio":
        parse = values.number(0, 1)
    value = parsed(parse, entry.value, f"{entry.place} is {shown(entry.value)}")
    if entry.name == "prompt_format" and value not in values.PROMPT_FORMATS:
        beside = entry.file.parent / value if entry.file else Path(value)
        return str((beside if beside.exists() else Path(value)).absolute())
    is_path = entry.name in (*INPUT_PATHS, "deepspeed") and isinstance(value, str)
    if entry.file and is_path and (entry.file.parent / value).exists():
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
            pasted = "\xa0" in read_text(path)
            hint = "; its no-break spaces are no spaces to YAML, so retype them" * pasted
            raise InputError(f"{path}{line}: not valid YAML: {error.problem}{hint}") from None
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise InputError(f"{path}: {str(error).splitlines()[0]}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold settings, one `name: value` a line")
    for key, value in content.items():
        yield Entry(str(key), value, path)
