"""Gemma 2, 3 and 4."""

import math

from trimtab.gguf_export import rope
from trimtab.gguf_export.layout import Layout, Scope
from trimtab.gguf_export.source import Source
from trimtab.gguf_export.tensors import Tensor


def _gemma(source: Source, architecture: str, norm_offset: float) -> Layout:
    """But for attention and the MLPs."""
    m = Layout(source, architecture)
    m.require_gelu("hidden_activation")
    m.require_unset("attention_bias")
    m.keys["final_logit_softcapping"] = float(source["final_logit_softcapping"] or 0)
    m.norm_offset = norm_offset
    m.tables()
    m.top.norm("output_norm", "norm")
    for layer in m.layers():
        layer.norm("attn_norm", "input_layernorm")
        layer.norm("post_attention_norm", "post_attention_layernorm")
        layer.norm("ffn_norm", "pre_feedforward_layernorm")
        layer.norm("post_ffw_norm", "post_feedforward_layernorm")
    return m


def _query_scale(m: Layout, layers_of_27b: int) -> float:
    """What queries need, as llama.cpp guesses query_pre_attn_scalar from the number of layers."""
    assumed = m.hidden // m.heads if m.depth == layers_of_27b else m.head_dim
    return math.sqrt(assumed / m.source["query_pre_attn_scalar"])


def gemma2(source: Source) -> Layout:
    m = _gemma(source, "gemma2", 1)
    if "output.weight" in m.tensors:
        source.refuse("tie_word_embeddings", "always ties Gemma 2's head", False)
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        m.keys[key] = float(source[key] or source.refuse(key, "always caps Gemma 2's logits"))
    rope.add(m, rope.BY_KEYS)
    m.windows()
    scale = _query_scale(m, 46)
    for layer in m.layers():
        layer.attention()
        layer.change("attn_q.weight", lambda rows: rows * scale)
        layer.mlp(source["intermediate_size"])
    return m


def gemma3(source: Source) -> Layout:
    m = _gemma(source, "gemma3", 1)
    slides = "sliding_attention" in source["layer_types"]
    kinds = ("default", "linear") if slides else rope.BY_KEYS  # YaRN would reach all layers
    rope.add(m, kinds, source["rope_parameters"]["full_attention"])
    if slides:
        m.windows()
        m.keys["rope.freq_base_swa"] = rope.unscaled_base(m)
    scale = _query_scale(m, 62)
    for layer in m.layers():
        layer.attention()
        layer.head_norms()
        layer.change("attn_q_norm.weight", lambda weights: weights * scale)
        layer.mlp(source["intermediate_size"])
    return m


def gemma4(source: Source) -> Layout:
    m = _gemma(source, "gemma4", 0)
    m.require_both_types()
    slides = [kind == "sliding_attention" for kind in source["layer_types"]]
    owners = m.depth - source["num_kv_shared_layers"]
    if owners < m.depth and slides[:owners][-2:] != [True, False]:
        source.refuse(
            "num_kv_shared_layers", "needs a sliding and then a full layer just before those"
        )
    own = {int(i): keys for i, keys in (source.get("per_layer_config") or {}).items()}
    dims = [own.get(i, {}).get("head_dim", m.head_dim) for i in range(m.depth)]
    kv_heads = [own.get(i, {}).get("num_key_value_heads", m.kv_heads) for i in range(m.depth)]
    dim_of = dict(zip(slides, dims, strict=True))
    if dims != [dim_of[kind] for kind in slides]:
        source.refuse("per_layer_config", "has one head_dim for each type of layer")
    full, sliding = dim_of[False], dim_of[True]
    rope.add(m, ("default", *rope.BY_DIVISORS), source["rope_parameters"]["full_attention"], full)
    m.tensors.setdefault("rope_freqs.weight", Tensor.of([1] * (full // 2)))
    wide = [source["use_double_wide_mlp"] and 0 < owners <= i for i in range(m.depth)]
    sizes = [source["intermediate_size"] * (1 + doubled) for doubled in wide]
    m.keys |= {
        "feed_forward_length": sizes if any(wide) else sizes[0],
        "attention.head_count_kv": kv_heads if len(set(kv_heads)) > 1 else kv_heads[0],
        "attention.key_length": full,
        "attention.value_length": full,
        "attention.key_length_swa": sliding,
        "attention.value_length_swa": sliding,
        "attention.sliding_window": source["sliding_window"],
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": m.depth - owners,
        "rope.dimension_count_swa": sliding,
        "rope.freq_base_swa": rope.unscaled_base(m),
        "embedding_length_per_layer_input": source["hidden_size_per_layer_input"] or 0,
    }
    for i, layer in enumerate(m.layers()):
        inner, shared = m.heads * dims[i], kv_heads[i] * dims[i]
        layer.linear("attn_q", "self_attn.q_proj", (inner, m.hidden))
        layer.norm("attn_q_norm", "self_attn.q_norm", dims[i])
        if i < owners:
            layer.linear("attn_k", "self_attn.k_proj", (shared, m.hidden))
            layer.norm("attn_k_norm", "self_attn.k_norm", dims[i])
            if slides[i] or not source["attention_k_eq_v"]:
                layer.linear("attn_v", "self_attn.v_proj", (shared, m.hidden))
        layer.linear("attn_output", "self_attn.o_proj", (m.hidden, inner))
        layer.mlp(sizes[i])
        layer.copy("layer_output_scale.weight", "layer_scalar", 1)
        if source["enable_moe_block"]:
            _experts(m, layer)
    if width := source["hidden_size_per_layer_input"]:
        _layer_inputs(m, width)
    return m


def _experts(m: Layout, layer: Scope) -> None:
    count = m.source["num_experts"]
    m.routing(count, m.source["top_k_experts"], m.source["moe_intermediate_size"])
    layer.experts("router.proj", "experts")
    layer.copy("ffn_gate_inp.scale", "router.scale", m.hidden)
    layer.copy("ffn_down_exps.scale", "router.per_expert_scale", count)
    layer.norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2")
    layer.norm("post_ffw_norm_1", "post_feedforward_layernorm_1")
    layer.norm("post_ffw_norm_2", "post_feedforward_layernorm_2")


def _layer_inputs(m: Layout, width: int) -> None:
    m.top.linear("per_layer_token_embd", "embed_tokens_per_layer", (m.words, m.depth * width))
    m.top.linear("per_layer_model_proj", "per_layer_model_projection", (m.depth * width, m.hidden))
    m.top.norm("per_layer_proj_norm", "per_layer_projection_norm", width)
    for layer in m.layers():
        layer.linear("inp_gate", "per_layer_input_gate", (width, m.hidden))
        layer.linear("proj", "per_layer_projection", (m.hidden, width))
        layer.norm("post_norm", "post_per_layer_input_norm")
