"""The jobs of examples/scenarios: planned at true size, and run small on real ranks."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoConfig

import reference
from processes import start_ranks
from reference import load
from support import (
    MEASURED,
    check_promise,
    column,
    flags,
    make_tokenizer,
    random_rows,
    read_json,
    write_rows,
)
from trimtab.settings.config import SETTINGS
from trimtab.settings.flags import parse_flags
from trimtab.settings.sources import load_config

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "scenarios"
GIB = 2**30
# Each job's model, its budget in GiB, and its stage.
JOBS = {
    "a-imbalance": ("Qwen2.5-7B", 20, 2),
    "b-save": ("Qwen2.5-32B", 24, 3),
    "c-offload": ("Qwen2.5-14B", 33, 2),
    "d-zero3-lora": ("Llama-2-7b", 8, 3),
}
every_job = pytest.mark.parametrize("name", JOBS)
ONE_PLAIN_RANK = {
    "nproc_per_node": 1,
    "tensor_parallel_size": 1,
    "zero_stage": 0,
    "offload_optimizer": "none",
    "offload_param": "none",
    "gradient_checkpointing": False,
}


@pytest.fixture
def scenarios(public_data):
    folder = public_data.parent / "scenarios"
    if not folder.is_dir():
        pytest.skip("the reference jobs are absent; they lie in scenarios/, beside the test data")
    return folder


def example(name):
    return EXAMPLES / f"{name}.yaml"


def fitting_plan(trimtab, gib, **settings):
    plan = trimtab.plan(**settings)
    assert plan["fits"]
    for rank in plan["ranks"]:
        assert rank["device_bytes"] + rank["runtime_bytes"] <= gib * GIB
        assert rank["phases"] == plan["ranks"][0]["phases"]
        assert rank["phases"]["save"] <= rank["phases"]["train"]
    return plan["settings"]


def test_every_reference_job_has_an_example(scenarios):
    for folder in (scenarios, EXAMPLES):
        assert {path.stem for path in folder.glob("*.yaml")} == set(JOBS)


@every_job
def test_an_example_has_the_settings_of_its_reference_job(scenarios, name):
    ours, theirs = (
        load_config(parse_flags(["--config", str(folder / f"{name}.yaml")]))
        for folder in (EXAMPLES, scenarios)
    )
    compared = set(SETTINGS) - {"model_name_or_path", "dataset_name", "output_dir", "deepspeed"}
    for setting in (*compared, "recipe", "rows_per_step"):
        assert getattr(ours, setting) == getattr(theirs, setting), setting
    assert Path(theirs.model_name_or_path).name == JOBS[name][0]
    assert ours.model_name_or_path.split("/")[1].removesuffix("-hf") == JOBS[name][0]


@every_job
def test_a_reference_job_fits(trimtab, scenarios, name):
    _, gib, stage = JOBS[name]
    assert fitting_plan(trimtab, gib, config=scenarios / f"{name}.yaml")["zero_stage"] == stage


def test_c_fits_8_gib_with_its_weights_offloaded_at_stage_2(trimtab, scenarios):
    small = {"offload_param": "cpu", "device_memory": "8GiB", "tensor_parallel_size": 1}
    assert fitting_plan(trimtab, 8, config=scenarios / "c-offload.yaml", **small)["zero_stage"] == 2


@every_job
def test_an_example_fits_with_no_sharding_or_offload_but_its_own(
    trimtab, public_data, tmp_path, name
):
    model, gib, stage = JOBS[name]
    job = yaml.safe_load(example(name).read_text())
    del job["dataset_name"]  # so the rows are planned at max_length
    if "deepspeed" in job:
        job["deepspeed"] = read_json(EXAMPLES / job["deepspeed"])
    (tmp_path / "job.json").write_text(json.dumps(job))
    settings = {
        "config": tmp_path / "job.json",
        "model_name_or_path": public_data / "models" / model,
    }
    config = load_config(parse_flags(flags(settings)))
    for open_choice in {
        "offload_optimizer",
        "offload_param",
        "tensor_parallel_size",
    } - config.given:
        settings[open_choice] = ONE_PLAIN_RANK[open_choice]
    assert fitting_plan(trimtab, gib, **settings)["zero_stage"] == stage


@pytest.fixture
def small(tmp_path):
    """Qwen2.5's vocabulary on a small body, and rows whose work differs a hundredfold."""
    shape = {"hidden_size": 64, "intermediate_size": 1024, "num_hidden_layers": 4}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 152064}
    AutoConfig.for_model("qwen2", **shape).save_pretrained(tmp_path / "model")
    ids = max((row["input_ids"] for row in random_rows(20, 501, 152064)), key=len)
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": ids}, {"input_ids": ids[:5]}])
    return {
        "model_name_or_path": tmp_path / "model",
        "random_weights": True,
        "dataset_name": rows,
        "eval_dataset_name": rows,
        "output_dir": tmp_path / "out",
        "learning_rate": 3e-3,
        "max_steps": 2,
        "logging_steps": 1,
        "eval_steps": 1,
        "save_steps": 1,
    }


