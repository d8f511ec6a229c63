"""A model as one of llama.cpp's architectures: its keys and tensors, and parts that most share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trimtab.gguf_export.source import Source
from trimtab.gguf_export.tensors import Array, Stored, Tensor, stack

_SILU = ("silu", "swish")
_GELU = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")


def in_pairs(rows: int, head_dim: int) -> Array:
    """The order of rows that puts side by side what Transformers rotates half a head apart."""
    return np.arange(rows).reshape(-1, 2, head_dim // 2).swapaxes(1, 2).ravel()


class Layout:
    """Keys are without the architecture's name, and a whole number is never given as a float."""

    def __init__(self, source: Source, architecture: str) -> None:
        self.source, self.architecture = source, architecture
        self.hidden: int = source.get("n_embd") or source["hidden_size"]
        self.depth: int = source.get("n_layer") or source["num_hidden_layers"]
        self.heads: int = source.get("n_head") or source["num_attention_heads"]
        self.kv_heads: int = source.get("num_key_value_heads") or self.heads
        self.head_dim: int = source.get("head_dim") or self.hidden // self.heads
        self.words: int = source["vocab_size"]
        self.norm_offset = 0.0
        self.notes: list[str] = []
        self.tensors: dict[str, Tensor] = {}
        self.keys: dict[str, Any] = {
            "vocab_size": self.words,
            "context_length": source.get("n_positions") or source["max_position_embeddings"],
            "embedding_length": self.hidden,
            "block_count": self.depth,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
        }
        if (epsilon := source.get("rms_norm_eps")) is not None:
            self.keys["attention.layer_norm_rms_epsilon"] = float(epsilon)
        if size := source.get("intermediate_size"):
            self.keys["feed_forward_length"] = size

    def layers(self, stem: str = "layers") -> list["Scope"]:
        return [Scope(self, f"blk.{i}.", f"{stem}.{i}.") for i in range(self.depth)]

    @property
    def top(self) -> "Scope":
        return Scope(self, "", "")

    def tables(self, embedding: str = "embed_tokens", can_tie: bool = True) -> None:
        """If llama.cpp cannot tie this architecture's head, the embedding is written twice."""
        source, shape = self.source, (self.words, self.hidden)
        head = table = source.stored(f"{embedding}.weight", *shape).whole()
        tied = source.outer.get("tie_word_embeddings") or source.get("tie_word_embeddings")
        if source.has("lm_head.weight") or not tied:
            head = source.stored("lm_head.weight", *shape).whole()
        self.tensors["token_embd.weight"] = table
        if not (can_tie and tied and (head is table or head.equals(table))):
            self.tensors["output.weight"] = head

    def require_silu(self) -> None:
        if self.source["hidden_act"] not in _SILU:
            self.source.refuse("hidden_act", "has only silu for this family")

    def require_gelu(self, key: str) -> None:
        if self.source[key] not in _GELU:
            self.source.refuse(key, "has only gelu for this family")

    def require_unset(self, *keys: str) -> None:
        for key in filter(self.source.get, keys):
            self.source.refuse(key, "does not have that for this family")

    def require_square_attention(self) -> None:
        if self.heads * self.head_dim != self.hidden:
            self.source.refuse("head_dim", "needs hidden_size over num_attention_heads here")

    def stay_within_window(self) -> None:
        """For an architecture without windows, which is the same model up to a window's length."""
        window, types = self.source.get("sliding_window"), self.source.get("layer_types")
        slides = window and (types is None or "sliding_attention" in types)
        if slides and window < self.keys["context_length"]:
            self.keys["context_length"] = window
            self.notes.append(
                f"llama.cpp has no sliding_window for {self.source['model_type']}, so the file's "
                f"context length is that window, {window:,} tokens"
            )

    def require_both_types(self) -> None:
        if len(set(self.source["layer_types"])) < 2:
            self.source.refuse("layer_types", "needs layers of both types for this family")

    def period(self, other: str) -> int:
        """The number of layers of which each last has full attention, and the rest are `other`."""
        self.require_both_types()
        types: list[str] = self.source["layer_types"]
        period = types.index("full_attention") + 1
        if types != [other if (i + 1) % period else "full_attention" for i in range(self.depth)]:
            self.source.refuse("layer_types", "needs full_attention at even intervals")
        return period

    def windows(self) -> None:
        self.keys["attention.sliding_window"] = self.source["sliding_window"]
        self.keys["attention.sliding_window_pattern"] = self.period("sliding_attention")

    def routing(self, count: int, used: int, size: int) -> None:
        self.keys |= {
            "expert_count": count,
            "expert_used_count": used,
            "expert_feed_forward_length": size,
        }


