"""One CPU rank of imbalance.py's job under TRL and DeepSpeed. Records the batches that it saw."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from accelerate import PartialState
from datasets import Dataset
from deepspeed import DeepSpeedEngine
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, Trainer
from trl import SFTConfig, SFTTrainer

DEEPSPEED = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    # The default bucket alone would be larger than this model.
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 5_000_000},
}


class WholeLogitsTrainer(SFTTrainer):
    """With the model's own loss, as TRL had it before it took the logits in chunks."""

    compute_loss = Trainer.compute_loss
    prediction_step = Trainer.prediction_step


def read_rows(path: Path) -> Dataset:
    return Dataset.from_list([json.loads(line) for line in path.read_text().splitlines()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with config.json, train.jsonl and eval.jsonl")
    parser.add_argument("lora", type=json.loads, help="LoraConfig fields")
    parser.add_argument("settings", type=json.loads, help="SFTConfig fields")
    parser.add_argument("logits", choices=["whole", "chunked"])
    args = parser.parse_args()

    # With use_cpu, Accelerate ignores DeepSpeed; without, it finds no backend and counts one rank.
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    state = PartialState(backend="gloo")
    words = Tokenizer(models.WordLevel({"<end>": 0}, "<end>"))  # only pads: the rows are ids
    trainer = (WholeLogitsTrainer if args.logits == "whole" else SFTTrainer)(
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.folder)),
        args=SFTConfig(
            output_dir=str(args.folder / "out"),
            deepspeed=DEEPSPEED,
            accelerator_config={"use_configured_state": True},
            dataloader_pin_memory=False,
            train_sampling_strategy="sequential",
            **args.settings,
        ),
        train_dataset=read_rows(args.folder / "train.jsonl"),
        eval_dataset=read_rows(args.folder / "eval.jsonl"),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>"),
        peft_config=LoraConfig(task_type="CAUSAL_LM", **args.lora),
    )
    padded: list[int] = []

    def count_tokens(_module: Any, inputs: Any) -> None:
        padded.append(inputs[0].numel())

    trainer.model.get_input_embeddings().register_forward_pre_hook(count_tokens)
    trainer.train()

    engine = trainer.model_wrapped
    if not isinstance(engine, DeepSpeedEngine) or engine.dp_world_size != 2:
        sys.exit("the trainer did not run DeepSpeed on two ranks")
    (args.folder / f"padded-{state.process_index}.json").write_text(json.dumps(padded))


if __name__ == "__main__":
    main()
