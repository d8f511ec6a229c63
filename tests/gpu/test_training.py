"""Jobs on the GPU against Transformers and PEFT on the CPU."""

import subprocess

import pytest
from transformers import AutoConfig

import reference
from processes import train_command
from reference import SETTINGS, load, make_adapter
from support import column, make_model, read_json, write_rows
from trimtab.host import gpu

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

OFFLOADED = {"zero_stage": 2, "activation_offloading": True, "vocabulary_slices": 3}
OFFLOADED |= {"offload_optimizer": "cpu", "offload_param": "nvme", "poison_buffers": True}


@pytest.fixture(scope="module", params=["llama", "qwen2"])
def model(request, tmp_path_factory):
    """The first has heads of 20 channels, which flash attention takes only when padded."""
    folder = tmp_path_factory.mktemp(request.param)
    changes = {"num_attention_heads": 4} | (
        {"hidden_size": 128} if request.param == "qwen2" else {}
    )
    make_model(request.param, **changes).save_pretrained(folder)
    return folder


@pytest.fixture
def job(job, model):
    return job | SETTINGS | {"model_name_or_path": model, "bf16": False}


@pytest.mark.parametrize("kernels", ["auto", "aten"])
@pytest.mark.parametrize("variant", ["full", "lora", "offloaded", "tiles"])
def test_fp32(trimtab, job, model, rows, tmp_path, kernels, variant):
    adapter = make_adapter(model, tmp_path / "start") if variant == "lora" else None
    job |= OFFLOADED | {"nvme_path": tmp_path} if variant == "offloaded" else {}
    job |= {"micro_batch_tokens": 40, "activation_offloading": True} if variant == "tiles" else {}
    job |= {"adapter_name_or_path": adapter, "eval_dataset_name": job["dataset_name"]}
    assert "warning:" not in trimtab.ok("train", **job, kernels=kernels).err
    out = job["output_dir"]
    saved = load(model, out) if adapter else load(out)
    reference.train(load(model, adapter), rows).check(out, saved)
    assert column(out, "eval_loss") == pytest.approx([reference.mean_loss(saved, rows)], rel=1e-4)


@pytest.mark.parametrize("kernels", ["auto", "aten"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_narrow(trimtab, job, model, rows, tmp_path, kernels, precision, lora):
    if precision == "bf16" and not gpu.has_bf16():
        pytest.skip("the GPU has no bf16")
    adapter = make_adapter(model, tmp_path / "start") if lora else None
    job |= {precision: True, "adapter_name_or_path": adapter, "kernels": kernels}
    job["deepspeed"] = '{"fp16": {"loss_scale": 128}}' if precision == "fp16" else None
    assert "warning:" not in trimtab.ok("train", **job).err
    expected = reference.train(load(model, adapter), rows)
    assert column(job["output_dir"], "loss") == pytest.approx(expected.losses, rel=0.02)
    assert column(job["output_dir"], "grad_norm") == pytest.approx(expected.norms, rel=0.1)


def test_dropout_and_resuming_are_as_on_a_cpu(trimtab, job, tmp_path):
    job |= {"use_peft": True, "lora_dropout": 0.3, "save_steps": 5}
    on_cpu = trimtab.train(job, device="cpu", output_dir=tmp_path / "cpu")
    out = trimtab.train(job, resume_from_checkpoint=on_cpu / "checkpoint-5")
    back = trimtab.train(
        job,
        device="cpu",
        max_steps=11,
        output_dir=tmp_path / "back",
        resume_from_checkpoint=out / "checkpoint-10",
    )
    assert column(out, "loss") == pytest.approx(column(on_cpu, "loss")[5:], rel=1e-4)
    assert column(back, "step") == [11]


@pytest.mark.parametrize(
    "layout",
    [
        {"zero_stage": 1},
        {"zero_stage": 3},
        {"zero_stage": 2, "offload_optimizer": "cpu", "offload_param": "cpu"},
        {"tensor_parallel_size": 2, "sequence_parallel": True, "per_device_train_batch_size": 2},
    ],
    ids=lambda layout: "-".join(map(str, layout.values())),
)
def test_two_ranks(device, job, model, rows, layout):
    if device == "cuda" and gpu.count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    job |= {"nproc_per_node": 2, "per_device_train_batch_size": 1, "poison_buffers": True} | layout
    subprocess.run(train_command(job), check=True, timeout=300)
    reference.train(load(model), rows).check(job["output_dir"], load(job["output_dir"]))


@pytest.mark.parametrize(
    "options",
    [
        {"use_peft": True},
        {"use_peft": True, "kernels": "aten", "gradient_checkpointing": True},
        {},
        {"bf16": False},
        {"zero_stage": 2, "offload_optimizer": "cpu", "offload_param": "cpu"},
    ],
    ids=lambda options: "-".join(map(str, options.values())) or "full",
)
def test_the_promise(device, rows, tmp_path, options):
    """Qwen2.5-0.5B's shape. Each step has other lengths, which a caching allocator minds."""
    shape = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
    shape |= {"num_attention_heads": 14, "num_key_value_heads": 2, "vocab_size": 151936}
    longest = 2048
    if device == "cpu":
        shape, longest = shape | {"num_hidden_layers": 1, "vocab_size": 1000}, 128
    AutoConfig.for_model("qwen2", **shape).save_pretrained(tmp_path / "model")
    lengths = [longest * (1 + 5 * i % 16) // 16 for i in range(32)]
    data = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [7] * n} for n in lengths])
    settings = options | {
        "device": device,
        "model_name_or_path": tmp_path / "model",
        "random_weights": True,
        "dataset_name": data,
        "eval_dataset_name": data,
        "output_dir": tmp_path / "out",
        "max_length": longest,
        "per_device_train_batch_size": 4,
        "max_steps": 8,
    }
    subprocess.run(train_command(settings), check=True, timeout=300)
    (rank,) = read_json(tmp_path / "out" / "memory.json")["ranks"]
    planned, peak = rank["planned_bytes"], rank["measured_bytes"]
    print(f"peak {peak / 2**20:.1f} MiB, planned {planned / 2**20:.1f} MiB")
    assert 0 <= planned - peak <= max(0.05 * planned, 200 * 2**20)


def test_the_profile_times_ops_on_the_card(trimtab, job, tmp_path):
    out = trimtab.train(job | OFFLOADED, nvme_path=tmp_path, profile=True)
    (rank,) = read_json(out / "profile.json")["ranks"]
    assert {op["stream"] for op in rank["ops"]} == {"compute", "communication", "copy"}
    assert all(op["seconds"] > 0 for op in rank["ops"] if op["flops"])
    assert sum(op["seconds"] for op in rank["ops"] if op["stream"] == "compute") <= rank["seconds"]
