"""Starts a node's ranks where no launcher has, and waits for them."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

from trimtab import signals
from trimtab.errors import Failure, TrimtabError
from trimtab.terminal import warn

# What the ranks inherit, by the names of the variables that hold the numbers.
LISTENER = "TRIMTAB_LISTENER_FD"
REPORTS = "TRIMTAB_REPORTS_FD"
PARENT = "TRIMTAB_PARENT_PID"

_GRACE = 20  # seconds for the other ranks to tidy up after one has failed


def report(failure: Failure) -> None:
    """A rank's last words. Where `run_ranks` started it, they go there: it may know better."""
    if REPORTS in os.environ:
        os.write(int(os.environ[REPORTS]), (json.dumps(failure) + "\n").encode())
    else:
        warn("error", failure.message)


def run_ranks(count: int, arguments: Sequence[str]) -> None:
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        tempfile.TemporaryFile("a+") as reports,
        contextlib.ExitStack() as running,
    ):
        environment = {"GLOO_SOCKET_IFNAME": "lo", **os.environ} | {
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(listener.getsockname()[1]),
            LISTENER: str(listener.fileno()),
            REPORTS: str(reports.fileno()),
            PARENT: str(os.getpid()),
        }
        ranks: list[subprocess.Popen[bytes]] = []
        running.callback(_stop, ranks)
        for rank in range(count):
            ranks.append(
                subprocess.Popen(
                    [sys.executable, "-P", "-m", "trimtab", *arguments],
                    env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                    pass_fds=[reports.fileno(), *([listener.fileno()] if rank == 0 else [])],
                )
            )
        listener.close()
        with signals.listening(lambda number: _pass_on(number, ranks)):
            failed = _first_to_fail(ranks)
        running.close()
        if failed is not None:
            reports.seek(0)
            raise _cause(failed, ranks[failed].returncode, reports.readline()).as_error()


def _pass_on(number: signal.Signals, ranks: list[subprocess.Popen[bytes]]) -> None:
    for rank in ranks:
        rank.send_signal(number)


def _first_to_fail(ranks: list[subprocess.Popen[bytes]]) -> int | None:
    while True:
        statuses = [rank.poll() for rank in ranks]
        if failed := [(status, rank) for rank, status in enumerate(statuses) if status]:
            return min(failed)[1]  # a signal first
        if None not in statuses:
            return None
        time.sleep(0.05)


def _stop(ranks: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + _GRACE
    try:
        for rank in ranks:
            rank.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            for rank in ranks:
                rank.wait(max(deadline - time.monotonic(), 0))
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def _cause(rank: int, status: int, reported: str) -> Failure:
    if status < 0:
        hint = "; if not by you, then for lack of memory" if status == -signal.SIGKILL else ""
        return Failure(
            f"rank {rank} was ended by signal {-status} ({signal.strsignal(-status)}){hint}", 1
        )
    if reported:
        return Failure(*json.loads(reported))
    return Failure.of(TrimtabError(f"rank {rank} ended with status {status}"))
