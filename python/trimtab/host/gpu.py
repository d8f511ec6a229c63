"""This machine's GPUs, and the one that this process has taken.

Settings are read before torch is loaded, so it is imported only where there is a driver to ask.
"""

import ctypes.util
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.errors import DoesNotFitError, InputError

_DRIVER_FILES = ("/dev/nvidiactl", "/proc/driver/nvidia")  # the first may wait for a first use
_WSL_DEVICE = "/dev/dxg"
_PCI_DEVICES = "/sys/bus/pci/devices"
_FIRST_WITH_BF16 = (8, 0)


@dataclass(frozen=True)
class GpuInfo:
    index: int
    name: str
    uuid: str
    capability: tuple[int, int]
    total_bytes: int
    free_bytes: int | None  # before this process used it; None if the driver does not say

    @property
    def has_bf16(self) -> bool:
        return self.capability >= _FIRST_WITH_BF16

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.capability[0]}{self.capability[1]})"


_taken: list[GpuInfo] = []


def _torch() -> Any:
    from trimtab.engine import torch

    return torch


def _has_driver() -> bool:
    if Path(_WSL_DEVICE).exists():  # which WSL has for a GPU of any maker
        return ctypes.util.find_library("cuda") is not None
    return any(Path(name).exists() for name in _DRIVER_FILES)


def _is_on_bus() -> bool:
    """Whether the machine has an NVIDIA display controller, be there a driver or not."""
    return any(
        (device / "vendor").read_text().startswith("0x10de")
        and (device / "class").read_text().startswith("0x03")
        for device in Path(_PCI_DEVICES).glob("*")
    )


def _absence() -> str | None:
    """Why no GPU is to be expected, if none is."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES is {visible or 'empty'}"
    return None if _has_driver() or _is_on_bus() else "this machine has no NVIDIA GPU"


def obstacle() -> str | None:
    """Why no GPU can be used, if none can."""
    if reason := _absence():
        return reason
    if not _has_driver():
        return "no NVIDIA driver is loaded, or the container was started without --gpus"
    torch = _torch()
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is a build without CUDA"
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()  # is_available would tell its reason only to the first who asks
    except (RuntimeError, AssertionError) as error:
        reason = " ".join(str(error).partition("\nException raised from")[0].split())
        return f"torch cannot start CUDA {torch.version.cuda} ({reason}){_hint_for(reason)}"
    return _lack_of_code(describe(0))


def _hint_for(reason: str) -> str:
    if "too old" in reason:
        return f"; CUDA 13 needs driver 580, and for an older one there is {older_torch()}"
    if "No CUDA GPUs" not in reason:
        return ""
    if "SLURM_JOB_ID" in os.environ:
        return "; a Slurm job has to ask for them, with --gpus-per-node"
    return "; see CUDA_VISIBLE_DEVICES and nvidia-smi"


def older_torch() -> str:
    version = str(_torch().__version__).partition("+")[0]
    return (
        f"`pip install torch=={version}+cu126 --index-url https://download.pytorch.org/whl/cu126`"
    )


def _lack_of_code(gpu: GpuInfo) -> str | None:
    """Machine code runs on later GPUs of its major version, and PTX on all later ones."""
    if not (built := _torch().cuda.get_arch_list()):  # the build does not say
        return None
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(built)):
        code = (int(major), int(minor))
        if code <= gpu.capability and (kind == "compute" or code[0] == gpu.capability[0]):
            return None
    hint = f"; {older_torch()} has it" if (5, 0) <= gpu.capability < (7, 5) else ""
    return f"torch {_torch().__version__} has no code for the {gpu}, only {' '.join(built)}{hint}"


def best_device() -> str:
    """A GPU that is there but cannot be used is still the default, so that a job is refused."""
    return "cpu" if obstacle() and _absence() else "cuda"


def count() -> int:
    return 0 if obstacle() else int(_torch().cuda.device_count())


def describe(index: int) -> GpuInfo:
    """It starts no CUDA context, so a launcher can ask without taking the ranks' memory."""
    facts = _torch().cuda.get_device_properties(index)
    uuid = f"GPU-{facts.uuid}"
    capability = (facts.major, facts.minor)
    return GpuInfo(index, facts.name, uuid, capability, facts.total_memory, _free_bytes(uuid))


def least_free(ranks: int) -> int:
    return min(gpu.free_bytes or gpu.total_bytes for gpu in map(describe, range(ranks)))


def has_bf16() -> bool:
    """True without a GPU, since a plan is then for another machine."""
    return all(describe(index).has_bf16 for index in range(count()))


def _unusable(reason: str) -> InputError:
    subject = "device is cuda" if _absence() else "this machine has a GPU"
    return InputError(f"{subject}, but {reason}; mend that, or set device to cpu")


def require(bf16: bool) -> None:
    if reason := obstacle():
        raise _unusable(reason)
    if bf16 and not has_bf16():
        old = next(gpu for gpu in map(describe, range(count())) if not gpu.has_bf16)
        raise InputError(f"bf16 is on, but the {old} has no bf16; use --fp16 or --bf16 false")


def take(local_rank: int) -> GpuInfo:
    """Makes a GPU this thread's own. A launcher may have left each rank only its own to see."""
    require(bf16=False)
    own = _taken[0] if _taken else describe(local_rank % count())
    if reason := _lack_of_code(own):
        raise _unusable(reason)
    try:
        _torch().cuda.set_device(own.index)  # which starts a context
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        refuse_if_full(own, reason)
        raise _unusable(f"the {own} cannot be used ({reason})") from None
    _taken[:] = [own]
    return own


def refuse_if_full(gpu: GpuInfo, reason: str) -> None:
    """For a library's error from before the job has taken any of its planned memory."""
    if "out of memory" in reason or "ALLOC_FAILED" in reason:
        raise DoesNotFitError(
            f"the {gpu} is full before the job has started ({reason.partition('. ')[0]}); stop "
            "what else runs on it, or name another in CUDA_VISIBLE_DEVICES"
        )


def is_reachable(uuid: str) -> bool:
    """A cgroup puts a GPU out of reach. CUDA_VISIBLE_DEVICES does not, for the driver or NCCL."""
    return _free_bytes(uuid) is not None


def taken() -> GpuInfo:
    return _taken[0]


def _free_bytes(uuid: str) -> int | None:
    """By the driver's management library, which unlike CUDA needs no context."""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            return int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).free)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None
