"""Finds the store at which the ranks meet, and the part of it that is this start's alone."""

import contextlib
import errno
import os
import socket
import threading
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from trimtab.errors import InputError, TrimtabError
from trimtab.host.terminal import warn
from trimtab.launch import network
from trimtab.launch.spawn import LISTENER
from trimtab.settings import slurm
from trimtab.settings.launcher import RankInfo, last_slurm_node, meeting_address, srun_task

import torch.distributed as dist  # isort: skip

_PAUSE = 0.05


class UnreachableError(TrimtabError):
    """All ranks of a node run into this alike, with no store to agree on who tells it."""


@dataclass(frozen=True)
class Meeting:
    connection: Any
    prefix: str
    holder: str  # who holds the store, and where
    ip: str  # in whose direction this rank has to listen for the others


def meet(info: RankInfo, timeout: float) -> Meeting:
    address = network.Address(*meeting_address())
    by_launcher = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    holder = f"{'the launcher' if by_launcher else 'rank 0'} at {address}"
    server = None

    def locate(named: network.Address) -> network.Address:
        """Within the attempts, as even rank 0's own name may not resolve at first."""
        nonlocal server
        if by_launcher:
            return named
        if info.ranks > info.local_ranks and network.hides_its_address(named.host):
            named = named._replace(host=network.outward_address(named.host, last_slurm_node()))
        if info.rank == 0:
            named = named._replace(host=network.resolved(named.host)[0])
            server = server or _serve(named)
        return named

    def greet(ip: str) -> tuple[Any, str]:
        return server or dist.TCPStore(ip, address.port, timeout=timedelta(seconds=10)), ip

    def on_long_wait(reason: str) -> None:
        if info.local_rank == 0:
            warn("note", f"still waiting for {holder} ({reason}), for up to {timeout:g} s")

    try:
        connection, ip = network.reach(address, timeout, greet, on_long_wait, locate)
    except InputError as error:
        refusal = UnreachableError(str(error))
        refusal.exit_status = error.exit_status
        raise refusal from None
    except TimeoutError as reason:
        raise UnreachableError(
            f"rank {info.rank} did not reach {holder} within {timeout:g} s ({reason}); check "
            "MASTER_ADDR, MASTER_PORT, the firewall and that it has started, or raise ddp_timeout"
        ) from None
    connection.set_timeout(timedelta(seconds=timeout))
    if by_launcher:
        start = str(_agree_on_start(dist.PrefixStore("trimtab", connection), info, timeout))
    else:  # a step whose port another has taken must not disturb that one
        start = slurm.step_name() if srun_task() else ""
    if info.ranks == info.local_ranks and network.is_own(ip):  # no other host has to reach them
        ip = "127.0.0.1"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return Meeting(connection, f"trimtab/{start}", holder, ip)


def _serve(address: network.Address) -> Any:
    """Left to open its socket itself, the store would listen on every interface."""
    try:
        return dist.TCPStore(
            address.host,
            address.port,
            is_master=True,
            timeout=timedelta(seconds=10),
            wait_for_workers=False,
            master_listen_fd=_listener(address),
        )
    except (OSError, RuntimeError) as error:
        advice = "choose a free MASTER_PORT"
        if getattr(error, "errno", None) == errno.EADDRNOTAVAIL:
            advice = "on its node, set MASTER_ADDR to an address of that node's own"
        raise TrimtabError(f"rank 0 cannot serve the others at {address}; {advice}") from None


def _listener(address: network.Address) -> int:
    if LISTENER in os.environ:  # the parent has opened it
        return int(os.environ[LISTENER])
    family, _, _, _, place = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
    return socket.create_server(place, family=family, backlog=socket.SOMAXCONN).detach()


def _agree_on_start(store: Any, info: RankInfo, timeout: float) -> int:
    """torchrun's store outlives a restart of its workers, and each node counts restarts by itself.

    So rank 0 numbers the starts. Another rank draws a ticket, and believes only an answer that
    covers it: that cannot have been left by an earlier rank 0.
    """
    if info.rank == 0:
        start = int(store.add("starts", 1))
        threading.Thread(target=_answer, args=(store.clone(), start, info), daemon=True).start()
        return start
    ticket = store.add("tickets", 1)
    deadline = time.monotonic() + timeout
    with contextlib.suppress(RuntimeError):
        while time.monotonic() < deadline:
            start, covered = map(int, store.compare_set("answer", "", "0 0").split())
            if covered >= ticket:
                store.add(f"answered/{start}", 1)
                return start
            time.sleep(_PAUSE)
    raise UnreachableError(
        f"rank 0 did not start within {timeout:g} s; check the launcher's output, or raise "
        "ddp_timeout"
    )


def _answer(store: Any, start: int, info: RankInfo) -> None:
    with contextlib.suppress(RuntimeError):  # a store that is gone is the watch's to notice
        while store.add(f"answered/{start}", 0) < info.ranks - 1:
            store.set("answer", f"{start} {store.add('tickets', 0)}")
            time.sleep(_PAUSE)
