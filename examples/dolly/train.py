"""LoRA on Dolly's rows, on two ranks. Start it with python, or with torchrun for other ranks.

python examples/dolly/train.py --report_to tensorboard
"""

import argparse
import json
import os

from peft import LoraConfig

from trimtab import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="Qwen/Qwen2.5-7B")
parser.add_argument("--dataset", default="databricks/databricks-dolly-15k", help="or a file")
parser.add_argument("--output_dir", default="out/dolly")
parser.add_argument("--report_to", default="none", help="wandb or tensorboard")
parser.add_argument("--changes", type=json.loads, default={}, help="other settings, as JSON")
options = parser.parse_args()

settings = {
    "dataset_name": options.dataset,
    "prompt_format": "dolly",
    "additional_special_tokens": [
        "### End",
        "### Instruction:",
        "### Response:",
        "### Response:\n",
    ],
    "max_length": 2048,
    "overlong": "drop",
    "test_size": 1000,
    "nproc_per_node": None if "RANK" in os.environ else 2,
    "zero_stage": 2,
    "gradient_checkpointing": True,
    "per_device_train_batch_size": 4,
    "eval_steps": 100,
    "save_steps": 1500,
    "logging_steps": 16,
    "report_to": options.report_to,
    "run_name": "dolly",
}
trainer = SFTTrainer(
    options.model,
    args=SFTConfig(options.output_dir, **settings | options.changes),
    peft_config=LoraConfig(
        r=64, lora_alpha=16, lora_dropout=0.05, target_modules=["q_proj", "k_proj", "v_proj"]
    ),
)
trainer.train()  # which evaluates at the end too, and saves the adapter with its tokenizer

if trainer.is_world_process_zero():
    last = [line for line in trainer.state.log_history if "eval_loss" in line][-1]
    print(f"Perplexity on the held-out rows: {last['eval_perplexity']:.2f}")
