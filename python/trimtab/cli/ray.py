"""trimtab ray: takes its own options, and leaves the settings to the ranks."""

from typing import Any

from trimtab.ray import train
from trimtab.settings.flags import Flags


def run(flags: Flags, options: dict[str, Any]) -> None:
    arguments = []
    for key, words in flags:  # joined, as a value may itself begin with two dashes
        arguments += [f"--{key}={words[0]}", *words[1:]] if words else [f"--{key}"]
    train(arguments, **options)
