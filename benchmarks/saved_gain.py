"""How much of the gain that training reports is in the saved result, as the peers load it.

python benchmarks/saved_gain.py --dataset dolly.jsonl
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

Rows = list[dict[str, list[int]]]

METHODS = {"full": [], "LoRA": ["--use_peft"], "QLoRA": ["--use_peft", "--load_in_4bit"]}


def trimtab(*words: object) -> str:
    command = [sys.executable, "-m", "trimtab", *map(str, words)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def load(name: str | Path, quantised: bool = False) -> Any:
    """To compute in fp32, as training did, on the values that the files hold."""
    if not quantised:
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, device_map="cpu", quantization_config=nf4
    ).dequantize()


@torch.no_grad()
def mean_loss(model: Any, rows: Rows) -> float:
    total = 0.0
    for row in rows:
        tensors = {name: torch.tensor([row[name]]) for name in ("input_ids", "labels")}
        total += model.eval()(**tensors, num_items_in_batch=1).loss.item()
    return total / sum(label != -100 for row in rows for label in row["labels"][1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    data = ["--model_name_or_path", options.model, "--dataset_name", options.dataset]
    data += ["--max_samples", 96, "--test_size", 16]
    rows = map(json.loads, trimtab("data", "--json", *data).splitlines())
    held = [row for row in rows if row["split"] == "eval"]

    print("| result | before | reported | reloaded | gain kept | `trimtab eval` |")
    for method, flags in METHODS.items():
        with tempfile.TemporaryDirectory() as folder:
            out, merged = Path(folder, "out"), Path(folder, "merged")
            trimtab(
                "train", *data, *flags, "--max_steps=10", "--eval_on_start", "--output_dir", out
            )
            lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
            before, after = (line["eval_loss"] for line in lines if "eval_loss" in line)
            if flags:
                trimtab("export", out, "--merge", "--output_dir", merged)
                base = load(options.model, quantised=method == "QLoRA")
                results = {method: (PeftModel.from_pretrained(base, out), [out])}
                results[f"{method}, merged"] = (load(merged), [merged, *data[2:]])
            else:
                results = {method: (load(out), [out])}
            for name, (model, subject) in results.items():
                loss = mean_loss(model, held)
                own = json.loads(trimtab("eval", *subject, "--json"))["eval_loss"]
                print(
                    f"| {name} | {before:.4f} | {after:.4f} | {loss:.4f} | "
                    f"{(before - loss) / (before - after):.1%} | {own:.4f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
