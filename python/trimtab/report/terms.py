"""What a plan and the report of one both speak of. It needs no engine."""

from dataclasses import dataclass

PURPOSES = ("weights", "gradients", "optimizer", "activations", "logits", "scratch")


@dataclass(frozen=True)
class Budget:
    name: str
    limit: int
    needed: int


@dataclass(frozen=True)
class Remedy:
    flags: str
    changes_result: bool
