"""DeepSeek-V3 and GLM's lite models: latent attention, and experts chosen by a sigmoid."""

import math

import numpy as np

from trimtab.gguf_export import rope
from trimtab.gguf_export.layout import Layout, Scope, in_pairs
from trimtab.gguf_export.source import Source
from trimtab.gguf_export.tensors import Array, stack

_SIGMOID = 2


def deepseek(source: Source) -> Layout:
    m = Layout(source, "deepseek2")
    m.require_silu()
    m.require_unset("attention_bias")
    rank, turning = source["kv_lora_rank"], source["qk_rope_head_dim"]
    taken_for_lite = m.depth in (26, 27) or (m.depth, m.words) == (48, 128256)
    if source["q_lora_rank"] and taken_for_lite:
        source.refuse("q_lora_rank", f"takes a model of {m.depth} layers to have none")
    if not source["n_shared_experts"]:
        source.refuse("n_shared_experts", "needs one at least")
    rope.add(m, ("default", "yarn"), dim=turning)
    if source["rope_parameters"]["rope_type"] == "yarn":
        _scale_scores(m)
    size, dense = source["moe_intermediate_size"], _dense_layers(m)
    m.routing(source["n_routed_experts"], source["num_experts_per_tok"], size)
    m.keys |= {
        "attention.head_count_kv": 1,
        "attention.key_length": rank + turning,
        "attention.value_length": rank,
        "attention.key_length_mla": source["qk_nope_head_dim"] + turning,
        "attention.value_length_mla": source["v_head_dim"],
        "attention.q_lora_rank": source["q_lora_rank"] or 0,
        "attention.kv_lora_rank": rank,
        "leading_dense_block_count": dense,
        "expert_shared_count": source["n_shared_experts"],
        "expert_group_count": source["n_group"],
        "expert_group_used_count": source["topk_group"],
        "expert_weights_scale": float(source["routed_scaling_factor"]),
        "expert_weights_norm": bool(source["norm_topk_prob"]),
        "expert_gating_func": _SIGMOID,
    }
    m.tables()
    m.top.norm("output_norm", "norm")
    for i, layer in enumerate(m.layers()):
        layer.norm("attn_norm", "input_layernorm")
        _attention(m, layer)
        layer.norm("ffn_norm", "post_attention_layernorm")
        if i < dense:
            layer.mlp(source["intermediate_size"])
        else:
            layer.experts()
            bias = "mlp.gate.e_score_correction_bias"
            layer.copy("exp_probs_b.bias", bias, source["n_routed_experts"])
            layer.mlp(size * source["n_shared_experts"], "mlp.shared_experts", "_shexp")
    return m


def _dense_layers(m: Layout) -> int:
    if m.source["model_type"] == "deepseek_v3":
        return min(int(m.source["first_k_dense_replace"]), m.depth)
    types: list[str] = m.source["mlp_layer_types"]
    if types != sorted(types):
        m.source.refuse("mlp_layer_types", "needs the dense layers first")
    return types.count("dense")


def _scale_scores(m: Layout) -> None:
    """Here llama.cpp multiplies what turns by attn_factor alone, and all scores by the square of
    attn_factor * (1 + yarn_log_multiplier * log(factor)).
    """
    factor = m.keys["rope.scaling.factor"]
    if factor > 1:
        turned = m.keys["rope.scaling.attn_factor"] * rope.growth(factor)
        scores = rope.growth(factor, m.source["rope_parameters"].get("mscale_all_dim") or 0)
        multiplier = (scores / turned - 1) / math.log(factor)
        m.keys["rope.scaling.attn_factor"] = turned
        m.keys["rope.scaling.yarn_log_multiplier"] = multiplier or 1e-12  # 0 means another rule


def _attention(m: Layout, layer: Scope) -> None:
    source = m.source
    rank, still, turning = (
        source[k] for k in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim")
    )
    values = source["v_head_dim"]

    def order(heads: int, before: int) -> Array:
        rows = np.arange(heads * (before + turning)).reshape(heads, -1)
        if not source["rope_interleave"]:
            rows[:, before:] = rows[:, before + in_pairs(turning, turning)]
        return rows.ravel()

    queries, latent = order(m.heads, still), order(1, rank)
    if q_rank := source["q_lora_rank"]:
        layer.linear("attn_q_a", "self_attn.q_a_proj", (q_rank, m.hidden))
        layer.norm("attn_q_a_norm", "self_attn.q_a_layernorm", q_rank)
        layer.linear("attn_q_b", "self_attn.q_b_proj", (len(queries), q_rank), order=queries)
    else:
        layer.linear("attn_q", "self_attn.q_proj", (len(queries), m.hidden), order=queries)
    shape = (len(latent), m.hidden)
    layer.linear("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", shape, order=latent)
    layer.norm("attn_kv_a_norm", "self_attn.kv_a_layernorm", rank)
    both = layer.stored("self_attn.kv_b_proj.weight", m.heads * (still + values), rank)
    heads = np.arange(both.shape[0]).reshape(m.heads, -1)
    layer.put("attn_k_b.weight", stack([both.rows(head[:still]).transposed() for head in heads]))
    layer.put("attn_v_b.weight", stack([both.rows(head[still:]) for head in heads]))
    layer.linear("attn_output", "self_attn.o_proj", (m.hidden, m.heads * values))
