"""The ranks of a job, as one of them sees them."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

from trimtab.engine import engine
from trimtab.errors import Failure, TrimtabError
from trimtab.host import gpu
from trimtab.launch import nccl
from trimtab.launch.spawn import report
from trimtab.settings.launcher import RankInfo

T = TypeVar("T")


class Team:
    """By itself, a team of one. All ranks of a larger one make the same calls in the same order."""

    def __init__(self) -> None:
        self.info = RankInfo(rank=0, ranks=1, local_rank=0, local_ranks=1)
        self.communicator: engine.Communicator | None = None
        # They run if this process has to end where it stands, and cannot unwind.
        self.last_actions: list[Callable[[], None]] = []

    @property
    def leads(self) -> bool:
        """Whether this rank speaks for all, and keeps the output folder."""
        return self.info.rank == 0

    def connect(self, device: str) -> None:
        """Takes the rank's GPU, if it is to have one."""
        if device == "cuda":
            uuids = self.on_node(gpu.take(self.info.local_rank).uuid)
            with self.unanimous():
                nccl.require_peers(uuids)

    def subgroup(
        self, size: int, stride: int = 1, apart: bool = False
    ) -> engine.Communicator | None:
        """Of the `size` ranks, `stride` apart, that this one is among; None if it is alone.

        One that is `apart` has connections of its own, so it can work beside the other.
        """
        return None

    def gather(self, value: T) -> list[T]:
        """Every rank's value, which has to be JSON. It waits for all of them."""
        return [value]

    def on_node(self, value: T) -> list[T]:
        """As `gather`, of this node's ranks."""
        first = self.info.rank - self.info.local_rank
        return self.gather(value)[first : first + self.info.local_ranks]

    def from_leader(self, compute: Callable[[], T]) -> T:
        """What rank 0 alone computes."""
        values: list[T] = self.gather(compute() if self.leads else None)  # type: ignore[arg-type]
        return values[0]

    def post(self, step: int, value: Any) -> None:
        """Leaves a step's value, which has to be JSON, in place of the last. It does not wait."""

    def posted(self, step: int) -> dict[int, Any]:
        """The values of that step from the other ranks, as far as they come within a moment."""
        return {}

    @contextlib.contextmanager
    def unanimous(self) -> Iterator[None]:
        """For errors that all ranks run into alike: they are not told as one rank's."""
        try:
            yield
        except TrimtabError as error:
            error.of_all_ranks = True
            raise

    def for_engine(self) -> engine.Team:
        info = self.info
        team = engine.Team(info.rank, info.ranks, info.local_rank, info.local_ranks)
        team.gather, team.subgroup = self.gather, self.subgroup
        return team

    def suspect_loss(self) -> None:
        """Checks now whether another rank has died, and if so ends the job."""

    def abort(self, error: BaseException) -> NoReturn:
        """Ends the job at once, from any thread."""
        try:
            for action in self.last_actions:
                action()
            report(Failure.of(error))
        finally:
            os._exit(1)
