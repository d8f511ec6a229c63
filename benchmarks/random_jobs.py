"""Trains seeded random jobs, and holds each rank's peak memory against the job's plan.

Every job is a `trimtab train` on CPU ranks that takes two steps, evaluates and saves a checkpoint.
A peak is the kernel's count for the rank's process, and slack is the plan less the peak. The exit
status is 1 if a job fails, a peak exceeds its plan, or a plan overstates by more than it may.
"""

import argparse
import json
import math
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MIB = 2**20
_WINDOW = {"sliding_window": 48}
_LINEAR = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 64}
_PER_LAYER = {"hidden_size_per_layer_input": 16, "global_head_dim": 128}
_LATENT = {"q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 48}
_LATENT |= {"n_group": 2, "topk_group": 1}
# Their width is the model's intermediate size over their number.
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
# What each needs beyond the usual sizes, for its own parts to take part.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_5_text": _LINEAR | {"full_attention_interval": 2},
    "mistral": _WINDOW,
    "ministral3": {},
    "gemma2": _WINDOW,
    "gemma3_text": _WINDOW | {"sliding_window_pattern": 2},
    "gemma4_text": _WINDOW | _PER_LAYER | {"final_logit_softcapping": 30},
    "phi3": {"num_key_value_heads": 4},
    "olmo2": {"num_key_value_heads": 4},
    "olmo3": _WINDOW | {"num_key_value_heads": 4},
    "smollm3": {"no_rope_layer_interval": 2},
    "lfm2": {"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False},
    "granite": {"residual_multiplier": 0.22, "logits_scaling": 8},
    "qwen3_moe": _EXPERTS,
    "qwen3_5_moe_text": _EXPERTS | _LINEAR | {"full_attention_interval": 2},
    "gpt_oss": _EXPERTS | _WINDOW,
    "mixtral": _EXPERTS,
    "granitemoe": _EXPERTS,
    "deepseek_v3": _EXPERTS | _LATENT | {"first_k_dense_replace": 0},
    "glm4_moe_lite": _EXPERTS | _LATENT,
    "gpt_neox": {},
    "gpt2": {},
}
OFFLOADS = ("none", "none", "cpu", "nvme")
# Ranks and tensor size, and how often they are drawn.
MESHES = {(1, 1): 4, (2, 1): 7, (3, 1): 2, (2, 2): 3, (4, 2): 3, (4, 4): 1}
# These keep a job to seconds, and still let its arenas reach several hundred MiB.
MOST_WEIGHTS = (8_000_000, 30_000_000, 60_000_000)
MOST_WEIGHTS_TIMES_TOKENS = 3_000_000_000
LONGEST_ROW = 1024


@dataclass(frozen=True)
class Job:
    model: dict[str, Any]  # its config.json
    settings: dict[str, Any]
    rows: list[list[int]]

    def describe(self) -> str:
        given = self.settings
        method = "QLoRA" if given.get("load_in_4bit") else "LoRA" if given["use_peft"] else "full"
        dtype = next((name for name in ("bf16", "fp16") if given.get(name)), "fp32")
        tensor = given["tensor_parallel_size"]
        return (
            f"{self.model['model_type']} {method} {dtype}, "
            f"mesh {given['nproc_per_node'] // tensor}x{tensor}, stage {given['zero_stage']}, "
            f"optimizer {given['offload_optimizer']}, weights {given['offload_param']}, "
            f"recompute {given['gradient_checkpointing']}, {given['kernels']} kernels"
        )


@dataclass(frozen=True)
class Rank:
    arenas: int
    planned: int
    peak: int

    @property
    def slack(self) -> int:
        return self.planned - self.peak

    @property
    def keeps_promise(self) -> bool:
        return 0 <= self.slack <= max(0.05 * self.planned, 200 * MIB)


def draw_model(rng: random.Random) -> tuple[dict[str, Any], int]:
    """A config, and about how many weights it has."""
    family, most = rng.choice(list(FAMILIES)), rng.choice(MOST_WEIGHTS)
    weights = 0
    while not most / 2 < weights <= most:
        heads, head_dim = rng.choice([4, 8]), rng.choice([32, 64, 128])
        hidden, inner, layers = heads * head_dim, 256 * rng.randint(1, 16), rng.randint(1, 6)
        vocabulary, tied = rng.choice([1001, 8192, 32000, 50257, 152064]), rng.random() < 0.5
        weights = hidden * (layers * (4 * hidden + 3 * inner) + vocabulary * (1 if tied else 2))
    config = {"model_type": family, "vocab_size": vocabulary, "tie_word_embeddings": tied}
    if family == "gpt2":
        config |= {"n_embd": hidden, "n_inner": inner, "n_layer": layers, "n_head": heads}
        return config | {"n_positions": LONGEST_ROW}, weights
    config |= {"hidden_size": hidden, "intermediate_size": inner}
    config |= {"num_hidden_layers": layers, "num_attention_heads": heads}
    if family != "gpt_neox":
        config |= {"num_key_value_heads": rng.choice([1, 2, 4]), "head_dim": head_dim}
    if "kv_lora_rank" in FAMILIES[family]:
        config["num_key_value_heads"] = heads
    if "num_local_experts" in FAMILIES[family]:
        config |= dict.fromkeys(("intermediate_size", "moe_intermediate_size"), inner // 8)
    if family == "gemma4_text":
        config |= {"vocab_size_per_layer_input": vocabulary, "num_kv_shared_layers": 0}
        if layers >= 4:
            kinds = ["sliding_attention", "full_attention"] * layers
            config |= {"layer_types": kinds[:layers], "num_kv_shared_layers": 2}
    return config | FAMILIES[family], weights


def draw_job(seed: int) -> Job:
    rng = random.Random(seed)
    model, weights = draw_model(rng)
    ranks, tensor = rng.choices(list(MESHES), list(MESHES.values()))[0]
    settings: dict[str, Any] = {
        "nproc_per_node": ranks,
        "tensor_parallel_size": tensor,
        "sequence_parallel": tensor > 1 and rng.random() < 0.5,
        "zero_stage": rng.randrange(4),
        "offload_optimizer": rng.choice(OFFLOADS),
        "offload_param": rng.choice(OFFLOADS),
        "gradient_checkpointing": rng.choice([False, True, 1, "auto"]),
        "kernels": rng.choice(["auto", "auto", "auto", "aten"]),
        "per_device_train_batch_size": rng.randint(1, 4),
    }
    if "num_local_experts" in model and ranks // tensor == 2:
        settings["expert_parallel_size"] = rng.choice([1, 2, 2])
    if settings["gradient_checkpointing"] is True:
        settings["activation_offloading"] = rng.random() < 0.5
    settings |= rng.choice([{}, {}, {"bf16": True}, {"bf16": True}, {"fp16": True}])
    quantised = "LoRA" if model["model_type"] == "gpt2" else "QLoRA"  # which GPT-2 refuses
    method = rng.choice(["full", "full", "LoRA", quantised])
    settings["use_peft"] = method != "full"
    if method != "full":
        settings["lora_r"] = rng.choice([4, 16, 64])
        settings["lora_target_modules"] = rng.choice([None, "all-linear"])
    if method == "QLoRA":
        settings |= {"load_in_4bit": True, "use_bnb_nested_quant": rng.random() < 0.5}

    longest = min(rng.choice([64, 256, LONGEST_ROW]), MOST_WEIGHTS_TIMES_TOKENS // weights)
    lengths = [longest, *(rng.randint(2, longest // 4) for _ in range(5))]
    rows = [rng.choices(range(model["vocab_size"]), k=length) for length in lengths]
    return Job(model, settings, rows)


def write_job(job: Job, folder: Path) -> Path:
    (folder / "config.json").write_text(json.dumps(job.model))
    rows = folder / "rows.jsonl"
    rows.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in job.rows))
    settings = job.settings | {
        "model_name_or_path": str(folder),
        "random_weights": True,
        "device": "cpu",
        "dataset_name": str(rows),
        "eval_dataset_name": str(rows),
        "shuffle": False,  # so that the longest row is trained
        "max_steps": 2,
        "eval_steps": 2,
        "save_steps": 2,
        "output_dir": str(folder / "out"),
    }
    if "nvme" in (settings["offload_optimizer"], settings["offload_param"]):
        settings["nvme_path"] = str(folder)
    (folder / "job.json").write_text(json.dumps(settings))
    return folder / "job.json"


def peaks_of(config: Path, ranks: int) -> list[int]:
    """A process starts with its parent's peak, so this script imports nothing large."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "trimtab", "train", "--config", str(config)]
    group = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "GLOO_SOCKET_IFNAME": "lo"}
    group |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    with tempfile.TemporaryFile("a+") as log:
        processes = []
        for rank in range(ranks):
            seat = group | {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
            variables = os.environ | {name: str(value) for name, value in seat.items()}
            processes.append(subprocess.Popen(command, env=variables, stdout=log, stderr=log))
        ends = [os.wait4(process.pid, 0) for process in processes]
        if any(status for _, status, _ in ends):
            log.seek(0)
            raise RuntimeError(log.read()[-2000:])
    return [usage.ru_maxrss * 1024 for _, _, usage in ends]


def run(job: Job) -> list[Rank]:
    with tempfile.TemporaryDirectory() as folder:
        peaks = peaks_of(write_job(job, Path(folder)), job.settings["nproc_per_node"])
        out = Path(folder, "out")
        lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        evaluated = any(math.isfinite(line.get("eval_loss", math.nan)) for line in lines)
        if not (evaluated and (out / "checkpoint-2").is_dir()):
            raise RuntimeError("the run did not both evaluate and save")
        plans = json.loads((out / "plan.json").read_text())["ranks"]
    arenas = [plan["device_bytes"] + plan["host_bytes"] for plan in plans]
    return [
        Rank(size, size + plan["runtime_bytes"], peak)
        for size, plan, peak in zip(arenas, plans, peaks, strict=True)
    ]


def print_summary(ranks: list[Rank]) -> None:
    arenas, slacks = [r.arenas / MIB for r in ranks], [r.slack / MIB for r in ranks]
    print(f"{len(ranks)} ranks, with arenas of {min(arenas):.0f} to {max(arenas):.0f} MiB")
    print(
        f"slack: smallest {min(slacks):.1f}, median {statistics.median(slacks):.1f}, "
        f"largest {max(slacks):.1f} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0, help="the first job's; the next has 1 more")
    args = parser.parse_args()
    if args.count < 1:
        parser.error("--count must be at least 1")

    measured: list[Rank] = []
    broken = []
    for seed in range(args.seed, args.seed + args.count):
        job = draw_job(seed)
        print(f"{seed}: {job.describe()}", flush=True)
        try:
            ranks = run(job)
        except RuntimeError as error:
            print(f"  failed: {error}", flush=True)
            broken.append(seed)
            continue
        slacks = " ".join(f"{rank.slack / MIB:.1f}" for rank in ranks)
        print(f"  arenas {ranks[0].arenas / MIB:.0f} MiB, slack {slacks} MiB", flush=True)
        measured += ranks
        if not all(rank.keeps_promise for rank in ranks):
            broken.append(seed)
    if measured:
        print_summary(measured)
    if broken:
        sys.exit(f"the jobs of these seeds failed, or broke the promise: {broken}")


if __name__ == "__main__":
    main()
