"""Turns flags, a --config file and what they and the launcher point to into an SFTConfig.

Whatever is wrong with them is raised together, as one SettingsError.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from trimtab.errors import InputError
from trimtab.host import gpu
from trimtab.host.terminal import notice
from trimtab.settings import accelerate, objectives, values
from trimtab.settings.chat_template import with_borrowed_template
from trimtab.settings.config import SETTINGS, SFTConfig, settings_with
from trimtab.settings.config_file import read_settings
from trimtab.settings.deepspeed import keys, meaning
from trimtab.settings.deepspeed.document import Document
from trimtab.settings.entries import INPUT_PATHS, Entry, add_values, named, of_flags
from trimtab.settings.flags import Flags
from trimtab.settings.foreign import SPEED_ONLY
from trimtab.settings.given import Given, parsed
from trimtab.settings.launcher import launched
from trimtab.settings.problems import Problems
from trimtab.settings.recipe import Recipe
from trimtab.settings.rules import note_unused, reconcile, refuse_clashes
from trimtab.settings.traits import Trait

__all__ = [
    "DOCTOR_SETTINGS",
    "INPUT_PATHS",
    "Check",
    "Entry",
    "by_name",
    "checked",
    "config_of",
    "load_config",
    "load_doctors_config",
]

DOCTOR_SETTINGS = settings_with(Trait.DOCTOR)
_CHOOSING_ROWS = settings_with(Trait.CHOOSES_ROWS)
_WAYS = ({"dataset_name", "datasets"}, {"chat_template", "chat_template_path"})

Check = Callable[[SFTConfig, Problems], None]
"""Adds what a command asks of its settings."""


def load_config(
    flags: Flags,
    superseded: Collection[str] = (),
    recorded: Mapping[str, Any] = MappingProxyType({}),
    *,
    check: Check | None = None,
) -> SFTConfig:
    """Flags win over the file, the file over a run's `recorded` settings, and a later flag over an
    earlier one. Settings that are `superseded` are taken from flags only.
    """
    problems = Problems()
    of_run = (Entry(key, recorded[key], origin=f"the run's {key}") for key in recorded)
    entries = named(of_run, problems)
    with problems.noting(*SETTINGS):
        entries = _over(entries, named(_file_entries(flags), problems))
    entries = {name: entry for name, entry in entries.items() if name not in superseded}
    own = named(of_flags((flag for flag in flags if flag[0] != "config"), problems), problems)
    model, other = (side.get("model_name_or_path") for side in (entries, own))
    if model and other and model.value != other.value:
        entries.pop("model_revision", None)  # which is of the file's model
    if "datasets" in own:  # the run's way to choose rows is for other rows
        entries = {k: e for k, e in entries.items() if e.file or k not in _CHOOSING_ROWS}
    return _resolved(_over(entries, own), problems, (), check)


def _over(earlier: dict[str, Entry], later: dict[str, Entry]) -> dict[str, Entry]:
    """Where two settings are ways to say one thing, a later source's replaces both."""
    stated = {name for name, entry in later.items() if entry.value is not None}
    replaced = {name for ways in _WAYS if stated & ways for name in ways}
    return {name: entry for name, entry in earlier.items() if name not in replaced} | later


def _file_entries(flags: Flags) -> list[Entry]:
    if not (files := [words for key, words in flags if key == "config"]):
        return []
    if len(files) > 1 or len(files[0]) != 1:
        raise InputError("--config takes one YAML or JSON file")
    path = Path(parsed(values.location, files[0][0], "--config"))
    return [Entry(str(key), value, path) for key, value in read_settings(path).items()]


def config_of(written: Iterable[Entry], rows_in_memory: Collection[str] = ()) -> SFTConfig:
    problems = Problems()
    return _resolved(named(written, problems), problems, rows_in_memory, None)


