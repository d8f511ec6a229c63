"""report_to tensorboard."""

import os
import time
from pathlib import Path
from typing import Any

from trimtab.trackers.tracker import Tracker


class Client(Tracker):
    def __init__(self) -> None:
        self._writer: Any = None

    def on_start(self, step: int) -> None:
        """TensorBoard drops what an earlier attempt wrote from this event's step on."""
        from tensorboard.compat.proto.event_pb2 import SessionLog

        self._add(step + 1 if step else 0, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, scalars: dict[str, float]) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._add(step, summary=Summary(value=values))

    def close(self, failed: bool) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _add(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = self._writer or EventFileWriter(str(self._folder()))
        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()

    def _folder(self) -> Path:
        if named := self.settings["logging_dir"] or os.environ.get("TENSORBOARD_LOGGING_DIR"):
            return Path(named).expanduser()
        name = (self.run_name or "").replace("/", "_")
        return Path(self.settings["output_dir"], "runs", name)
