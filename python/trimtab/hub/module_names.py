"""Which modules PEFT's regular expressions name. They are Python's, so the engine asks."""

import functools
import re
import reprlib
from collections.abc import Sequence

from trimtab.errors import InputError, TrimtabError
from trimtab.host import child
from trimtab.host.bounded import bounded

_SECONDS = 3
_BYTES = 2**29


def first_matches(
    patterns: Sequence[str], modules: Sequence[str], dotted_suffix: bool
) -> list[int | None]:
    """For each module, the first pattern that matches all of it, or else such an end of it."""
    return _first_matches(
        tuple(patterns), tuple(modules), r"(.*\.)?({})" if dotted_suffix else "{}"
    )


@functools.cache
def _first_matches(
    patterns: tuple[str, ...], modules: tuple[str, ...], form: str
) -> list[int | None]:
    try:  # in a child, as an expression may never end
        found: list[int | None] | str = child.call(match, patterns, modules, form)
    except TrimtabError:
        found = (
            f"{reprlib.repr(list(patterns))[1:-1]} takes more than {_SECONDS} s or "
            f"{_BYTES // 2**20} MiB to match; list the layers' names instead"
        )
    if isinstance(found, str):
        raise InputError(found)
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
