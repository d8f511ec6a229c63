"""Trains token ids with TRL's SFTTrainer, and writes each step's time and loss.

trl_run.py JOB_JSON REPORT, where the job has `model`, `rows`, `lora` (the fields of a LoraConfig,
or null), `settings` (those of an SFTConfig), and perhaps an `adapter` to continue.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import SFTConfig, SFTTrainer

from harness import read_lines

COMMON = {
    "optim": "adamw_torch_fused",
    "num_train_epochs": 1,
    "train_sampling_strategy": "sequential",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "bf16": False,
}


class StepTimer(TrainerCallback):
    """Times each step from the end of the one before, so that collating counts too."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.last = 0.0

    def on_train_begin(self, *_args: Any, **_kwargs: Any) -> None:
        self.last = time.perf_counter()

    def on_step_end(self, *_args: Any, **_kwargs: Any) -> None:
        now = time.perf_counter()
        self.seconds.append(now - self.last)
        self.last = now


def train(job: dict[str, Any], report: Path, **placement: Any) -> SFTTrainer:
    """`placement` is the SFTConfig fields that say where the job runs."""
    timer = StepTimer()
    model, loading = job["model"], job["settings"]["model_init_kwargs"]
    if "adapter" in job:
        base = AutoModelForCausalLM.from_pretrained(
            model, **job["settings"].pop("model_init_kwargs")
        )
        model = PeftModel.from_pretrained(base, job["adapter"], is_trainable=True)
    trainer = SFTTrainer(
        model,
        args=SFTConfig(str(report.parent), **placement, **COMMON | job["settings"]),
        train_dataset=Dataset.from_list(read_lines(Path(job["rows"]))),
        peft_config=LoraConfig(task_type="CAUSAL_LM", **job["lora"]) if job["lora"] else None,
        callbacks=[timer],
    )
    quantised = "quantization_config" in loading
    if quantised != getattr(trainer.model, "is_loaded_in_4bit", False):
        sys.exit("the model was not quantised as the job asks")
    trainer.train()
    if trainer.is_world_process_zero():
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        report.write_text(json.dumps({"seconds": timer.seconds, "losses": losses}))
    return trainer


if __name__ == "__main__":
    train(json.loads(sys.argv[1]), Path(sys.argv[2]), use_cpu=True)
