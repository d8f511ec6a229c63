"""What is chosen for a job, and what is advised when nothing fits."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoConfig

from processes import PIPES, start_ranks, train_command
from support import column, flags, read_json, settle_rates
from trimtab.settings.presets import preset_of

MIB = 2**20
RESULT = ("bf16", "fp16", "nnodes", "nproc_per_node")


@pytest.fixture(scope="module")
def billion(tmp_path_factory):
    """The config of a model of about a billion weights."""
    folder = tmp_path_factory.mktemp("billion")
    shape = {"hidden_size": 3072, "intermediate_size": 10240, "num_hidden_layers": 6}
    shape |= {"num_attention_heads": 24, "num_key_value_heads": 8, "vocab_size": 32000}
    AutoConfig.for_model("llama", dtype="bfloat16", **shape).save_pretrained(folder)
    return {"model_name_or_path": folder, "hardware": "a100-80gb", "max_length": 4096}


def test_shrinking_budgets_cost_time_and_never_the_result(trimtab, billion):
    budgets = [80, 20, 12, 8, 5, 3]
    plans = [trimtab.plan(**billion, nproc_per_node=4, device_memory=f"{n}GiB") for n in budgets]
    for budget, found in zip(budgets, plans, strict=True):
        rank, estimate = found["ranks"][0], found["estimate"]
        assert rank["device_bytes"] + rank["runtime_bytes"] <= budget * 2**30
        assert [found["settings"][name] for name in RESULT] == [True, False, 1, 4]
        assert estimate["tokens_per_second"] * estimate["step_seconds"] == pytest.approx(32 * 4096)
        assert sum(estimate["seconds"].values()) == pytest.approx(estimate["step_seconds"])
        (chosen,) = (candidate for candidate in found["candidates"] if candidate["chosen"])
        assert chosen["settings"].items() <= found["settings"].items()
    roomy, *_, tight = plans
    assert roomy["settings"].items() >= {"zero_stage": 1, "tensor_parallel_size": 1}.items()
    assert roomy["settings"]["recomputed_layers"] == 0
    assert tight["settings"]["offload_optimizer"] == "cpu"
    assert tight["estimate"]["step_seconds"] > roomy["estimate"]["step_seconds"]


def test_given_settings_stay(trimtab, billion):
    given = {"zero_stage": 2, "offload_optimizer": "none", "micro_batch_tokens": 5000}
    found = trimtab.plan(**billion | given, nproc_per_node=4, device_memory="7424MiB")
    assert found["fits"]
    assert not given.keys() & found["chosen"]
    for candidate in found["candidates"]:
        assert candidate["settings"].items() >= given.items()
        assert candidate["settings"]["tensor_parallel_size"] < 4  # or the stage would be void


def test_a_slow_network_shows_in_the_estimate(trimtab, billion):
    job = billion | {"nnodes": 2, "nproc_per_node": 8, "per_device_train_batch_size": 1}
    fast, slow = (trimtab.plan(**job, network_speed=speed) for speed in ("200GB", "1GB"))
    assert fast["settings"]["tensor_parallel_size"] == 1
    assert slow["estimate"]["step_seconds"] > 3 * fast["estimate"]["step_seconds"]
    assert slow["estimate"]["seconds"]["traffic"] > slow["estimate"]["seconds"]["compute"]


def test_a_preset_gives_device_precision_and_budget(trimtab, billion):
    job = billion | {"hardware": "t4", "max_length": 512}
    out = trimtab.ok("plan", **job).out
    assert "fp32 on cuda" in out
    assert "Fits device_memory of 14.00 GiB" in out
    assert "Estimated step time" in out
    trimtab.refuses("plan", job | {"bf16": True}, "t4", "--fp16")
    trimtab.refuses("plan", job | {"device": "cpu"}, "a GPU")
    fixed = {"use_peft": True, "gradient_checkpointing": False, "max_length": 16384}
    trimtab.refuses("plan", job | fixed, "--fp16 true", status=3)


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A10", "a10"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("NVIDIA H100 PCIe", None),
        ("NVIDIA RTX A6000", None),
    ],
)
def test_cards_are_known_by_name(name, preset):
    assert preset_of(name) == preset


@pytest.fixture
def own_rates(trimtab, job, tmp_path, monkeypatch):
    """Gives a job's estimate, and the file of its rates."""
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path))
    del job["dataset_name"]

    def estimate():
        found = trimtab.plan(**job, bf16=True)["estimate"]["step_seconds"]
        (kept,) = (tmp_path / "rates").iterdir()
        return found, kept

    return estimate


