"""Why two ranks of a-imbalance.yaml peak differently under TRL with DeepSpeed, and not in trimtab.

Runs that job's LoRA on two CPU ranks, on a model of two small layers with Qwen2.5's vocabulary. One
rank gets a long row among its short ones. Then the ranks' rows are swapped, and then made equal.
TRL runs with the model's own loss, which takes whole logits, and once with its chunked loss.
Peaks are resident memory, as the kernel counts it for each rank. Needs `pip install '.[peers]'`.
"""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

MODEL = {
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LORA = {
    "r": 64,
    "lora_alpha": 16,
    "lora_dropout": 0.05,
    "target_modules": ["q_proj", "k_proj", "v_proj"],
}
BATCH, EVAL_BATCH = 4, 8
SETTINGS = {
    "per_device_train_batch_size": BATCH,
    "per_device_eval_batch_size": EVAL_BATCH,
    "num_train_epochs": 1,
    "gradient_checkpointing": True,
    "bf16": False,
    "save_strategy": "no",
}
# The lengths of a rank's rows: two training batches, or one evaluation batch.
SHORT = (41, 60, 25, 52, 33, 47, 58, 19)
LONG = (41, 240, 25, 52, 33, 47, 58, 19)
DEALS = {"long row on rank 1": (SHORT, LONG), "swapped": (LONG, SHORT), "equal": (LONG, LONG)}


def write_rows(path: Path, deal: tuple[tuple[int, ...], ...], batch: int) -> None:
    """In the order in which the trainer hands batches to the ranks."""
    with path.open("w") as file:
        for first in range(0, len(SHORT), batch):
            for length in (n for lengths in deal for n in lengths[first : first + batch]):
                ids = random.Random(length).choices(range(1, MODEL["vocab_size"]), k=length)
                print(json.dumps({"input_ids": ids}), file=file)


def peaks_mib(command: list[str]) -> list[float]:
    """A process starts with its parent's peak, so this script imports nothing large."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    common = os.environ | {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with tempfile.TemporaryFile("a+") as log:
        ranks = [
            subprocess.Popen(
                command, env=common | {"RANK": rank, "LOCAL_RANK": rank}, stdout=log, stderr=log
            )
            for rank in "01"
        ]
        peaks = {}
        for _ in ranks:
            pid, status, usage = os.wait4(-1, 0)
            peaks[pid] = usage.ru_maxrss / 1024
            if status != 0:
                for rank in ranks:
                    rank.kill()
                log.seek(0)
                sys.exit(f"{' '.join(command)} failed:\n{log.read()[-4000:]}")
    return [peaks[rank.pid] for rank in ranks]


def run_trl(logits: str, folder: Path, settings: dict[str, Any]) -> tuple[list[float], str]:
    script = Path(__file__).with_name("imbalance_trl.py")
    arguments = [str(folder), json.dumps(LORA), json.dumps(settings), logits]
    peaks = peaks_mib([sys.executable, str(script), *arguments])
    seen = (json.loads((folder / f"padded-{rank}.json").read_text()) for rank in (0, 1))
    return peaks, " and ".join(f"{max(padded):,}" for padded in seen)


def run_trimtab(folder: Path, settings: dict[str, Any]) -> tuple[list[float], str]:
    job = settings | {f"lora_{key.removeprefix('lora_')}": value for key, value in LORA.items()}
    job |= {
        "model_name_or_path": str(folder),
        "random_weights": True,
        "use_peft": True,
        "dataset_name": str(folder / "train.jsonl"),
        "eval_dataset_name": str(folder / "eval.jsonl"),
        "shuffle": False,
        "output_dir": str(folder / "out"),
        "device": "cpu",
        "zero_stage": 2,
        "tensor_parallel_size": 1,
    }
    config = folder / "job.json"
    config.write_text(json.dumps(job))
    return peaks_mib([sys.executable, "-m", "trimtab", "train", "--config", str(config)]), ""


TRAINERS = {
    "TRL, whole logits": partial(run_trl, "whole"),
    "TRL, chunked": partial(run_trl, "chunked"),
    "trimtab": run_trimtab,
}
# The trainer, the deal, and whether it evaluates.
RUNS = [
    ("TRL, whole logits", "long row on rank 1", False),
    ("TRL, whole logits", "long row on rank 1", True),
    ("TRL, whole logits", "swapped", True),
    ("TRL, whole logits", "equal", True),
    ("TRL, chunked", "long row on rank 1", True),
    ("trimtab", "long row on rank 1", False),
    ("trimtab", "long row on rank 1", True),
    ("trimtab", "swapped", True),
]


def table_row(trainer: str, deal: str, evaluates: bool) -> str:
    settings = SETTINGS | {"eval_strategy": "epoch" if evaluates else "no"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(MODEL))
        write_rows(folder / "train.jsonl", DEALS[deal], BATCH)
        write_rows(folder / "eval.jsonl", DEALS[deal], EVAL_BATCH)
        peaks, padded = TRAINERS[trainer](folder, settings)
    cells = [trainer, deal, "yes" if evaluates else "no", padded]
    return f"| {' | '.join([*cells, *(f'{peak:,.0f}' for peak in peaks)])} |"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # for ninja
    # DeepSpeed compiles this at its first start, and the compiler's peak would count as a rank's.
    build = "from deepspeed.comm.torch import build_shm_op; build_shm_op()"
    built = subprocess.run(
        [sys.executable, "-c", build], capture_output=True, text=True, check=False
    )
    if built.returncode != 0:
        sys.exit(
            f"DeepSpeed does not start; install trimtab's peers extra:\n{built.stderr[-4000:]}"
        )

    print("| | rows | evaluation | largest padded batches | rank 0, MiB | rank 1, MiB |")
    print("|---|---|---|---|---|---|")
    for run in RUNS:
        print(table_row(*run), flush=True)


if __name__ == "__main__":
    main()
