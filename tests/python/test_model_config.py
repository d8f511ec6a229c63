"""The limits on a config's sizes, and the keys that must not be passed over."""

import json

import pytest

from random_jobs import FAMILIES
from reference import count_parameters

LLAMA = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 128,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 64,
}
GPT2 = {"model_type": "gpt2", "vocab_size": 100, "n_embd": 16, "n_layer": 1, "n_head": 2}
NEOX = LLAMA | {"model_type": "gpt_neox", "num_attention_heads": 2}
QWEN3_5 = LLAMA | {"model_type": "qwen3_5_text"}
GEMMA3 = LLAMA | {"model_type": "gemma3_text"}
GEMMA4 = LLAMA | {"model_type": "gemma4_text", "vocab_size_per_layer_input": 100}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
WIDE = {"hidden_size": 2**16, "head_dim": 128}


@pytest.fixture
def folder(tmp_path):
    def write(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("config", "key", "limit"),
    [
        (LLAMA, "hidden_size", 2**16),
        (LLAMA, "intermediate_size", 2**20),
        (LLAMA, "num_hidden_layers", 1024),
        (LLAMA, "num_attention_heads", 1024),
        (LLAMA, "num_key_value_heads", 1024),
        (LLAMA, "head_dim", 4096),
        (LLAMA, "vocab_size", 2**22),
        (LLAMA | {"model_type": "mistral"}, "sliding_window", 2**31 - 1),
        (LLAMA | {"rope_scaling": YARN}, "original_max_position_embeddings", 2**31 - 1),
        (NEOX, "hidden_size", 2**16),
        (GPT2, "n_embd", 2**16),
        (GPT2, "n_inner", 2**20),
        (GPT2, "n_layer", 1024),
        (GPT2, "n_head", 1024),
        (GPT2, "n_positions", 2**22),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else value,
)
def test_a_size_past_its_limit(trimtab, folder, config, key, limit):
    for size in (limit + 1, 2**63, 10**30):
        settings = {"model_name_or_path": folder(config | {key: size})}
        trimtab.refuses("plan", settings, "config.json", f'"{key}" is', f"from 1 to {limit}")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            LLAMA | dict.fromkeys(["hidden_size", "num_attention_heads", "head_dim"], 2**22),
            '"hidden_size" is 4194304',
        ),
        (LLAMA | WIDE | {"vocab_size": 2**22}, '"vocab_size" is 4194304: with a hidden size'),
        (
            LLAMA | WIDE | {"intermediate_size": 2**20, "num_hidden_layers": 6},
            '"num_hidden_layers" is 6: with a hidden size',
        ),
        (GPT2 | {"n_embd": 2**16, "n_head": 64, "n_positions": 2**22}, '"n_positions" is'),
        (GPT2 | {"n_embd": 2**16, "n_head": 64, "n_layer": 99}, '"n_layer" is 99: with'),
        (GPT2 | {"n_embd": 2**16}, '"n_embd" is 65536: each of the 2 heads'),
        (LLAMA | {"rms_norm_eps": 1e300}, '"rms_norm_eps" is 1e+300'),
        (LLAMA | {"rope_theta": 1e-300}, '"rope_theta" is 1e-300'),
        (LLAMA | {"rope_scaling": {"type": "linear", "factor": 1e-60}}, '"rope_scaling.factor"'),
        (LLAMA | {"rope_scaling": YARN, "rope_theta": 1}, '"rope_theta" is 1'),
        (LLAMA | {"rope_scaling": json.loads("[" * 99 + "]" * 99)}, "nested more than 64"),
        (LLAMA | {"attention_dropout": 1}, '"attention_dropout" is 1: expected a probability'),
        (GPT2 | {"resid_pdrop": -0.1}, '"resid_pdrop" is -0.1'),
        (GPT2 | {"num_attention_heads": 4}, "another name for n_head, which is 2"),
        (NEOX | {"head_dim": 32}, '"head_dim" is 32'),
        (LLAMA | {"per_layer_config": {"0": {"rms_norm_eps": 0.1}}}, '"per_layer_config" is'),
        (LLAMA | {"rope_parameters": {"full_attention": YARN}}, '"rope_parameters.full_attention"'),
        (LLAMA | {"transformers_weights": "other.safetensors"}, '"transformers_weights" is'),
        (QWEN3_5 | {"attn_output_gate": False}, '"attn_output_gate" is false'),
        (QWEN3_5 | {"output_gate_type": "sigmoid"}, '"output_gate_type" is'),
        (QWEN3_5 | {"linear_num_value_heads": 24}, "the 16 key heads must divide it"),
        (QWEN3_5 | {"layer_types": ["conv"]}, "expected full_attention or linear_attention"),
        (GEMMA3 | {"use_bidirectional_attention": True}, '"use_bidirectional_attention" is'),
        (GEMMA3 | {"attn_logit_softcapping": 50}, '"attn_logit_softcapping" is 50'),
        (GEMMA3 | {"rope_parameters": YARN}, '"rope_parameters.factor" is'),
        (GEMMA4 | {"use_bidirectional_attention": "all"}, '"use_bidirectional_attention" is'),
        (GEMMA4 | {"num_kv_shared_layers": 1}, '"num_kv_shared_layers" is 1'),
        (GEMMA4 | {"vocab_size_per_layer_input": 99}, '"vocab_size_per_layer_input" is 99'),
        (GEMMA4 | {"per_layer_config": {"0": {"hidden_size": 8}}}, '"per_layer_config.0.hidden'),
        (LLAMA | {"model_type": "granite", "logits_scaling": 0}, '"logits_scaling" is 0'),
        ({"model_type": "gemma3"}, '"text_config" is missing'),
        ({"model_type": "mistral3", "text_config": LLAMA}, '"text_config.model_type" is "llama"'),
        (
            {"model_type": "gemma3", "text_config": GEMMA3 | {"final_logit_softcapping": 30}},
            '"text_config.final_logit_softcapping" is 30',
        ),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else value,
)
def test_refused_by_its_key(trimtab, folder, config, expected):
    trimtab.refuses("plan", {"model_name_or_path": folder(config)}, "config.json", expected)


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"gpt2", "gpt_neox"}))
def test_what_is_left_out_is_the_familys_default(trimtab, folder, family):
    model = folder(LLAMA | {"model_type": family, "vocab_size": 262144, "num_hidden_layers": 7})
    plan = trimtab.ok("plan", model_name_or_path=model, max_length=16, use_peft=False).out
    assert f"{count_parameters(model):,}" in plan


def test_per_layer_embeddings_take_no_new_words(trimtab, folder):
    settings = {"model_name_or_path": folder(GEMMA4), "additional_special_tokens": "<new>"}
    trimtab.refuses("plan", settings, "per-layer embeddings cannot be resized")
