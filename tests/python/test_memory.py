"""The plan, and the promise that it makes."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from reference import count_parameters
from support import column, edit_json, random_rows, read_json, train_within_plan, write_rows
from trimtab.engine import engine
from trimtab.host import threads

pytestmark = pytest.mark.threaded

MIB = 2**20
CONFIGS = ["Llama-2-7b", "Llama-3.1-8B", "Llama-3.2-1B", "SmolLM2-135M"]
CONFIGS += ["Qwen3-0.6B", "Mistral-7B-v0.1", "pythia-160m"]
CONFIGS += [f"Qwen2.5-{size}B" for size in ("0.5", "7", "14", "32")]


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kernels": "aten", "bf16": True},
        {"use_peft": True, "lora_target_modules": "all-linear", "gradient_checkpointing": True},
        {"use_peft": True, "kernels": "aten", "packing": True},
    ],
    ids=["full", "full aten bf16", "lora recomputed", "lora aten"],
)
@pytest.mark.halved
def test_the_promise_with_a_large_vocabulary_and_uneven_rows(trimtab, tmp_path, options):
    shape = {"hidden_size": 128, "intermediate_size": 1024, "num_hidden_layers": 4}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 152064}
    AutoConfig.for_model("qwen2", **shape).save_pretrained(tmp_path / "model")
    settings = options | {
        "model_name_or_path": tmp_path / "model",
        "random_weights": True,
        "dataset_name": write_rows(tmp_path / "rows.jsonl", random_rows(20, 1000, 152064)),
        "output_dir": tmp_path / "out",
        "per_device_train_batch_size": 4,
        "max_steps": 4,
        "test_size": 4,
        "eval_steps": 2,
        "save_steps": 2,
    }
    peak, planned = train_within_plan(settings)

    (rank,) = read_json(tmp_path / "out" / "memory.json")["ranks"]
    assert rank["planned_bytes"] == planned
    assert rank["measured_bytes"] == pytest.approx(peak, abs=8 * MIB)
    assert set(rank["phases"]) == {"load", "train", "eval", "save"}
    for phase in rank["phases"].values():
        assert planned - 200 * MIB < phase["measured_bytes"] <= phase["planned_bytes"]

    (trained,) = read_json(tmp_path / "out" / "plan.json")["ranks"]
    (foreseen,) = trimtab.plan(**settings)["ranks"]
    assert foreseen["phases"] == trained["phases"]
    assert foreseen["device_bytes"] == max(foreseen["phases"].values())


def test_the_promise_for_a_tiny_job_that_tokenises_a_book(job, tmp_path):
    text = write_rows(
        tmp_path / "text.jsonl", [{"text": "the sky is blue " * n} for n in (1, 2, 400_000)]
    )
    train_within_plan(job | {"dataset_name": text, "test_size": 1, "save_steps": 1})


@pytest.mark.long
@pytest.mark.parametrize("kernels", ["auto", "aten"])
@pytest.mark.halved
def test_the_promise_on_many_threads(job, tmp_path, monkeypatch, kernels):
    """BLAS keeps buffers for each thread, and they grow with the width of a product."""
    for name, value in {"OMP_NUM_THREADS": "32", "MKL_DYNAMIC": "false"}.items():
        monkeypatch.setenv(name, value)
    shape = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 1}
    AutoConfig.for_model("llama", vocab_size=49152, **shape).save_pretrained(tmp_path)
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5] * 1500}])
    job |= {"model_name_or_path": tmp_path, "random_weights": True, "dataset_name": rows}
    train_within_plan(
        job | {"kernels": kernels, "max_length": 1500, "max_steps": 2, "save_strategy": "no"}
    )


@pytest.mark.long
def test_the_promise_when_the_program_itself_is_large(job, tmp_path):
    shutil.copy(job["model_name_or_path"] / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", num_hidden_layers=500)
    job |= {"model_name_or_path": tmp_path, "random_weights": True, "max_length": 4, "max_steps": 1}
    train_within_plan(
        job
        | {"use_peft": True, "lora_target_modules": "all-linear", "gradient_checkpointing": True}
    )


@pytest.mark.parametrize("kernels", ["auto", "aten"])
@pytest.mark.parametrize(
    "options",
    [{}, {"use_peft": True, "lora_target_modules": "all-linear", "bf16": True}],
    ids=["full", "lora bf16"],
)
def test_poison_and_recomputation_change_no_bit(trimtab, job, tmp_path, kernels, options):
    job |= options | {"kernels": kernels, "test_size": 5, "eval_steps": 1, "save_steps": 1}
    variants = [{}, {"poison_buffers": True}, {"poison_buffers": True, "gradient_checkpointing": 2}]
    results = []
    for i, variant in enumerate(variants):
        out = trimtab.train(job | variant, output_dir=tmp_path / str(i))
        (weights,) = out.glob("*.safetensors")
        results.append(
            [
                weights.read_bytes(),
                *(column(out, key) for key in ("loss", "grad_norm", "eval_loss")),
            ]
        )
    assert results[0] == results[1] == results[2]


def test_capacity_changes_results_by_rounding_only(trimtab, job, tmp_path):
    job |= {"use_peft": True, "lora_dropout": 0.3, "per_device_train_batch_size": 12}
    small = trimtab.train(job, micro_batch_tokens=150, output_dir=tmp_path / "small")
    large = trimtab.train(job, micro_batch_tokens=2000, output_dir=tmp_path / "large")
    assert column(small, "grad_norm") == pytest.approx(column(large, "grad_norm"), rel=1e-5)
    a, b = (load_file(out / "adapter_model.safetensors") for out in (small, large))
    torch.testing.assert_close(a, b, rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", CONFIGS)
def test_plans_of_real_configs_count_the_parameters_of_transformers(trimtab, public_data, name):
    folder = public_data / "models" / name
    parameters = count_parameters(folder)
    plan = trimtab.plan(model_name_or_path=folder, device_memory="1000GiB")
    assert plan["job"]["parameters"] == parameters
    train = plan["ranks"][0]["purposes"]["train"]
    assert train["weights"] == train["gradients"] == train["optimizer"] / 2 == 4 * parameters


def test_a_budget_is_met_by_recomputing_some_layers(trimtab, models, tmp_path):
    shutil.copy(models["llama"] / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", num_hidden_layers=40, intermediate_size=4096)
    settings = {"model_name_or_path": tmp_path, "use_peft": True, "max_length": 2048}
    (free,) = trimtab.plan(**settings, device_memory="100GiB")["ranks"]
    budget = free["runtime_bytes"] + free["device_bytes"] // 2
    plan = trimtab.plan(**settings, device_memory=budget)
    assert plan["fits"]
    assert plan["ranks"][0]["device_bytes"] + plan["ranks"][0]["runtime_bytes"] <= budget
    assert 20 <= plan["settings"]["recomputed_layers"] <= 26
    settings |= {"device_memory": budget, "gradient_checkpointing": False}
    assert not trimtab.plan(must_fit=False, **settings)["fits"]


@pytest.mark.parametrize("budget", [{}, {"device_memory": "8GiB"}, {"host_memory": "8GiB"}])
@pytest.mark.halved
def test_a_job_too_large_is_refused_before_its_weights_are_read(trimtab, job, tmp_path, budget):
    model = tmp_path / "model"
    model.mkdir()
    shutil.copy(job["model_name_or_path"] / "config.json", model)
    edit_json(model / "config.json", hidden_size=2**16, intermediate_size=2**20)
    (model / "model.safetensors").write_text("reading this would be another error")
    for command in ("plan", "train"):
        settings = job | budget | {"model_name_or_path": model}
        trimtab.refuses(command, settings, "largest parts: optimizer", "gradients", status=3)
    assert not job["output_dir"].exists()


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/jobs/one\n",
            "sys/fs/cgroup/jobs/one/memory.max": "max",
            "sys/fs/cgroup/jobs/memory.max": "5000",
            "sys/fs/cgroup/jobs/memory.current": "3000",
            "sys/fs/cgroup/jobs/memory.stat": "inactive_file 400\nactive_file 100\n",
            "sys/fs/cgroup/jobs/cpu.max": "250000 100000",
        },
        {
            "proc/self/cgroup": "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "3000",
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 500\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "250000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["cgroup 2", "cgroup 1"],
)
def test_container_limits_are_respected(tmp_path, files):
    for name, text in (files | {"proc/meminfo": "MemAvailable:   1000 kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert engine.free_memory(tmp_path) == 2500
    assert threads.within_cpu_quota(64, tmp_path) == 3
    (tmp_path / "proc/self/cgroup").write_text("")
    assert engine.free_memory(tmp_path) == 1024000
