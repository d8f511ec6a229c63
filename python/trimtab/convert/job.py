"""A converted job: its settings, and notes on all that they do not carry over."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple


class Kind(Enum):
    """Each value is the heading of its notes."""

    LOST = "No counterpart, so the result may differ"
    INEXACT = "Converted, with a difference"
    ENVIRONMENT = "Set these in the environment"
    HARMLESS = "No counterpart, but they change only speed, memory, rounding or logs"
    IDLE = "Empty, off or unused in the source"


class Note(NamedTuple):
    kind: Kind
    key: str
    value: Any
    remark: str


@dataclass
class Job:
    tool: str
    settings: dict[str, Any] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)

    @property
    def objective(self) -> str:
        return str(self.settings.get("objective", "sft"))

    def set(self, **settings: Any) -> None:
        """None leaves a setting as it is."""
        self.settings |= {name: value for name, value in settings.items() if value is not None}

    def unset(self, *names: str) -> None:
        for name in names:
            self.settings.pop(name, None)

    def default(self, **settings: Any) -> None:
        self.set(**{name: value for name, value in settings.items() if name not in self.settings})

    def keys(self, kind: Kind) -> list[str]:
        return list(dict.fromkeys(note.key for note in self.notes if note.kind is kind))
