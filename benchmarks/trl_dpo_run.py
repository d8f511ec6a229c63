"""Trains pairs with TRL's DPOTrainer. The arguments and the report are those of trl_run.py."""

import json
import sys
import time
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer

from harness import read_lines
from trl_run import COMMON, StepTimer


class TimedTrainer(DPOTrainer):
    reference_seconds = 0.0

    def _precompute_ref_logps(self, dataset: Dataset, name: str, batch_size: int) -> Dataset:
        started = time.perf_counter()
        found = super()._precompute_ref_logps(dataset, name, batch_size)
        self.reference_seconds += time.perf_counter() - started
        return found


if __name__ == "__main__":
    job, report, timer = json.loads(sys.argv[1]), Path(sys.argv[2]), StepTimer()
    trainer = TimedTrainer(
        job["model"],
        args=DPOConfig(str(report.parent), use_cpu=True, **COMMON | job["settings"]),
        train_dataset=Dataset.from_list(read_lines(Path(job["rows"]))),
        peft_config=LoraConfig(task_type="CAUSAL_LM", **job["lora"]) if job["lora"] else None,
        callbacks=[timer],
    )
    trainer.train()
    share = trainer.reference_seconds / len(timer.seconds)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    report.write_text(json.dumps({"seconds": [s + share for s in timer.seconds], "losses": losses}))
