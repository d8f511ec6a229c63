"""The machine's rate on a large product, on all threads: matmul_run.py DTYPE REPORT

Writes the GFLOP/s of each way that torch has to multiply, as the median of several products.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

SIZE = 2048
REPEATS = 15


def products(dtype: torch.dtype) -> dict[str, Callable[[], torch.Tensor]]:
    a, b, out = torch.randn(3, SIZE, SIZE, dtype=dtype)
    ways = {"torch.mm": lambda: torch.mm(a, b.T, out=out)}
    if torch.backends.mkldnn.is_available():
        reordered = torch.ops.mkldnn._reorder_linear_weight(b, SIZE)
        linear = torch.ops.mkldnn._linear_pointwise
        ways["oneDNN"] = lambda: linear(a, reordered, None, "none", [], "")
        if torch.backends.mkl.is_available() and dtype == torch.float32:
            packed = torch.ops.mkl._mkl_reorder_linear_weight(b, SIZE)
            ways["MKL, packed"] = lambda: torch.ops.mkl._mkl_linear(a, packed, b, None, SIZE)
    return ways


def rate(product: Callable[[], torch.Tensor]) -> float:
    started = time.perf_counter()
    product()
    return 2 * SIZE**3 / (time.perf_counter() - started) / 1e9


if __name__ == "__main__":
    ways = products(getattr(torch, sys.argv[1]))
    turns = [{name: rate(product) for name, product in ways.items()} for _ in range(REPEATS + 1)]
    rates = {name: statistics.median(turn[name] for turn in turns[1:]) for name in ways}
    Path(sys.argv[2]).write_text(json.dumps(rates))
