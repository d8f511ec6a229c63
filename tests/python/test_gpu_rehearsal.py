"""What can be shown of the GPU back end without one. tests/gpu has the rest."""

import subprocess
import sys

import pytest

from layouts import spread
from support import flags, make_model, read_json, weights_of
from trimtab.engine import engine
from trimtab.host import gpu

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    ("stage", "optimizer", "param", "changes"),
    [
        (0, "none", "none", {}),
        (1, "cpu", "cpu", {"bf16": True}),
        (2, "nvme", "none", {"use_peft": True}),
        (3, "nvme", "none", {}),
        (3, "cpu", "nvme", {"tensor_parallel_size": 2, "sequence_parallel": True}),
    ],
)
def test_no_order_of_a_gpus_streams_changes_a_bit(
    workers, job, tmp_path, stage, optimizer, param, changes
):
    make_model("qwen2", num_attention_heads=4).save_pretrained(tmp_path / "model")
    job |= {"model_name_or_path": tmp_path / "model", "activation_offloading": True, "max_steps": 2}
    job = spread(job, tmp_path, 2, stage, optimizer, param, vocabulary_slices=2, **changes)
    ranks = 2 * changes.get("tensor_parallel_size", 1)
    expected = workers.train(job, ranks)
    for order in range(3):
        out = workers.train(job | {"output_dir": tmp_path / str(order)}, ranks, order=order)
        assert weights_of(out) == weights_of(expected)
    if stage == 0:  # only a GPU's program stages on the host, which offloaded state would hide
        plain, rehearsed = (read_json(run / "plan.json")["ranks"][0] for run in (expected, out))
        assert rehearsed["host_bytes"] > plain["host_bytes"]


@pytest.fixture
def gpus(monkeypatch):
    """Shows the product two GPUs of a capability."""

    def install(capability):
        # A name with a preset, or plan would time the GPU.
        facts = gpu.GpuInfo(0, "Test L4", "GPU-0", capability, 2**34, 2**33)
        monkeypatch.setattr(gpu, "obstacle", lambda: None)
        monkeypatch.setattr(gpu, "count", lambda: 2)
        monkeypatch.setattr(gpu, "describe", lambda _index: facts)
        monkeypatch.setattr(gpu, "taken", lambda: facts)

    return install


@pytest.mark.parametrize("command", ["train", "eval"])
def test_cuda_without_a_gpu(trimtab, job, command):
    trimtab.refuses(command, job | {"device": "cuda"}, "device is cuda, but", "set device to cpu")
    assert not job["output_dir"].exists()


def test_bf16_on_a_gpu_without_it(trimtab, job, gpus):
    gpus((7, 5))
    trimtab.refuses("train", job | {"bf16": True}, "Test L4 (sm_75) has no bf16", "--fp16")


@pytest.mark.parametrize(("capability", "bf16"), [((7, 5), False), ((8, 0), True)])
def test_the_best_device_its_precision_and_its_free_memory(trimtab, job, gpus, capability, bf16):
    gpus(capability)
    model = job["model_name_or_path"]
    settings = trimtab.plan(model_name_or_path=model)["settings"]
    assert (settings["device"], settings["bf16"]) == ("cuda", bf16)
    assert "Fits device_memory of 7.50 GiB" in trimtab.ok("plan", model_name_or_path=model).out


def test_doctor_on_two_ranks():
    command = [sys.executable, "-m", "trimtab", "doctor", *flags({"nproc_per_node": 2})]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("\nok ") == 9
    assert "over Gloo on 2 ranks" in result.stdout
    assert "GPU     not checked" in result.stdout


def test_doctor_names_what_fails(trimtab, monkeypatch):
    from trimtab.cli import doctor

    monkeypatch.setattr(engine, "kernel_problems", lambda *_: ["rope: it is off by 5.0e-01"])
    monkeypatch.setattr(doctor, "_oracle_losses", lambda: [1.0] * 5)
    monkeypatch.setattr(doctor, "_dtypes", lambda _: [engine.DType.float32])
    outcome = trimtab.run("doctor", nproc_per_node=1)
    assert outcome.status == 1
    assert "rank 0: rope: it is off by 5.0e-01" in outcome.out
    assert "rank 0: offloaded: a loss is off by" in outcome.out
    assert "2 of the checks failed" in outcome.err
    trimtab.refuses("doctor", {"seed": 1}, "doctor has no use for --seed")
