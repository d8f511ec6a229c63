"""How far bf16 training drifts from fp32, in trimtab and in TRL: bf16_loss.py --dataset FILE

All four runs continue one LoRA adapter, without dropout, on the same rows in the same order.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from contenders import model_folder, tokenise
from harness import Python, markdown, positive, print_machine, script, write_lines

PYTHON = Python(timeout=3600)
RATE = 2e-4
NEW_ADAPTER = """
import sys, torch, peft, transformers
torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
peft.get_peft_model(model, lora).save_pretrained(sys.argv[2])
"""


def trimtab(model: Path, adapter: Path, rows: Path, bf16: bool) -> list[float]:
    settings = {"model_name_or_path": model, "adapter_name_or_path": adapter, "dataset_name": rows}
    steps = {"per_device_train_batch_size": 1, "learning_rate": RATE, "bf16": bf16}
    return PYTHON.trimtab(settings | steps | {"device": "cpu"}).losses


def trl(model: Path, adapter: Path, rows: Path, bf16: bool) -> list[float]:
    settings = {
        "per_device_train_batch_size": 1,
        "gradient_checkpointing": False,
        "learning_rate": RATE,
        "bf16": bf16,
        "model_init_kwargs": {"dtype": "bfloat16" if bf16 else "float32"},
    }
    job = {"model": str(model), "adapter": str(adapter), "rows": str(rows), "lora": None}
    report, _ = PYTHON.report(script("trl_run.py", json.dumps(job | {"settings": settings})))
    return list(report["losses"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", type=Path, required=True, help="Dolly rows, as JSON Lines")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=positive, default=100, help="of one row each")
    args = parser.parse_args()
    print_machine("trimtab", "torch", "transformers", "trl")
    model = model_folder(args.model)
    with tempfile.TemporaryDirectory() as folder:
        adapter = Path(folder, "adapter")
        rows = write_lines(
            Path(folder, "rows.jsonl"), tokenise(args.model, args.dataset, args.steps)
        )
        PYTHON.run(["-c", NEW_ADAPTER, str(model), str(adapter)])
        runs = {
            "trimtab, fp32": trimtab(model, adapter, rows, bf16=False),
            "trimtab, bf16": trimtab(model, adapter, rows, bf16=True),
            "TRL, bf16": trl(model, adapter, rows, bf16=True),
        }
        exact = trl(model, adapter, rows, bf16=False)
    table = []
    for name, losses in runs.items():
        apart = [abs(loss - other) for loss, other in zip(losses, exact, strict=True)]
        table.append([name, f"{statistics.mean(apart):.2g}", f"{max(apart):.2g}"])
    print(markdown(["a step's loss from TRL's in fp32", "mean", "largest"], table))


if __name__ == "__main__":
    main()
