"""A converted job as YAML. All that came from the source file is written by the YAML library."""

import re
import textwrap
from typing import Any

import yaml

from trimtab.convert.job import Job, Kind, Note
from trimtab.safe_text import HIDDEN, names_a_secret, plain, up_to_a_secret
from trimtab.settings.config import SETTINGS

_WIDE = 2**30  # no line is folded
_PRIVATE = re.compile("webhook|header|cookie|(^|_)(pass|pw|pat|env|env_vars)$", re.IGNORECASE)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    """Double quotes have an escape for what is invisible."""
    style = '"' if plain(text) != text else "|" if "\n" in text else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)


def _dumped(value: Any, *, flow: bool | None = False) -> str:
    """In ASCII, which every terminal and every locale passes on unchanged."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, default_flow_style=flow, width=_WIDE)


def _without_secrets(key: str, value: Any) -> Any:
    if not isinstance(value, bool | None) and (names_a_secret(key) or _PRIVATE.search(key)):
        return HIDDEN
    if isinstance(value, dict):
        return {up_to_a_secret(name): _without_secrets(name, item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets("", item) for item in value]
    return up_to_a_secret(value) if isinstance(value, str) else value


def _lines(note: Note) -> list[str]:
    value = _without_secrets(note.key, note.value)
    flow = None if isinstance(value, list | dict) else False
    first, *rest = _dumped({up_to_a_secret(note.key): value}, flow=flow).splitlines()
    remark = up_to_a_secret(note.remark).encode("unicode_escape").decode()  # it may name a column
    return [first + (remark and f"  # {remark}"), *rest]


def _comments(job: Job, kind: Kind) -> list[str]:
    if kind is not Kind.IDLE:
        return [line for note in job.notes if note.kind is kind for line in _lines(note)]
    keys = _dumped([up_to_a_secret(key) for key in job.keys(kind)], flow=True).strip()[1:-1]
    return textwrap.wrap(keys, 96, break_on_hyphens=False)


def as_yaml(job: Job) -> str:
    places = {name: place for place, name in enumerate(SETTINGS)}
    names = sorted(job.settings, key=lambda name: places.get(name, len(places)))
    settings = {name: job.settings[name] for name in names}
    if "deepspeed" in settings:
        settings["deepspeed"] = _without_secrets("deepspeed", settings["deepspeed"])
    text = f"# Converted from {job.tool}, which takes every GPU; for that, add nproc_per_node.\n"
    text += _dumped(settings)
    for kind in Kind:
        if lines := _comments(job, kind):
            text += f"\n# {kind.value}:\n" + "".join(f"#   {line}\n" for line in lines)
    return text