def test_measured_rates_are_kept_and_damaged_ones_measured_again(own_rates):
    first, kept = own_rates()
    rates = read_json(kept) | {"busy": False}
    kept.write_text(json.dumps(rates))
    assert own_rates()[0] == first
    kept.write_text(json.dumps(rates | {"flops": rates["flops"] / 1000}))
    assert own_rates()[0] > 10 * first
    kept.write_text(json.dumps(rates | {"flops": 0}))
    own_rates()
    assert read_json(kept)["flops"] > 0


@pytest.mark.skipif(
    not Path("/proc/self/schedstat").exists(), reason="the kernel does not count waits"
)
def test_the_rates_of_a_busy_machine_do_not_stay(own_rates):
    spin = ["sh", "-c", "while :; do :; done"]
    others = [subprocess.Popen(spin) for _ in range(2 * len(os.sched_getaffinity(0)))]
    try:
        _, kept = own_rates()
    finally:
        for other in others:
            other.kill()
            other.wait()
    rates = read_json(kept)
    assert rates["busy"]
    kept.write_text(json.dumps(rates | {"flops": rates["flops"] / 1000}))
    own_rates()
    assert read_json(kept)["flops"] > rates["flops"] / 100


def test_a_plan_says_what_bf16_would_gain(trimtab, job, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path))
    del job["dataset_name"]
    trimtab.plan(**job, bf16=True)
    (of_bf16,) = (tmp_path / "rates").iterdir()
    trimtab.plan(**job)
    (of_fp32,) = set((tmp_path / "rates").iterdir()) - {of_bf16}
    rates = dict.fromkeys(read_json(of_fp32), 1e30) | {"launch_seconds": 1e-30, "busy": False}
    of_fp32.write_text(json.dumps(rates | {"flops": 1e9}))
    for flops, verdict in {1e9: "no faster", 3e9: "3.0 times as fast"}.items():
        of_bf16.write_text(json.dumps(rates | {"flops": flops}))
        assert f"With --bf16, a step would be {verdict}" in trimtab.ok("plan", **job).out
    assert "With --bf16" not in trimtab.ok("plan", **job, bf16=True).out


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {"nproc_per_node": 4, "zero_stage": 1, "gradient_checkpointing": False}
            | {"offload_optimizer": "none", "offload_param": "none", "device_memory": "6656MiB"},
            ["--zero_stage", "--offload_optimizer cpu", "--use_peft true", "--device_memory"],
        ),
        (
            {"device_memory": "6GiB", "host_memory": "6GiB"},
            ["--offload_optimizer nvme", "--nvme_path .", "--use_peft true"],
        ),
        (
            {"use_peft": True, "max_length": 2**20, "device_memory": "6GiB"},
            ["--max_length", "--nproc_per_node"],
        ),
    ],
    ids=["given settings", "no room on the host", "long rows"],
)
def test_each_remedy_fits_when_pasted(trimtab, billion, settings, expected):
    job = billion | settings
    outcome = trimtab.run("plan", "--json", **job)
    assert outcome.status == 3
    assert "more than the" in outcome.err
    refused = json.loads(outcome.out)
    for words in expected:
        assert words in outcome.err
    for remedy in refused["remedies"]:
        assert f"\n  {remedy['flags']}\n" in outcome.err
        words = shlex.split(remedy["flags"])
        pasted = dict(zip((word[2:] for word in words[::2]), words[1::2], strict=True))
        found = trimtab.plan(**job | pasted)
        assert found["fits"], remedy
        assert remedy["changes_result"] == bool(pasted.keys() & {"use_peft", "max_length"})
        if not remedy["changes_result"]:
            tokens = [
                side["estimate"]["tokens_per_second"] * side["estimate"]["step_seconds"]
                for side in (found, refused)
            ]
            assert tokens[0] == pytest.approx(tokens[1])


