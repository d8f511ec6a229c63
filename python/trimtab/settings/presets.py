"""Common GPUs by their makers' nominal figures. None has been confirmed on a GPU."""

import re
from typing import NamedTuple


class Gpu(NamedTuple):
    gibibytes: float  # what its driver offers, which is a little below the name
    half_teraflops: float  # dense bf16, or fp16, with sums in fp32
    single_teraflops: float
    # In GB/s; the links in one direction.
    memory_speed: float
    host_link: float
    peer_link: float
    has_bf16: bool = True
    in_cuda_13: bool = True


GPUS = {
    "t4": Gpu(14.5, 65, 8.1, 320, 16, 16, has_bf16=False),
    "v100-16gb": Gpu(15.7, 125, 15.7, 900, 16, 150, has_bf16=False, in_cuda_13=False),
    "v100-32gb": Gpu(31.7, 125, 15.7, 900, 16, 150, has_bf16=False, in_cuda_13=False),
    "a10": Gpu(22, 125, 31.2, 600, 32, 32),
    "l4": Gpu(22, 121, 30.3, 300, 32, 32),
    "l40s": Gpu(44.3, 362, 91.6, 864, 32, 32),
    "rtx-3090": Gpu(23.5, 71, 35.6, 936, 32, 16),
    "rtx-4090": Gpu(23.5, 165, 82.6, 1008, 32, 16),
    "a100-40gb": Gpu(39.3, 312, 19.5, 1555, 32, 300),
    "a100-80gb": Gpu(79.1, 312, 19.5, 2039, 32, 300),
    "h100": Gpu(79.1, 989, 67, 3350, 64, 450),
    "h200": Gpu(139, 989, 67, 4800, 64, 450),
}


def preset_of(gpu_name: str) -> str | None:
    """The presets of GPUs that also come with PCIe are of the faster SXM form."""
    words = set(re.split(r"[\s-]+", gpu_name.lower()))
    if words & {"pcie", "nvl", "laptop", "mig"}:
        return None
    return next((name for name in GPUS if set(name.split("-")) <= words), None)
