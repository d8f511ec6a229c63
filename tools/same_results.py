"""Shows that a change alters no number: same_results.py FOLDER [JOB...]

The first run records each job's losses, gradient norms, weights and plan in FOLDER. Later runs
compare with that record, bit for bit. The jobs leave nothing to a CPU's measured rates.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

LORA = "--use_peft --lora_target_modules all-linear --lora_dropout 0.1"
TWO = "--nproc_per_node 2 --tensor_parallel_size 1"
TRAINED = {
    "llama-full": "llama --weight_decay 0.1 --warmup_steps 2",
    "llama-qlora": f"llama {LORA} --load_in_4bit --use_bnb_nested_quant --offload_param cpu",
    "llama-stage-3": f"llama {TWO} --zero_stage 3 --gradient_checkpointing true",
    "qwen2-bf16-packed": "qwen2 --bf16 --packing --max_length 192 --vocabulary_slices 3",
    "qwen2-tensor": "qwen2 --nproc_per_node 2 --tensor_parallel_size 2 --sequence_parallel",
    "qwen2-saved-head": "qwen2 --use_peft --lora_modules_to_save lm_head --lora_bias all",
    "qwen3-fp16": "qwen3 --fp16 --kernels aten",
    "qwen3-mesh": f"qwen3 {LORA} --nproc_per_node 4 --tensor_parallel_size 2 --zero_stage 3",
    "mistral-disk": f"mistral {TWO} --zero_stage 2 --offload_optimizer nvme --nvme_path .",
    "mistral-lora": f"mistral {LORA} --activation_offloading --gradient_checkpointing true",
    "neox-full": f"gpt_neox {TWO} --zero_stage 1",
    "neox-lora": f"gpt_neox {LORA} --gradient_checkpointing 2",
    "gpt2-dropout": "gpt2 --save_dtype bfloat16",
    "gpt2-tensor": f"gpt2 {LORA} --nproc_per_node 2 --tensor_parallel_size 2",
}
COMMON = (
    "--dataset_name rows.jsonl --test_size 4 --max_steps 4 --logging_steps 1 --save_steps 3 "
    "--learning_rate 1e-3 --total_train_batch_size 6 --micro_batch_tokens 192 --device cpu"
)
UNLESS_GIVEN = {"--zero_stage": "0", "--gradient_checkpointing": "false", "--offload_param": "none"}
PLANNED = {
    "plan-one-gpu": "large --hardware h100 --use_peft --load_in_4bit --device_memory 9GiB",
    "plan-eight-gpus": "large --hardware a100-80gb --nproc_per_node 8 --device_memory 30GiB",
    "plan-remedies": "large --hardware a100-80gb --device_memory 20GiB --host_memory 32GiB",
}
LARGE = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "torch_dtype": "bfloat16",
}
MEASURED = {"runtime_bytes", "node_bytes", "node", "budgets", "estimate", "step_seconds"}


def make_inputs(folder: Path) -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "python"))
    from support import make_model, random_rows, write_rows

    changes = {
        "gpt2": {"attn_pdrop": 0.1, "embd_pdrop": 0.1, "resid_pdrop": 0.1},
        "gpt_neox": {"rotary_pct": 0.5},
        "mistral": {"sliding_window": 20},
        "qwen3": {"head_dim": 16},
    }
    for family in {job.split()[0] for job in TRAINED.values()}:
        make_model(family, **changes.get(family, {})).save_pretrained(folder / family)
    (folder / "large").mkdir()
    (folder / "large" / "config.json").write_text(json.dumps(LARGE))
    write_rows(folder / "rows.jsonl", random_rows(40))


def without(value: Any, keys: set[str]) -> Any:
    if isinstance(value, dict):
        return {key: without(part, keys) for key, part in value.items() if key not in keys}
    return [without(part, keys) for part in value] if isinstance(value, list) else value


def result_of(name: str, folder: Path) -> dict[str, Any]:
    model, *flags = (TRAINED | PLANNED)[name].split()

    def run(*words: str) -> str:
        command = [sys.executable, "-m", "trimtab", *words, "--model_name_or_path", model, *flags]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode not in (0, 3):
            sys.exit(f"{name}: {done.stderr}")
        return done.stdout

    if name in PLANNED:
        return without(json.loads(run("plan", "--json")), {"node_bytes", "node", "budgets"})
    flags += [word for pair in UNLESS_GIVEN.items() if pair[0] not in flags for word in pair]
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        run("train", *COMMON.split(), "--output_dir", str(out))
        metrics = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
        files = sorted(out.rglob("*.safetensors"))
        return without(json.loads((out / "plan.json").read_text()), MEASURED) | {
            "metrics": without(metrics, {"tokens_per_second"}),
            "weights": {
                str(file.relative_to(out)): hashlib.sha256(file.read_bytes()).hexdigest()
                for file in files
            },
            "documents": {
                file.name: json.loads(file.read_text())
                for file in out.glob("*.json")
                if file.name not in ("plan.json", "memory.json", "training_config.json")
            },
            "training_config": without(
                json.loads((out / "training_config.json").read_text()), {"output_dir"}
            ),
        }


def main() -> int:
    folder = Path(sys.argv[1]).absolute()
    if not (folder / "rows.jsonl").exists():
        folder.mkdir(parents=True, exist_ok=True)
        make_inputs(folder)
    failed = False
    for name in sys.argv[2:] or TRAINED | PLANNED:
        record, now = folder / f"{name}.json", folder / f"{name}.now.json"
        result = result_of(name, folder)
        now.write_text(json.dumps(result, indent=1, sort_keys=True))
        if not record.exists():
            shutil.copyfile(now, record)
            print(f"{name}: recorded", flush=True)
            continue
        before = json.loads(record.read_text())
        differing = [key for key in before | result if before.get(key) != result.get(key)]
        print(
            f"{name}: {'differs in ' + ', '.join(differing) if differing else 'same'}", flush=True
        )
        failed |= bool(differing)
    return failed


if __name__ == "__main__":
    sys.exit(main())
