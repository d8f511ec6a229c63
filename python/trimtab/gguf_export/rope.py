"""RoPE and its scalings, as llama.cpp's keys and tensors of divisors."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from trimtab.gguf_export.layout import Layout
from trimtab.gguf_export.tensors import Array, Tensor

Parameters = dict[str, Any]

BY_KEYS = ("default", "linear", "yarn")
BY_DIVISORS = ("llama3", "proportional")  # in an architecture that reads rope_freqs
_STANDS_STILL = 1e30


def add(
    m: Layout, kinds: Collection[str], rope: Parameters | None = None, dim: int | None = None
) -> None:
    """`kinds` are the scalings that the architecture has, and `dim` the channels that turn."""
    rope = rope or m.source["rope_parameters"]
    assert rope is not None
    kind, dim = rope["rope_type"], dim or m.head_dim
    if kind not in kinds:
        m.source.refuse("rope_type", f"has only {', '.join(kinds)} for this family", kind)
    m.keys |= {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": dim}
    if kind == "linear":
        m.keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(rope["factor"])}
    elif kind == "yarn":
        _yarn(m, rope)
    elif kind == "longrope":
        _longrope(m, rope)
    elif kind == "llama3":
        m.tensors["rope_freqs.weight"] = Tensor.of(_llama3(rope, dim))
    elif kind == "proportional":
        turning = int(rope.get("partial_rotary_factor", 1) * dim // 2)
        divisors = np.where(np.arange(dim // 2) < turning, rope.get("factor", 1), _STANDS_STILL)
        m.tensors["rope_freqs.weight"] = Tensor.of(divisors)


def partial(m: Layout) -> int:
    """The channels that turn, in a family that can leave some alone."""
    rope = m.source["rope_parameters"]
    dim = int(m.head_dim * rope.get("partial_rotary_factor", 1))
    if dim % 2:
        share = rope["partial_rotary_factor"]
        m.source.refuse("partial_rotary_factor", "turns an even number of channels", share)
    return dim


def unscaled_base(m: Layout) -> float:
    """Of the layers with a window, where they have a RoPE of their own."""
    rope = m.source["rope_parameters"]["sliding_attention"]
    if rope["rope_type"] != "default":
        m.source.refuse("sliding_attention's rope_type", "does not scale it", rope["rope_type"])
    return float(rope["rope_theta"])


def growth(factor: float, weight: float = 1) -> float:
    """What YaRN multiplies queries and keys by."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _stretch(m: Layout, rope: Parameters) -> float:
    context = m.source["max_position_embeddings"]
    return float(rope.get("factor") or context / rope["original_max_position_embeddings"])


def _yarn(m: Layout, rope: Parameters) -> None:
    factor = _stretch(m, rope)
    if factor < 1:
        m.source.refuse("YaRN's factor", "needs at least 1", factor)
    for key, usual in (("beta_fast", 32), ("beta_slow", 1)):
        if (rope.get(key) or usual) != usual:
            m.source.refuse(f"YaRN's {key}", f"uses {usual}", rope[key])
    if not rope.get("truncate", True):
        if m.architecture != "gpt-oss":
            m.source.refuse("YaRN's truncate", "always truncates", False)
        m.notes.append(
            "YaRN's truncate is false, but llama.cpp always truncates, so as in any GGUF file of "
            "gpt-oss the middle frequencies of RoPE differ a little from Transformers'"
        )
    wanted = rope.get("attention_factor")
    if wanted is None:
        wanted = growth(factor)
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            wanted = growth(factor, rope["mscale"]) / growth(factor, rope["mscale_all_dim"])
    m.keys |= {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        "rope.scaling.attn_factor": wanted / growth(factor),  # llama.cpp supplies the growth
    }


def _longrope(m: Layout, rope: Parameters) -> None:
    original, factor = rope["original_max_position_embeddings"], _stretch(m, rope)
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    m.keys |= {
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": float(rope.get("attention_factor") or usual),
    }
    if m.architecture != "phi3":
        m.keys["rope.scaling.type"] = "longrope"
    for length in ("long", "short"):
        m.tensors[f"rope_factors_{length}.weight"] = Tensor.of(rope[f"{length}_factor"])
    m.notes.append(
        "llama.cpp chooses LongRoPE's factors by the size of its context, not by a text's length; "
        f"run it with -c {original} for texts of up to that many tokens"
    )


def _llama3(rope: Parameters, dim: int) -> Array:
    frequencies = rope["rope_theta"] ** (-np.arange(0, dim, 2) / dim)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]))
