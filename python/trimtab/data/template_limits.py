"""Bounds what a Jinja template may take. Its sandbox keeps it from files, but not from looping.

Time is the processor's, so that a busy machine refuses nothing that an idle one accepts.
"""

import contextlib
import resource
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from trimtab.data.rows import RowError
from trimtab.errors import InputError, reason_of

SECONDS = 2
BYTES = 384 * 2**20
ADDED_CHARACTERS = 2**20  # to GROWTH times those of the row
GROWTH = 8
TOO_SLOW = f"takes longer than the limit of {SECONDS} seconds of processor time"

# Python runs no handler inside one call into C. After these, a signal with none ends the process.
_LAST_SECONDS = SECONDS + 1
# These are not counted, so only a template far slower than any usual one runs out over many rows.
_FREE_SECONDS, _FREE_SECONDS_A_MESSAGE = 0.02, 0.0005


class _Expired(BaseException):
    """Jinja would swallow an Exception while it folds constants."""


def refusal(name: str, what: str) -> InputError:
    return InputError(f"{name} {what}; look for a loop in it that is too long, or give another")


def _expire(*_signal: object) -> None:
    raise _Expired


def _mapped_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()


@contextlib.contextmanager
def failing_on_a_row(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # a template can raise anything
        raise RowError(f"{name} fails on this row: {reason_of(error)}") from None


class TemplateLimits:
    """Only for the main thread of a child process."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._owed = 0.0

    @contextlib.contextmanager
    def running(self, messages: int = 0) -> Iterator[None]:
        if signal.getsignal(signal.SIGVTALRM) is not _expire:
            signal.signal(signal.SIGVTALRM, _expire)
        memory = resource.getrlimit(resource.RLIMIT_AS)
        wanted = _mapped_bytes() + BYTES
        soft = wanted if memory[0] == resource.RLIM_INFINITY else min(wanted, memory[0])
        start = time.thread_time()
        try:
            try:
                resource.setrlimit(resource.RLIMIT_AS, (soft, memory[1]))
                signal.setitimer(signal.ITIMER_PROF, _LAST_SECONDS)
                signal.setitimer(signal.ITIMER_VIRTUAL, max(SECONDS - self._owed, 0.001))
                yield
            finally:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        except _Expired:
            raise refusal(self._name, TOO_SLOW) from None
        except MemoryError:
            raise refusal(self._name, f"takes more than the limit of {BYTES >> 20} MiB") from None
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            resource.setrlimit(resource.RLIMIT_AS, memory)
            free = _FREE_SECONDS + _FREE_SECONDS_A_MESSAGE * messages
            self._owed = max(self._owed + time.thread_time() - start - free, 0.0)

    def check_length(self, length: int, given: object) -> None:
        if length > ADDED_CHARACTERS and length > ADDED_CHARACTERS + GROWTH * len(str(given)):
            raise refusal(
                self._name,
                f"writes more than the limit of {ADDED_CHARACTERS:,} characters plus {GROWTH} "
                "times the row's",
            )
