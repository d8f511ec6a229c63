"""Ends all ranks soon after one fails, with one message: that of the first cause.

A rank that fails posts its error in the store, where only the first one stays. A rank that is
killed cannot, so each also counts heartbeats there, and looks at those of the next. This runs on a
thread, since the main one may be deep in a step or blocked in a collective.
"""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

from trimtab.errors import CommunicationError, Failure
from trimtab.ranks.spawn import report
from trimtab.settings.launcher import Seat

_BEAT = 0.25
_SILENCE = 30  # after which a rank, or the store, counts as gone
_INQUIRY = 2  # of silence are enough once something is known to be wrong
_GOODBYE = 3  # for the others to read the cause, before the launcher kills them or the store goes


def _gone(rank: int) -> Failure:
    return Failure(
        f"rank {rank} stopped without a message: it was killed, perhaps for lack of memory, or "
        "its node is down",
        1,
    )


class Watch:
    def __init__(self, store: Any, seat: Seat, address: str) -> None:
        self.actions: list[Callable[[], None]] = []
        self._store = store
        self._seat = seat
        self._address = address
        self._asker = ThreadPoolExecutor(1)
        self._ending = threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        self._asker.shutdown()

    def fail(self, error: BaseException) -> NoReturn:
        """Ends the job for an error of this rank's main thread."""
        failure = Failure.of(error)
        interrupted = isinstance(error, KeyboardInterrupt)
        if self._seat.rank != 0 and not interrupted:
            failure = Failure(f"rank {self._seat.rank}: {failure.message}", failure.status)
        # Either is what a rank sees when another has died: launchers then stop the rest.
        if interrupted or isinstance(error, CommunicationError):
            with contextlib.suppress(RuntimeError, TimeoutError):
                failure = self._inquire() or failure
        self._end(failure)

    def _ask(self, method: str, *arguments: Any) -> Any:
        """The store's own timeout does not cover a host that has frozen."""
        return self._asker.submit(getattr(self._store, method), *arguments).result(_SILENCE)

    def _beats(self, rank: int) -> int:
        return int(self._ask("add", f"beats/{rank}", 0))

    def _watch(self) -> None:
        neighbour = (self._seat.rank + 1) % self._seat.ranks
        beats, missed = 0, 0
        try:
            while not self._stopped.is_set():
                self._ask("add", f"beats/{self._seat.rank}", 1)
                previous, beats = beats, self._beats(neighbour)
                # Counted, not timed: a job that was suspended as a whole has lost no one.
                missed = missed + 1 if beats == previous > 0 else 0
                if missed * _BEAT > _SILENCE or self._ask("check", ["failure"]):
                    break
                self._stopped.wait(_BEAT)
            else:
                return
        except (RuntimeError, TimeoutError):
            self._end(None)
        self._end(_gone(neighbour))

    def _inquire(self) -> Failure | None:
        """Looks for a rank whose heart has stopped."""
        before = [self._beats(rank) for rank in range(self._seat.ranks)]
        time.sleep(_INQUIRY)
        silent = (rank for rank, beats in enumerate(before) if self._beats(rank) == beats)
        return next(map(_gone, silent), None)

    def _first_cause(self, failure: Failure | None) -> tuple[Failure, bool]:
        """And whether this rank is to tell its node. Without `failure`, the store is gone."""
        seat = self._seat
        if failure is not None:
            with contextlib.suppress(RuntimeError, TimeoutError):
                first = self._ask("compare_set", "failure", "", json.dumps(failure))
                told = self._ask("add", f"told/{seat.rank // seat.local_ranks}", 1)
                return Failure(*json.loads(first)), told == 1
        lost = f"lost contact with rank 0 at {self._address}: it was killed, or its node is down"
        return Failure(lost, 1), seat.rank == 1 or (seat.local_rank == 0 and seat.rank > 0)

    def _end(self, failure: Failure | None) -> NoReturn:
        self._ending.acquire()  # a second thread waits here for the exit
        cause, tells = self._first_cause(failure)
        try:
            for action in self.actions:
                action()
        finally:
            with contextlib.suppress(OSError):
                sys.stdout.flush()
                if tells:
                    report(cause)
            self._say_goodbye(store_answers=failure is not None)
            # The engine's threads may be blocked in a collective, so nothing is unwound.
            os._exit(cause.status)

    def _say_goodbye(self, store_answers: bool) -> None:
        deadline = time.monotonic() + _GOODBYE
        if not store_answers:
            time.sleep(4 * _BEAT)
            return
        with contextlib.suppress(RuntimeError, TimeoutError):
            self._ask("add", "ended", 1)
            while self._ask("add", "ended", 0) < self._seat.ranks and time.monotonic() < deadline:
                time.sleep(0.05)
