"""trimtab against Transformers with PEFT on one GPU: LoRA on Qwen2.5-7B's shape, random weights.

It needs no network, no data and no TRL. With --device cpu it rehearses itself on a toy shape.
"""

import argparse
import functools
import json
import random
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import Result, peak_mib_of, print_machine, take_turns

QWEN2_7B = {
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "rope_theta": 1e6,
    "torch_dtype": "bfloat16",
}
TOY = {"vocab_size": 1000, "hidden_size": 112, "intermediate_size": 256, "num_hidden_layers": 2}
ROWS_A_STEP = 8
LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.0, "target_modules": "all-linear"}
TIMES_THE_PEER, TOKENS_PER_SECOND = 1.5, 14_000  # the targets, on an H100


def write_job(folder: Path, device: str, steps: int) -> int:
    """Returns the tokens of a step."""
    config: dict[str, Any] = QWEN2_7B | (TOY if device == "cpu" else {})
    length = 64 if device == "cpu" else 2048
    (folder / "config.json").write_text(json.dumps(config))
    draw = random.Random(0)
    with (folder / "rows.jsonl").open("w") as file:
        for _ in range(ROWS_A_STEP * (steps + 1)):
            ids = [draw.randrange(config["vocab_size"]) for _ in range(length)]
            print(json.dumps({"input_ids": ids}), file=file)
    return ROWS_A_STEP * length


def trimtab(folder: Path, device: str, kernels: str) -> Result:
    out = Path(tempfile.mkdtemp(dir=folder))
    settings = {f"lora_{key.removeprefix('lora_')}": value for key, value in LORA.items()} | {
        "model_name_or_path": str(folder),
        "dataset_name": str(folder / "rows.jsonl"),
        "output_dir": str(out),
        "random_weights": True,
        "use_peft": True,
        "device": device,
        "kernels": kernels,
        "bf16": True,
        "max_length": 2048,
        "per_device_train_batch_size": ROWS_A_STEP,
        "num_train_epochs": 1,
        "logging_steps": 1,
        "save_strategy": "no",
    }
    (folder / "job.json").write_text(json.dumps(settings))
    peak_mib_of([sys.executable, "-m", "trimtab", "train", "--config", str(folder / "job.json")])
    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    (rank,) = json.loads((out / "memory.json").read_text())["ranks"]
    return Result(
        statistics.harmonic_mean(step["tokens_per_second"] for step in steps[1:]),
        rank["measured_bytes"] / 2**20,
        statistics.mean(step["loss"] for step in steps),
    )


def peer(folder: Path, device: str, batch: int, tokens: int) -> Result:
    script = Path(__file__).with_name("peft_run.py")
    job = {"device": device, "lora": LORA, "rows_a_step": ROWS_A_STEP, "batch": batch}
    resident = peak_mib_of([sys.executable, str(script), str(folder), json.dumps(job)])
    report = json.loads((folder / "steps.json").read_text())
    seconds = report["seconds"][1:]
    speed = tokens * len(seconds) / sum(seconds) if seconds else 0
    return Result(speed, report["peak_mib"] or resident, report["loss"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--steps", type=int, default=5, help="timed steps in a run")
    parser.add_argument("--runs", type=int, default=2, help="runs of each; the median counts")
    args = parser.parse_args()
    print_machine("trimtab", "torch", "transformers", "peft")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokens = write_job(folder, args.device, args.steps)
        own = {"trimtab": "auto", "trimtab, aten kernels": "aten"}
        contenders = {
            label: functools.partial(trimtab, folder, args.device, kernels)
            for label, kernels in own.items()
        } | {
            f"PEFT, batch {batch}": functools.partial(peer, folder, args.device, batch, tokens)
            for batch in (1, 2)
        }
        results = take_turns(contenders, args.runs)

    print("\n| | tokens/s (range) | peak MiB | mean loss |\n|---|---|---|---|")
    for label, summary in results.items():
        print(f"| {label} | {summary.cells() if summary.speed else 'out of memory | |'} |")
    speed = results["trimtab"].speed
    fastest = max(summary.speed for label, summary in results.items() if label not in own)
    ratio = f"{speed / fastest:.2f} times the peer" if fastest else "the peer does not fit"
    print(f"\n{speed:,.0f} tokens/s, {ratio}. Each has its own random weights, so losses differ.")
    print(f"The targets on an H100 are {TOKENS_PER_SECOND:,} and {TIMES_THE_PEER} times.")


if __name__ == "__main__":
    main()
