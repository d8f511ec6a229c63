"""A listener in another process: each event is a line of JSON, which a line answers."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trimtab.errors import Failure, TrimtabError
from trimtab.trackers.listeners import Listener, Metrics

_WITH_FOLDER = ("on_save", "on_finish")


class Line:
    """One end of two pipes."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self.incoming = incoming
        self._outgoing = outgoing
        self._received = b""

    def send(self, message: Any) -> None:
        data = (json.dumps(message) + "\n").encode()
        while data:
            data = data[os.write(self._outgoing, data) :]

    def receive(self) -> Any:
        """Reads once, and gives None unless that ends a message. Only one is ever under way."""
        if not (data := os.read(self.incoming, 2**16)):
            raise EOFError
        self._received += data
        if not data.endswith(b"\n"):
            return None
        message, self._received = self._received, b""
        return json.loads(message)


class Relay(Listener):
    """The run's end. `peer` is what messages call the other."""

    def __init__(self, line: Line, peer: str, steers: bool = False) -> None:
        self.steers = steers
        self._line = line
        self._peer = peer
        self._requests: list[str] = []

    def on_outline(self, settings: dict[str, Any], steps: int, steps_per_epoch: int) -> None:
        self._call("on_outline", settings, steps, steps_per_epoch)

    def on_start(self, step: int) -> None:
        self._call("on_start", step)

    def before_step(self, step: int) -> None:
        self._call("before_step", step)

    def on_step(self, metrics: Metrics) -> None:
        self._call("on_step", metrics)

    def after_epoch(self) -> None:
        self._call("after_epoch")

    def on_log(self, metrics: Metrics) -> None:
        self._call("on_log", metrics)

    def on_evaluate(self, metrics: Metrics) -> None:
        self._call("on_evaluate", metrics)

    def on_save(self, step: int, checkpoint: Path) -> None:
        self._call("on_save", step, str(checkpoint))

    def on_finish(self, step: int, model: Path) -> None:
        self._call("on_finish", step, str(model))

    def requests(self) -> list[str]:
        requests, self._requests = self._requests, []
        return requests

    def _call(self, event: str, *arguments: Any) -> None:
        reply = None
        try:
            self._line.send([event, *arguments])
            while reply is None:
                reply = self._line.receive()
        except (EOFError, BrokenPipeError):
            raise TrimtabError(f"{self._peer} has ended") from None
        if "error" in reply:
            raise TrimtabError(f"{self._peer} failed: {reply['error']}")
        self._requests += reply["requests"]


def answer(line: Line, listeners: Sequence[Listener]) -> Exception | None:
    """The listeners' end: takes what has come. Returns any error, which the run is told."""
    if (message := line.receive()) is None:
        return None
    event, *arguments = message
    if event in _WITH_FOLDER:
        arguments[1] = Path(arguments[1])
    try:
        for listener in listeners:
            getattr(listener, event)(*arguments)
        requests = [request for listener in listeners for request in listener.requests()]
    except Exception as error:
        line.send({"error": Failure.of(error).message})
        return error
    line.send({"requests": requests})
    return None
