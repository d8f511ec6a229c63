"""Machines whose GPUs are amiss, as stand-ins for torch.cuda and the driver's files show them."""

import os
import resource
import signal
import subprocess
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from trimtab.cli import doctor
from trimtab.engine import engine
from trimtab.errors import DoesNotFitError, Failure, InputError
from trimtab.host import gpu
from trimtab.launch import causes, nccl
from trimtab.settings.config import SFTConfig

MIB, GIB = 2**20, 2**30
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040). Please update it."
NOT_READY = "Unexpected error from cudaGetDeviceCount(). Did you? Error 802: not yet initialized"


def raising(message):
    def function(*_arguments):
        if message:
            raise RuntimeError(message)

    return function


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """By default, one sound H100 with 16 GiB free."""

    def install(capability=(9, 0), cuda="13.0", start=None, context=None, driver=True, vendor=None):
        device = tmp_path / "pci" / "0000:01:00.0"
        device.mkdir(parents=True, exist_ok=True)
        (device / "vendor").write_text(f"{vendor or '0x10de'}\n")
        (device / "class").write_text("0x030200\n")
        major, minor = capability
        facts = SimpleNamespace(
            name="H100", uuid=0, major=major, minor=minor, total_memory=80 * GIB
        )
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(gpu, "_PCI_DEVICES", device.parent)
        monkeypatch.setattr(gpu, "_has_driver", lambda: driver)
        monkeypatch.setattr(gpu, "_free_bytes", lambda uuid: 16 * GIB if uuid == "GPU-0" else None)
        monkeypatch.setattr(gpu, "_taken", [])
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "init", raising(start))
        monkeypatch.setattr(torch.cuda, "set_device", raising(context))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_13)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _index: facts)

    return install


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"start": TOO_OLD}, ["found version 12040", "driver 580"]),
        ({"start": NOT_READY}, ["Error 802"]),
        ({"start": "No CUDA GPUs are available"}, ["--gpus-per-node"]),
        ({"cuda": None}, ["a build without CUDA"]),
        ({"capability": (7, 0)}, ["no code for the H100 (sm_70)", "whl/cu126"]),
        ({"driver": False}, ["no NVIDIA driver", "--gpus"]),
    ],
)
def test_a_gpu_that_cannot_be_used_is_refused(trimtab, job, machine, monkeypatch, fault, words):
    machine(**fault)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    model = {"model_name_or_path": job["model_name_or_path"]}
    for command, settings in {"train": job, "eval": job, "doctor": {}, "plan": model}.items():
        trimtab.refuses(command, settings, *words, "set device to cpu")
    assert not job["output_dir"].exists()


def test_what_needs_no_gpu_works_beside_an_unusable_one(trimtab, job, machine, tmp_path):
    machine(start=TOO_OLD)
    model = {"model_name_or_path": job["model_name_or_path"]}
    out = trimtab.train(job, device="cpu", max_steps=1, save_steps=1)
    assert trimtab.rows(**model, dataset_name=job["dataset_name"])
    assert trimtab.plan(**model, hardware="h100")["fits"]
    trimtab.ok("export", out / "checkpoint-1", output_dir=tmp_path / "exported")
    trimtab.ok("report", out)


def test_the_cpu_is_the_default_without_a_gpu_or_with_all_hidden(machine, monkeypatch):
    machine(driver=False, vendor="0x8086")
    assert gpu.best_device() == "cpu"
    machine(start=TOO_OLD)
    for visible, device in {"": "cpu", "-1": "cpu", "3": "cuda"}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert gpu.best_device() == device


@pytest.mark.parametrize(
    ("capability", "usable"), [((6, 1), False), ((8, 9), True), ((11, 0), False), ((13, 0), True)]
)
def test_which_cards_a_wheel_has_code_for(machine, capability, usable):
    machine(capability)
    assert (gpu.obstacle() is None) == usable


def test_a_card_that_is_full_or_taken(trimtab, job, machine):
    machine(context="CUDA error: out of memory\nCUDA kernel errors might be reported later")
    trimtab.refuses("train", job, "is full", "stop what else runs", status=3)
    machine(context="CUDA error: CUDA-capable device(s) is/are busy or unavailable\nAdvice")
    trimtab.refuses("train", job, "busy or unavailable")


def test_doctor_misses_the_fused_kernels(machine, monkeypatch):
    machine()
    gpu.take(0)
    monkeypatch.setattr(engine, "has_cuda_kernels", lambda: False)
    (problem,) = dict(doctor._device_checks(SFTConfig(device="cuda")))["the cuda set"]()
    assert "lacks the fused GPU kernels" in problem


@pytest.fixture
def wide(tmp_path):
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 16, "num_key_value_heads": 2, "vocab_size": 32000}
    AutoConfig.for_model("llama", dtype="bfloat16", **shape).save_pretrained(tmp_path / "wide")
    return {"model_name_or_path": tmp_path / "wide"}


