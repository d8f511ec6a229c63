"""SmolLM2-135M-Instruct, by its hub name, on Dolly."""

import subprocess
import sys
from pathlib import Path

import pytest

from reference import load, mean_loss, supervised
from support import column, metrics, read_json, train_within_plan

pytestmark = [pytest.mark.long, pytest.mark.threaded]


@pytest.mark.parametrize(
    "method",
    [
        {"use_peft": True, "learning_rate": 1e-3},
        {"learning_rate": 1e-4, "save_dtype": "float32"},
    ],
    ids=["lora", "full"],
)
@pytest.mark.slow
def test_held_out_loss_falls_within_the_plan(trimtab, real_model, public_data, tmp_path, method):
    data = {
        "model_name_or_path": real_model,
        "dataset_name": public_data / "datasets" / "dolly-2k.jsonl",
        "max_samples": 64,
        "test_size": 16,
        "max_length": 256,
    }
    out = tmp_path / "out"
    run = {"output_dir": out, "per_device_train_batch_size": 4, "max_steps": 8, "save_steps": 4}
    train_within_plan(data | method | run | {"eval_on_start": True})

    before, after = column(out, "eval_loss")
    assert after < before - 0.02
    held = [row for row in trimtab.rows(**data) if row["split"] == "eval"]
    trained = load(real_model, out) if "use_peft" in method else load(out)
    assert mean_loss(trained, held) == pytest.approx(after, rel=1e-4)


def test_a_default_fine_tune_keeps_its_gain_in_bf16(trimtab, real_model, public_data, tmp_path):
    data = {
        "model_name_or_path": real_model,
        "dataset_name": public_data / "datasets" / "dolly-2k.jsonl",
        "max_samples": 28,
        "test_size": 8,
        "max_length": 128,
    }
    run = {"per_device_train_batch_size": 4, "max_steps": 5, "save_strategy": "no"}
    out = trimtab.train(data | run, output_dir=tmp_path / "out", eval_on_start=True)
    assert read_json(out / "config.json")["torch_dtype"] == "bfloat16"

    before, after = column(out, "eval_loss")
    held = [row for row in trimtab.rows(**data) if row["split"] == "eval"]
    assert before - mean_loss(load(out), held) >= 0.97 * (before - after) > 0.01


@pytest.mark.slow
def test_dpo_learns_a_rule_and_peft_gives_its_rewards(trimtab, real_model, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "dpo"
    rows = subprocess.run([sys.executable, example / "pairs.py"], capture_output=True, check=True)
    (tmp_path / "pairs.jsonl").write_bytes(rows.stdout)
    data = {"config": example / "job.yaml", "dataset_name": tmp_path / "pairs.jsonl"}
    out = tmp_path / "out"
    train_within_plan(data | {"use_peft": True, "loss_type": "sigmoid", "output_dir": out})
    print(last := metrics(out, "eval_loss")[-1])
    assert last["eval_rewards/accuracies"] > 0.8

    held = [row for row in trimtab.rows(**data) if row["split"] == "eval"]
    model = load(real_model, out)
    for side in ("chosen", "rejected"):
        own = [row[side] for row in held]
        with model.disable_adapter():
            before = mean_loss(model, own)
        reward = 0.1 * (before - mean_loss(model, own)) * supervised(own) / len(own)
        assert last[f"eval_rewards/{side}"] == pytest.approx(reward, abs=1e-4)
