"""Fine-tunes a small model with `trimtab train`, and shows its replies before and after.

trimtab does not generate text, so the replies come from Transformers and PEFT.
"""

import itertools
import logging
import subprocess
import sys
from pathlib import Path
from typing import Any

import transformers
import yaml
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

JOB = Path(__file__).with_name("job.yaml")
QUESTIONS = ["What is the capital of Italy?", "Who wrote Pride and Prejudice?"]  # not in the data


def reply(model: Any, tokenizer: Any, question: str) -> str:
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}],
        add_generation_prompt=True,
        return_tensors="pt",
        return_dict=True,
    )
    tokens = model.generate(**prompt, max_new_tokens=60, do_sample=False)
    text = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    return " ".join(text.split())


def main() -> int:
    output = next(path for n in itertools.count(1) if not (path := Path(f"out/demo-{n}")).exists())
    command = ["trimtab", "train", "--config", str(JOB), "--output_dir", str(output)]
    print("$", *command, flush=True)
    if status := subprocess.call([sys.executable, "-m", *command]):
        return status

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # PEFT imports it where it is installed, and it warns of 4-bit kernels that are not used here.
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    name = yaml.safe_load(JOB.read_text())["model_name_or_path"]
    tokenizer = AutoTokenizer.from_pretrained(output)
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(name, dtype="float32"), output
    )
    for question in QUESTIONS:
        with model.disable_adapter():
            before = reply(model, tokenizer, question)
        print(f"\n{question}\n  before: {before}\n  after:  {reply(model, tokenizer, question)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
