"""Settings as the user wrote them, in any spelling, and the values that they stand for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.errors import InputError, intended
from trimtab.safe_text import HIDDEN, names_a_secret, up_to_a_secret, without_credentials
from trimtab.settings import mixture, values
from trimtab.settings.config import SETTINGS, settings_with
from trimtab.settings.deepspeed.document import without_free_text
from trimtab.settings.foreign import (
    ALIASES,
    COUNTERPARTS,
    FIXED,
    MODEL_INIT_KWARGS,
    QUANTISATION,
    SPEED_ONLY,
    TRANSLATED,
    has_fixed_value,
)
from trimtab.settings.given import Given, parsed, shown
from trimtab.settings.problems import Problems
from trimtab.settings.traits import Trait

INPUT_PATHS = frozenset(
    name
    for name, setting in SETTINGS.items()
    if setting.metadata["parse"] in (values.location, values.location_or_boolean)
    and name not in settings_with(Trait.OUTPUT_PATH)
)

_KNOWN = frozenset([*SETTINGS, *ALIASES, *TRANSLATED, "model_init_kwargs", *FIXED, *SPEED_ONLY])
_FOR_SECRETS = "a secret belongs in its client's variable, such as HF_TOKEN or WANDB_API_KEY"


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
        key = up_to_a_secret(self.key[:200])
        return self.origin or (f"{self.file}: {key}" if self.file else f"--{key}")

    @property
    def shown(self) -> str:
        return HIDDEN if names_a_secret(self.key) else shown(self.value)

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.place} {problem}")


def is_known(key: str) -> bool:
    return key in _KNOWN


def setting_of(key: str) -> str:
    return TRANSLATED[key][0] if key in TRANSLATED else ALIASES.get(key, key)


def of_flags(flags: Iterable[tuple[str, list[str]]], problems: Problems) -> Iterator[Entry]:
    for key, words in flags:
        entry = Entry(key, words if len(words) > 1 else words[0] if words else True)
        parse = SETTINGS[entry.name].metadata["parse"] if entry.name in SETTINGS else None
        switches = (
            values.boolean,
            values.checkpointing,
            values.offloading,
            values.location_or_boolean,
        )
        if not words and parse not in (None, *switches):
            problem = "needs a value"
        elif len(words) > 1 and parse not in (None, mixture.parts, *values.LIST_PARSERS):
            problem = f"takes one value, but got {len(words)}; quote one that has spaces"
        else:
            yield entry
            continue
        problems.doubt([entry.name])
        problems.add(f"{entry.place} {problem}")


def named(entries: Iterable[Entry], problems: Problems) -> dict[str, Entry]:
    """By the name of the setting. Of two with the same spelling, the later counts."""
    found: dict[str, Entry] = {}
    for written in entries:
        if written.spelling not in _KNOWN:
            _refuse_unknown(written, problems)
            continue
        with problems.noting(setting_of(written.spelling)):
            for entry in _translated(written, problems):
                found[entry.name] = _one_of(found.get(entry.name, entry), entry)
    return found


def _refuse_unknown(entry: Entry, problems: Problems) -> None:
    advice = _FOR_SECRETS if names_a_secret(entry.key) else "`trimtab train --help` lists them"
    if meant := intended(entry.key, [*_KNOWN, *COUNTERPARTS]):
        meant = COUNTERPARTS.get(meant, meant)
        problems.doubt([setting_of(meant)])
        advice = f"did you mean {meant}?"
    problems.add(f"{entry.place} is not a setting; {advice}")


def _one_of(other: Entry, entry: Entry) -> Entry:
    respelled = (other.spelling, other.origin) != (entry.spelling, entry.origin)
    if not respelled or _comparable(other.value) == _comparable(entry.value):
        return entry
    # Transformers 4 wrote both warm-ups out, with 0 for the one not in use.
    unset = ("None", "0", "0.0") if entry.name == "warmup_steps" else ("None",)
    if str(entry.value) in unset or str(other.value) in unset:
        return other if str(entry.value) in unset else entry
    raise entry.error(
        f"is {entry.shown}, but {other.origin or other.key}, the same setting, is {other.shown}; "
        "keep one"
    )


def _comparable(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else value


def _translated(entry: Entry, problems: Problems) -> Iterator[Entry]:
    """Where TRL has other words for a setting, the entry of that setting."""
    if entry.spelling == "dataset_name" and isinstance(entry.value, list):
        yield Entry("datasets", entry.value, entry.file, entry.place)
    elif entry.spelling not in (*TRANSLATED, "model_init_kwargs"):
        yield entry
    elif entry.value is None:
        return
    elif entry.spelling in TRANSLATED:
        name, meanings = TRANSLATED[entry.spelling]
        word = parsed(values.choice(*meanings), str(entry.value), f"{entry.place} is {entry.shown}")
        if meanings[word] is not None:
            yield Entry(name, meanings[word], origin=f"the {name} of {entry.place}")
    else:
        keys = parsed(values.location_or_object, entry.value, entry.place)
        if not isinstance(keys, dict):
            raise entry.error('has to be an object, such as {"dtype": "bfloat16"}')
        for key, value in keys.items():
            if value is None:
                continue
            if key == "quantization_config":
                yield from of_quantisation(value, f"{entry.place}'s {key}", problems)
                continue
            if key in MODEL_INIT_KWARGS:
                yield Entry(MODEL_INIT_KWARGS[key], value, origin=f"{entry.place}'s {key}")
                continue
            advice = "see the settings device and load_in_4bit"
            problems.add(
                f"{entry.place} cannot hold {up_to_a_secret(str(key)[:200])}, only "
                f"{', '.join(MODEL_INIT_KWARGS)}, quantization_config; "
                f"{_FOR_SECRETS if names_a_secret(str(key)) else advice}"
            )


def of_quantisation(keys: Any, place: str, problems: Problems) -> list[Entry]:
    """`keys` are those of a BitsAndBytesConfig."""
    if not isinstance(keys, dict) or keys.keys().isdisjoint(("load_in_4bit", "load_in_8bit")):
        raise InputError(f"{place} is no BitsAndBytesConfig; give one, or the setting load_in_4bit")
    if keys.get("llm_int8_skip_modules"):
        problems.add(
            f"{place}'s llm_int8_skip_modules cannot be set: load_in_4bit quantises every linear "
            "layer but the head"
        )
    keys = {"bnb_4bit_quant_type": "fp4"} | keys  # its default
    return [
        Entry(new, keys.get(old), origin=f"{place}'s {old}") for old, new in QUANTISATION.items()
    ]


def add_values(entries: dict[str, Entry], given: Given) -> None:
    objective = str(entries["objective"].value).strip().lower() if "objective" in entries else "sft"
    for name, entry in entries.items():
        with given.problems.noting(name):
            if entry.value is None:
                if name == "max_length":  # TRL's way to say no limit
                    given.add(name, None, f"{entry.place} is null")
            elif name in SETTINGS:
                value = _parse(entry)
                given.add(name, value, f"{entry.place} is {shown(value)}")
            elif name in FIXED and not has_fixed_value(name, entry.value, objective):
                raise entry.error(f"cannot be {entry.shown}: {FIXED[name][1]}")


def _parse(entry: Entry) -> Any:
    parse = SETTINGS[entry.name].metadata["parse"]
    if entry.spelling == "warmup_ratio":
        parse = values.number(0, 1)
    value = parsed(parse, entry.value, f"{entry.place} is {entry.shown}")
    if entry.name == "run_name":
        return without_credentials(value)
    if entry.name == "deepspeed" and isinstance(value, dict):
        return without_free_text(value)
    if entry.name == "datasets":
        return [
            mixture.located(part, entry.file.parent if entry.file else Path()) for part in value
        ]
    if entry.name == "prompt_format" and value not in values.PROMPT_FORMATS:
        beside = entry.file.parent / value if entry.file else Path(value)
        return str((beside if beside.exists() else Path(value)).absolute())
    is_path = entry.name in (*INPUT_PATHS, "deepspeed") and isinstance(value, str)
    if entry.file and is_path and (entry.file.parent / value).exists():
        return str(entry.file.parent / value)
    return value
