"""Trains the same rows with trimtab and with DeepSpeed in turn, and compares speed and peak memory.

Each runs on two ranks of one thread, at ZeRO stages 2 and 3, with against_trl.py's LoRA and with
all weights, in fp32, four rows a rank a step. DeepSpeed runs under TRL's SFTTrainer. Speed counts
real tokens of both ranks and leaves out the first step. Memory is the highest peak resident size of
any one rank, as the kernel reports it.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from harness import (
    ACCUMULATED,
    PADDING_FREE,
    Bench,
    Result,
    Summary,
    parse_arguments,
    peak_mib_of,
    print_machine,
    take_turns,
)

RANKS = 2
# Elements, 19 MiB: faster than Transformers' "auto" sizes, at the same peak.
BUCKET = 5_000_000
JOBS = {
    f"stage {stage}, {'LoRA' if lora else 'full'}": (stage, lora)
    for stage in (2, 3)
    for lora in (True, False)
}


def deepspeed_settings(stage: int, accumulate: bool) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": BUCKET}
    if stage == 3:
        zero["stage3_prefetch_bucket_size"] = BUCKET
        zero["stage3_param_persistence_threshold"] = "auto"
    return {
        **(ACCUMULATED if accumulate else PADDING_FREE),
        "logging_steps": 1,  # the trainer averages only logged losses over the ranks
        "deepspeed": {
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
            "gradient_clipping": "auto",
            "zero_optimization": zero,
        },
    }


def build_deepspeed_ops() -> None:
    """Compiles what DeepSpeed would at its first start, so that no peak is a compiler's."""
    build = "from deepspeed.comm.torch import build_shm_op; build_shm_op()"
    peak_mib_of([sys.executable, "-c", build])


def print_table(results: dict[str, Summary]) -> None:
    print("\n| | | tokens/s (range) | peak MiB | mean loss | trimtab's speed | trimtab's memory |")
    print("|---|---|---|---|---|---|---|")
    for job in JOBS:
        ours, theirs = results[f"{job}, trimtab"], results[f"{job}, DeepSpeed"]
        print(f"| {job} | trimtab | {ours.cells()} | | |")
        print(
            f"| | DeepSpeed | {theirs.cells()} "
            f"| {ours.speed / theirs.speed:.2f}x | {ours.peak_mib / theirs.peak_mib:.2f}x |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--accumulate",
        action="store_true",
        help="DeepSpeed accumulates single rows, not one padding-free batch: less memory",
    )
    args = parse_arguments(parser, steps=2)
    os.environ |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # for ninja

    print_machine("torch", "transformers", "peft", "trl", "accelerate", "deepspeed")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.model, args.dataset, args.steps, Path(folder), RANKS)
        build_deepspeed_ops()
        contenders: dict[str, Callable[[], Result]] = {}
        for job, (stage, lora) in JOBS.items():
            contenders[f"{job}, trimtab"] = partial(
                bench.trimtab, lora, zero_stage=stage, save_strategy="no"
            )
            contenders[f"{job}, DeepSpeed"] = partial(
                bench.peer, "deepspeed_run.py", deepspeed_settings(stage, args.accumulate), lora
            )
        print_table(take_turns(contenders, args.runs))


if __name__ == "__main__":
    main()
