"""Why a run stops early while its state is sound, and so saves a checkpoint first."""

import contextlib
import signal
import time
from collections.abc import Callable
from typing import ParamSpec

from trimtab.errors import Failure
from trimtab.host.terminal import notice
from trimtab.launch.team import Team

P = ParamSpec("P")


class StopRequest:
    def __init__(self, team: Team) -> None:
        self.reason: str | None = None
        self._team = team
        self._first_signal: float | None = None

    def on_signal(self, number: signal.Signals) -> None:
        if self._first_signal is None:
            self._first_signal = time.monotonic()
            self.reason = self.reason or f"stopped by {number.name}"
            with contextlib.suppress(OSError):
                notice("stopping to save a checkpoint; a further Ctrl-C exits without one")
            self._team.suspect_loss()  # launchers also signal the other ranks when one has died
        # A terminal and a launcher may both pass on one key press.
        elif number == signal.SIGINT and time.monotonic() > self._first_signal + 1:
            self._team.abort(KeyboardInterrupt())

    def guard(self, callback: Callable[P, None]) -> Callable[P, None]:
        """Makes an error in a logger or callback ask for a stop, instead of losing the run."""

        def guarded(*arguments: P.args, **options: P.kwargs) -> None:
            try:
                callback(*arguments, **options)
            except Exception as error:
                self.reason = self.reason or Failure.of(error).message

        return guarded
