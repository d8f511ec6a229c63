"""Reaching another host, and the interface that leads there."""

import ipaddress
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

import psutil

T = TypeVar("T")

_ATTEMPT = 5  # seconds; within a longer attempt, the pauses between packets grow to a minute
_LONG_WAIT = 30


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def reach(
    address: Address, timeout: float, greet: Callable[[str], T], on_long_wait: Callable[[str], None]
) -> T:
    """Waits until `address` accepts a connection, and `greet`, given its IP address, succeeds.

    After `timeout` it raises TimeoutError with the reason. The attempts run on a thread, since
    neither a name server nor a host that accepts and then says nothing heeds a timeout.
    """
    deadline = time.monotonic() + timeout
    result: Future[T] = Future()
    reason = "no answer"

    def attempt() -> None:
        nonlocal reason
        while time.monotonic() < deadline:
            try:
                with socket.create_connection(address, _ATTEMPT) as connection:
                    peer = connection.getpeername()[0]
                reason = "no answer"
                result.set_result(greet(peer))
                return
            except (socket.gaierror, UnicodeError):
                reason = "the name does not resolve"
            except OSError as error:
                reason = (error.strerror or "no answer").lower()
            except RuntimeError:
                reason = "something else answers there"
            time.sleep(0.2)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(min(timeout, _LONG_WAIT))
    if timeout > _LONG_WAIT and not result.done():
        on_long_wait(reason)
        thread.join(min(deadline - time.monotonic(), threading.TIMEOUT_MAX))
    if not result.done():
        raise TimeoutError(reason)
    return result.result()


def source_for(peer: str) -> str:
    """The IP address from which this host sends to another. No packet is sent."""
    family, kind, _, _, target = socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def interface_of(ip: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == ip.partition("%")[0] for entry in entries):
            return name
    return None