class Scope:
    """A layer, or what is outside of the layers. Each method takes llama.cpp's name first."""

    def __init__(self, layout: Layout, target: str, origin: str) -> None:
        self._layout, self._target, self._origin = layout, target, origin

    def stored(self, name: str, *shape: int) -> Stored:
        return self._layout.source.stored(self._origin + name, *shape)

    def put(self, name: str, tensor: Tensor) -> None:
        self._layout.tensors[self._target + name] = tensor

    def change(self, name: str, function: Callable[[Array], Array]) -> None:
        self.put(name, self._layout.tensors[self._target + name].map(function))

    def copy(self, name: str, origin: str, *shape: int) -> None:
        self.put(name, self.stored(origin, *shape).whole())

    def norm(self, name: str, origin: str, size: int | None = None, bias: bool = False) -> None:
        size, offset = size or self._layout.hidden, self._layout.norm_offset
        self.copy(f"{name}.weight", f"{origin}.weight", size)
        self.change(f"{name}.weight", lambda values: values + offset)
        if bias:
            self.copy(f"{name}.bias", f"{origin}.bias", size)

    def linear(
        self,
        name: str,
        origin: str,
        shape: tuple[int, int],
        bias: bool = False,
        order: Array | None = None,
    ) -> None:
        rows = range(shape[0]) if order is None else order
        self.put(f"{name}.weight", self.stored(f"{origin}.weight", *shape).rows(rows))
        if bias:
            self.put(f"{name}.bias", self.stored(f"{origin}.bias", shape[0]).rows(rows))

    def attention(
        self, bias: bool = False, paired: bool = False, gated: bool = False, out: str = "o_proj"
    ) -> None:
        """With `paired`, for an architecture that rotates neighbouring channels."""
        m = self._layout
        inner, shared = m.heads * m.head_dim, m.kv_heads * m.head_dim
        for letter, rows in (("q", inner * (1 + gated)), ("k", shared), ("v", shared)):
            order = in_pairs(rows, m.head_dim) if paired and letter != "v" else None
            self.linear(f"attn_{letter}", f"self_attn.{letter}_proj", (rows, m.hidden), bias, order)
        out_bias = bias and m.architecture != "qwen2"
        self.linear("attn_output", f"self_attn.{out}", (m.hidden, inner), out_bias)

    def head_norms(self, stem: str = "norm") -> None:
        for letter in "qk":
            self.norm(f"attn_{letter}_norm", f"self_attn.{letter}_{stem}", self._layout.head_dim)

    def mlp(self, size: int, origin: str = "mlp", suffix: str = "", bias: bool = False) -> None:
        for part, shape in self._projections(size):
            self.linear(f"ffn_{part}{suffix}", f"{origin}.{part}_proj", shape, bias)

    def experts(self, router: str = "mlp.gate", origin: str = "mlp.experts") -> None:
        m = self._layout
        count, size = m.keys["expert_count"], m.keys["expert_feed_forward_length"]
        self.linear("ffn_gate_inp", router, (count, m.hidden))
        fused = m.source.has(f"{self._origin}{origin}.gate_up_proj")
        for part, shape in self._projections(size):
            if not fused:
                names = (f"{origin}.{i}.{part}_proj.weight" for i in range(count))
                tensor = stack([self.stored(name, *shape).whole() for name in names])
            elif part == "down":
                tensor = self.stored(f"{origin}.down_proj", count, *shape).whole()
            else:
                both = self.stored(f"{origin}.gate_up_proj", count, 2 * size, m.hidden)
                firsts = range(size * (part == "up"), 2 * size * count, 2 * size)
                tensor = stack([both.rows(range(first, first + size)) for first in firsts])
            self.put(f"ffn_{part}_exps.weight", tensor)

    def _projections(self, size: int) -> Sequence[tuple[str, tuple[int, int]]]:
        hidden = self._layout.hidden
        return [("gate", (size, hidden)), ("up", (size, hidden)), ("down", (hidden, size))]
