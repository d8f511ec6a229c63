"""Joins a running Ray cluster, and looks at what it has."""

import contextlib
import importlib.util
import logging
import os
import re
import time
from collections.abc import Iterator

from trimtab.errors import InputError, TrimtabError
from trimtab.host.terminal import notice
from trimtab.launch import network


@contextlib.contextmanager
def joined(address: str | None, timeout: float) -> Iterator[None]:
    """A program's own connection is used, and left open. No cluster is ever started here."""
    if importlib.util.find_spec("ray") is None:
        raise InputError("Ray is not installed; run `pip install 'trimtab[ray]'` on every node")
    import ray

    if ray.is_initialized():
        if address is not None:
            raise InputError(f"address is {address}, but ray.init has been called; keep one")
        yield
        return
    address = address or os.environ.get("RAY_ADDRESS") or "auto"
    if address != "auto":
        _await_head(address, timeout)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except ray.exceptions.AuthenticationError:
        raise InputError(
            "Ray's cluster needs its token, which is missing or wrong here; copy the head's "
            "~/.ray/auth_token to this node, or set RAY_AUTH_TOKEN"
        ) from None
    except ConnectionError:
        where = "on this node" if address == "auto" else f"at {address}"
        raise InputError(
            f"found no Ray cluster {where}; run `ray start` on this node, and give --address the "
            "head's HOST:PORT"
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def _await_head(address: str, timeout: float) -> None:
    """Ray itself would try for many minutes."""
    match = re.fullmatch(r"\[?([\w.:%-]+?)\]?:([0-9]{1,5})", address)
    if not match or not 0 < int(match[2]) < 2**16:
        raise InputError(
            f"Ray's address is {address!r}; give --address the head's HOST:PORT, and run this on "
            "a node of the cluster"
        )
    try:
        network.reach(
            network.Address(match[1], int(match[2])),
            timeout,
            lambda _ip: None,
            lambda reason: notice(f"still waiting for Ray's head at {address} ({reason})"),
        )
    except TimeoutError as reason:
        raise TrimtabError(
            f"did not reach Ray's head at {address} within {timeout:g} s ({reason}); check the "
            "address, the firewall and that it has started, or raise ddp_timeout"
        ) from None


def has_gpus() -> bool:
    return bool(_cpus(gpus=1))


def even_share(nodes: int, local_ranks: int, gpus: int, timeout: float) -> int:
    """The CPUs of a rank if the job takes the largest nodes whole. It waits for enough to join."""
    deadline = time.monotonic() + timeout
    told = False
    while len(cpus := [count for count in _cpus(gpus) if count >= local_ranks]) < nodes:
        if time.monotonic() > deadline:
            raise shortage(nodes, local_ranks, gpus, timeout)
        if not told:
            wanted = f"{local_ranks} CPUs" + (f" and {gpus} GPUs" if gpus else "")
            notice(f"waiting for Ray's nodes: {len(cpus)} of {nodes} with {wanted}")
            told = True
        time.sleep(0.5)
    return cpus[nodes - 1] // local_ranks


def shortage(nodes: int, cpus: int, gpus: int, timeout: float) -> TrimtabError:
    wanted = f"{cpus} free CPUs" + (f" and {gpus} free GPUs" if gpus else "")
    found = ", ".join(map(str, _cpus(gpus)[:16])) or "no"
    return TrimtabError(
        f"Ray did not provide {nodes} nodes with {wanted} each within {timeout:g} s; its "
        f"nodes{' with that many GPUs' * (gpus > 0)} have {found} CPUs in all. Add or free "
        "nodes, lower nnodes, nproc_per_node or cpus_per_rank, or raise ddp_timeout"
    )


def _cpus(gpus: int) -> list[int]:
    """Of each node with that many GPUs, the largest first."""
    import ray

    alive = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return sorted(int(own.get("CPU", 0)) for own in alive if own.get("GPU", 0) >= gpus)[::-1]
