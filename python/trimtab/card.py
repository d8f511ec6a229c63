"""This machine's GPUs, and the one that this process has taken.

Settings are read before torch is loaded, so it is imported only where there is a driver to ask.
"""

import ctypes
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.errors import InputError
from trimtab.terminal import notice

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # the second under WSL
_FIRST_WITH_BF16 = (8, 0)


@dataclass(frozen=True)
class Card:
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


_taken: list[Card] = []


def _torch() -> Any:
    from trimtab.engine import torch

    return torch


def _has_driver() -> bool:
    return any(Path(name).exists() for name in _DRIVER_FILES)


def obstacle() -> str | None:
    """Why no GPU can be used, if none can."""
    if not _has_driver():
        return "this machine has no NVIDIA driver, or the container was started without its GPUs"
    torch = _torch()
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is a build without CUDA"
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    if heard:
        return f"torch cannot start CUDA ({str(heard[0].message).split('. ')[0]})"
    return "torch sees no GPU; see CUDA_VISIBLE_DEVICES and nvidia-smi"


def best_device() -> str:
    reason = obstacle()
    if reason and _has_driver() and "CUDA_VISIBLE_DEVICES" not in reason:
        notice(f"the device is cpu, as {reason}")
    return "cpu" if reason else "cuda"


def count() -> int:
    return 0 if obstacle() else int(_torch().cuda.device_count())


def describe(index: int) -> Card:
    """It starts no CUDA context, so a launcher can ask without taking the ranks' memory."""
    facts = _torch().cuda.get_device_properties(index)
    uuid = f"GPU-{facts.uuid}"
    capability = (facts.major, facts.minor)
    return Card(index, facts.name, uuid, capability, facts.total_memory, _free_bytes(uuid))


def least_free(ranks: int) -> int:
    return min(card.free_bytes or card.total_bytes for card in map(describe, range(ranks)))


def has_bf16() -> bool:
    """True without a GPU, since a plan is then for another machine."""
    return all(describe(index).has_bf16 for index in range(count()))


def require(bf16: bool) -> None:
    if reason := obstacle():
        raise InputError(f"device is cuda, but {reason}; mend that, or set device to cpu")
    if bf16 and not has_bf16():
        old = next(card for card in map(describe, range(count())) if not card.has_bf16)
        raise InputError(f"bf16 is on, but the {old} has no bf16; use --fp16 or --bf16 false")


def take(local_rank: int) -> Card:
    """Makes a GPU this thread's own. A launcher may have left each rank only its own to see."""
    require(bf16=False)
    if not _taken:
        _taken.append(describe(local_rank % count()))
    _torch().cuda.set_device(_taken[0].index)
    return _taken[0]


def taken() -> Card:
    return _taken[0]


def _free_bytes(uuid: str) -> int | None:
    """By the driver's management library, which unlike CUDA needs no context."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    handle = ctypes.c_void_p()
    total_free_used = (ctypes.c_ulonglong * 3)()
    if nvml.nvmlInit_v2() != 0:
        return None
    failed = nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(handle))
    failed = failed or nvml.nvmlDeviceGetMemoryInfo(handle, ctypes.byref(total_free_used))
    nvml.nvmlShutdown()
    return None if failed else total_free_used[1]
