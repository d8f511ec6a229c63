"""report_to mlflow. Its own variables, such as MLFLOW_TRACKING_URI, apply."""

import json
import os
import time
from pathlib import Path
from typing import Any

from trimtab.errors import TrimtabError, reason_of
from trimtab.trackers.tracker import Tracker, readable


class Client(Tracker):
    def __init__(self) -> None:
        self._run: str | None = None
        self._is_own = False  # whether this has started the active run, and so is to end it

    def tag(self, name: str) -> str:
        """Transformers gives MLflow the names as they are."""
        return name

    def on_start(self, step: int) -> None:
        self._open()

    def _open(self) -> None:
        """A run that the script has started is taken over."""
        import mlflow
        from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH

        try:
            if (run := mlflow.active_run()) is None:
                if name := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
                    mlflow.set_experiment(name)
                tags = json.loads(os.environ.get("MLFLOW_TAGS") or "{}")
                run, self._is_own = mlflow.start_run(run_name=self.run_name, tags=tags), True
            self._run = run.info.run_id
            held = mlflow.get_run(self._run).data.params  # which cannot be changed
            new: dict[str, Any] = {
                k: v for k, v in readable(self.settings).items() if k not in held
            }
            mlflow.log_params({k: str(v)[:MAX_PARAM_VAL_LENGTH] for k, v in new.items()})
        except (mlflow.MlflowException, ValueError) as error:
            raise TrimtabError(
                f"mlflow did not start ({reason_of(error)}); check MLFLOW_TRACKING_URI and its "
                "other variables"
            ) from None

    def write(self, step: int, scalars: dict[str, float]) -> None:
        """An evaluation after training goes to the run that has ended."""
        from mlflow import MlflowClient
        from mlflow.entities import Metric

        if self._run is None:
            self._open()
        now = int(time.time() * 1000)
        metrics = [Metric(name, value, now, step) for name, value in scalars.items()]
        MlflowClient().log_batch(self._run, metrics)

    def on_finish(self, step: int, model: Path) -> None:
        self.close(failed=False)

    def close(self, failed: bool) -> None:
        if self._is_own:
            import mlflow

            mlflow.end_run("FAILED" if failed else "FINISHED")
            self._is_own = False
