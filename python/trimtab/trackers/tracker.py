"""What the clients of report_to have in common."""

from abc import ABC, abstractmethod
from typing import Any

from trimtab.safe_text import plain
from trimtab.trackers.listeners import Listener, Metrics


def readable(value: Any) -> Any:
    """Settings, for a client's pages."""
    if isinstance(value, dict):
        return {plain(key): readable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [readable(item) for item in value]
    return plain(value) if isinstance(value, str) else value


class Tracker(Listener, ABC):
    """Metrics get Transformers' names, such as train/loss and eval/loss."""

    settings: dict[str, Any]

    def on_outline(self, settings: dict[str, Any], steps: int, steps_per_epoch: int) -> None:
        self.settings = settings

    @property
    def run_name(self) -> str | None:
        """Clients print it, and put it in their pages."""
        name = self.settings["run_name"]
        return plain(name) if name else None

    def tag(self, name: str) -> str:
        return f"eval/{name[5:]}" if name.startswith("eval_") else f"train/{name}"

    def on_log(self, metrics: Metrics) -> None:
        parts = {f"seconds/{name}": value for name, value in metrics.get("seconds", {}).items()}
        scalars = {
            self.tag(name): value
            for name, value in (metrics | parts).items()
            if name != "step" and isinstance(value, int | float)
        }
        self.write(metrics["step"], scalars)

    def on_evaluate(self, metrics: Metrics) -> None:
        self.on_log(metrics)

    @abstractmethod
    def write(self, step: int, scalars: dict[str, float]) -> None: ...

    @abstractmethod
    def close(self, failed: bool) -> None: ...
