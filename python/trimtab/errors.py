"""The errors that end a command with one message. The engine raises these too."""

import contextlib
import difflib
import os
import traceback
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class TrimtabError(Exception):
    """A failure of the machine or of the run."""

    exit_status = 1
    of_all_ranks = False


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
            return Failure(
                f"{error.filename}: {error.strerror}" if error.filename else str(error), 1
            )
        if os.environ.get("TRIMTAB_TRACEBACK"):
            return Failure("".join(traceback.format_exception(error)), 1)
        return Failure(f"{type(error).__name__}: {error} (TRIMTAB_TRACEBACK=1 shows where)", 1)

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
    return " ".join(str(error).split())[:300] or type(error).__name__


def suggestion(word: str, known: Iterable[str], otherwise: str) -> str:
    """The advice to give about a word that is not among those known."""
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f"did you mean {nearest[0]}?" if nearest else otherwise
