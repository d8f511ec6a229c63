"""Fine-tunes a small model with `trimtab train`, and shows its replies before and after."""

import itertools
import shlex
import subprocess
import sys
from pathlib import Path

import yaml

JOB = Path(__file__).with_name("job.yaml")
QUESTION = "What is the capital of Italy?"  # not in the data


def trimtab(*words: str) -> None:
    print(f"\n$ trimtab {shlex.join(words)}", flush=True)
    if status := subprocess.call([sys.executable, "-m", "trimtab", *words]):
        sys.exit(status)


if __name__ == "__main__":
    output = next(path for n in itertools.count(1) if not Path(path := f"out/demo-{n}").exists())
    trimtab("train", "--config", str(JOB), "--output_dir", output)
    for model in (yaml.safe_load(JOB.read_text())["model_name_or_path"], output):
        trimtab("generate", model, "--prompt", QUESTION, "--max_new_tokens", "60")
