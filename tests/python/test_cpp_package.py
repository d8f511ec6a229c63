"""The C++ example, built against the installed package."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from support import make_model

EXAMPLE = Path(__file__).parents[2] / "examples" / "cpp"


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    build = tmp_path_factory.mktemp("cpp")
    cmake = Path(sys.executable).with_name("cmake")
    prefix = f"-DCMAKE_PREFIX_PATH={sysconfig.get_path('platlib')}"
    subprocess.run([cmake, "-S", EXAMPLE, "-B", build, prefix], check=True)
    subprocess.run([cmake, "--build", build], check=True)

    def run(*words):
        command = [build / "counting", *words]
        return subprocess.run(command, env={}, capture_output=True, text=True, check=False)

    return run


def held_out_loss(model):
    ids = torch.arange(11, 19, 2)[:, None] + torch.arange(24)
    with torch.no_grad():
        return model.eval()(input_ids=ids, labels=ids).loss.item()


@pytest.mark.parametrize("lora", [False, True])
def test_it_trains_and_saves_what_transformers_loads(counting, tmp_path, lora):
    model = make_model("qwen2")
    model.save_pretrained(tmp_path / "model", max_shard_size="100kB" if lora else "1GB")
    result = counting(tmp_path / "model", tmp_path / "out", *["lora"] * lora)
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
    for model, message in {
        "absent": "cannot open",
        "small": "train_rows[4] has a token outside the model's vocabulary of 40",
        "model": "is not empty",
    }.items():
        result = counting(tmp_path / model, tmp_path)
        assert (result.returncode, message in result.stderr) == (1, True), result.stderr
