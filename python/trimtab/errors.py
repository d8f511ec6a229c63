"""The errors that end a command with one message. The engine raises these too."""

import difflib
from collections.abc import Iterable


class TrimtabError(Exception):
    """A failure of the machine or of the run."""

    exit_status = 1


class InputError(TrimtabError):
    """A file or setting that the user has to fix."""

    exit_status = 2


class DoesNotFitError(TrimtabError):
    """The job needs more memory than its budget."""

    exit_status = 3


def suggestion(word: str, known: Iterable[str], otherwise: str) -> str:
    """The advice to give about a word that is not among those known."""
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f"did you mean {nearest[0]}?" if nearest else otherwise
