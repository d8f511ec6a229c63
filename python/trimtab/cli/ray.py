"""trimtab ray: takes its own options, and leaves the rest to the ranks."""

from collections.abc import Collection
from typing import Any

from trimtab.errors import InputError
from trimtab.ray import train
from trimtab.settings.sources import split_flags


def run(arguments: list[str], option_names: Collection[str]) -> None:
    options: dict[str, Any] = {}
    settings = []
    for key, words in split_flags(arguments):
        if (name := key.replace("-", "_")) not in option_names:
            # Joined again, as a value may itself begin with two dashes.
            settings += [f"--{key}={words[0]}", *words[1:]] if words else [f"--{key}"]
        elif len(words) == 1:
            options[name] = words[0]
        else:
            raise InputError(f"--{key} takes one value")
    train(settings, **options)
