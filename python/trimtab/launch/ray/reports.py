"""Turns rank 0's events into what Ray Train is told."""

from typing import Any, NamedTuple

from trimtab.trackers.listeners import Metrics


class Report(NamedTuple):
    metrics: Metrics
    checkpoint: str | None


class Reports:
    def __init__(self) -> None:
        self._metrics: Metrics = {}

    def of(self, events: list[dict[str, Any]]) -> list[Report]:
        """Ray takes a report every two seconds, which must neither slow the run nor pile up.

        So of events that came together, it gets the newest checkpoint and then the newest metrics.
        A report holds the last logged values, and an evaluation only if that is of its step.
        """
        saved, latest = None, None
        for event in events:
            if event["kind"] in ("start", "finish"):
                continue
            if event["metrics"]["step"] != self._metrics.get("step"):
                kept = (name for name in self._metrics if not name.startswith("eval_"))
                self._metrics = {name: self._metrics[name] for name in kept}
            self._metrics = self._metrics | event["metrics"]
            latest = Report(self._metrics, event["folder"])
            if latest.checkpoint:
                saved, latest = latest, None
        return [report for report in (saved, latest) if report]
