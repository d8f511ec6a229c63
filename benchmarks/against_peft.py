"""trimtab against Transformers with PEFT on one GPU, with random weights: LoRA and QLoRA on
Qwen2.5-7B's shape, full fine-tuning on Qwen2.5-1.5B's, and LoRA on attention on Qwen3-30B-A3B's.

It needs no network, no data and no TRL. With --device cpu it rehearses itself on a toy shape.
"""

import argparse
import functools
import json
import statistics
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness import Python, lora_settings, positive, print_machine, random_rows, script, write_lines
from turns import LOSS, PEAK, SPEED, Figures, Results, take_turns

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
QWEN2_1_5B = QWEN2_7B | {
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
QWEN3_30B_A3B = QWEN2_1_5B | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}
SHAPES = {"lora": QWEN2_7B, "qlora": QWEN2_7B, "full": QWEN2_1_5B, "experts": QWEN3_30B_A3B}
TOY = {"vocab_size": 1000, "hidden_size": 384, "intermediate_size": 256, "num_hidden_layers": 2}
TOY |= {"num_attention_heads": 6, "num_key_value_heads": 2, "moe_intermediate_size": 32}
ROWS_A_STEP = 8
LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "target_modules": "all-linear"}
TIMES_THE_PEER, TOKENS_PER_SECOND = 1.5, 16_000  # the targets for LoRA, on an H100
PYTHON = Python(timeout=600)


def lora_of(method: str) -> dict[str, Any]:
    on_attention = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
    return LORA | on_attention if method == "experts" else LORA


def write_job(folder: Path, method: str, device: str, steps: int) -> int:
    """Returns the tokens of a step."""
    config: dict[str, Any] = SHAPES[method] | (TOY if device == "cpu" else {})
    length = 64 if device == "cpu" else 2048
    (folder / "config.json").write_text(json.dumps(config))
    lengths = [length] * ROWS_A_STEP * (steps + 1)
    write_lines(folder / "rows.jsonl", random_rows(lengths, config["vocab_size"]))
    return ROWS_A_STEP * length


def figures(tokens: int, seconds: list[float], peak_mib: float, losses: list[float]) -> Figures:
    speed = tokens / statistics.mean(seconds[1:])
    return {SPEED: speed, PEAK: peak_mib, LOSS: statistics.mean(losses)}


def trimtab(folder: Path, method: str, device: str, kernels: str, tokens: int) -> Figures:
    settings = ({} if method == "full" else lora_settings(lora_of(method))) | {
        "load_in_4bit": method == "qlora",
        "model_name_or_path": folder,
        "dataset_name": folder / "rows.jsonl",
        "random_weights": True,
        "device": device,
        "kernels": kernels,
        "bf16": True,
        "max_length": 2048,
        "per_device_train_batch_size": ROWS_A_STEP,
    }
    run = PYTHON.trimtab(settings)
    return figures(tokens, run.seconds, run.own_peak_mib, run.losses)


def peer(folder: Path, method: str, device: str, batch: int, tokens: int) -> Figures:
    """No figures if it does not fit."""
    job = {"device": device, "lora": lora_of(method), "rows_a_step": ROWS_A_STEP, "batch": batch}
    job["method"] = method
    report, resident = PYTHON.report(script("peft_run.py", folder, json.dumps(job)))
    if report is None:
        return {}
    return figures(tokens, report["seconds"], report["peak_mib"] or resident, report["losses"])


def print_summary(results: Results, peers: list[str]) -> None:
    print(f"\n{results.table(SPEED, PEAK, LOSS)}\n")
    for name in peers:
        if {} in results.rounds(name).values():
            print(f"{name} ran out of memory.")
    if speed := results.median("trimtab", SPEED):
        fastest = max(results.median(name, SPEED) or 0 for name in peers) if peers else 0
        ratio = f"{speed / fastest:.2f} times the peer" if fastest else "and the peer did not run"
        print(f"{speed:,.0f} tokens/s, {ratio}. Each has its own random weights, so losses differ.")


def compare(method: str, device: str, steps: int, runs: int) -> list[str]:
    """Returns the failures."""
    results = Results()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokens = write_job(folder, method, device, steps)
        own = {
            label: functools.partial(trimtab, folder, method, device, kernels, tokens)
            for label, kernels in {"trimtab": "auto", "trimtab, aten kernels": "aten"}.items()
        }
        peers = {
            f"PEFT, batch {batch}": functools.partial(peer, folder, method, device, batch, tokens)
            for batch in (1, 2)
            if method != "qlora" or find_spec("bitsandbytes")
        }
        take_turns(own | peers, runs, results)
    print(f"\n## {method}")
    print_summary(results, list(peers))
    return [f"{method}: {failure}" for failure in results.failures()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--methods", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--steps", type=positive, default=5, help="timed steps in a run")
    parser.add_argument("--runs", type=positive, default=1, help="runs of each; the median counts")
    args = parser.parse_args()
    print_machine("trimtab", "torch", "transformers", "peft")
    failures = [
        failure
        for method in args.methods
        for failure in compare(method, args.device, args.steps, args.runs)
    ]
    print(f"LoRA's targets on an H100 are {TOKENS_PER_SECOND:,} and {TIMES_THE_PEER} times.")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
