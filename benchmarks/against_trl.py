"""Trains the same rows with trimtab and with TRL in turn, and compares speed and peak memory.

The job is LoRA of rank 64 on q, k and v, in fp32, four rows a step, with loss on the response. Each
contender runs in a process of its own. Speed counts real tokens, no padding, and leaves out the
first step. Memory is the process's peak resident size, as the kernel reports it.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from harness import (
    ACCUMULATED,
    BATCH,
    PADDING_FREE,
    Bench,
    Result,
    Summary,
    parse_arguments,
    print_machine,
    take_turns,
)

TRL_DEFAULTS = "TRL, defaults"
# Batches of one row have no padding, and neither has padding_free; the faster counts as TRL's best.
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    TRL_DEFAULTS: {"per_device_train_batch_size": BATCH},
    "TRL, batch 1, accumulation 4, no checkpointing": ACCUMULATED,
    "TRL, padding-free, no checkpointing": PADDING_FREE,
}


def print_table(results: dict[str, Summary]) -> None:
    ours = results["trimtab"]
    print("\n| | tokens/s (range) | peak MiB | mean loss | trimtab's speed | trimtab's memory |")
    print("|---|---|---|---|---|---|")
    for name, theirs in results.items():
        print(
            f"| {name} | {theirs.cells()} "
            f"| {ours.speed / theirs.speed:.2f}x | {ours.peak_mib / theirs.peak_mib:.2f}x |"
        )
    fastest = max(results[name].speed for name in TRL_SETTINGS)
    print(
        f"\ntrimtab runs at {ours.speed / results[TRL_DEFAULTS].speed:.2f} times TRL's defaults, "
        f"and {ours.speed / fastest:.2f} times its fastest."
    )


def main() -> None:
    args = parse_arguments(argparse.ArgumentParser(description=__doc__), steps=10)
    print_machine("torch", "transformers", "peft", "trl")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.model, args.dataset, args.steps, Path(folder))
        contenders: dict[str, Callable[[], Result]] = {"trimtab": bench.trimtab}
        for name, settings in TRL_SETTINGS.items():
            contenders[name] = partial(bench.peer, "trl_run.py", settings)
        print_table(take_turns(contenders, args.runs))


if __name__ == "__main__":
    main()
