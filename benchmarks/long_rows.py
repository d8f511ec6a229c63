"""Long rows on a narrow model: memory as the row grows, and what tiles cost in speed."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from harness import (
    Python,
    TrimtabRun,
    markdown,
    positive,
    print_machine,
    random_rows,
    spread,
    write_lines,
)

MODEL = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 896, "vocab_size": 4096}
MODEL |= {"num_attention_heads": 4, "num_key_value_heads": 1, "max_position_embeddings": 2**17}
TILES = {"micro_batch_tokens": 1024, "activation_offloading": True}
SHORT, LONG = 8192, 65536


def train(lengths: list[int], layers: int, **settings: Any) -> TrimtabRun:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL | {"num_hidden_layers": layers}))
        rows = write_lines(Path(folder, "rows.jsonl"), random_rows(lengths, 4096))
        job = {"model_name_or_path": folder, "random_weights": True, "device": "cpu"}
        job |= {"dataset_name": rows, "max_length": LONG, "per_device_train_batch_size": 1}
        return Python(timeout=3600).trimtab(job | settings)


def memory(_runs: int) -> str:
    """The layers' inputs go to disk, so that what the process holds is the device's memory."""
    rows = []
    for layers in (1, 3):
        with tempfile.TemporaryDirectory() as disk:
            on_disk = TILES | {"activation_offloading": "nvme", "nvme_path": disk}
            runs = [train([length], layers, **on_disk) for length in (SHORT, LONG)]
        growth = (runs[1].peak_mib - runs[0].peak_mib) * 2**20 / (LONG - SHORT) / (4 * 256)
        rows.append([str(layers), *(f"{run.peak_mib:.0f}" for run in runs), f"{growth:.2f}"])
    return markdown(["layers", f"MiB at {SHORT:,}", f"at {LONG:,}", "vectors a token"], rows)


def compared(runs: int, jobs: dict[str, tuple[list[int], dict[str, Any]]], steps: slice) -> str:
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(runs):
        for name, (lengths, settings) in jobs.items():
            seconds[name].append(statistics.median(train(lengths, 4, **settings).seconds[steps]))
    first = statistics.median(next(iter(seconds.values())))
    rows = [
        [name, spread(own, "{:.3f}"), f"{first / statistics.median(own):.0%}"]
        for name, own in seconds.items()
    ]
    return markdown(["", "seconds a step", "speed"], rows)


def tiles(runs: int) -> str:
    plain = {"micro_batch_tokens": SHORT, "gradient_checkpointing": True}
    jobs = {"recomputed whole": plain, "offloaded tiles": TILES}
    return compared(runs, {name: ([SHORT] * 3, job) for name, job in jobs.items()}, slice(None))


def mixed(runs: int) -> str:
    """Auto-fit chooses. The steps of short rows are timed."""
    job, rows = {"per_device_train_batch_size": 8}, [256] * 8 * 16
    jobs = {"short rows alone": (rows, job), "with a long one": ([*rows, 2 * SHORT], job)}
    return compared(runs, jobs, slice(1, 16))


def main() -> None:
    parts = {part.__name__: part for part in (memory, tiles, mixed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=positive, default=3)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    print_machine("trimtab")
    for name in arguments.only:
        print(f"\n{parts[name](arguments.runs)}", flush=True)


if __name__ == "__main__":
    main()
