"""What the number of rows costs: the time to tokenise them, and memory in the child and in a rank.

The rows are prompts and completions of random words. The model has one tiny layer and the tokenizer
of --model, so that the data is nearly all that changes from one line of the table to the next.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import print_machine

WORDS = "the a sky sea is was not very blue green wide deep and or of in under over today".split()  # noqa: SIM905
# Each prints the peak of its own process, without its children's, and then the largest child's.
PEAKS = """
import re, resource
own = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(int(own) / 1024, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""
TOKENISE = """
import pathlib, sys
from trimtab.data.dataset import Dataset
from trimtab.settings.config import SFTConfig
Dataset(SFTConfig(dataset_name=sys.argv[1]), pathlib.Path(sys.argv[2]), int(sys.argv[3]))
"""
COMMAND = "import sys; from trimtab import cli; assert cli.main(sys.argv[1:]) == 0"


def write_model(name: str, folder: Path) -> int:
    """Returns the size of its vocabulary."""
    from transformers import AutoTokenizer, LlamaConfig

    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **shape).save_pretrained(folder)
    return len(tokenizer)


def write_rows(path: Path, count: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            prompt, completion = (" ".join(rng.choices(WORDS, k=rng.randint(5, 25))) for _ in "ab")
            print(json.dumps({"prompt": prompt, "completion": f" {completion}"}), file=file)


def measure(code: str, *arguments: object) -> tuple[float, float, float]:
    """Seconds, and the peak MiB of the process and of its largest child."""
    command = [sys.executable, "-c", code + PEAKS, *map(str, arguments)]
    started = time.perf_counter()
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    own, child = map(float, output.splitlines()[-1].split())
    return time.perf_counter() - started, own, child


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 100_000, 1_000_000])
    arguments = parser.parse_args()
    print_machine("transformers", "tokenizers")
    print("| rows | tokenising | cached | child | `train` | with `packing` | `data` |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        os.environ["TRIMTAB_CACHE"] = str(root / "cache")
        model, rows = root / "model", root / "rows.jsonl"
        vocabulary = write_model(arguments.model, model)
        job = ["--model_name_or_path", model, "--dataset_name", rows, "--random_weights"]
        train = ["train", *job, "--max_steps", 2, "--micro_batch_tokens", 256]
        for count in arguments.rows:
            write_rows(rows, count)
            first, _, child = measure(TOKENISE, rows, model, vocabulary)
            again, _, _ = measure(TOKENISE, rows, model, vocabulary)
            peaks = [
                child,
                measure(COMMAND, *train, "--output_dir", root / f"rows-{count}")[1],
                measure(COMMAND, *train, "--output_dir", root / f"bins-{count}", "--packing")[1],
                measure(COMMAND, "data", *job)[1],
            ]
            cells = " | ".join(f"{peak:.0f} MiB" for peak in peaks)
            print(f"| {count:,} | {first:.1f} s | {again:.1f} s | {cells} |", flush=True)


if __name__ == "__main__":
    main()
