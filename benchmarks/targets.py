"""Measures trimtab against each of its targets for speed and memory, and prints the tables.

The contenders run in turn, each in a process of its own, on the same token ids. docs/performance.md
has the method. The status is 1 if a contender failed; a missed target is no failure.
"""

import argparse
import hashlib
import os
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import verdicts
from contenders import Bench, Sizes
from harness import RunError, has_bf16, machine, positive
from turns import ESTIMATE, LOSS, PEAK, RATE, SPEED, STEP_BEGUN, STEP_DONE, Results, take_turns

PACKAGES = ("torch", "transformers", "peft", "trl", "accelerate", "deepspeed", "bitsandbytes")
# Without bf16 instructions, the peers would take hours in bf16.
USUAL_TARGETS = [
    name for name in verdicts.TARGETS if name != "ranks-full" and (has_bf16() or "bf16" not in name)
]
# The settings of the peers that were found to be no faster; see docs/performance.md.
SLOWER = {
    "LoRA, TRL at its defaults",
    "LoRA, TRL padding-free",
    "QLoRA, PEFT padding-free",
    "full, TRL accumulating",
    "wide LoRA, TRL padding-free",
    *(
        f"{job}, TRL padding-free with {kind}"
        for job in ("experts LoRA", "experts LoRA in bf16")
        for kind in ("grouped_mm", "eager")
    ),
    "Qwen3.5 LoRA, TRL padding-free",  # fails: its convolution cannot keep packed rows apart
    *(
        f"{job} in bf16, TRL {way}"
        for job in ("LoRA", "wide LoRA", "wide full", "Qwen3.5 LoRA", "Gemma 3 LoRA")
        for way in ("padding-free", "with autocast")
    ),
    *(f"{way}, stage {n}, DeepSpeed accumulating" for way in ("LoRA", "full") for n in (2, 3)),
}
ONCE = {"smallest, TRL in bf16"}  # takes minutes without bf16 instructions


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--dataset", type=Path, help="Dolly rows, as JSON Lines")
    source.add_argument("--show", type=Path, metavar="RESULTS", help="only print a file's tables")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="with a Llama's layers")
    add("--only", nargs="+", choices=verdicts.TARGETS, default=USUAL_TARGETS, help="the targets")
    add("--all-settings", action="store_true", help="also run the peers' slower settings")
    add("--runs", type=positive, default=3, help="rounds; the median counts")
    add("--steps", type=positive, default=5, help="timed steps on one rank")
    add("--rank-steps", type=positive, default=5, help="timed steps on two ranks")
    add("--long-steps", type=positive, default=5, help="timed steps of one long row")
    add("--long-tokens", type=positive, default=2048, help="the tokens of a long row")
    add("--timeout", type=positive, default=900, help="seconds after which a run has failed")
    add(
        "--results",
        type=Path,
        default=Path(time.strftime("out/benchmark-%Y%m%d-%H%M%S.jsonl")),
        help="takes each result as it comes; if it exists, only what it lacks is run",
    )
    return parser


def read_results(path: Path) -> Results:
    try:
        return Results(path)
    except (ValueError, KeyError, TypeError):
        raise RunError(f"{path} does not hold this benchmark's results; name another") from None


def measure(args: argparse.Namespace) -> Results:
    sizes = Sizes(args.steps, args.rank_steps, args.long_steps, args.long_tokens)
    setup: dict[str, Any] = {
        "machine": machine(*PACKAGES),
        "model": args.model,
        "dataset": hashlib.sha256(args.dataset.read_bytes()).hexdigest()[:16],
        **asdict(sizes),
    }
    results = read_results(args.results)
    for name, value in (results.setup or {}).items():
        if setup.get(name) != value:
            raise RunError(
                f"{args.results} was measured with {name} {value}, not {setup.get(name)}; "
                "name another file"
            )
    goals = [goal for name in args.only for goal in verdicts.TARGETS[name].goals]
    wanted = {name for goal in goals for name in goal.contenders}
    wanted -= set() if args.all_settings else SLOWER

    os.environ.pop("GOMP_SPINCOUNT", None)  # a low count is trimtab's default, but slows the peers
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # for ninja
    args.results.parent.mkdir(parents=True, exist_ok=True)
    # Beside the results, since offload needs a disk and /tmp is often in memory.
    with tempfile.TemporaryDirectory(dir=args.results.parent.absolute()) as folder:
        every = Bench(args.model, args.dataset, sizes, Path(folder), args.timeout).contenders()
        if results.setup is None:
            results.add(setup=setup)
        print(f"To resume this run, add --results {args.results}", file=sys.stderr, flush=True)
        take_turns(
            {name: every[name] for name in every if name in wanted}, args.runs, results, ONCE
        )
    return results


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    try:
        results = read_results(args.show) if args.show else measure(args)
    except (RunError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, f"\nStopped; --results {args.results} goes on, and --show prints it.\n")
    if results.setup is None:
        parser.exit(2, f"error: there are no results in {args.show}\n")
    print(
        "\n".join(f"{name}: {value}" for name, value in results.setup.items()),
        verdicts.table(results),
        results.table(SPEED, RATE, PEAK, LOSS, ESTIMATE),
        results.table(STEP_BEGUN, STEP_DONE),
        *results.failures(),
        sep="\n\n",
    )
    return 1 if results.failures() else 0


if __name__ == "__main__":
    sys.exit(main())
