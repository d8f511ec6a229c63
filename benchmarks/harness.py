"""What the benchmarks share: measured processes, and the way that figures are shown.

Nothing here may import torch: the kernel counts a parent's peak memory into its child's.
"""

import argparse
import json
import os
import random
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

Row = dict[str, list[int]]  # input_ids and labels


class RunError(Exception):
    """A measured process failed."""


@dataclass(frozen=True)
class Run:
    """A training run. The lists have an entry for each step."""

    seconds: list[float]
    losses: list[float]
    peak_mib: float


@dataclass(frozen=True)
class TrimtabRun(Run):
    own_peak_mib: float  # by trimtab's count, which on a GPU is of the GPU's memory
    estimated_seconds: float  # of a step
    last_step_ended: float  # seconds after the command started
    loading_seconds: float  # from the plan to the first step


def script(name: str, *arguments: object) -> list[str]:
    return [str(Path(__file__).with_name(name)), *map(str, arguments)]


@dataclass(frozen=True)
class Python:
    """Runs this interpreter in a process of its own."""

    timeout: int
    variables: Mapping[str, str] | None = None

    def run(self, arguments: Sequence[str]) -> float:
        """The highest peak resident MiB of the process or of any descendant; not their sum."""
        limit = ["timeout", "--foreground", "--verbose", "--kill-after=40", str(self.timeout)]
        variables = {**os.environ, **(self.variables or {})}
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                [*limit, sys.executable, *arguments], stdout=log, stderr=log, env=variables
            )
            _, process.returncode, usage = os.wait4(process.pid, 0)
            if process.returncode != 0:
                log.seek(0)
                # torchrun's own report of a failure fills 3,000 characters after the rank's.
                raise RunError(f"python {shlex.join(arguments)} failed:\n{log.read()[-8000:]}")
        return usage.ru_maxrss / 1024

    def report(self, arguments: Sequence[str]) -> tuple[Any, float]:
        """For a script whose last argument is the JSON file that it writes. Also gives its peak."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "report.json")
            peak = self.run([*arguments, str(path)])
            return json.loads(path.read_text()), peak

    def trimtab(self, settings: Mapping[str, Any]) -> TrimtabRun:
        """One pass over the rows in their order, in no other layout than `settings` names."""
        with tempfile.TemporaryDirectory() as folder:
            job, out = Path(folder, "job.json"), Path(folder, "out")
            common = {
                "output_dir": out,
                "num_train_epochs": 1,
                "shuffle": False,
                "logging_steps": 1,
                "save_strategy": "no",
                "zero_stage": 0,
                "offload_optimizer": "none",
                "offload_param": "none",
                "tensor_parallel_size": 1,
            }
            job.write_text(json.dumps({**common, **settings}, default=str))
            started = time.time()
            peak = self.run(["-m", "trimtab", "train", "--config", str(job)])
            steps = read_lines(out / "metrics.jsonl")
            ranks = json.loads((out / "memory.json").read_text())["ranks"]
            seconds = [step["tokens"] / step["tokens_per_second"] for step in steps]
            ended = (out / "metrics.jsonl").stat().st_mtime
            return TrimtabRun(
                seconds,
                [step["loss"] for step in steps],
                peak,
                max(rank["measured_bytes"] for rank in ranks) / 2**20,
                json.loads((out / "plan.json").read_text())["estimate"]["step_seconds"],
                ended - started,
                ended - sum(seconds) - (out / "plan.json").stat().st_mtime,
            )


def lora_settings(fields: Mapping[str, Any]) -> dict[str, Any]:
    """trimtab's settings for the fields of PEFT's LoraConfig."""
    named = {f"lora_{key.removeprefix('lora_')}": value for key, value in fields.items()}
    return named | {"use_peft": True}


def random_rows(lengths: Sequence[int], vocabulary: int) -> list[Row]:
    """Every token is supervised."""
    draw = random.Random(0)
    drawn = ([draw.randrange(vocabulary) for _ in range(length)] for length in lengths)
    return [{"input_ids": ids, "labels": ids} for ids in drawn]


def positive(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of at least 1")
    return int(text)


def read_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path: Path, entries: Sequence[Any]) -> Path:
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path


def spread(values: Sequence[float], form: str) -> str:
    """The median and the range, each in the format `form`."""
    low, middle, high = (form.format(pick(values)) for pick in (min, statistics.median, max))
    return middle if low == high else f"{middle} ({low} to {high})"


def markdown(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)

    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, rows)])


def cores() -> int:
    return len(os.sched_getaffinity(0))


def has_bf16() -> bool:
    """Whether the processor has instructions that multiply bf16."""
    flags = Path("/proc/cpuinfo").read_text().split()
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(flags)


def machine(*packages: str) -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    return f"{processor[1] if processor else os.uname().machine}, {cores()} cores; {versions}"


def print_machine(*packages: str) -> None:
    print(machine(*packages), flush=True)