def checked(written: Iterable[Entry], problems: Problems | None = None) -> dict[str, Any]:
    """The value of each setting that the entries give, which may be only some of a job's.

    So a clash is no reason to refuse them yet, but is told along with any other.
    """
    given = Given(Problems() if problems is None else problems)
    add_values(named(written, given.problems), given)
    if given.problems:
        given.problems.doubt(SETTINGS)
        refuse_clashes(given)
        given.problems.report()
    return {name: given[name] for name in given.statements}


def by_name(written: Iterable[Entry]) -> dict[str, Entry]:
    entries, problems = list(written), Problems()
    found = named(entries, problems)
    if problems:
        checked(entries)
    return found


def _resolved(
    entries: dict[str, Entry],
    problems: Problems,
    rows_in_memory: Collection[str],
    check: Check | None,
) -> SFTConfig:
    given = Given(problems)
    add_values(entries, given)
    objectives.apply(given)
    _add_ranks(given)
    accelerate.add_settings(given)
    document = None
    with problems.noting("deepspeed"):
        document = _deepspeed_document(given, entries.get("deepspeed"))
    if problems.doubts(["deepspeed"]):
        problems.doubt(setting for setting, _ in keys.AS_SETTINGS.values())
    recipe = meaning.apply(document, given) if document else Recipe()
    _add_device(given)
    refuse_clashes(given)
    config = given.config(recipe, document.content if document else None)
    config = reconcile(replace(config, rows_in_memory=frozenset(rows_in_memory)), problems)
    if check:
        check(config, problems)
    problems.report()

    idle = [name for name in entries if name in SPEED_ONLY and entries[name].value is not None]
    if idle:
        notice(f"not needed here, as they do not change TRL's results: {', '.join(idle)}")
    note_unused(config)
    config = with_borrowed_template(config)
    if config.bf16 and "bf16" not in given and accelerate.may_mean_fp32():
        notice("bf16 is on, as Accelerate's mixed_precision no counts as left out; see --bf16")
    return config


def load_doctors_config(flags: Flags) -> SFTConfig:
    """It has no job. Left to itself it takes every GPU, or two ranks of a CPU."""
    given = Given(problems := Problems())
    entries = named(of_flags(flags, problems), problems)
    for name in [name for name in entries if name not in DOCTOR_SETTINGS]:
        place = entries.pop(name).place
        problems.add(f"doctor has no use for {place}; it takes {', '.join(DOCTOR_SETTINGS)}")
    add_values(entries, given)
    _add_ranks(given)
    _add_device(given)
    problems.report()
    given.set_default("nproc_per_node", 2 if given["device"] == "cpu" else max(1, gpu.count()))
    return given.config(Recipe(), None)


def _add_ranks(given: Given) -> None:
    with given.problems.noting("nproc_per_node", "nnodes"):
        if info := launched():
            local, nodes = info.local_ranks, info.ranks // info.local_ranks
            given.add("nproc_per_node", local, f"the launcher started {local} on each node")
            given.add("nnodes", nodes, f"the launcher's number of nodes is {nodes}")


def _add_device(given: Given) -> None:
    if "device" not in given and (given["hardware"] or not given.problems.doubts(["device"])):
        with given.problems.noting("device"):
            given.set_default("device", "cuda" if given["hardware"] else gpu.best_device())


def _deepspeed_document(given: Given, entry: Entry | None) -> Document | None:
    own, document, problems = given["deepspeed"], None, given.problems
    if isinstance(own, str):
        document = Document.from_file(Path(own), problems)
    elif entry and own is not None:
        folder = entry.file.parent if entry.file else Path()
        document = Document.from_object(own, entry.place, folder, problems)

    if path := accelerate.deepspeed_file():
        other = Document.from_file(Path(path), problems)
        if document and document.content not in ({}, other.content):
            raise InputError(
                f"{given.statements['deepspeed']}, but Accelerate's deepspeed_config_file is "
                f"{path}, which differs; keep one"
            )
        return other
    if document is None and accelerate.uses_deepspeed():
        # An empty JSON stands for DeepSpeed's defaults, also where the settings are saved.
        return Document({}, "Accelerate's config", Path(), problems)
    return document
