"""The shapes that the GPU's kernels count on from ATen, on the meta device.

The C++ tests run those kernels on stand-ins for these ops. This holds the stand-ins' shapes against
the installed torch; docs/gpu-calls.md lists the rest of what they assume.
"""

import pytest
import torch

aten = torch.ops.aten
TOKENS, HEADS, KV_HEADS, DIM, ROWS, LONGEST = 100, 6, 2, 64, 3, 45


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_flash_attention_takes_grouped_heads_of_a_fused_projection():
    q, k, v = meta(TOKENS, HEADS + 2 * KV_HEADS, DIM).split([HEADS, KV_HEADS, KV_HEADS], dim=1)
    starts = meta(ROWS + 1, dtype=torch.int32)
    rows = (starts, starts, LONGEST, LONGEST)
    out, logsumexp, *_ = aten._flash_attention_forward(q, k, v, *rows, 0.0, True, False, scale=0.1)
    assert out.shape == q.shape
    assert (logsumexp.shape, logsumexp.dtype) == ((HEADS, TOKENS), torch.float32)

    seed = meta(2, dtype=torch.uint64)
    gradients = aten._flash_attention_backward(
        out, q, k, v, out, logsumexp, *rows, 0.0, True, seed, seed, scale=0.1
    )
    assert [gradient.shape for gradient in gradients] == [q.shape, k.shape, v.shape]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_memory_efficient_attention_pads_the_logsumexp_of_each_row(dtype):
    # The forward only: the backward's meta function lacks an argument of its schema.
    x = meta(1, TOKENS, HEADS, DIM, dtype=dtype)
    starts = meta(ROWS + 1, dtype=torch.int32)
    rows = (starts, starts, LONGEST, LONGEST)
    out, logsumexp, *_ = aten._efficient_attention_forward(
        x, x, x, None, *rows, 0.0, 1, True, scale=0.1
    )
    assert out.shape == x.shape
    assert (logsumexp.shape, logsumexp.dtype) == ((ROWS, HEADS, 64), torch.float32)


def test_narrow_operands_multiply_into_fp32():
    total = meta(5, 7, dtype=torch.float32)
    result = aten.addmm.dtype(total, meta(3, 5).t(), meta(3, 7), torch.float32, alpha=0.5)
    assert (result.shape, result.dtype) == (total.shape, torch.float32)
