"""Ends all ranks soon after one fails, with one message: that of the first cause.

A rank that fails posts its error in the store, where only the first one stays. A rank that is
killed cannot, so each also counts heartbeats there, and looks at those of the next. This runs on a
thread, since the main one may be deep in a step or blocked in a collective.

Silence is counted in beats, not timed: a job that was suspended as a whole has lost no one.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NoReturn

from trimtab.errors import CommunicationError, Failure, InputError
from trimtab.launch import causes
from trimtab.launch.spawn import REPORTS, report
from trimtab.settings.launcher import RankInfo

PATIENCE = 30  # seconds that a rank with bad settings waits for the others, to tell them
_BEAT = 0.25
_SILENCE = 30  # after which a rank, or the store, counts as gone
_INQUIRY = 2  # of silence are enough once something is known to be wrong
_GOODBYE = 3  # for the others to read the cause, before the launcher kills them or the store goes


def _gone(rank: int) -> Failure:
    return causes.Loss(
        f"rank {rank} stopped without a message: it was killed, perhaps for lack of memory, or "
        "its node is down",
        1,
    )


def _launcher_is_suspended() -> bool:
    """Ctrl-Z stops torchrun, which holds the store, but not its ranks."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(") ")[2][0] == "T"
    return False


class Watch:
    def __init__(
        self, store: Any, info: RankInfo, host: str, last_actions: list[Callable[[], None]]
    ) -> None:
        """`host` says who holds the store."""
        self.all_started = False
        self._store = store
        self._rank_info = info
        self._host = host
        self._last_actions = last_actions
        self._asker = ThreadPoolExecutor(1)
        self._ending = threading.RLock()  # a second thread waits at it for the exit
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        self._asker.shutdown()

    def fail(self, error: BaseException) -> NoReturn:
        """Ends the job for an error or a signal of this rank's."""
        self._ending.acquire()
        failure = Failure.of(error)
        interrupted = isinstance(error, KeyboardInterrupt)
        if self._rank_info.rank != 0 and not (interrupted or getattr(error, "of_all_ranks", False)):
            failure = Failure(f"rank {self._rank_info.rank}: {failure.message}", failure.status)
        if isinstance(error, CommunicationError):
            failure = causes.of_collective(failure)
        # Either is what a rank sees when another has died: launchers then stop the rest.
        if interrupted or isinstance(error, CommunicationError):
            failure = self._find_lost_rank() or failure
        early = isinstance(error, InputError) and not self.all_started
        self._end(failure, PATIENCE if early else _GOODBYE)

    def inquire(self) -> None:
        if failure := self._find_lost_rank():
            self._end(failure)

    def _ask(self, method: str, *arguments: Any) -> Any:
        """The store's own timeout does not cover a host that has frozen."""
        answer = self._asker.submit(getattr(self._store, method), *arguments)
        missed = 0
        while not wait([answer], _BEAT).done and missed * _BEAT < _SILENCE:
            missed += not _launcher_is_suspended()
        return answer.result(0)

    def _beats(self, rank: int) -> int:
        return int(self._ask("add", f"beats/{rank}", 0))

    def _watch(self) -> None:
        neighbour = (self._rank_info.rank + 1) % self._rank_info.ranks
        beats, missed = 0, 0
        try:
            while not self._stopped.is_set():
                self._ask("add", f"beats/{self._rank_info.rank}", 1)
                previous, beats = beats, self._beats(neighbour)
                missed = missed + 1 if beats == previous > 0 else 0
                if missed * _BEAT > _SILENCE or self._ask("check", ["failure"]):
                    self._end(_gone(neighbour))  # unless a cause is posted already
                self._stopped.wait(_BEAT)
        except (RuntimeError, TimeoutError):
            self._end(None)

    def _find_lost_rank(self) -> Failure | None:
        """One whose heart has beaten, and has stopped."""
        with contextlib.suppress(RuntimeError, TimeoutError):
            before = [self._beats(rank) for rank in range(self._rank_info.ranks)]
            if self._stopped.wait(_INQUIRY):
                return None
            silent = (rank for rank, beats in enumerate(before) if 0 < beats == self._beats(rank))
            for rank in silent:
                if self._ask("add", f"lost/{rank}", 1) == 1:
                    self._ask("add", "ended", 1)  # so that no one waits for its goodbye
                return _gone(rank)
        return None

    def _first_cause(self, failure: Failure | None) -> tuple[Failure, bool]:
        """And whether this rank is to tell its node. Without `failure`, the store is gone."""
        if failure is not None:
            with contextlib.suppress(RuntimeError, TimeoutError):
                first = self._ask("compare_set", "failure", "", causes.encode(failure))
                told = self._ask(
                    "add", f"told/{self._rank_info.rank // self._rank_info.local_ranks}", 1
                )
                return causes.decode(first), told == 1
        lost = causes.Loss(f"lost contact with {self._host}: it was killed, or its node is down", 1)
        return lost, causes.first_to_tell(self._host)

    def _end(self, failure: Failure | None, patience: float = _GOODBYE) -> NoReturn:
        self._ending.acquire()
        cause, tells = self._first_cause(failure)
        try:
            for action in self._last_actions:
                action()
        finally:
            with contextlib.suppress(OSError):
                if tells or REPORTS in os.environ:  # a parent passes on only one
                    report(cause)
                sys.stdout.flush()
            if failure is None or not self._await_others(patience):
                time.sleep(4 * _BEAT)
            # The engine's threads may be blocked in a collective, so nothing is unwound.
            os._exit(cause.status)

    def _await_others(self, patience: float) -> bool:
        """False if the store does not answer."""
        deadline = time.monotonic() + patience
        with contextlib.suppress(RuntimeError, TimeoutError):
            self._ask("add", "ended", 1)
            while (
                self._ask("add", "ended", 0) < self._rank_info.ranks and time.monotonic() < deadline
            ):
                time.sleep(0.05)
            return True
        return False
