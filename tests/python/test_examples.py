"""The example scripts, run small."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import column, read_json, write_rows

pytestmark = pytest.mark.long

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_dolly(models, tmp_path, monkeypatch, capfd):
    rows = [  # model-written
        {"instruction": f"Is {n} blue?", "context": "The sky." * (n % 2), "response": "It is not."}
        for n in range(20)
    ]
    rows[3]["response"] *= 100
    out = tmp_path / "out"
    small = {"test_size": 4, "max_length": 256, "num_train_epochs": 2, "learning_rate": 1e-2}
    small |= {"eval_steps": 2, "logging_steps": 1}
    words = ["--model", models["qwen2"], "--dataset", write_rows(tmp_path / "rows.jsonl", rows)]
    words += ["--output_dir", out, "--report_to", "tensorboard", "--changes", json.dumps(small)]
    monkeypatch.setattr(sys, "argv", ["train.py", *map(str, words)])
    script = runpy.run_path(str(EXAMPLES / "dolly" / "train.py"))

    printed = capfd.readouterr().out
    assert re.search(r"\b1 .*longer than max_length 256", printed)
    first, last = column(out, "eval_perplexity")
    assert last < first
    assert f"Perplexity on the held-out rows: {last:.2f}" in printed
    assert len(read_json(out / "plan.json")["ranks"]) == 2
    assert list(out.glob("runs/dolly/events.*"))
    tokenizer = AutoTokenizer.from_pretrained(out)
    tokens = script["settings"]["additional_special_tokens"]
    assert [tokenizer.tokenize(token) for token in tokens] == [[token] for token in tokens]

    base = AutoModelForCausalLM.from_pretrained(models["qwen2"])
    ids = torch.tensor([tokenizer.convert_tokens_to_ids("### Response:\n"), 5])
    before = base.get_input_embeddings()(ids)
    after = PeftModel.from_pretrained(base, out).get_input_embeddings()(ids)
    assert torch.equal(before[1], after[1])
    assert not torch.equal(before[0], after[0])
