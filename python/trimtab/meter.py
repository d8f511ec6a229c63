"""What the promise is about: this process's resident memory, or its part of its GPU's."""

import functools

from trimtab.engine import engine
from trimtab.host import gpu


@functools.cache
def _card_total() -> int:
    """Asked once, so that a run's peaks can still be reported after its GPU has failed."""
    return engine.card_usage().total


def card_capacity() -> int:
    """What the GPU had free before this process used it."""
    return min(gpu.taken().free_bytes or 2**62, _card_total())


def _own(device: str, reading: int) -> int:
    """The driver counts all processes, so what others held at the start is taken off."""
    others = 0 if device == "cpu" else _card_total() - card_capacity()
    return max(0, reading - others)


def now(device: str) -> int:
    return _own(device, engine.resident_bytes() if device == "cpu" else engine.card_usage().used)


def peak_in(device: str, session: engine.Session, phase: engine.Phase) -> int:
    return _own(device, session.measured_bytes(phase))


def peak(device: str, session: engine.Session) -> int:
    if device == "cpu":
        return engine.peak_resident_bytes()
    return max(peak_in(device, session, phase) for phase in engine.Phase)
