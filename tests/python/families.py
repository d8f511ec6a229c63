"""A small model of each family, with the parts that set it apart."""

import bitsandbytes as bnb
import pytest
from transformers import BitsAndBytesConfig

from reference import load
from support import VOCABULARY, make_model

# Rows have up to 150 tokens, so windows and scalings take part.
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
WINDOWS = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
BOTH_TYPES = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 21}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.7,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.5, 5.0, 7.0, 9.0],
}
QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 14,
}
GEMMA3 = BOTH_TYPES | {
    "head_dim": 22,
    "query_pre_attn_scalar": 13,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_hidden_layers": 6,
    "num_kv_shared_layers": 4,
    "sliding_window": 21,
    "head_dim": 10,
    "global_head_dim": 16,
    "use_double_wide_mlp": True,
    "intermediate_size": 50,
    "hidden_size_per_layer_input": 14,
    "vocab_size_per_layer_input": VOCABULARY,
    "final_logit_softcapping": 3.0,
}
MINISTRAL3 = {
    "head_dim": 20,
    "max_position_embeddings": 256,
    "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0},
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
TOWER |= {"num_hidden_layers": 1}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "depth": 1}
QWEN_TOWER |= {"patch_size": 2, "out_hidden_size": 72, "num_position_embeddings": 4}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}


def around(model_type, tower, **keys):
    return {"around": {"model_type": model_type, "vision_config": tower} | keys}


MULTIMODAL = {
    "qwen3_5": ("qwen3_5_text", QWEN3_5 | around("qwen3_5", QWEN_TOWER)),
    "qwen3_vl": (
        "qwen3_vl_text",
        {"head_dim": 24, "rope_parameters": {"mrope_section": [4, 4, 4]}}
        | around(
            "qwen3_vl", QWEN_TOWER | {"deepstack_visual_indexes": []}, tie_word_embeddings=True
        ),
    ),
    "gemma3": ("gemma3_text", GEMMA3 | around("gemma3", TOWER | {"image_size": 16})),
    "gemma4": ("gemma4_text", GEMMA4 | around("gemma4", GEMMA4_TOWER)),
    "mistral3": (
        "ministral3",
        MINISTRAL3
        | around("mistral3", TOWER | {"model_type": "pixtral"}, tie_word_embeddings=False),
    ),
}
MODELS = {
    "qwen3": ("qwen3", {"head_dim": 24, "tie_word_embeddings": True} | WINDOWS),
    "mistral": ("mistral", {"sliding_window": 17}),
    "gpt_neox": ("gpt_neox", {}),
    "gpt_neox in sequence": (
        "gpt_neox",
        {"use_parallel_residual": False, "hidden_act": "gelu_fast", "attention_bias": False},
    ),
    "gpt2": ("gpt2", {"n_inner": 150, "n_positions": 151, "bos_token_id": 0, "eos_token_id": 1}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "yarn": ("qwen2", {"rope_parameters": YARN, "max_position_embeddings": 256} | WINDOWS),
    "gemma2": (
        "gemma2",
        BOTH_TYPES
        | {"head_dim": 22, "query_pre_attn_scalar": 13}
        | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
    ),
    "gemma4 with keys for values": (
        "gemma4_text",
        BOTH_TYPES
        | {"head_dim": 10, "global_head_dim": 16, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "phi3": (
        "phi3",
        {"rope_parameters": LONGROPE, "sliding_window": 100}
        | {"original_max_position_embeddings": 33, "max_position_embeddings": 256},
    ),
    "olmo2": ("olmo2", {"attention_bias": True}),
    "olmo3": ("olmo3", BOTH_TYPES | {"rope_scaling": YARN, "max_position_embeddings": 256}),
    "smollm3": (
        "smollm3",
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 21},
    ),
    "lfm2": (
        "lfm2",
        {"num_hidden_layers": 3, "full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 7},
    ),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "attention_multiplier": 0.4}
        | {"residual_multiplier": 0.3, "logits_scaling": 1.7},
    ),
} | MULTIMODAL

TWELVE = {"num_experts_per_tok": 3, "moe_intermediate_size": 22, "router_aux_loss_coef": 0.3}
LOCAL = {"num_local_experts": 12, "num_experts_per_tok": 3, "intermediate_size": 22}
LOCAL |= {"router_aux_loss_coef": 0.3}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 19, "qk_rope_head_dim": 6}
LATENT |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 22}
LATENT |= {"num_hidden_layers": 3, "qk_nope_head_dim": 10}
EXPERTS = {
    "qwen3_moe": (
        "qwen3_moe",
        TWELVE | {"num_experts": 12, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    ),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        QWEN3_5
        | TWELVE
        | {"num_experts": 12, "shared_expert_intermediate_size": 26}
        | around("qwen3_5_moe", QWEN_TOWER),
    ),
    "gpt_oss": (
        "gpt_oss",
        LOCAL
        | {"head_dim": 20, "sliding_window": 21, "swiglu_limit": 0.9}
        | {"rope_parameters": YARN | {"truncate": False}, "max_position_embeddings": 256},
    ),
    "mixtral": ("mixtral", LOCAL | {"num_local_experts": 4}),
    "gemma4 with experts": (
        "gemma4_text",
        BOTH_TYPES
        | {"head_dim": 10, "global_head_dim": 16, "hidden_size_per_layer_input": 0}
        | {"enable_moe_block": True, "num_experts": 12, "top_k_experts": 3}
        | {"moe_intermediate_size": 22},
    ),
    "granitemoe": ("granitemoe", LOCAL | MODELS["granite"][1] | {"tie_word_embeddings": True}),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT
        | {"q_lora_rank": 17, "v_head_dim": 12, "first_k_dense_replace": 1}
        | {"n_group": 3, "topk_group": 2, "max_position_embeddings": 256}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        LATENT | {"q_lora_rank": None, "v_head_dim": 20, "n_shared_experts": 2},
    ),
}


def by_turns(names, turn):
    """Both methods for each model, of which every other one is slow; `turn` says which."""
    cases = [
        pytest.param(
            name,
            lora,
            id=f"{'lora' if lora else 'full'}-{name}",
            marks=[pytest.mark.slow] * ((index + lora + turn) % 2),
        )
        for index, name in enumerate(names)
        for lora in (False, True)
    ]
    return pytest.mark.parametrize(("name", "lora"), cases)


def save_model(name, folder, **options):
    family, changes = (MODELS | EXPERTS)[name]
    make_model(
        family, **{"num_attention_heads": 4, "num_hidden_layers": 2} | changes
    ).save_pretrained(folder, **options)
    return folder


def text_layers(folder):
    """PEFT's target_modules for all linear layers but those of a tower."""
    model = load(folder)
    if not hasattr(model.config, "text_config"):
        return "all-linear"
    return [
        name
        for name, module in model.named_modules()
        if "language_model" in name and type(module).__name__ == "Linear"
    ]


def through_4_bits(adapted, base, kind="nf4"):
    """Puts in the weights that bitsandbytes quantises, as it dequantises them."""
    method = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind)
    for name, module in load(base, quantization_config=method, device_map="cpu").named_modules():
        if isinstance(module, bnb.nn.Linear4bit):
            state, own = module.weight.quant_state, adapted.base_model.model.get_submodule(name)
            state.shape = (1, own.weight.numel())  # its AVX-512 kernel takes rows for whole blocks
            values = bnb.functional.dequantize_4bit(module.weight.data, state)
            own.weight.data = values.view_as(own.weight)
    return adapted
