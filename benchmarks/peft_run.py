"""The peer of against_peft.py: peft_run.py FOLDER JOB_JSON REPORT

A plain loop, without the Trainer's overhead: bf16, SDPA, fused AdamW, no checkpointing, no padding.
Experts, whose weights fill most of a GPU, have checkpointing and Transformers' grouped_mm.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from harness import read_lines


def quantise(model: Any, device: torch.device) -> None:
    """As loading in 4 bits would, without writing the random weights to a file first."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for name, module in list(model.model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            sizes = (module.in_features, module.out_features, module.bias is not None)
            packed = Linear4bit(*sizes, torch.bfloat16, False, "nf4", device="meta")
            packed.weight = Params4bit(
                module.weight.data,
                False,
                compress_statistics=False,
                quant_type="nf4",
                module=packed,
            )
            packed.bias = module.bias
            model.model.set_submodule(name, packed.to(device))
    model.is_loaded_in_4bit = True


def train(folder: Path, job: dict[str, Any]) -> dict[str, Any]:
    device = torch.device(job["device"])
    with device:
        config = AutoConfig.from_pretrained(folder, use_cache=False)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if job["method"] == "qlora":
        quantise(model, device)
    if job["method"] == "experts":
        model.set_experts_implementation("grouped_mm")
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if job["method"] != "full":
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **job["lora"]))
    model.train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-5, weight_decay=0, fused=True)
    ids_of_rows = [row["input_ids"] for row in read_lines(folder / "rows.jsonl")]
    rows = torch.tensor(ids_of_rows, device=device)

    seconds, losses = [], []
    for step in rows.split(job["rows_a_step"]):
        start = time.perf_counter()
        total = torch.zeros((), device=device)
        for ids in step.split(job["batch"]):
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(input_ids=ids, labels=ids).loss * len(ids) / len(step)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total.item())  # waits for the device
        seconds.append(time.perf_counter() - start)

    peak = 0
    if device.type == "cuda":  # as trimtab counts: the allocator's most, and the context
        free, size = torch.cuda.mem_get_info()
        peak = size - free - torch.cuda.memory_reserved() + torch.cuda.max_memory_reserved()
    return {"seconds": seconds, "losses": losses, "peak_mib": peak / 2**20}


if __name__ == "__main__":
    try:
        report = train(Path(sys.argv[1]), json.loads(sys.argv[2]))
    except torch.OutOfMemoryError:
        report = None
    Path(sys.argv[3]).write_text(json.dumps(report))
