"""What a run writes and shows."""

import os
import pty
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from reference import load, mean_loss
from support import column, flags, make_model, metrics, read_json, write_rows


def test_metrics(trimtab, job, rows, tmp_path):
    job |= {"max_steps": None, "num_train_epochs": 1.25, "shuffle": False, "warmup_steps": 0.2}
    each = metrics(trimtab.train(job, output_dir=tmp_path / "each"))
    assert [line["step"] for line in each] == list(range(1, 14))
    assert each[1]["tokens"] == sum(len(row["input_ids"]) for row in rows[4:8])
    assert [line["learning_rate"] for line in each[:4]] == pytest.approx(
        [0, 1e-3 / 3, 2e-3 / 3, 1e-3]
    )
    assert all(line["tokens_per_second"] > 0 for line in each)

    fifth = metrics(trimtab.train(job, logging_steps=5))
    assert [line["step"] for line in fifth] == [5, 10, 13]
    assert fifth[1]["loss"] == pytest.approx(sum(line["loss"] for line in each[5:10]) / 5)
    assert (fifth[1]["grad_norm"], fifth[1]["tokens"]) == (each[9]["grad_norm"], each[9]["tokens"])


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, [7]),
        ({"eval_steps": 3}, [3, 6, 7]),
        ({"eval_steps": 0.5, "eval_on_start": True}, [0, 4, 7]),
        ({"eval_strategy": "epoch"}, [2, 4, 6, 7]),
        ({"eval_strategy": "no"}, []),
    ],
    ids=str,
)
def test_when_it_evaluates(trimtab, job, settings, steps):
    out = trimtab.train(job | settings, max_steps=7, test_size=32)
    assert [line["step"] for line in metrics(out, "eval_loss")] == steps


def test_checkpoints_load_and_only_the_newest_stay(trimtab, job, rows, tmp_path):
    held = write_rows(tmp_path / "held.jsonl", rows[:4])
    job |= {"use_peft": True, "max_steps": 7, "learning_rate": 0.02, "eval_dataset_name": held}
    out = trimtab.train(job, save_steps=2, eval_steps=2, save_total_limit=2)
    assert sorted(path.name for path in out.iterdir() if path.is_dir()) == [
        "checkpoint-6",
        "checkpoint-7",
    ]
    loss = mean_loss(load(job["model_name_or_path"], out / "checkpoint-6"), rows[:4])
    assert loss == pytest.approx(column(out, "eval_loss")[2], rel=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"use_peft": True, "lora_target_modules": "all-linear"}], ids=str
)
def test_the_recorded_config_repeats_the_run(trimtab, job, tmp_path, monkeypatch, options):
    monkeypatch.chdir(job["dataset_name"].parent)
    first = trimtab.train(
        job | options, dataset_name=job["dataset_name"].name, test_size=3, gradient_checkpointing=1
    )
    monkeypatch.chdir(tmp_path)
    outcome = trimtab.ok("train", config=first / "training_config.json", output_dir="again")
    assert outcome.err == ""
    assert column("again", "loss") == column(first, "loss")
    assert read_json("again/training_config.json") == read_json(first / "training_config.json") | {
        "output_dir": str(tmp_path / "again")
    }


def test_a_model_is_saved_in_the_dtype_of_its_source(trimtab, job, tmp_path):
    make_model("llama").bfloat16().save_pretrained(tmp_path / "model")
    job["model_name_or_path"] = tmp_path / "model"
    narrow = trimtab.train(job)
    wide = trimtab.train(job, save_dtype="float32", output_dir=tmp_path / "wide")
    assert [read_json(out / "config.json")["dtype"] for out in (narrow, wide)] == [
        "bfloat16",
        "float32",
    ]
    saved, exact = (load_file(out / "model.safetensors") for out in (narrow, wide))
    assert {tensor.dtype for tensor in saved.values()} == {torch.bfloat16}
    # Each weight is one of its two neighbours; test_saved_result.py holds which.
    torch.testing.assert_close(saved, exact, rtol=2**-7, atol=0, check_dtype=False)


def test_the_saved_tokenizer_has_the_template_and_end_token_used(trimtab, job, tmp_path):
    (tmp_path / "template.jinja").write_text("{{ messages[0].content }}!")
    out = trimtab.train(job, chat_template_path=tmp_path / "template.jinja", eos_token="<s>")
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "a!"
    assert tokenizer.eos_token == "<s>"
    assert load(out).generation_config.eos_token_id[0] == tokenizer.eos_token_id


def test_the_bar_on_a_terminal(job):
    ours, theirs = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "trimtab",
        "train",
        *flags(job | {"logging_strategy": "no", "logging_steps": None}),
    ]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stdout=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError), open(ours, "rb", buffering=0) as terminal:  # noqa: PTH123
            while True:
                shown += terminal.read(4096)
    assert process.returncode == 0
    assert re.search(
        r"━.*3/3  loss \d\.\d+  [\d,]+ tokens/s  [\d.]+ MiB  0:00:00 left", shown.decode()
    )
