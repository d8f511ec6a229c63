"""The ranks of a job, as one of them sees them."""

from collections.abc import Callable
from typing import TypeVar

from trimtab.engine import engine
from trimtab.settings.launcher import Seat

T = TypeVar("T")


class Team:
    """By itself, a team of one. All ranks of a larger one make the same calls in the same order."""

    seat = Seat(rank=0, ranks=1, local_rank=0, local_ranks=1)
    communicator: engine.Communicator | None = None

    @property
    def leads(self) -> bool:
        """Whether this rank speaks for all, and keeps the output folder."""
        return self.seat.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, which has to be JSON. It waits for all of them."""
        return [value]

    def on_node(self, value: T) -> list[T]:
        """As `gather`, of this node's ranks."""
        first = self.seat.rank - self.seat.local_rank
        return self.gather(value)[first : first + self.seat.local_ranks]

    def at_failure(self, action: Callable[[], None]) -> None:
        """Runs `action` if another rank's failure ends this process where it stands."""