def test_a_cpu_does_not_get_round_its_budget_by_offload_to_itself(trimtab, billion):
    job = billion | {"hardware": None, "device": "cpu", "device_memory": "4GiB", "max_length": 256}
    assert not trimtab.plan(must_fit=False, **job)["fits"]
    found = trimtab.plan(**job, nvme_path="anywhere")
    assert found["fits"]
    assert found["settings"]["offload_optimizer"] == "nvme"


@pytest.mark.long
@pytest.mark.slow
def test_a_chosen_tensor_size_keeps_the_steps_and_is_repeated(trimtab, job, tmp_path):
    """Only two ranks that divide the layers have room for rows this long."""
    shape = {"hidden_size": 64, "intermediate_size": 16384, "num_hidden_layers": 1}
    AutoConfig.for_model("llama", vocab_size=331, num_attention_heads=4, **shape).save_pretrained(
        tmp_path
    )
    job |= {"model_name_or_path": tmp_path, "random_weights": True, "max_steps": 2}
    job |= {"micro_batch_tokens": 1024, "per_device_train_batch_size": 2, "save_steps": 1}
    alone = trimtab.train(job, per_device_train_batch_size=4, output_dir=tmp_path / "alone")

    job["nproc_per_node"] = 2
    plain = trimtab.train(job, max_steps=1, output_dir=tmp_path / "plain", zero_stage=3)
    rank = read_json(plain / "plan.json")["ranks"][0]
    job["device_memory"] = rank["device_bytes"] + rank["runtime_bytes"] - 50 * MIB
    out = trimtab.train(job)
    assert read_json(out / "plan.json")["settings"]["tensor_parallel_size"] == 2
    assert column(out, "tokens") == column(alone, "tokens")
    losses = column(out, "loss")
    assert losses == pytest.approx(column(alone, "loss"), rel=1e-5)
    for rank in read_json(out / "memory.json")["ranks"]:
        assert rank["measured_bytes"] <= job["device_memory"]

    again = trimtab.train(
        {"config": out / "training_config.json", "output_dir": tmp_path / "again"}
    )
    assert column(again, "loss") == losses
    resumed = trimtab.train(
        job, resume_from_checkpoint=out / "checkpoint-1", output_dir=tmp_path / "resumed"
    )
    assert column(resumed, "loss")[-1] == losses[-1]
    assert read_json(resumed / "plan.json")["chosen"] == []


def test_nodes_with_different_budgets_resume_with_one_choice(job):
    def run(settings):
        commands = [train_command(settings | {"host_memory": size}) for size in ("8GiB", "9GiB")]
        for rank in start_ranks(commands, 1, **PIPES):
            errors = rank.communicate(timeout=120)[1]
            assert rank.returncode == 0, errors

    run(job | {"zero_stage": 3, "max_steps": 1, "save_steps": 1})
    run(job | {"resume_from_checkpoint": True, "max_steps": 2, "ddp_timeout": 30})
    assert read_json(job["output_dir"] / "plan.json")["settings"]["zero_stage"] == 3
    assert column(job["output_dir"], "step") == [1, 2]


@pytest.mark.parametrize("ranks", [1, 2])
def test_plan_and_train_choose_alike_at_the_edge_of_a_budget(job, tmp_path, ranks):
    shape = {"hidden_size": 64, "intermediate_size": 8192, "num_hidden_layers": 4}
    config = AutoConfig.for_model("llama", vocab_size=331, num_attention_heads=4, **shape)
    config.save_pretrained(tmp_path)
    job |= {"model_name_or_path": tmp_path, "random_weights": True, "max_steps": 1}
    job |= {"nproc_per_node": ranks, "use_peft": True}

    def run(*words, **settings):
        command = [sys.executable, "-m", "trimtab", *words, *flags(job | settings)]
        return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout

    roomy = json.loads(run("plan", "--json", device_memory="8GiB"))
    settle_rates()
    budget = roomy["budgets"][0]["needed"] - 1
    planned = json.loads(run("plan", "--json", device_memory=budget))
    assert planned["settings"] != roomy["settings"]
    run("train", device_memory=budget)
    assert read_json(job["output_dir"] / "plan.json")["settings"] == planned["settings"]
