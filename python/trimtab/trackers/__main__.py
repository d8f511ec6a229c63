"""The process in which the clients run."""

import contextlib
import os
import signal
import sys
from pathlib import Path

from trimtab import trackers
from trimtab.host.signals import STOP_SIGNALS
from trimtab.trackers import relay
from trimtab.trackers.listeners import Listener
from trimtab.trackers.tracker import Tracker


class _Closer(Listener):
    """Closes the clients while the run still waits, since that is when they upload the rest."""

    def __init__(self, clients: list[Tracker]) -> None:
        self._open = list(clients)

    def on_finish(self, step: int, model: Path) -> None:
        self.close(failed=False)

    def close(self, failed: bool) -> None:
        while self._open:
            self._open.pop().close(failed)


def main() -> None:
    for number in STOP_SIGNALS:  # a scheduler signals every process of a job
        signal.signal(number, signal.SIG_IGN)
    line = relay.Line(os.dup(0), os.dup(1))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that no client asks for a login
    os.dup2(2, 1)
    clients = trackers.create(sys.argv[1:])
    closer = _Closer(clients)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            relay.answer(line, [*clients, closer])
    closer.close(failed=True)


main()
