"""Saves and loads one state with trimtab, torch.distributed.checkpoint and plain I/O, in turn.

The state is the fp32 weights and both AdamW moments of SmolLM2-135M's shape, after one step, on one
rank. A save ends when all of it is on disk. A load starts with its files out of the page cache, and
fills memory that is already resident. Only trimtab computes and checks checksums.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from harness import print_machine
from trimtab.cli.handover import Handover
from trimtab.cli.train import load
from trimtab.engine import engine
from trimtab.host.terminal import mute, size_text
from trimtab.launch.team import Team
from trimtab.settings import for_engine
from trimtab.settings.sources import load_config

MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
BLOCK = 4 * 2**20
PLAIN = "plain write and read"


class Contender(Protocol):
    folder: Path  # `save` makes it

    def save(self) -> None: ...
    def load(self) -> None: ...


class Trimtab:
    def __init__(self, root: Path) -> None:
        (root / "model").mkdir()
        (root / "model/config.json").write_text(json.dumps(MODEL))
        (root / "rows.jsonl").write_text(json.dumps({"input_ids": list(range(3, 19))}) + "\n")
        settings = {
            "model_name_or_path": root / "model",
            "random_weights": "true",
            "dataset_name": root / "rows.jsonl",
            "output_dir": root / "run",
            "per_device_train_batch_size": 1,
            "max_steps": 1,
            "save_strategy": "no",
        }
        config = load_config([(name, [str(value)]) for name, value in settings.items()])
        self._run = engine.Run(for_engine.output(config), Team().for_engine(), for_engine.console)
        load(self._run, config, Team(), Handover())
        # Without a step the moments would be zeros, which some disks do not store.
        self._run.train(engine.Listener())
        self.folder = root / "run" / "checkpoint-1"

    def save(self) -> None:
        self._run.save_checkpoint()

    def load(self) -> None:
        engine.SavedRun(self.folder).verify_documents()
        self._run.restore(str(self.folder))


class Distributed:
    def __init__(self, folder: Path, tensors: dict[str, torch.Tensor]) -> None:
        self.folder = folder
        self._tensors = tensors

    def save(self) -> None:
        writer = dcp.FileSystemWriter(self.folder, sync_files=True)
        dcp.save(self._tensors, storage_writer=writer, no_dist=True)

    def load(self) -> None:
        dcp.load(self._tensors, checkpoint_id=self.folder, no_dist=True)


class Plain:
    def __init__(self, folder: Path, content: bytearray) -> None:
        self.folder = folder
        self._blocks = [
            memoryview(content)[at : at + BLOCK] for at in range(0, len(content), BLOCK)
        ]

    def save(self) -> None:
        self.folder.mkdir()
        with (self.folder / "bytes").open("wb") as file:
            file.writelines(self._blocks)
            file.flush()
            os.fsync(file.fileno())

    def load(self) -> None:
        with (self.folder / "bytes").open("rb") as file:
            for block in self._blocks:
                file.readinto(block)


def tensors_of(checkpoint: Path) -> dict[str, torch.Tensor]:
    """Joins the pieces in one rank's shard."""
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    tensors = {
        f"{role}/{name}": torch.empty(shape)
        for role in ("weights", "mean", "variance")
        for name, shape in manifest["tensors"].items()
    }
    for key, piece in load_file(checkpoint / manifest["shards"][0]["name"]).items():
        if key != "checksums":
            name, first = key.rsplit("@", 1)
            tensors[name].view(-1).narrow(0, int(first), len(piece)).copy_(piece)
    return tensors


def evict(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds_of(action: Callable[[], None]) -> float:
    os.sync()  # so that it pays for no earlier write or removal
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def take_turn(contender: Contender) -> tuple[float, float]:
    saving = seconds_of(contender.save)
    evict(contender.folder)
    loading = seconds_of(contender.load)
    shutil.rmtree(contender.folder)
    return saving, loading


def print_table(turns: dict[str, list[tuple[float, float]]], size: int) -> None:
    def rates(name: str, side: int) -> list[float]:
        return [size / 2**20 / turn[side] for turn in turns[name]]

    def cells(name: str, side: int) -> str:
        own = rates(name, side)
        share = statistics.median(own) / statistics.median(rates(PLAIN, side))
        return f"{statistics.median(own):,.0f} ({min(own):,.0f} to {max(own):,.0f}) | {share:.0%}"

    print("\n| | save MiB/s (range) | of plain | load MiB/s (range) | of plain |")
    print("|---|---|---|---|---|")
    for name in turns:
        print(f"| {name} | {cells(name, 0)} | {cells(name, 1)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    # /tmp is often in memory.
    parser.add_argument("--folder", type=Path, default="/var/tmp", help="on the disk to measure")
    parser.add_argument("--runs", type=int, default=3, help="runs of each; the median counts")
    args = parser.parse_args()
    if args.runs < 1 or not args.folder.is_dir():
        parser.error("--runs must be at least 1, and --folder must exist")
    print_machine("torch")
    mute(True)
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        root = Path(folder)
        ours = Trimtab(root)
        ours.save()
        content = bytearray().join(path.read_bytes() for path in ours.folder.iterdir())
        contenders: dict[str, Contender] = {
            "trimtab": ours,
            "torch.distributed.checkpoint": Distributed(root / "dcp", tensors_of(ours.folder)),
            PLAIN: Plain(root / "plain", content),
        }
        shutil.rmtree(ours.folder)
        print(f"{size_text(len(content))} in {args.folder}", flush=True)
        turns: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
        for run in range(1, args.runs + 1):
            for name, contender in contenders.items():
                saving, loading = take_turn(contender)
                turns[name].append((saving, loading))
                print(f"run {run}: {name}: save {saving:.2f} s, load {loading:.2f} s", flush=True)
        print_table(turns, len(content))


if __name__ == "__main__":
    main()
