"""Starts a node's ranks where no launcher has, and waits for them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from trimtab.errors import Failure
from trimtab.host import signals
from trimtab.host.terminal import warn
from trimtab.launch import causes

# What the ranks inherit, by the names of the variables that hold the numbers.
LISTENER = "TRIMTAB_LISTENER_FD"
EVENTS = "TRIMTAB_EVENTS_FD"
REPORTS = "TRIMTAB_REPORTS_FD"
PARENT = "TRIMTAB_PARENT_PID"

_GRACE = 20  # seconds for the other ranks to tidy up after one has failed


def report(failure: Failure) -> None:
    """A rank's last words. Where `LocalRanks` started it, they go there: it may know better."""
    if REPORTS in os.environ:
        os.write(int(os.environ[REPORTS]), (causes.encode(failure) + "\n").encode())
    else:
        warn("error", failure.message)


@dataclass(frozen=True)
class Node:
    index: int
    nodes: int
    ranks: int  # on each
    meeting: tuple[str, int]  # where rank 0 listens


class LocalRanks:
    """A node's ranks, as child processes. None outlives the context."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._first = node.index * node.ranks
        self._processes: list[subprocess.Popen[bytes]] = []
        self._reports = tempfile.TemporaryFile("a+")  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        with self._reports:
            self.stop()

    def start(
        self,
        arguments: Sequence[str],
        for_rank_0: Mapping[str, int],
        variables: Mapping[str, str],
        **options: Any,
    ) -> None:
        """Rank 0 inherits the open files `for_rank_0`. The `options` are those of Popen."""
        node = self._node
        common = {
            "WORLD_SIZE": node.nodes * node.ranks,
            "LOCAL_WORLD_SIZE": node.ranks,
            "MASTER_ADDR": node.meeting[0],
            "MASTER_PORT": node.meeting[1],
            PARENT: os.getpid(),
        }
        for local_rank in range(node.ranks):
            rank = self._first + local_rank
            files = {REPORTS: self._reports.fileno(), **(for_rank_0 if rank == 0 else {})}
            own = {**variables, **common, **files, "RANK": rank, "LOCAL_RANK": local_rank}
            self._processes.append(
                subprocess.Popen(
                    [sys.executable, "-P", "-m", "trimtab", *arguments],
                    env=os.environ | {name: str(value) for name, value in own.items()},
                    pass_fds=list(files.values()),
                    **options,
                )
            )

    def send_signal(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)

    def poll(self) -> tuple[bool, Failure | None]:
        """Whether the ranks have ended, and why if not well. One that fails ends the others."""
        statuses = [process.poll() for process in self._processes]
        if failed := [(status, rank) for rank, status in enumerate(statuses) if status]:
            status, local_rank = min(failed)  # a signal first
            self.stop()
            return True, causes.of_exit(f"rank {self._first + local_rank}", status, self._reports)
        return None not in statuses, None

    def stop(self) -> None:
        deadline = time.monotonic() + _GRACE
        try:
            self.send_signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                for process in self._processes:
                    process.wait(max(deadline - time.monotonic(), 0))
        finally:
            for process in self._processes:
                process.kill()
                process.wait()


def run_ranks(count: int, arguments: Sequence[str]) -> None:
    """A whole job, on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        run_node(Node(0, 1, count, listener.getsockname()), arguments, listener)


def run_node(node: Node, arguments: Sequence[str], listener: socket.socket | None = None) -> None:
    with LocalRanks(node) as ranks:
        ranks.start(arguments, {LISTENER: listener.fileno()} if listener else {}, {})
        if listener:
            listener.close()
        with signals.listening(ranks.send_signal):
            ended, failure = ranks.poll()
            while not ended:
                time.sleep(0.05)
                ended, failure = ranks.poll()
    if failure:
        raise failure.as_error()
