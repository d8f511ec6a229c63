"""Trains the same rows with trimtab and with TRL in turn, and compares speed and peak memory.

The job is LoRA of rank 64 on q, k and v, in fp32, four rows a step, with loss on the response. Each
contender runs in a process of its own. Speed counts real tokens, no padding, and leaves out the
first step. Memory is the process's peak resident size, as the kernel reports it.
"""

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
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

BATCH = 4
LORA = {
    "r": 64,
    "lora_alpha": 16,
    "lora_dropout": 0.05,
    "target_modules": ["q_proj", "k_proj", "v_proj"],
}
TRIMTAB = [sys.executable, "-m", "trimtab"]

TRL_DEFAULTS = "TRL, defaults"
# Batches of one row have no padding, and neither has padding_free; the faster counts as TRL's best.
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    TRL_DEFAULTS: {"per_device_train_batch_size": BATCH},
    "TRL, batch 1, accumulation 4, no checkpointing": {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": BATCH,
        "gradient_checkpointing": False,
    },
    "TRL, padding-free, no checkpointing": {
        "per_device_train_batch_size": BATCH,
        "gradient_checkpointing": False,
        "padding_free": True,
        "max_length": None,
    },
}


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    peak_mib: float
    mean_loss: float


def peak_mib_of(command: list[str]) -> float:
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            log.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{log.read()[-2000:]}")
    return usage.ru_maxrss / 1024


class Bench:
    def __init__(self, model: str, dataset: Path, steps: int, folder: Path) -> None:
        """Tokenises once, so that every contender gets the very same ids and labels."""
        self._model = model
        self._folder = folder
        self._rows = folder / "rows.jsonl"
        count = BATCH * (steps + 1)
        command = [*TRIMTAB, "data", "--json", "--model_name_or_path", model]
        data = subprocess.run(
            [*command, "--dataset_name", str(dataset)], capture_output=True, text=True, check=False
        )
        rows = [json.loads(line) for line in data.stdout.splitlines()[:count]]
        if len(rows) < count:
            sys.exit(data.stderr if data.returncode else f"{dataset} has fewer than {count} rows")
        kept = ({"input_ids": row["input_ids"], "labels": row["labels"]} for row in rows)
        self._rows.write_text("".join(json.dumps(row) + "\n" for row in kept))
        self.timed_tokens = sum(len(row["input_ids"]) for row in rows[BATCH:])

    def _result(self, seconds: list[float], peak_mib: float, loss: float) -> Result:
        return Result(self.timed_tokens / sum(seconds[1:]), peak_mib, loss)

    def trimtab(self) -> Result:
        out = Path(tempfile.mkdtemp(dir=self._folder))
        settings = {
            "model_name_or_path": self._model,
            "dataset_name": str(self._rows),
            "output_dir": str(out),
            "use_peft": True,
            **{f"lora_{name.removeprefix('lora_')}": value for name, value in LORA.items()},
            "per_device_train_batch_size": BATCH,
            "num_train_epochs": 1,
            "shuffle": False,
            "logging_steps": 1,
        }
        (out / "job.json").write_text(json.dumps(settings))
        peak = peak_mib_of([*TRIMTAB, "train", "--config", str(out / "job.json")])
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        seconds = [step["tokens"] / step["tokens_per_second"] for step in steps]
        return self._result(seconds, peak, statistics.mean(step["loss"] for step in steps))

    def trl(self, settings: dict[str, Any]) -> Result:
        out = Path(tempfile.mkdtemp(dir=self._folder))
        command = [sys.executable, str(Path(__file__).with_name("trl_run.py"))]
        command += ["--model", self._model, "--rows", str(self._rows), "--output_dir", str(out)]
        peak = peak_mib_of(
            [*command, "--lora", json.dumps(LORA), "--settings", json.dumps(settings)]
        )
        report = json.loads((out / "steps.json").read_text())
        return self._result(report["seconds"], peak, report["loss"])


def print_table(results: dict[str, list[Result]]) -> None:
    speed = {
        name: statistics.median(r.tokens_per_second for r in runs) for name, runs in results.items()
    }
    peak = {name: max(r.peak_mib for r in runs) for name, runs in results.items()}
    print("\n| | tokens/s (range) | peak MiB | mean loss | trimtab's speed | trimtab's memory |")
    print("|---|---|---|---|---|---|")
    for name, runs in results.items():
        rates = [run.tokens_per_second for run in runs]
        print(
            f"| {name} | {speed[name]:.0f} ({min(rates):.0f} to {max(rates):.0f}) "
            f"| {peak[name]:,.0f} | {runs[0].mean_loss:.4f} "
            f"| {speed['trimtab'] / speed[name]:.2f}x | {peak['trimtab'] / peak[name]:.2f}x |"
        )
    print(
        f"\ntrimtab runs at {speed['trimtab'] / speed[TRL_DEFAULTS]:.2f} times TRL's defaults, and "
        f"{speed['trimtab'] / max(speed[name] for name in TRL_SETTINGS):.2f} times its fastest."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", type=Path, required=True, help="Dolly rows, as JSON Lines")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10, help="timed steps in a run")
    parser.add_argument("--runs", type=int, default=3, help="runs of each; the median counts")
    args = parser.parse_args()
    if min(args.steps, args.runs) < 1:
        parser.error("--steps and --runs must be at least 1")

    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"{processor[1] if processor else os.uname().machine}, {len(os.sched_getaffinity(0))} cores"
    )
    print(", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft", "trl")))
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.model, args.dataset, args.steps, Path(folder))
        print(f"{args.model}: {args.steps} timed steps, {bench.timed_tokens:,} tokens", flush=True)
        contenders: dict[str, Callable[[], Result]] = {"trimtab": bench.trimtab}
        contenders |= {
            name: partial(bench.trl, settings) for name, settings in TRL_SETTINGS.items()
        }
        results: dict[str, list[Result]] = {name: [] for name in contenders}
        for run in range(1, args.runs + 1):
            for name, contender in contenders.items():
                results[name].append(contender())
                print(
                    f"run {run}: {name}: {results[name][-1].tokens_per_second:.0f} tokens/s",
                    flush=True,
                )
    print_table(results)


if __name__ == "__main__":
    main()
