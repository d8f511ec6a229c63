"""The useful arithmetic of training a row, from a model's config alone and without the engine.

Only matrix products count, at two operations for each multiply-add, and only those that the
gradients of the trainable weights depend on. The model is a Llama or has a Llama's layers.
"""

from collections.abc import Mapping, Sequence
from typing import Any

NO_LABEL = -100


def useful_flops(
    config: Mapping[str, Any], labels: Sequence[int], lora: Mapping[str, Any] | None
) -> int:
    """LoRA is on q, k and v, or all-linear; without it, all trains. `labels` are unshifted."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_size = config.get("head_dim") or hidden // heads
    query_size = heads * head_size
    key_size = config.get("num_key_value_heads", heads) * head_size
    full = lora is None
    everywhere = lora is not None and lora["target_modules"] == "all-linear"

    def linear(tokens: int, inputs: int, outputs: int, trains: bool, passes_back: bool) -> int:
        return 2 * tokens * inputs * outputs * (1 + trains + passes_back)

    def module(tokens: int, inputs: int, outputs: int, passes_back: bool, adapted: bool) -> int:
        flops = linear(tokens, inputs, outputs, full, passes_back)
        if lora is not None and adapted:
            flops += linear(tokens, inputs, lora["r"], True, passes_back)
            flops += linear(tokens, lora["r"], outputs, True, True)
        return flops

    scored = [position for position, label in enumerate(labels[1:]) if label != NO_LABEL]
    read = range(max(scored, default=-1) + 1)  # later tokens affect no loss
    total = linear(len(scored), hidden, config["vocab_size"], full, True)
    layers = config["num_hidden_layers"]
    for layer in range(layers):
        queries = scored if layer == layers - 1 else read
        passes_back = full or layer > 0
        total += module(len(queries), hidden, query_size, passes_back, True)
        total += 2 * module(len(read), hidden, key_size, passes_back, True)
        # Causal attention: two products forward and four backward, for each query and its keys.
        total += 6 * 2 * query_size * sum(position + 1 for position in queries)
        total += module(len(queries), query_size, hidden, True, everywhere)
        total += 3 * module(len(queries), hidden, config["intermediate_size"], True, everywhere)
    return total
