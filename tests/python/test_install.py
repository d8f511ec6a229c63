"""The README's install and first job, in a new environment outside the checkout.

Each test builds the engine. `make test-install` runs the first, and `make test-oldest` the second.
"""

import gzip
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import datasets
import pandas as pd
import pyarrow
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import flags

ROOT = Path(__file__).parents[2]
ROWS = ROOT / "examples" / "demo" / "navigator.jsonl"

pytestmark = [pytest.mark.slow, pytest.mark.threaded]


class User:
    """A copy of the checkout and a new environment, on a system whose nvcc does not work."""

    def __init__(self, home):
        self.checkout = home / "trimtab"
        listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
            if (ROOT / name).is_file():
                (self.checkout / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, self.checkout / name)
        venv.create(home / "env", with_pip=True)

        (home / "bin").mkdir()
        (home / "bin" / "nvcc").write_text("#!/bin/sh\nexit 1\n")
        (home / "bin" / "nvcc").chmod(0o755)
        system = [entry for entry in os.get_exec_path() if not entry.startswith(sys.prefix)]
        ours = re.compile("PYTHON|VIRTUAL_ENV|CUDACXX|MAKE|MFLAGS")
        self.env = {name: value for name, value in os.environ.items() if not ours.match(name)}
        self.env["CCACHE_BASEDIR"] = str(self.checkout)
        self.env["PIP_COMPILE"] = "false"  # Python compiles the few modules that it imports
        self.env["PATH"] = os.pathsep.join([f"{home}/env/bin", f"{home}/bin", *system])

    def run(self, command):
        result = subprocess.run(
            ["bash", "-ec", command],
            cwd=self.checkout,
            env=self.env,
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"
        return result.stdout


@pytest.fixture
def user(tmp_path):
    yield User(tmp_path)
    shutil.rmtree(tmp_path / "env")  # gigabytes, which pytest would keep


def from_readme(start):
    """The README's first command that starts so."""
    text = (ROOT / "README.md").read_text().replace("\\\n", "")
    return re.search(rf"^{start} .*", text, re.MULTILINE)[0]


def example_rows():
    return [json.loads(line) for line in ROWS.read_text().splitlines()]


def reply_loss(model, tokenizer):
    losses = []
    for row in example_rows()[::5]:
        chat = [{"role": "user", "content": row["instruction"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        reply = tokenizer.encode(row["response"], add_special_tokens=False)
        labels = torch.tensor([[-100] * len(prompt) + reply])
        with torch.no_grad():
            losses.append(model(torch.tensor([prompt + reply]), labels=labels).loss.item())
    return sum(losses) / len(losses)


def check_first_job(user):
    user.run("python -c 'from trimtab.engine import engine; assert engine.has_cuda_kernels()'")
    command = from_readme("trimtab train")
    user.run(command)

    words = shlex.split(command, comments=True)
    base, output = (words[words.index(f) + 1] for f in ("--model_name_or_path", "--output_dir"))
    tokenizer = AutoTokenizer.from_pretrained(user.checkout / output)
    model = AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    before = reply_loss(model, tokenizer)
    after = reply_loss(PeftModel.from_pretrained(model, user.checkout / output), tokenizer)
    print(f"the replies' loss: {before:.3f} before, {after:.3f} after")
    assert after < before - 1


def test_the_readme(user):
    user.run(from_readme("pip install"))
    check_first_job(user)


def write_in_each_format(folder):
    """A source of the example rows for each library that reads rows."""
    table = pd.DataFrame(example_rows())
    table["response"] += " Voilà, à bientôt!"
    folder.mkdir()
    lines = table.to_json(orient="records", lines=True).encode()
    (folder / "rows.jsonl.gz").write_bytes(gzip.compress(lines))
    (folder / "rows.jsonl.zst").write_bytes(pyarrow.compress(lines, "zstd", asbytes=True))
    table.to_csv(folder / "rows.csv", index=False, encoding="cp1252")
    table.to_excel(folder / "rows.xlsx", index=False)
    table.to_parquet(folder / "rows.parquet")
    datasets.Dataset.from_pandas(table).save_to_disk(folder / "saved")
    (folder / "splits").mkdir()
    table[:30].to_json(folder / "splits" / "training.jsonl", orient="records", lines=True)
    table[30:].to_json(folder / "splits" / "testing.jsonl", orient="records", lines=True)
    return sorted(folder.iterdir())


def test_the_oldest_versions(user, trimtab, real_model, tmp_path):
    user.run("python tools/requirements.py --oldest > oldest.txt; pip install -r oldest.txt")
    user.run("pip install --no-build-isolation --no-deps .")
    user.env["TRIMTAB_CACHE"] = str(tmp_path / "cache")
    check_first_job(user)
    for source in write_in_each_format(tmp_path / "rows"):
        settings = {"model_name_or_path": real_model, "dataset_name": source}
        printed = user.run(shlex.join(["trimtab", "data", "--json", *flags(settings)]))
        assert list(map(json.loads, printed.splitlines())) == trimtab.rows(**settings), source
