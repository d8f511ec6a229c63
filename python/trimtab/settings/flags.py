"""Reads a command line with argparse. What its settings mean is checked later, all at once."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from trimtab.errors import InputError
from trimtab.safe_text import up_to_a_secret

Flags = list[tuple[str, list[str]]]
"""Each flag, without its dashes, and the words that follow it."""


class _AddFlag(argparse.Action):
    def __call__(
        self, _parser: Any, namespace: argparse.Namespace, words: Any, flag: str | None = None
    ) -> None:
        namespace.flags.append((str(flag).removeprefix("--"), words))


class FlagParser(argparse.ArgumentParser):
    """Takes any flag that is no declared option for a setting, since one unknown name must not
    hide the other problems.
    """

    def __init__(self, **described: Any) -> None:
        super().__init__(**described, add_help=False, allow_abbrev=False)
        self._declared: set[str] = set()

    def add_option(self, name: str, **how: Any) -> None:
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        self._declared.update(spellings)
        self.add_argument(*spellings, **how)

    def read(self, arguments: Sequence[str]) -> argparse.Namespace:
        """The options, and in `flags` the settings in their order."""
        words = [word for argument in arguments for word in _apart(argument)]
        for flag in {word.partition("=")[0] for word in words if word.startswith("--")}:
            if flag not in self._declared:
                self._declared.add(flag)
                self.add_argument(flag, action=_AddFlag, nargs="*", dest=argparse.SUPPRESS)
        found, extra = self.parse_known_args(words, argparse.Namespace(flags=[]))
        if extra:
            word = up_to_a_secret(extra[0])
            raise InputError(f"unexpected {word!r}; settings are written as --name value")
        return found

    def error(self, message: str) -> NoReturn:
        raise InputError(up_to_a_secret(message.removeprefix("argument ")))

    def _parse_optional(self, word: str) -> Any:
        """With one dash it is a value, such as -1e-3 or the template `->`."""
        return super()._parse_optional(word) if word.startswith("--") else None


def _apart(argument: str) -> list[str]:
    """To argparse, --name=a could not go on as a list."""
    flag, equals, word = argument.partition("=")
    is_joined = flag.startswith("--") and equals and not word.startswith("--")
    return [flag, word] if is_joined else [argument]


def parse_flags(arguments: Sequence[str]) -> Flags:
    """Of a command line that has settings only."""
    flags: Flags = FlagParser().read(arguments).flags
    return flags
