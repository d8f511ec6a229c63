"""Warns of a step that takes far longer than those before it, and says which rank held it up."""

import socket
from collections import deque
from statistics import median
from typing import NamedTuple

from trimtab.host.terminal import warn
from trimtab.launch.team import Team

_FACTOR = 3
_LEAST_EXCESS = 1.0  # seconds
_LEAST_HISTORY = 5
_QUIET_STEPS = 20  # after a warning


class Part(NamedTuple):
    """A rank's part in a step."""

    host: str
    waiting: float  # seconds, for other ranks and for copies


class SlowSteps:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._host = socket.gethostname()
        self._history: deque[tuple[int, float]] = deque(maxlen=50)
        self._quiet_until = 0

    def note(self, step: int, tokens: int, seconds: float, waiting: float) -> None:
        """Every rank calls this after every step. Only rank 0 ever waits, after a slow one."""
        own = Part(self._host, waiting)
        if not self._team.leads:
            self._team.post(step, own)
            return
        usual = self._usual(tokens)
        self._history.append((tokens, seconds))
        if usual is None or step <= self._quiet_until:
            return
        if seconds > max(_FACTOR * usual, usual + _LEAST_EXCESS):
            self._quiet_until = step + _QUIET_STEPS
            parts = {0: own} | {rank: Part(*part) for rank, part in self._team.posted(step).items()}
            cause = _cause(parts, self._team.info.ranks, seconds - usual)
            warn("warning", f"step {step} took {seconds:.1f} s, not about {usual:.2f} s: {cause}")

    def _usual(self, tokens: int) -> float | None:
        """A step with more tokens than most may take longer."""
        if len(self._history) < _LEAST_HISTORY:
            return None
        per_token = median(seconds / count for count, seconds in self._history)
        return max(median(seconds for _, seconds in self._history), per_token * tokens)


def _cause(parts: dict[int, Part], ranks: int, excess: float) -> str:
    """Ranks end a step together, so the slow one is the one that did not have to wait."""
    if silent := [rank for rank in range(ranks) if rank not in parts]:
        return f"rank {silent[0]} has yet to end it"
    rank, least = min(parts.items(), key=lambda item: item[1].waiting)
    longest = max(part.waiting for part in parts.values())
    if longest - least.waiting > excess / 2:
        return f"rank {rank} on {least.host} was slow, and others waited up to {longest:.1f} s"
    if least.waiting > excess / 2:
        return "no rank was slower than the others, but all waited; look at the network and disks"
    who = "all ranks were slow alike" if ranks > 1 else f"rank 0 on {least.host} was slow"
    return f"{who}; look for other programs, swapping or throttling"