def run_small(name, ranks, settings, **expected):
    """Holds the promise on each rank, and that the plan has the `expected` settings."""
    settings = settings | {"config": example(name), "device": "cpu"}
    settings |= {"nnodes": 1, "nproc_per_node": ranks}
    commands = [[*MEASURED, "train", *flags(settings)]] * ranks
    processes = start_ranks(commands, stdout=subprocess.PIPE)
    peaks = [int(process.communicate()[0]) for process in processes]
    assert [process.returncode for process in processes] == [0] * ranks
    plan = read_json(settings["output_dir"] / "plan.json")
    assert plan["settings"] == plan["settings"] | expected | {"bf16": True}
    for peak, planned in zip(peaks, plan["ranks"], strict=True):
        check_promise(peak, planned)
    return settings["output_dir"], peaks


def on_one_plain_rank(trimtab, out, rows_a_step, **changes):
    """The run in `out` again, with nothing sharded, offloaded or recomputed."""
    job = read_json(out / "training_config.json") | ONE_PLAIN_RANK
    job |= {"per_device_train_batch_size": rows_a_step, "gradient_accumulation_steps": 1}
    for name in ("micro_batch_tokens", "vocabulary_slices", "sequence_parallel", "host_memory"):
        del job[name]
    if job["deepspeed"]:
        del job["deepspeed"]["zero_optimization"]
    alone = out.with_name("alone")
    out.with_name("alone.json").write_text(json.dumps(job))
    return trimtab.train({"config": out.with_name("alone.json"), "output_dir": alone}, **changes)


def assert_same_numbers(alone, out, first=0):
    for key in ("tokens", "loss", "grad_norm", "eval_loss"):
        assert column(alone, key) == pytest.approx(column(out, key)[first:], rel=2e-3), key


def test_a_in_small_peaks_alike_on_both_ranks(trimtab, small, tmp_path):
    make_tokenizer().save_pretrained(small["model_name_or_path"])
    rows = [  # model-written
        {"instruction": f"Is {n} blue?", "context": "The sky." * (n % 2), "response": "It is not."}
        for n in range(20)
    ]
    rows[7]["response"] *= 60
    rows[4]["response"] *= 1000  # dropped
    small |= {"dataset_name": write_rows(tmp_path / "dolly.jsonl", rows), "test_size": 3}
    small |= {"eval_dataset_name": None, "tensor_parallel_size": 1}
    out, peaks = run_small("a-imbalance", 2, small, zero_stage=2, recomputed_layers=4)
    assert max(peaks) <= 1.02 * min(peaks)
    assert max(column(out, "tokens")) > 1.2 * min(column(out, "tokens")), "the long row is trained"
    assert_same_numbers(on_one_plain_rank(trimtab, out, 8), out)


def test_b_in_small_saves_a_checkpoint_that_one_rank_continues(trimtab, small):
    small["tensor_parallel_size"] = 2
    out, _ = run_small("b-save", 4, small, zero_stage=3, sequence_parallel=True)
    alone = on_one_plain_rank(trimtab, out, 16, resume_from_checkpoint=out / "checkpoint-1")
    assert_same_numbers(alone, out, first=1)


