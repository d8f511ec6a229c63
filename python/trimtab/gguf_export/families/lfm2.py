"""LFM2."""

from trimtab.gguf_export import rope
from trimtab.gguf_export.layout import Layout
from trimtab.gguf_export.source import Source


def _mlp_size(source: Source) -> int:
    size: int = source["intermediate_size"]
    if source["block_auto_adjust_ff_dim"]:
        size = int(2 * size / 3)
        if (multiplier := source["block_ffn_dim_multiplier"]) is not None:
            unit: int = source["block_multiple_of"]
            size = -(-int(multiplier * size) // unit) * unit
    return size


def lfm2(source: Source) -> Layout:
    m, width, size = Layout(source, "lfm2"), source["conv_L_cache"], _mlp_size(source)
    m.require_unset("conv_bias")
    m.require_both_types()
    m.require_square_attention()
    if width < 2:
        source.refuse("conv_L_cache", "needs at least 2")
    rope.add(m, rope.BY_KEYS)
    attends = [kind == "full_attention" for kind in source["layer_types"]]
    m.keys |= {
        "attention.head_count_kv": [m.kv_heads * has for has in attends],
        "attention.layer_norm_rms_epsilon": float(source["norm_eps"]),
        "feed_forward_length": size,
        "shortconv.l_cache": width,
    }
    m.tables()
    m.top.norm("token_embd_norm", "embedding_norm")
    for layer, has_attention in zip(m.layers(), attends, strict=True):
        layer.norm("attn_norm", "operator_norm")
        if has_attention:
            layer.attention(out="out_proj")
            layer.head_norms("layernorm")
        else:
            filters = layer.stored("conv.conv.weight", m.hidden, 1, width)
            layer.put("shortconv.conv.weight", filters.rows(range(m.hidden)))
            layer.linear("shortconv.in_proj", "conv.in_proj", (3 * m.hidden, m.hidden))
            layer.linear("shortconv.out_proj", "conv.out_proj", (m.hidden, m.hidden))
        layer.norm("ffn_norm", "ffn_norm")
        layer.mlp(size, "feed_forward")
    return m
