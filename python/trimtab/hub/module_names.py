"""Which modules PEFT's lists and regular expressions name."""

import functools
import re
import reprlib
from collections.abc import Sequence

from trimtab.errors import TrimtabError
from trimtab.host import child
from trimtab.host.bounded import bounded

_SECONDS = 3
_BYTES = 2**29


def named_by(pattern: list[str] | str, modules: Sequence[str]) -> list[str]:
    """A string is a regular expression for the whole name; a list holds dotted suffixes."""
    if isinstance(pattern, str):
        found = first_matches((pattern,), tuple(modules))
        return [module for module, index in zip(modules, found, strict=True) if index is not None]
    names = set(pattern)
    return [module for module in modules if not names.isdisjoint(suffixes(module))]


def suffixes(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


@functools.cache
def first_matches(
    patterns: tuple[str, ...], modules: tuple[str, ...], form: str = "{}"
) -> list[int | None]:
    """For each module, the first pattern that, put into `form`, matches it. Raises ValueError."""
    if not patterns:
        return [None] * len(modules)
    try:  # in a child, as an expression may never end
        found: list[int | None] | str = child.call(match, patterns, modules, form)
    except TrimtabError:
        found = (
            f"{reprlib.repr(list(patterns))[1:-1]} takes more than {_SECONDS} s or "
            f"{_BYTES // 2**20} MiB to match; list the layers' names instead"
        )
    if isinstance(found, str):
        raise ValueError(found)
    return found


def match(patterns: list[str], modules: list[str], form: str) -> list[int | None] | str:
    """Or else what is wrong with a pattern."""
    with bounded(_SECONDS, _BYTES):
        compiled = []
        for pattern in patterns:
            try:
                compiled.append(re.compile(form.format(pattern)))
            except (re.error, OverflowError, RecursionError) as error:
                return f"{reprlib.repr(pattern)} is not a valid pattern: {error}"
        return [
            next((i for i, each in enumerate(compiled) if each.fullmatch(module)), None)
            for module in modules
        ]
