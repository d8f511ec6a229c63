"""Qwen 2, 3 and 3.5. On text, Qwen3-VL's model is a Qwen3."""

import numpy as np

from trimtab.gguf_export import rope
from trimtab.gguf_export.layout import Layout, Scope
from trimtab.gguf_export.source import Source
from trimtab.gguf_export.tensors import Array


def _qwen(source: Source, architecture: str) -> Layout:
    """But for the MLPs."""
    m = Layout(source, architecture)
    m.require_silu()
    if architecture != "qwen2":
        m.require_unset("attention_bias")
    else:
        m.require_square_attention()
    rope.add(m, rope.BY_KEYS)
    m.stay_within_window()
    m.tables()
    m.top.norm("output_norm", "norm")
    for layer in m.layers():
        layer.norm("attn_norm", "input_layernorm")
        layer.attention(bias=architecture == "qwen2")
        if architecture != "qwen2":
            layer.head_norms()
        layer.norm("ffn_norm", "post_attention_layernorm")
    return m


def _dense(source: Source, architecture: str) -> Layout:
    m = _qwen(source, architecture)
    for layer in m.layers():
        layer.mlp(source["intermediate_size"])
    return m


def qwen2(source: Source) -> Layout:
    return _dense(source, "qwen2")


def qwen3(source: Source) -> Layout:
    return _dense(source, "qwen3")


def _routing(m: Layout) -> None:
    count = m.source.get("num_experts") or m.source["num_local_experts"]
    m.routing(count, m.source["num_experts_per_tok"], m.source["moe_intermediate_size"])


def qwen3_moe(source: Source) -> Layout:
    m = _qwen(source, "qwen3moe")
    if source["mlp_only_layers"]:
        source.refuse("mlp_only_layers", "has experts in every layer")
    if source["decoder_sparse_step"] != 1:
        source.refuse("decoder_sparse_step", "has experts in every layer")
    if not source["norm_topk_prob"]:
        source.refuse("norm_topk_prob", "always normalises the experts' weights")
    _routing(m)
    for layer in m.layers():
        layer.experts()
    return m


def qwen3_5(source: Source) -> Layout:
    routed = source["model_type"] == "qwen3_5_moe_text"
    m = Layout(source, "qwen35moe" if routed else "qwen35")
    m.require_silu()
    m.require_unset("attention_bias")
    if source["linear_value_head_dim"] != source["linear_key_head_dim"]:
        source.refuse("linear_value_head_dim", "needs it to equal linear_key_head_dim")
    dim = rope.partial(m)
    rope.add(m, rope.BY_KEYS, dim=dim)
    m.keys |= {
        # On text, the three sections have the same positions. They take the pairs in turn.
        "rope.dimension_sections": [len(range(first, dim // 2, 3)) for first in range(3)] + [0],
        "full_attention_interval": m.period("linear_attention"),
        "ssm.conv_kernel": source["linear_conv_kernel_dim"],
        "ssm.state_size": source["linear_key_head_dim"],
        "ssm.group_count": source["linear_num_key_heads"],
        "ssm.time_step_rank": source["linear_num_value_heads"],
        "ssm.inner_size": source["linear_num_value_heads"] * source["linear_value_head_dim"],
    }
    if routed:
        _routing(m)
        m.keys["expert_shared_feed_forward_length"] = source["shared_expert_intermediate_size"]
    m.norm_offset = 1
    m.tables()
    m.top.norm("output_norm", "norm")
    for layer, kind in zip(m.layers(), source["layer_types"], strict=True):
        layer.norm("attn_norm", "input_layernorm")
        if kind == "full_attention":
            layer.attention(gated=True)
            layer.head_norms()
        else:
            _delta_rule(m, layer)
        layer.norm("post_attention_norm", "post_attention_layernorm")
        if routed:
            layer.experts()
            layer.mlp(source["shared_expert_intermediate_size"], "mlp.shared_expert", "_shexp")
            gate = layer.stored("mlp.shared_expert_gate.weight", 1, m.hidden)
            layer.put("ffn_gate_inp_shexp.weight", gate.whole().shaped(m.hidden))
        else:
            layer.mlp(source["intermediate_size"])
    return m


def _delta_rule(m: Layout, layer: Scope) -> None:
    """Transformers groups the value heads by their key head. llama.cpp takes the keys in turn."""
    key_heads, count = m.keys["ssm.group_count"], m.keys["ssm.time_step_rank"]
    dim, width = m.keys["ssm.state_size"], m.keys["ssm.conv_kernel"]

    def in_turn(size: int) -> Array:
        return np.arange(count * size).reshape(key_heads, -1, size).swapaxes(0, 1).ravel()

    heads, values, before = in_turn(1), in_turn(dim), 2 * key_heads * dim
    mixed = np.concatenate([np.arange(before), before + values])
    for name, origin, order in (
        ("attn_qkv", "qkv", mixed),
        ("attn_gate", "z", values),
        ("ssm_alpha", "a", heads),
        ("ssm_beta", "b", heads),
    ):
        layer.linear(name, f"linear_attn.in_proj_{origin}", (len(order), m.hidden), order=order)
    filters = layer.stored("linear_attn.conv1d.weight", len(mixed), 1, width)
    layer.put("ssm_conv1d.weight", filters.rows(mixed))
    layer.put("ssm_dt.bias", layer.stored("linear_attn.dt_bias", count).rows(heads))
    layer.put("ssm_a", layer.stored("linear_attn.A_log", count).rows(heads))
    layer.change("ssm_a", lambda logs: -np.exp(logs))
    layer.copy("ssm_norm.weight", "linear_attn.norm.weight", dim)
    layer.linear("ssm_out", "linear_attn.out_proj", (m.hidden, len(values)))
    layer.change("ssm_out.weight", lambda rows: rows[:, values])
