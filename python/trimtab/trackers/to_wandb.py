"""report_to wandb. Its own variables, such as WANDB_PROJECT and WANDB_MODE, apply."""

import os
from pathlib import Path
from typing import Any

from trimtab.errors import TrimtabError
from trimtab.trackers.tracker import Tracker, readable

_STEP = "train/global_step"


class Client(Tracker):
    def __init__(self) -> None:
        self._run: Any = None

    def on_start(self, step: int) -> None:
        self._open()

    def _open(self) -> None:
        """A run that the script has started is taken over."""
        import wandb

        if self._run is not None and self._run is wandb.run:
            return
        folder = Path(os.environ.get("WANDB_DIR") or self.settings["output_dir"])
        folder.mkdir(parents=True, exist_ok=True)
        try:
            self._run = wandb.run or wandb.init(
                project=os.environ.get("WANDB_PROJECT", "huggingface"),  # as Transformers does
                name=self.run_name,
                dir=folder,
            )
        except wandb.Error as error:
            raise TrimtabError(
                f"wandb did not start ({str(error).strip().rstrip('.')}); run `wandb login`, or "
                "set WANDB_MODE=offline"
            ) from None
        self._run.config.update(readable(self.settings), allow_val_change=True)
        self._run.define_metric(_STEP)
        self._run.define_metric("*", step_metric=_STEP, step_sync=True)

    def write(self, step: int, scalars: dict[str, float]) -> None:
        self._open()
        self._run.log(scalars | {_STEP: step})

    def close(self, failed: bool) -> None:
        if self._run is not None:
            self._run.finish(exit_code=int(failed))
