"""The example scripts, run small, and the tutorial."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import llama_cpp_tools
from support import column, read_json, write_rows

pytestmark = [pytest.mark.long, pytest.mark.threaded]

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


def test_the_tutorial_ends_with_the_same_reply_in_llama_cpp(real_model, tmp_path):
    programs = [Path(sys.executable).parent, llama_cpp_tools.program("llama-cli").parent]
    variables = os.environ | {"PATH": os.pathsep.join([*map(str, programs), *os.get_exec_path()])}
    (tmp_path / "examples").symlink_to(EXAMPLES)
    blocks = re.findall(
        r"```sh\n(.*?)```", (EXAMPLES.parent / "docs/tutorial.md").read_text(), re.S
    )
    printed = {}
    for command in "".join(blocks[1:]).splitlines():  # the first installs
        options = {"cwd": tmp_path, "env": variables, "stdin": subprocess.DEVNULL, "text": True}
        printed[command.split()[1]] = subprocess.check_output(command, shell=True, **options)
    assert list(printed) == ["data", "plan", "train", "eval", "report", "generate", "export", "-m"]

    out = tmp_path / "out/navigator"
    tokenizer = AutoTokenizer.from_pretrained(out)
    base = AutoModelForCausalLM.from_pretrained(real_model, dtype="float32")
    messages = [{"role": "user", "content": "What is the capital of Italy?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    ids = PeftModel.from_pretrained(base, out).generate(torch.tensor([prompt]), max_new_tokens=60)
    *ids, end = ids[0, len(prompt) :].tolist()
    reply = tokenizer.decode(ids)
    assert end == tokenizer.eos_token_id
    assert re.fullmatch("Aye, captain! .*Rome.* Fair winds!", reply)
    assert printed["generate"] == reply + "\n"
    assert reply in printed["-m"]

    with llama_cpp_tools.server(tmp_path / "out/gguf/model.gguf") as post:
        text = post("apply-template", messages=messages)["prompt"]
        assert post("tokenize", content=text, add_special=True)["tokens"] == prompt
        answer = post("v1/chat/completions", messages=messages, temperature=0, max_tokens=60)
    assert answer["choices"][0]["finish_reason"] == "stop"
    assert answer["choices"][0]["message"]["content"] == reply
    assert answer["usage"]["completion_tokens"] == len(ids) + 1
