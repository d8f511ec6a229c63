"""Reaching another host, the interface that leads there, and the address to listen on."""

import contextlib
import ipaddress
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

import psutil

from trimtab.errors import InputError, TrimtabError

T = TypeVar("T")

_ATTEMPT = 5  # seconds; within a longer attempt, the pauses between packets grow to a minute
_LONG_WAIT = 30


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def reach(
    address: Address,
    timeout: float,
    greet: Callable[[str], T],
    on_long_wait: Callable[[str], None],
    locate: Callable[[Address], Address] = lambda address: address,
) -> T:
    """Waits until `address` accepts a connection, and `greet`, given its IP address, succeeds.
    Each attempt goes where `locate` says that the address is.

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
                with socket.create_connection(locate(address), _ATTEMPT) as connection:
                    peer = connection.getpeername()[0]
                reason = "no answer"
                result.set_result(greet(peer))
                return
            except (socket.gaierror, UnicodeError):
                reason = "the name does not resolve"
            except OSError as error:
                reason = (error.strerror or "no answer").lower()
            except TrimtabError as error:
                result.set_exception(error)
                return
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


def resolved(host: str) -> list[str]:
    """Its addresses: first this host's own, of those first any that others can reach, and IPv4."""
    found = [str(entry[4][0]) for entry in socket.getaddrinfo(host, 1, type=socket.SOCK_STREAM)]
    return sorted(found, key=lambda ip: (not is_own(ip), is_loopback(ip), ":" in ip))


def is_own(ip: str) -> bool:
    return is_loopback(ip) or interface_of(ip) is not None


def hides_its_address(host: str) -> bool:
    """Whether it is this host's name, and resolves to the loopback interface only here.

    Debian and its kin point a host's own name to 127.0.1.1.
    """
    with contextlib.suppress(OSError):
        socket.getaddrinfo(host, 1, flags=socket.AI_NUMERICHOST)
        return False
    return "localhost" not in host.lower() and all(map(is_loopback, resolved(host)))


def outward_address(host: str, peer: str | None) -> str:
    """What this `host`'s name means to the others: the address facing `peer`, or its only one."""
    with contextlib.suppress(OSError, UnicodeError):
        if peer and not is_own(ip := resolved(peer)[0]):
            return source_for(ip)
    running = {name for name, state in psutil.net_if_stats().items() if state.isup}
    entries = [
        each for name, own in psutil.net_if_addrs().items() if name in running for each in own
    ]
    for family in (socket.AF_INET, socket.AF_INET6):
        own = [ipaddress.ip_address(each.address) for each in entries if each.family == family]
        outward = sorted({str(ip) for ip in own if not (ip.is_loopback or ip.is_link_local)})
        if len(outward) > 1:
            raise InputError(
                f"MASTER_ADDR is {host}, which on that host itself resolves to the loopback "
                "interface; set it to the address by which the other nodes reach it, one of "
                f"{', '.join(outward)}"
            )
        if outward:
            return outward[0]
    return resolved(host)[0]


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
