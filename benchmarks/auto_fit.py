"""Auto-fit's choices under five shrinking budgets, against the fastest found by trying.

One job on two CPU ranks. A candidate is a layout and a capacity, with the fewest recomputed layers
that fit. All are run once; the three fastest for each budget are then timed again, in turn with the
choice, since the least of many noisy times is too small.
"""

import argparse
import contextlib
import io
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trimtab import cli

Settings = dict[str, Any]
MIB = 2**20
RANKS, LAYERS, ROW, ROWS = 2, 8, 256, 4
MODEL = {"model_type": "llama", "hidden_size": 384, "intermediate_size": 1024, "vocab_size": 4096}
MODEL |= {"num_hidden_layers": LAYERS, "num_attention_heads": 6}


class Run(NamedTuple):
    seconds: float
    losses: list[float]
    peak: int  # of the node
    plan: dict[str, Any]


class Job:
    def __init__(self, folder: Path, steps: int) -> None:
        (folder / "config.json").write_text(json.dumps(MODEL))
        draw = random.Random(0)
        with (folder / "rows.jsonl").open("w") as file:
            for _ in range(ROWS * steps):
                print(json.dumps({"input_ids": draw.choices(range(500), k=ROW)}), file=file)
        self._folder = folder
        self._settings = {
            **{"model_name_or_path": folder, "random_weights": True, "device": "cpu"},
            **{"dataset_name": folder / "rows.jsonl", "total_train_batch_size": ROWS},
            **{"nproc_per_node": RANKS, "nvme_path": folder, "max_steps": steps},
            **{"logging_steps": 1, "save_strategy": "no", "learning_rate": 1e-3},
        }

    def _flags(self, settings: Settings) -> list[str]:
        every = (self._settings | settings).items()
        return [f"--{name}={value}" for name, value in every if value is not None]

    def arena_bytes(self, settings: Settings) -> int:
        without_data = {"dataset_name": None, "max_length": ROW, "host_memory": "1000GiB"}
        with (
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.redirect_stderr(io.StringIO()),
        ):
            cli.main(["plan", "--json", *self._flags(settings | without_data)])
        rank = json.loads(out.getvalue())["ranks"][0]
        return int(
            RANKS * (rank["device_bytes"] + rank["host_bytes"])
            - (RANKS - 1) * rank["shared_host_bytes"]
        )

    def run(self, settings: Settings) -> Run:
        with tempfile.TemporaryDirectory(dir=self._folder) as name:
            flags = self._flags(settings | {"output_dir": name})
            done = subprocess.run(
                [sys.executable, "-m", "trimtab", "train", *flags], capture_output=True, text=True
            )
            if done.returncode:
                sys.exit(done.stderr)
            steps = [
                json.loads(line) for line in Path(name, "metrics.jsonl").read_text().splitlines()
            ]
            plan, memory = (
                json.loads(Path(name, f"{file}.json").read_text()) for file in ("plan", "memory")
            )
        peak = sum(rank["measured_bytes"] for rank in memory["ranks"])
        return Run(
            statistics.median(step["tokens"] / step["tokens_per_second"] for step in steps[1:]),
            [step["loss"] for step in steps],
            peak - (RANKS - 1) * plan["ranks"][0]["shared_host_bytes"],
            plan,
        )


def layouts() -> Iterator[Settings]:
    meshes = [(1, stage) for stage in range(4)] + [(2, 0), (2, 2)]
    offloads = itertools.product(["none", "nvme"], ["none", "cpu", "nvme"])
    for (tensor, stage), (optimizer, weights) in itertools.product(meshes, offloads):
        shared = tensor == 1 and stage < 3
        if (weights == "cpu" and not shared) or ((tensor, stage, optimizer) == (2, 2, "none")):
            continue  # the same as another
        for tokens in (ROW, 2 * ROW, 4 * ROW)[: tensor + 1]:
            yield {
                **{"tensor_parallel_size": tensor, "sequence_parallel": tensor > 1},
                **{"zero_stage": stage, "micro_batch_tokens": tokens},
                **{"offload_optimizer": optimizer, "offload_param": weights},
            }


def describe(settings: Settings) -> str:
    parts = [f"tensor {settings['tensor_parallel_size']}", f"stage {settings['zero_stage']}"]
    for label, name in (("optimizer", "offload_optimizer"), ("weights", "offload_param")):
        parts += [f"{label} {settings[name]}"] * (settings[name] != "none")
    layers = settings["gradient_checkpointing"]
    parts.append(f"{settings['micro_batch_tokens']} tokens")
    return ", ".join(parts + [f"{LAYERS if layers is True else layers} recomputed"] * bool(layers))


def fitting(needs: list[tuple[Settings, list[int]]], room: int) -> list[Settings]:
    """Without those that add an offload, or halve the capacity, to no purpose."""
    found = [
        layout | {"gradient_checkpointing": next(i for i, size in enumerate(sizes) if size <= room)}
        for layout, sizes in needs
        if min(sizes) <= room
    ]

    def relieved(settings: Settings) -> Iterator[Settings]:
        yield settings | {"micro_batch_tokens": 2 * settings["micro_batch_tokens"]}
        for name in ("offload_optimizer", "offload_param"):
            if settings[name] != "none":
                yield settings | {name: "none"}

    return [one for one in found if not any(other in found for other in relieved(one))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="of a run; the first is not timed")
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder), steps)
        free = job.run({})
        runtime = RANKS * free.plan["ranks"][0]["runtime_bytes"]
        needs = [
            (
                layout,
                [
                    job.arena_bytes(layout | {"gradient_checkpointing": n})
                    for n in range(LAYERS + 1)
                ],
            )
            for layout in layouts()
        ]
        most = RANKS * free.plan["ranks"][0]["device_bytes"] + 16 * MIB
        least = min(min(sizes) for _, sizes in needs) + 32 * MIB
        tried: dict[str, float] = {}
        print("| budget MiB | peak MiB | choice | estimated s | s ", end="")
        print("| fastest of those tried | s | ratio | loss differs by |")
        print("|---" * 9 + "|")
        for level in range(5):
            room = round(most * (least / most) ** (level / 4))
            candidates = fitting(needs, room)
            for one in candidates:
                tried[describe(one)] = tried.get(describe(one)) or job.run(one).seconds
            finalists = sorted(candidates, key=lambda one: tried[describe(one)])[:3]
            choice = job.run({"host_memory": room + runtime})
            chosen = describe(choice.plan["settings"])
            again = {
                describe(one): job.run(one).seconds for one in finalists if describe(one) != chosen
            }
            again[chosen] = choice.seconds
            best = min(again, key=lambda name: again[name])
            error = max(abs(a / b - 1) for a, b in zip(choice.losses, free.losses, strict=True))
            print(
                f"| {(room + runtime) / MIB:,.0f} | {choice.peak / MIB:,.0f} | {chosen} "
                f"| {choice.plan['estimate']['step_seconds']:.2f} | {choice.seconds:.2f} "
                f"| {'the same' if best == chosen else best}, of {len(candidates)} "
                f"| {again[best]:.2f} | {choice.seconds / again[best]:.2f} | {error:.0e} |",
                flush=True,
            )
        for name, seconds in tried.items():
            print(f"{seconds:.2f} s  {name}", file=sys.stderr)


if __name__ == "__main__":
    main()
