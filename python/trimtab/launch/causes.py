"""Why a job ended, as ranks tell it to each other and to whatever started them."""

import contextlib
import json
import re
import signal
import socket
from collections.abc import Callable
from typing import IO

from trimtab.errors import Failure

_HINTS: dict[int, str] = {
    signal.SIGKILL: "; if not by you, then for lack of memory",
    signal.SIGABRT: "; on GPUs, NCCL does that when a collective outlasts ddp_timeout",
}
_CRASHES = (signal.SIGSEGV, signal.SIGILL, signal.SIGFPE)
# NCCL's errors of a rank's own machine or settings. That of a lost peer is ncclRemoteError.
_LASTING = re.compile(r"nccl(UnhandledCuda|System|Internal)Error|ncclInvalid(Usage|Argument)")
_LATEST_SIBLING = 3  # seconds after the process that tells
_tokens: list[socket.socket] = []


class Loss(Failure):
    """A rank or a node went away. The job itself is sound, so starting it again may help."""


def encode(failure: Failure) -> str:
    return json.dumps([*failure, isinstance(failure, Loss)])


def decode(text: str | bytes) -> Failure:
    message, status, is_loss = json.loads(text)
    return (Loss if is_loss else Failure)(message, status)


def of_collective(failure: Failure) -> Failure:
    """A loss, unless the same would happen again."""
    return failure if _LASTING.search(failure.message) else Loss(*failure)


def of_exit(who: str, status: int, reports: IO[str]) -> Failure:
    """Why a child has failed, by Popen's `status` and the file that it reports to."""
    if status < 0:
        signal_text = f"signal {-status} ({signal.strsignal(-status)})"
        kind = Failure if -status in _CRASHES else Loss
        return kind(f"{who} was ended by {signal_text}{_HINTS.get(-status, '')}", 1)
    reports.seek(0)
    if reported := reports.readline():
        return decode(reported)
    return Failure(f"{who} ended with status {status}", 1)


def _socket_name(subject: str) -> bytes:
    """Only one process can hold it, and it leaves no file behind."""
    return f"\0trimtab {subject}".encode()[:100]


def first_to_tell(subject: str) -> bool:
    """Picks one process of a node where there is no store to ask, for as long as that one lives."""
    _tokens.append(socket.socket(socket.AF_UNIX))
    with contextlib.suppress(OSError):
        _tokens[-1].bind(_socket_name(subject))
        return True
    return False


def tell_once(subject: str, processes: int, tell: Callable[[], None]) -> None:
    """Has one of a node's `processes` tell what they all found, where there is no store to ask.

    None returns before it is told, as a launcher ends the rest when the first has failed.
    """
    name = _socket_name(subject)
    with socket.socket(socket.AF_UNIX) as own:
        own.settimeout(_LATEST_SIBLING)
        try:
            own.bind(name)
        except OSError:
            with contextlib.suppress(OSError):
                own.connect(name)
                if own.recv(1):
                    return
            tell()
            return
        own.listen(processes)
        tell()
        with contextlib.suppress(OSError):
            for _ in range(processes - 1):
                with own.accept()[0] as sibling:
                    sibling.send(b"\0")
