"""GPT-2, GPT-NeoX and gpt-oss."""

import numpy as np

from trimtab.gguf_export import rope
from trimtab.gguf_export.layout import Layout, Scope
from trimtab.gguf_export.source import Source
from trimtab.gguf_export.tensors import Tensor, stack


def gpt2(source: Source) -> Layout:
    m = Layout(source, "gpt2")
    m.require_gelu("activation_function")
    size = m.keys["feed_forward_length"] = source["n_inner"] or 4 * m.hidden
    m.keys["attention.head_count_kv"] = m.heads
    m.keys["attention.layer_norm_epsilon"] = float(source["layer_norm_epsilon"])
    m.tables("wte")
    m.top.linear("position_embd", "wpe", (source["n_positions"], m.hidden))
    m.top.norm("output_norm", "ln_f", bias=True)
    for layer in m.layers("h"):
        layer.norm("attn_norm", "ln_1", bias=True)
        layer.norm("ffn_norm", "ln_2", bias=True)
        for name, origin, inputs, outputs in (
            ("attn_qkv", "attn.c_attn", m.hidden, 3 * m.hidden),
            ("attn_output", "attn.c_proj", m.hidden, m.hidden),
            ("ffn_up", "mlp.c_fc", m.hidden, size),
            ("ffn_down", "mlp.c_proj", size, m.hidden),
        ):
            weight = layer.stored(f"{origin}.weight", inputs, outputs)
            layer.put(f"{name}.weight", weight.whole().transposed())
            layer.copy(f"{name}.bias", f"{origin}.bias", outputs)
    return m


def gpt_neox(source: Source) -> Layout:
    m, size, bias = Layout(source, "gptneox"), source["intermediate_size"], source["attention_bias"]
    m.require_gelu("hidden_act")
    rope.add(m, rope.BY_KEYS, dim=rope.partial(m))
    m.keys |= {
        "attention.head_count_kv": m.heads,
        "attention.layer_norm_epsilon": float(source["layer_norm_eps"]),
        "use_parallel_residual": bool(source["use_parallel_residual"]),
    }
    m.tables("embed_in", can_tie=False)
    m.top.norm("output_norm", "final_layer_norm", bias=True)
    # Each head has its q, k and v together, whereas llama.cpp has all of q first.
    order = np.arange(3 * m.hidden).reshape(m.heads, 3, -1).swapaxes(0, 1).ravel()
    for layer in m.layers():
        layer.norm("attn_norm", "input_layernorm", bias=True)
        layer.linear("attn_qkv", "attention.query_key_value", (len(order), m.hidden), bias, order)
        layer.linear("attn_output", "attention.dense", (m.hidden, m.hidden), bias)
        if not bias:
            layer.put("attn_qkv.bias", Tensor.of(np.zeros(len(order))))
            layer.put("attn_output.bias", Tensor.of(np.zeros(m.hidden)))
        layer.norm("ffn_norm", "post_attention_layernorm", bias=True)
        layer.linear("ffn_up", "mlp.dense_h_to_4h", (size, m.hidden), bias=True)
        layer.linear("ffn_down", "mlp.dense_4h_to_h", (m.hidden, size), bias=True)
    return m


def gpt_oss(source: Source) -> Layout:
    m = Layout(source, "gpt-oss")
    for key, fixed in (("swiglu_limit", 7), ("swiglu_alpha", 1.702)):
        if source.config.get(key, fixed) != fixed:
            source.refuse(key, f"uses {fixed}")
    if not source["attention_bias"]:
        source.refuse("attention_bias", "needs gpt-oss's biases")
    rope.add(m, rope.BY_KEYS)
    m.windows()
    m.routing(
        source["num_local_experts"], source["num_experts_per_tok"], source["intermediate_size"]
    )
    m.tables(can_tie=False)
    m.top.norm("output_norm", "norm")
    for layer in m.layers():
        layer.norm("attn_norm", "input_layernorm")
        layer.attention(bias=True)
        layer.copy("attn_sinks.weight", "self_attn.sinks", m.heads)
        layer.norm("post_attention_norm", "post_attention_layernorm")
        _experts(m, layer)
    return m


def _experts(m: Layout, layer: Scope) -> None:
    """Their matrices are stored transposed, with the columns of gate and up taking turns."""
    count, size = m.keys["expert_count"], m.keys["expert_feed_forward_length"]
    layer.linear("ffn_gate_inp", "mlp.router", (count, m.hidden), bias=True)
    for name, origin, inputs, outputs, columns in (
        ("gate", "gate_up_proj", m.hidden, size, slice(0, None, 2)),
        ("up", "gate_up_proj", m.hidden, size, slice(1, None, 2)),
        ("down", "down_proj", size, m.hidden, slice(None)),
    ):
        width = outputs * (columns.step or 1)
        weights = layer.stored(f"mlp.experts.{origin}", count, inputs, width)
        biases = layer.stored(f"mlp.experts.{origin}_bias", count, width)
        matrices = [weights.rows(range(i * inputs, (i + 1) * inputs)) for i in range(count)]
        transposed = [matrix.columns(columns).transposed() for matrix in matrices]
        layer.put(f"ffn_{name}_exps.weight", stack(transposed))
        layer.put(f"ffn_{name}_exps.bias", biases.whole().columns(columns))
