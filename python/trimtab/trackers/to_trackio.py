"""report_to trackio. Its own variables, such as TRACKIO_DIR, apply."""

from pathlib import Path
from typing import Any

from trimtab.trackers.tracker import Tracker, readable


class Client(Tracker):
    def __init__(self) -> None:
        self._run: Any = None
        self._name: str | None = None
        self._is_own = False  # whether this has started the run, and so is to finish it

    def on_start(self, step: int) -> None:
        self._open()

    def _open(self) -> None:
        """A run that the script has started is taken over, and one of the same name goes on."""
        import trackio

        self._run = trackio.context_vars.current_run.get()
        if self._run is None:
            self._run, self._is_own = (
                trackio.init(
                    project=self.settings["project"],
                    name=self.run_name or self._name,
                    space_id=self.settings["trackio_space_id"],
                    private=self.settings["hub_private_repo"],
                    resume="allow",
                    config=readable(self.settings),
                ),
                True,
            )
            self._name = self._run.name
        else:
            self._run.config.update(readable(self.settings))

    def write(self, step: int, scalars: dict[str, float]) -> None:
        if is_between_runs := self._run is None:
            self._open()
        self._run.log(scalars | {"train/global_step": step}, step=step)
        if is_between_runs:
            self.close(failed=False)

    def on_finish(self, step: int, model: Path) -> None:
        self.close(failed=False)

    def close(self, failed: bool) -> None:
        if self._is_own:
            import trackio

            trackio.finish()
        self._run, self._is_own = None, False
