"""The errors that end a command with one message. The engine raises these too."""

import contextlib
import os
import re
import traceback
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trimtab.safe_text import for_display

_TOO_MANY = 3  # slips in a name


class TrimtabError(Exception):
    """A failure of the machine or of the run."""

    exit_status = 1
    of_all_ranks = False

    def text(self) -> str:
        return super().__str__()

    def __str__(self) -> str:
        """A script's traceback prints this as it is."""
        return for_display(self.text())


class InputError(TrimtabError):
    """A file or setting that the user has to fix."""

    exit_status = 2


class DamagedCheckpointError(InputError):
    """A file of a checkpoint is missing, truncated or altered."""


class DoesNotFitError(TrimtabError):
    """The job needs more memory than its budget."""

    exit_status = 3


class CommunicationError(TrimtabError):
    """A collective failed: another rank is gone, or did not arrive within ddp_timeout."""


class Failure(NamedTuple):
    """How a command ends: what the user reads, and the exit status."""

    message: str
    status: int

    @staticmethod
    def of(error: BaseException) -> "Failure":
        if isinstance(error, TrimtabError):
            return Failure(str(error), error.exit_status)
        if isinstance(error, KeyboardInterrupt):
            return Failure("interrupted", 1)
        if isinstance(error, OSError):
            message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        elif os.environ.get("TRIMTAB_TRACEBACK"):
            message = "".join(traceback.format_exception(error))
        else:
            message = f"{type(error).__name__}: {error} (TRIMTAB_TRACEBACK=1 shows where)"
        return Failure(for_display(message), 1)

    def as_error(self) -> TrimtabError:
        kinds = {kind.exit_status: kind for kind in (InputError, DoesNotFitError)}
        error: TrimtabError = kinds.get(self.status, TrimtabError)(self.message)
        error.exit_status = self.status
        return error


@contextlib.contextmanager
def writing(name: object) -> Iterator[None]:
    """A write that fails, as on a full disk, does not itself say to which file."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(name)
        raise


def reason_of(error: Exception) -> str:
    """A library's error, to go inside a message of one line."""
    return for_display(" ".join(str(error).split()))[:300] or type(error).__name__


def suggestion(word: str, known: Iterable[str], otherwise: str) -> str:
    """The advice to give about a word that is not among those known."""
    meant = intended(word, known)
    return f"did you mean {meant}?" if meant else otherwise


def intended(word: str, known: Iterable[str]) -> str | None:
    """The one known name that `word` is a misspelling of. A name that is only alike is no answer:
    min_length does not mean max_length, nor rtx-4080 rtx-4090.
    """
    if len(word) > 100:
        return None
    parts = _parts(word)
    slips = {name: _slips(parts, _parts(name)) for name in known}
    fewest = min(slips.values(), default=_TOO_MANY)
    nearest = [name for name in slips if slips[name] == fewest]
    return nearest[0] if fewest < _TOO_MANY and len(nearest) == 1 else None


def _parts(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", name.lower())


def _slips(typed: list[str], right: list[str]) -> int:
    """A word of a name may have one slip, or two if it is long. Numbers have none."""
    if "".join(typed) == "".join(right):
        return 0
    if len(typed) != len(right):
        return _TOO_MANY
    total = 0
    for ours, theirs in zip(typed, right, strict=True):
        # In a short word, another letter makes another word, as in bos_token and eos_token.
        is_short = max(len(ours), len(theirs)) < 4 and sorted(ours) != sorted(theirs)
        allowed = 0 if is_short or theirs.isdigit() else 1 if len(theirs) < 9 else 2
        needed = next((n for n in range(allowed + 1) if _within(ours, theirs, n)), _TOO_MANY)
        total += needed
    return min(total, _TOO_MANY)


def _within(one: str, other: str, slips: int) -> bool:
    """A slip adds, drops or replaces a letter, or swaps two."""
    if one == other or slips == 0:
        return one == other
    while one[:1] == other[:1]:
        one, other = one[1:], other[1:]
    rests = [(one[1:], other), (one, other[1:]), (one[1:], other[1:])]
    if one[:2] == other[:2][::-1]:
        rests.append((one[2:], other[2:]))
    return any(_within(*rest, slips - 1) for rest in rests)
