"""Llama, and the families that differ from it in little."""

from trimtab.gguf_export import rope
from trimtab.gguf_export.layout import Layout
from trimtab.gguf_export.source import Source

_ANY_ROPE = (*rope.BY_KEYS, *rope.BY_DIVISORS, "longrope")
_WITH_BIASES = ("llama", "granite", "granitemoe")  # the others' classes have none, or llama.cpp


def _llama(source: Source, architecture: str, ropes: tuple[str, ...] = _ANY_ROPE) -> Layout:
    m, family = Layout(source, architecture), source["model_type"]
    m.require_silu()
    rope.add(m, ropes)
    if family in ("mistral", "mixtral", "ministral3", "smollm3"):
        m.stay_within_window()
    routed, biased = family in ("mixtral", "granitemoe"), family in _WITH_BIASES
    size = source["intermediate_size"]
    if routed:
        m.routing(source["num_local_experts"], source["num_experts_per_tok"], size)
    m.tables()
    m.top.norm("output_norm", "norm")
    for layer in m.layers():
        layer.norm("attn_norm", "input_layernorm")
        layer.attention(bias=biased and source["attention_bias"], paired=True)
        layer.norm("ffn_norm", "post_attention_layernorm")
        if routed:
            layer.experts("mlp.gate" if family == "mixtral" else "mlp.router")
        else:
            layer.mlp(size, bias=biased and source["mlp_bias"])
    return m


def llama(source: Source) -> Layout:
    return _llama(source, "llama")


def ministral3(source: Source) -> Layout:
    m, parameters = _llama(source, "mistral3"), source["rope_parameters"]
    if beta := parameters.get("llama_4_scaling_beta"):
        original = parameters["original_max_position_embeddings"]
        m.keys["attention.temperature_scale"] = float(beta)
        m.keys["rope.scaling.original_context_length"] = original
    return m


def smollm3(source: Source) -> Layout:
    m = _llama(source, "smollm3", rope.BY_KEYS)
    m.require_unset("attention_bias", "mlp_bias")
    if any(bool(source["no_rope_layers"][i]) != (i % 4 != 3) for i in range(m.depth)):
        source.refuse("no_rope_layers", "leaves RoPE out of every fourth layer")
    return m


def granite(source: Source) -> Layout:
    m = _llama(source, source["model_type"])
    for key, setting in (
        ("attention.scale", "attention_multiplier"),
        ("embedding_scale", "embedding_multiplier"),
        ("residual_scale", "residual_multiplier"),
        ("logit_scale", "logits_scaling"),
    ):
        m.keys[key] = float(source[setting] or source.refuse(setting, "takes that for 1"))
    return m


def olmo(source: Source) -> Layout:
    m, parameters = Layout(source, "olmo2"), source["rope_parameters"]
    m.require_silu()
    m.require_unset("attention_bias")
    m.require_square_attention()
    rope.add(m, rope.BY_KEYS, parameters.get("full_attention"))
    if "sliding_attention" in (source.get("layer_types") or ()):
        m.windows()
        if (base := rope.unscaled_base(m)) != m.keys["rope.freq_base"]:
            source.refuse("sliding_attention's rope_theta", "has one for all layers", base)
    m.tables(can_tie=False)
    m.top.norm("output_norm", "norm")
    for layer in m.layers():
        layer.attention()
        layer.norm("attn_q_norm", "self_attn.q_norm", m.heads * m.head_dim)
        layer.norm("attn_k_norm", "self_attn.k_norm", m.kv_heads * m.head_dim)
        layer.norm("post_attention_norm", "post_attention_layernorm")
        layer.mlp(source["intermediate_size"])
        layer.norm("post_ffw_norm", "post_feedforward_layernorm")
    return m


def phi3(source: Source) -> Layout:
    m, size = Layout(source, "phi3"), source["intermediate_size"]
    m.require_silu()
    m.require_square_attention()
    rope.add(m, ("default", "longrope"), dim=rope.partial(m))
    m.stay_within_window()
    m.tables()
    m.top.norm("output_norm", "norm")
    rows = (m.heads + 2 * m.kv_heads) * m.head_dim
    for layer in m.layers():
        layer.norm("attn_norm", "input_layernorm")
        layer.linear("attn_qkv", "self_attn.qkv_proj", (rows, m.hidden))
        layer.linear("attn_output", "self_attn.o_proj", (m.hidden, m.hidden))
        layer.norm("ffn_norm", "post_attention_layernorm")
        layer.linear("ffn_up", "mlp.gate_up_proj", (2 * size, m.hidden))
        layer.linear("ffn_down", "mlp.down_proj", (m.hidden, size))
    return m
