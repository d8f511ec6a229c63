"""The parts of plan.json and memory.json that a page shows; docs/outputs.md has their meaning."""

from dataclasses import dataclass, field
from typing import Any

from trimtab.report.shapes import ShapeError
from trimtab.report.terms import PURPOSES, Budget, Remedy

PHASES = ("load", "train", "eval", "save")


@dataclass(frozen=True)
class PlannedRank:
    device_bytes: int
    host_bytes: int
    disk_bytes: int
    runtime_bytes: int
    phases: dict[str, int]
    purposes: dict[str, dict[str, int]]
    sent_bytes: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for phase in PHASES:
            if phase not in self.phases:
                raise ShapeError(f"phases.{phase} is missing")


@dataclass(frozen=True)
class Job:
    family: str
    layers: int
    parameters: int
    trainable_parameters: int
    method: str
    rows_per_step: int
    longest_row: int


@dataclass(frozen=True)
class Node:
    host_bytes: int
    disk_bytes: int


@dataclass(frozen=True)
class Stretch:
    segment: str
    name: str
    ops: int
    first_ops: list[int]
    bytes: dict[str, list[int]]

    def __post_init__(self) -> None:
        edges = [*self.first_ops, self.ops]
        if not self.first_ops or edges != sorted(set(edges)):
            raise ShapeError("first_ops should rise, and stay below ops")
        for name in PURPOSES:
            if len(self.bytes.get(name, [])) != len(self.first_ops):
                raise ShapeError(f"bytes.{name} should be as long as first_ops")


@dataclass(frozen=True)
class Estimate:
    step_seconds: float
    tokens_per_second: float
    hardware: str
    seconds: dict[str, float]


@dataclass(frozen=True)
class Candidate:
    settings: dict[str, Any]
    step_seconds: float
    device_bytes: int
    node_bytes: int
    fits: bool
    chosen: bool


@dataclass(frozen=True)
class PlanRecord:
    fits: bool
    settings: dict[str, Any]
    ranks: list[PlannedRank]
    job: Job | None = None
    node: Node | None = None
    budgets: list[Budget] = field(default_factory=list)
    timeline: list[Stretch] = field(default_factory=list)
    estimate: Estimate | None = None
    chosen: list[str] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)
    remedies: list[Remedy] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.ranks:
            raise ShapeError("ranks is empty")

    def promised(self, rank: int = 0) -> dict[str, int]:
        """The parts of the peak that is promised: a GPU's, or on a CPU the whole process's."""
        planned = self.ranks[rank]
        return {
            "runtime": planned.runtime_bytes,
            "device arena": planned.device_bytes,
            "host arena": planned.host_bytes if self.settings.get("device") == "cpu" else 0,
        }

    def peak(self, rank: int = 0) -> int:
        return sum(self.promised(rank).values())


@dataclass(frozen=True)
class Measured:
    planned_bytes: int
    measured_bytes: int


@dataclass(frozen=True)
class MeasuredRank(Measured):
    rank: int
    phases: dict[str, Measured]


@dataclass(frozen=True)
class MemoryRecord:
    ranks: list[MeasuredRank]
