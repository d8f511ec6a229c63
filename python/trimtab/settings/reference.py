"""The settings as text: for --help, and with `python -m` for docs/settings.md."""

import json
import textwrap
from collections.abc import Collection
from dataclasses import Field
from typing import Any

from trimtab.settings.config import SETTINGS
from trimtab.settings.foreign import ALIASES, FIXED, MODEL_INIT_KWARGS, SPEED_ONLY, TRANSLATED

_INTRODUCTION = """\
# Settings

<!-- Written by `make docs` from python/trimtab/settings/. -->

Every setting is a flag, a key of the YAML or JSON file given as `--config`, and a field of
[`SFTConfig`](python.md). Flags win over the file.
Input paths in a file are tried beside the file first, and a `null` counts as left out,
except for `max_length`. Booleans are `--x`, `--x true` or `--x false`. `-` and `_` are alike in
names. Sizes take `MiB`, `GiB`, `MB` and `GB`. Settings with TRL's names have TRL's meaning.
A [DeepSpeed JSON or an Accelerate config](deepspeed.md) gives settings too."""


def _default(setting: Field[Any]) -> str:
    return "" if setting.default is None else json.dumps(setting.default).strip('"')


def help_text(only: Collection[str] | None = None) -> str:
    lines = []
    for name, setting in SETTINGS.items():
        if only and name not in only:
            continue
        if (section := setting.metadata["section"]) and not only:
            lines += ["", f"{section}:"]
        default = _default(setting)
        text = f"{'  --' + name:<33}{setting.metadata['doc']}" + (default and f" [{default}]")
        lines += textwrap.wrap(text, 100, subsequent_indent=" " * 33)
    return "\n".join(lines)


def markdown() -> str:
    lines = [_INTRODUCTION]
    for name, setting in SETTINGS.items():
        if section := setting.metadata["section"]:
            lines += ["", f"## {section}", "", "| setting | default | meaning |", "|---|---|---|"]
        default = _default(setting)
        lines.append(f"| `{name}` | {default and f'`{default}`'} | {setting.metadata['doc']} |")

    others = ALIASES | {old: new for old, (new, _) in TRANSLATED.items()}
    aliases = ", ".join(f"`{old}` for `{new}`" for old, new in others.items())
    aliases += f". `model_init_kwargs` may hold `{'`, `'.join(MODEL_INIT_KWARGS)}`"
    speed_only = ", ".join(f"`{name}`" for name in sorted(SPEED_ONLY))
    lines += ["", "## Settings of other tools", ""]
    lines += [textwrap.fill(f"Other spellings work too: {aliases}.", 100), ""]
    lines += [
        textwrap.fill(f"These do not change TRL's results, and get one notice: {speed_only}.", 100)
    ]
    lines += ["", "These are accepted at one value, and refused at any other:", ""]
    lines += ["| setting | value | why |", "|---|---|---|"]
    lines += [f"| `{name}` | `{value}` | {why} |" for name, (value, why) in FIXED.items()]
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown())
