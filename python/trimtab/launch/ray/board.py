"""The actor that runs Ray Train, and through which the driver and the workers hear of each other.

It owns Ray Train's controller, so that killing it ends the whole job.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from trimtab.errors import Failure


class Attempt(NamedTuple):
    number: int  # from 1
    has_loaded: bool  # whether an earlier one came as far as training


class Orders(NamedTuple):
    signal: int | None  # for the ranks
    failure: Failure | None  # the first, of any node
    over: bool  # all nodes have ended


class News(NamedTuple):
    out: str
    err: str
    silence: float  # seconds since a worker was last heard
    attempts: int
    failure: Failure | None


class Board:
    """Of its two threads, one stays in `run`. The other calls therefore come one at a time."""

    def __init__(self, nodes: int) -> None:
        self._nodes = nodes
        self._attempts = 0
        self._has_loaded = False
        self._ended: set[int] = set()
        self._failure: Failure | None = None
        self._signal: int | None = None
        self._heard = time.monotonic()
        self._out = self._err = ""

    def run(self, fit: Callable[..., Any], *arguments: Any) -> Any:
        return fit(*arguments)

    def begin(self) -> Attempt:
        if self._attempts:
            cause = self._failure.message if self._failure else "Ray lost a worker"
            self._err += f"note: {cause}; starting again, from the newest checkpoint\n"
        self._attempts += 1
        self._ended, self._failure = set(), None
        self._heard = time.monotonic()
        return Attempt(self._attempts, self._has_loaded)

    def loaded(self) -> None:
        self._has_loaded = True

    def ended(self, attempt: int, node: int, failure: Failure | None) -> None:
        if attempt == self._attempts:
            self._ended.add(node)
            self._failure = self._failure or failure

    def check_in(self, out: str, err: str) -> Orders:
        """A worker hands over what its ranks have printed."""
        self._out += out
        self._err += err
        self._heard = time.monotonic()
        return Orders(self._signal, self._failure, len(self._ended) == self._nodes)

    def news(self, signal: int | None) -> News:
        """The driver collects that, and passes on a request to stop."""
        self._signal = signal
        out, err, self._out, self._err = self._out, self._err, "", ""
        return News(out, err, time.monotonic() - self._heard, self._attempts, self._failure)
