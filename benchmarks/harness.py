"""What the benchmarks share: the rows, the measured processes, the turns and the table's cells."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

BATCH = 4  # rows a rank a step
LORA = {
    "r": 64,
    "lora_alpha": 16,
    "lora_dropout": 0.05,
    "target_modules": ["q_proj", "k_proj", "v_proj"],
}
# The two ways for SFTTrainer to train BATCH rows with no padding and no recomputation.
ACCUMULATED = {
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": BATCH,
    "gradient_checkpointing": False,
}
PADDING_FREE = {
    "per_device_train_batch_size": BATCH,
    "gradient_checkpointing": False,
    "padding_free": True,
    "max_length": None,
}


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    peak_mib: float
    mean_loss: float


@dataclass(frozen=True)
class Summary:
    """The runs of one contender."""

    runs: list[Result]

    @property
    def speed(self) -> float:
        return statistics.median(run.tokens_per_second for run in self.runs)

    @property
    def peak_mib(self) -> float:
        return max(run.peak_mib for run in self.runs)

    def cells(self) -> str:
        rates = [run.tokens_per_second for run in self.runs]
        return (
            f"{self.speed:.0f} ({min(rates):.0f} to {max(rates):.0f}) "
            f"| {self.peak_mib:,.0f} | {self.runs[0].mean_loss:.4f}"
        )


def peak_mib_of(command: list[str]) -> float:
    """The highest peak of the process and of any descendant that was waited for; not their sum."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            log.seek(0)
            # torchrun's own report of a failure fills 3,000 characters after the rank's.
            sys.exit(f"{' '.join(command)} failed:\n{log.read()[-8000:]}")
    return usage.ru_maxrss / 1024


class Bench:
    def __init__(self, model: str, dataset: Path, steps: int, folder: Path, ranks: int = 1) -> None:
        """Tokenises once, so that every contender gets the very same ids and labels."""
        self._model = model
        self._folder = folder
        self._rows = folder / "rows.jsonl"
        self._launcher = [sys.executable]
        if ranks > 1:
            self._launcher += ["-m", "torch.distributed.run", "--standalone"]
            self._launcher += ["--nproc_per_node", str(ranks)]
        count = BATCH * ranks * (steps + 1)
        command = [sys.executable, "-m", "trimtab", "data", "--json", "--model_name_or_path", model]
        data = subprocess.run(
            [*command, "--dataset_name", str(dataset)], capture_output=True, text=True, check=False
        )
        rows = [json.loads(line) for line in data.stdout.splitlines()[:count]]
        if len(rows) < count:
            sys.exit(data.stderr if data.returncode else f"{dataset} has fewer than {count} rows")
        kept = ({"input_ids": row["input_ids"], "labels": row["labels"]} for row in rows)
        self._rows.write_text("".join(json.dumps(row) + "\n" for row in kept))
        self._timed_tokens = sum(len(row["input_ids"]) for row in rows[BATCH * ranks :])
        print(f"{model}: {steps} timed steps, {self._timed_tokens:,} tokens", flush=True)

    def _result(self, seconds: list[float], peak_mib: float, loss: float) -> Result:
        return Result(self._timed_tokens / sum(seconds[1:]), peak_mib, loss)

    def trimtab(self, lora: bool = True, **extra: Any) -> Result:
        out = Path(tempfile.mkdtemp(dir=self._folder))
        settings = {
            "model_name_or_path": self._model,
            "dataset_name": str(self._rows),
            "output_dir": str(out),
            "per_device_train_batch_size": BATCH,
            "num_train_epochs": 1,
            "shuffle": False,
            "logging_steps": 1,
            **extra,
        }
        if lora:
            settings["use_peft"] = True
            settings |= {f"lora_{key.removeprefix('lora_')}": value for key, value in LORA.items()}
        job = out / "job.json"
        job.write_text(json.dumps(settings))
        peak = peak_mib_of([*self._launcher, "-m", "trimtab", "train", "--config", str(job)])
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        seconds = [step["tokens"] / step["tokens_per_second"] for step in steps]
        return self._result(seconds, peak, statistics.mean(step["loss"] for step in steps))

    def peer(self, script: str, settings: dict[str, Any], lora: bool = True) -> Result:
        """Runs a script of this folder that takes trl_run.py's arguments."""
        out = Path(tempfile.mkdtemp(dir=self._folder))
        command = [*self._launcher, str(Path(__file__).with_name(script))]
        command += ["--model", self._model, "--rows", str(self._rows), "--output_dir", str(out)]
        command += ["--lora", json.dumps(LORA if lora else None)]
        peak = peak_mib_of([*command, "--settings", json.dumps(settings)])
        report = json.loads((out / "steps.json").read_text())
        return self._result(report["seconds"], peak, report["loss"])


def parse_arguments(parser: argparse.ArgumentParser, steps: int) -> argparse.Namespace:
    parser.add_argument("--dataset", type=Path, required=True, help="Dolly rows, as JSON Lines")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=steps, help="timed steps in a run")
    parser.add_argument("--runs", type=int, default=3, help="runs of each; the median counts")
    args = parser.parse_args()
    if min(args.steps, args.runs) < 1:
        parser.error("--steps and --runs must be at least 1")
    return args


def print_machine(*packages: str) -> None:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"{processor[1] if processor else os.uname().machine}, {len(os.sched_getaffinity(0))} cores"
    )
    print(", ".join(f"{name} {version(name)}" for name in packages))


def take_turns(contenders: dict[str, Callable[[], Result]], runs: int) -> dict[str, Summary]:
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    for run in range(1, runs + 1):
        for name, contender in contenders.items():
            result = contender()
            results[name].append(result)
            print(f"run {run}: {name}: {result.tokens_per_second:.0f} tokens/s", flush=True)
    return {name: Summary(each) for name, each in results.items()}
