"""Train the benchmark's job with TRL's SFTTrainer and write the time of each step as JSON."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer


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


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--rows", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--lora", type=json.loads, required=True, help="LoraConfig fields, or null")
    parser.add_argument("--settings", type=json.loads, required=True, help="SFTConfig fields")
    return parser.parse_args()


def train(args: argparse.Namespace, **placement: Any) -> SFTTrainer:
    """`placement` is the SFTConfig fields that say where the job runs."""
    rows = [json.loads(line) for line in args.rows.read_text().splitlines()]
    timer = StepTimer()
    trainer = SFTTrainer(
        args.model,
        args=SFTConfig(
            output_dir=str(args.output_dir),
            bf16=False,
            model_init_kwargs={"dtype": "float32"},
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            save_strategy="no",
            disable_tqdm=True,
            **placement,
            **args.settings,
        ),
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(task_type="CAUSAL_LM", **args.lora) if args.lora else None,
        callbacks=[timer],
    )
    loss = trainer.train().training_loss
    if trainer.is_world_process_zero():
        args.output_dir.mkdir(parents=True, exist_ok=True)
        (args.output_dir / "steps.json").write_text(
            json.dumps({"seconds": timer.seconds, "loss": loss})
        )
    return trainer


if __name__ == "__main__":
    train(parse_arguments(), use_cpu=True)
