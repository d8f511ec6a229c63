"""The C++ example, built against the installed package."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from processes import wait_until
from support import column, make_model, read_json, weights_of, write_rows

EXAMPLE = Path(__file__).parents[2] / "examples" / "cpp"


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    build = tmp_path_factory.mktemp("cpp")
    cmake = Path(sys.executable).with_name("cmake")
    prefix = f"-DCMAKE_PREFIX_PATH={sysconfig.get_path('platlib')}"
    subprocess.run([cmake, "-S", EXAMPLE, "-B", build, prefix], check=True)
    subprocess.run([cmake, "--build", build], check=True)

    return build / "counting"


def execute(*command):
    return subprocess.run(command, env={}, capture_output=True, text=True, check=False)


def held_out_loss(model):
    ids = torch.arange(11, 19, 2)[:, None] + torch.arange(24)
    with torch.no_grad():
        return model.eval()(input_ids=ids, labels=ids).loss.item()


@pytest.mark.parametrize("lora", [False, True])
def test_it_trains_and_saves_what_transformers_loads(counting, tmp_path, lora):
    model = make_model("qwen2")
    model.save_pretrained(tmp_path / "model", max_shard_size="100kB" if lora else "1GB")
    result = execute(counting, tmp_path / "model", tmp_path / "out", *["lora"] * lora)
    assert result.returncode == 0, result.stderr
    printed = dict(line.split()[:2] for line in result.stdout.splitlines())
    before, after = float(printed["before"]), float(printed["after"])
    assert printed["step"] == "12"
    assert before == pytest.approx(held_out_loss(model), rel=1e-5)
    assert after < before - 0.1
    if lora:
        saved = PeftModel.from_pretrained(model, tmp_path / "out")
    else:
        saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert after == pytest.approx(held_out_loss(saved), rel=1e-5)


def test_its_errors_reach_the_program(counting, tmp_path):
    make_model("qwen2", vocab_size=40).save_pretrained(tmp_path / "small")
    make_model("qwen2").save_pretrained(tmp_path / "model")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "config.json").write_text("{}")
    for model, message in {
        "absent": "cannot open",
        "small": "train_rows[4] has a token outside the model's vocabulary of 40",
        "model": "holds another run or model",
    }.items():
        result = execute(
            counting, tmp_path / model, tmp_path / ("out" if model == "model" else "new")
        )
        assert (result.returncode, message in result.stderr) == (1, True), result.stderr


def test_qlora_with_offload_is_killed_and_resumes(counting, trimtab, tmp_path):
    make_model("qwen2").save_pretrained(tmp_path / "model")
    whole, out = tmp_path / "whole", tmp_path / "out"
    undisturbed = execute(counting, tmp_path / "model", whole, "qlora", tmp_path)
    assert undisturbed.returncode == 0, undisturbed.stderr
    plan = read_json(whole / "plan.json")
    assert plan["job"]["method"] == "QLoRA"
    assert plan["ranks"][0]["disk_bytes"] > 0

    # Its output has room for the lines up to step 5, so it gets no further than step 6.
    reader, writer = os.pipe()
    room = fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    os.write(writer, bytes(room - undisturbed.stdout.index("step 6")))
    command = [counting, tmp_path / "model", out, "qlora", tmp_path]
    with subprocess.Popen(command, env={}, stdout=writer) as killed:
        log = out / "metrics.jsonl"
        wait_until(lambda: log.exists() and log.read_text().count("\n") == 5)
        assert "libpython" not in Path(f"/proc/{killed.pid}/maps").read_text()
        killed.kill()
    os.close(reader)
    os.close(writer)
    assert killed.returncode == -signal.SIGKILL

    resumed = execute(*command)
    assert resumed.returncode == 0, resumed.stderr
    assert "after step 4" in resumed.stderr
    assert weights_of(out) == weights_of(whole)
    assert column(out, "loss") == column(whole, "loss")

    rows = [{"input_ids": list(range(first, first + 24))} for first in range(11, 19, 2)]
    held_out = write_rows(tmp_path / "rows.jsonl", rows)
    for saved in (out, out / "checkpoint-12"):
        found = json.loads(trimtab.ok("eval", saved, "--json", dataset_name=held_out).out)
        assert found["eval_loss"] == pytest.approx(column(out, "eval_loss")[-1], rel=1e-6)
