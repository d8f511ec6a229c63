"""The settings as text: for --help, and with `python -m` for docs/settings.md."""

import argparse
import json
import textwrap
from collections.abc import Collection
from dataclasses import Field
from typing import Any

from trimtab.settings.config import SETTINGS
from trimtab.settings.config_file import LARGEST_JSON, LARGEST_YAML, MOST_YAML_VALUES
from trimtab.settings.foreign import ALIASES, FIXED, MODEL_INIT_KWARGS, SPEED_ONLY, TRANSLATED
from trimtab.settings.problems import MOST
from trimtab.settings.values import MOST_LEVELS

_INTRODUCTION = """\
# Settings

<!-- Written by `make docs` from python/trimtab/settings/. -->

Every setting is a flag, a key of the YAML or JSON file given as `--config`, and a field of
[`SFTConfig`](python.md) and of the other trainers' configs. Flags win over the file.
Input paths in a file are tried beside the file first, and a `null` counts as left out,
except for `max_length`. Booleans are `--x`, `--x true` or `--x false`. `-` and `_` are alike in
names. Sizes take `MiB`, `GiB`, `MB` and `GB`. Settings with TRL's names have TRL's meaning.
A [DeepSpeed JSON or an Accelerate config](deepspeed.md) gives settings too."""

_CHECKS = f"""\
## Checks and limits

One message lists all that is wrong with the settings, from every source, up to {MOST} problems.
A file that cannot be parsed counts as one. What needs the model, the rows or the machine is checked
after that. An unknown name gets a hint if it is a misspelling, or if it is Axolotl's,
LlamaFactory's or an earlier TRL's name for exactly one setting.

| input | limit |
|---|---|
| a YAML file | {LARGEST_YAML >> 20} MiB and {MOST_YAML_VALUES:,} values, with aliases written out |
| a JSON file, also DeepSpeed's | {LARGEST_JSON >> 20} MiB |
| lists and objects within each other | {MOST_LEVELS} levels |
| a pipe or a device in place of a file | refused |

Settings are saved with the run, so none takes a secret: use `HF_TOKEN` and `WANDB_API_KEY`. A name
that holds a hub token, or a URL with credentials, is refused, and in `run_name` they become `***`.
Of a DeepSpeed JSON, [only what is read](deepspeed.md) is kept. Messages show no object's content,
and no value whose name calls it a secret.

Terminals and pages spell out control, bidirectional and other invisible characters: `\\u202e`.
Joiners and variation selectors stay where they are part of a word or an emoji."""


def _default(setting: Field[Any]) -> str:
    return "" if setting.default is None else json.dumps(setting.default).strip('"')


def add_to_help(parser: argparse.ArgumentParser, only: Collection[str] | None) -> None:
    add = parser.add_argument
    for name, setting in SETTINGS.items():
        if only is None and (section := setting.metadata["section"]):
            add = parser.add_argument_group(section).add_argument
        if only is None or name in only:
            default = _default(setting)
            doc = setting.metadata["doc"] + (default and f" [{default}]")
            add(f"--{name}", metavar="", help=doc.replace("%", "%%"))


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
    aliases += ", `quantization_config`"
    speed_only = ", ".join(f"`{name}`" for name in sorted(SPEED_ONLY))
    lines += ["", _CHECKS, "", "## Settings of other tools", ""]
    lines += [textwrap.fill(f"Other spellings work too: {aliases}.", 100), ""]
    lines += [
        textwrap.fill(
            f"These change only TRL's speed, log, files or rounding, and get one notice: "
            f"{speed_only}.",
            100,
        )
    ]
    lines += ["", "These are accepted at one value, and refused at any other:", ""]
    lines += ["| setting | value | why |", "|---|---|---|"]
    lines += [f"| `{name}` | `{value}` | {why} |" for name, (value, why) in FIXED.items()]
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown())