def test_c_in_small_with_its_weights_offloaded_too(trimtab, small):
    offloads = {"offload_optimizer": "cpu", "offload_param": "cpu"}
    small |= {"offload_param": "cpu", "tensor_parallel_size": 1}
    out, _ = run_small("c-offload", 2, small, zero_stage=2, **offloads)
    first, second = column(out, "loss")
    assert second < 0.98 * first, "an update moves the loss by far more than the tolerance"
    assert_same_numbers(on_one_plain_rank(trimtab, out, 8), out)


def test_d_in_small_learns_and_saves_a_whole_adapter(trimtab, job, models, rows):
    job |= {"eval_dataset_name": job["dataset_name"], "max_steps": 12, "save_steps": 6}
    job |= {"learning_rate": 0.01, "tensor_parallel_size": 1}
    offloads = {"offload_optimizer": "cpu", "offload_param": "cpu"}
    out, _ = run_small("d-zero3-lora", 4, job, zero_stage=3, recomputed_layers=3, **offloads)

    adapted = load(models["llama"], out)
    tensors = load_file(out / "adapter_model.safetensors")
    loaded = {
        name.replace(".default", ""): p for name, p in adapted.named_parameters() if p.requires_grad
    }
    assert len(tensors) == 3 * 7 * 2
    torch.testing.assert_close(tensors, loaded, rtol=0, atol=0)
    assert all(tensor.all() for tensor in tensors.values()), "every element of every part is there"
    loss = reference.mean_loss(adapted, rows)
    assert loss < reference.mean_loss(load(models["llama"]), rows) - 0.5
    assert column(out, "eval_loss") == pytest.approx([loss], rel=0.02)
    alone = on_one_plain_rank(trimtab, out, 16)
    assert column(alone, "loss") == pytest.approx(column(out, "loss"), rel=2e-3)


def test_random_weights_are_normal_and_unrelated(trimtab, job):
    out = trimtab.train(job, random_weights=True, learning_rate=0, max_steps=1)
    tensors = load_file(out / "model.safetensors")
    matrices = torch.stack([t.flatten() for name, t in tensors.items() if "mlp" in name]) / 0.08
    within = [(matrices.abs() < sigmas).double().mean().item() for sigmas in (1, 2, 3)]
    assert within == pytest.approx([0.6827, 0.9545, 0.9973], abs=0.008)
    assert matrices.mean().item() == pytest.approx(0, abs=0.015)
    torch.testing.assert_close(matrices.corrcoef(), torch.eye(9), rtol=0, atol=0.05)


def run_script(path, *words):
    command = [sys.executable, str(ROOT / path), *map(str, words)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_random_jobs_keep_the_promise():
    printed = run_script("benchmarks/random_jobs.py", "--seed", 7, "--count", 3)
    slacks = re.findall(r"MiB, slack (.*) MiB", printed)
    assert len(slacks) == 3
    assert all(0 <= float(slack) <= 200 for job in slacks for slack in job.split())


@pytest.mark.slow
def test_the_imbalance_follows_the_rows_in_trl_and_not_in_trimtab():
    ratios = {}
    for line in run_script("examples/scenarios/imbalance.py").splitlines()[2:]:
        engine, rows, evaluates, _, *peaks = map(str.strip, line.strip("|").split("|"))
        first, second = (float(peak.replace(",", "")) for peak in peaks)
        ratios[engine, rows, evaluates] = second / first
    assert ratios["TRL, whole logits", "long row on rank 1", "no"] > 1.3
    assert ratios["TRL, whole logits", "long row on rank 1", "yes"] > 1.3
    assert ratios["TRL, whole logits", "swapped", "yes"] < 1 / 1.3
    assert ratios["TRL, whole logits", "equal", "yes"] == pytest.approx(1, abs=0.02)
    ours = [ratio for (engine, _, _), ratio in ratios.items() if engine == "trimtab"]
    assert ours == pytest.approx([1, 1, 1], abs=0.02)
