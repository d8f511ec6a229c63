"""Times greedy replies of trimtab, Transformers and llama.cpp, in turn.

A rate is the new tokens over the time from the first prompt to the last token, without loading.
llama.cpp is timed by llama-batched-bench, on as many tokens, if that is on PATH.
"""

import argparse
import itertools
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness import cores, markdown, positive, print_machine, write_lines

TOPICS = ("a lighthouse", "a comet", "an orchard", "a ferry", "a violin", "a fox", "a mill", "ice")
NEW = 128
TRIMTAB = [sys.executable, "-m", "trimtab"]


def by_trimtab(model: str, prompts: list[list[int]], dtype: str, folder: Path) -> float:
    rows = write_lines(folder / "prompts.jsonl", [{"input_ids": ids} for ids in prompts])
    words = [model, "--json", "--dataset_name", str(rows), f"--max_new_tokens={NEW}"]
    words += [f"--bf16={dtype == 'bfloat16'}", "--device=cpu"]
    done = subprocess.run(
        [*TRIMTAB, "generate", *words], capture_output=True, text=True, check=True
    )
    return float(re.findall(r"([\d,.]+) a second", done.stderr)[0].replace(",", ""))


def by_transformers(model: str, prompts: list[list[int]], dtype: str) -> float:
    """The faster of its two caches. Every row runs to its end, and all tokens count."""
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    rates = []
    with torch.inference_mode():
        for cache in ("dynamic", "static"):
            loaded.generate(**inputs, max_new_tokens=2, cache_implementation=cache)
            start = time.monotonic()
            loaded.generate(
                **inputs, min_new_tokens=NEW, max_new_tokens=NEW, cache_implementation=cache
            )
            rates.append(NEW * len(prompts) / (time.monotonic() - start))
    return max(rates)


def by_llama_cpp(file: Path, prompts: list[list[int]]) -> float:
    sizes = {"-npp": len(prompts[0]), "-ntg": NEW, "-npl": len(prompts), "-t": cores(), "-c": 2048}
    command = ["llama-batched-bench", "-m", str(file), "--output-format", "jsonl"]
    command += [str(word) for pair in sizes.items() for word in pair]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    line = json.loads(re.findall(r"^\{.*", done.stdout + done.stderr, re.MULTILINE)[0])
    return float(NEW * len(prompts) / line["t"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=positive, default=3)
    options = parser.parse_args()
    model, tokenizer = options.model, AutoTokenizer.from_pretrained(options.model)
    chats = [[{"role": "user", "content": f"Write a long story about {one}."}] for one in TOPICS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    print_machine("torch", "transformers")

    rates: dict[tuple[str, int], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as name:
        folder, dtypes = Path(name), {"float32": "f32", "bfloat16": "bf16"}
        for dtype, kind in dtypes.items() if shutil.which("llama-batched-bench") else ():
            words = [
                model,
                "--format=gguf",
                f"--quantization={kind}",
                f"--output_dir={folder / dtype}",
            ]
            subprocess.run([*TRIMTAB, "export", *words], check=True, capture_output=True)
        for _, dtype, rows in itertools.product(range(options.runs), dtypes, (1, len(prompts))):
            found = rates[dtype, rows]
            found["trimtab"].append(by_trimtab(model, prompts[:rows], dtype, folder))
            found["Transformers"].append(by_transformers(model, prompts[:rows], dtype))
            if (file := folder / dtype / "model.gguf").is_file():
                found["llama.cpp"].append(by_llama_cpp(file, prompts[:rows]))
    table = [
        [dtype, str(rows), *(f"{statistics.median(own):.1f}" for own in found.values())]
        for (dtype, rows), found in rates.items()
    ]
    print(markdown(["dtype", "rows", *rates["float32", 1]], table))


if __name__ == "__main__":
    main()