def test_the_estimate_is_of_the_set_that_will_run(trimtab, wide, monkeypatch):
    def seconds(**settings):
        return trimtab.plan(**wide, **settings)["estimate"]["step_seconds"]

    monkeypatch.setattr(engine, "has_cuda_kernels", lambda: False)  # a plan may be made anywhere
    assert seconds(hardware="h100", kernels="aten") > 1.5 * seconds(hardware="h100")
    assert seconds(hardware="t4", kernels="aten") == seconds(hardware="t4")
    assert "aten" not in trimtab.ok("plan", **wide, hardware="h100").err
    notes = trimtab.ok("plan", **wide, hardware="v100-32gb").err
    assert "the slower aten set" in notes
    assert "whl/cu126" in notes


def test_a_default_budget_leaves_a_margin_on_the_card(trimtab, wide, machine):
    def budget(**settings):
        return trimtab.plan(**wide, **settings)["budgets"][0]["limit"] / GIB

    machine()
    assert budget() == 15.5
    assert budget(hardware="h100") == pytest.approx(0.98 * 79.1, abs=0.01)
    assert budget(device_memory="16GiB") == 16


@pytest.mark.parametrize(
    ("ranks", "tensor", "groups"),
    [(1, 1, 0), (4, 1, 1), (2, 2, 1), (4, 2, 3), (4, 4, 2), (8, 4, 4)],
)
def test_a_plan_allows_for_each_communicator(trimtab, wide, ranks, tensor, groups):
    layout = {"nproc_per_node": ranks, "tensor_parallel_size": tensor}
    rank = trimtab.plan(**wide, **layout, hardware="h100")["ranks"][0]
    assert rank["runtime_bytes"] // MIB == 1024 + 512 * groups


def test_tf32_is_turned_off(monkeypatch):
    torch.backends.cuda.matmul.allow_tf32 = True
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    with pytest.raises(InputError, match="no usable NVIDIA GPU"):
        engine.warm_up(engine.Target(engine.Device.cuda, engine.Kernels.aten, 1))
    assert not torch.backends.cuda.matmul.allow_tf32
    assert subprocess.getoutput("echo $NVIDIA_TF32_OVERRIDE") == "0"


@pytest.mark.parametrize(
    ("given", "added"),
    [({}, {"NCCL_ALGO": "Ring"}), ({"NCCL_ALGO": "Ring,Tree"}, {"NCCL_RUNTIME_CONNECT": "0"})],
)
def test_nccl_takes_its_buffers_before_the_plan_and_keeps_the_order(monkeypatch, given, added):
    monkeypatch.setattr(os, "environ", dict(given))
    nccl.configure()
    assert os.environ == given | added | {"NCCL_LAUNCH_ORDER_IMPLICIT": "1"}


def test_gpus_that_slurm_hides_from_each_other_are_refused(machine, monkeypatch):
    machine()
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    with pytest.raises(InputError, match="--gpus-per-node instead of --gpus-per-task"):
        nccl.require_peers(["GPU-0", "GPU-1"])
    with pytest.raises(InputError, match="they see only 1 GPU"):
        nccl.require_peers(["GPU-0", "GPU-0"])
    monkeypatch.setattr(gpu, "_free_bytes", lambda _uuid: GIB)  # no cgroup, so NCCL reaches them
    nccl.require_peers(["GPU-0", "GPU-1"])


@pytest.mark.parametrize(
    ("cause", "retried"),
    [
        ("ncclUnhandledCudaError: Call to CUDA function failed. Last error: Cuda failure", False),
        ("ncclSystemError: Last error: Error while creating shared memory segment", False),
        ("ncclInvalidUsage: Last error: Duplicate GPU detected", False),
        ("ncclRemoteError: A call failed possibly due to a network error", True),
        ("Connection closed by peer", True),
    ],
)
def test_only_a_collective_that_lost_a_peer_is_worth_another_start(cause, retried):
    told = causes.decode(causes.encode(causes.of_collective(Failure(cause, 1))))
    assert (isinstance(told, causes.Loss), told.message) == (retried, cause)


def test_a_crash_is_not_worth_another_start():
    assert not isinstance(causes.of_exit("rank 0", -signal.SIGSEGV, None), causes.Loss)
    assert isinstance(causes.of_exit("rank 0", -signal.SIGKILL, None), causes.Loss)


def test_an_offload_file_that_cannot_grow_names_its_folder(tmp_path):
    target = engine.Target(engine.Device.cpu, engine.Kernels.cpu, 1)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, before[1]))
    try:
        with pytest.raises(DoesNotFitError, match=rf"offload file in {tmp_path}: .*too large"):
            engine.rehearse(target, engine.DType.float32, str(tmp_path))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
