"""Each family's logits in llama.cpp, against Transformers'."""

import random

import gguf
import numpy as np
import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe

import llama_cpp_tools
from families import EXPERTS, LONGROPE, MODELS, YARN
from reference import load
from support import LLAMA3_ROPE, VOCABULARY, edit_json, make_model, make_tokenizer
from trimtab.gguf_export.families import FAMILIES
from trimtab.gguf_export.source import Source

ALL = MODELS | EXPERTS
DELTA = {"linear_value_head_dim": 20}
ROUTED = {"mlp_only_layers": [], "norm_topk_prob": True}
OSS = {"swiglu_limit": 7.0, "rope_parameters": YARN}
FOURTH = {"no_rope_layer_interval": 4, "num_hidden_layers": 5}
NO_WINDOW = {"sliding_window": None, "use_sliding_window": False}
# What llama.cpp needs of the small models that the other tests use.
RUNNABLE = {
    "olmo2": {"attention_bias": False},
    "smollm3": FOURTH | NO_WINDOW,
    "lfm2": {"conv_bias": False},
    "qwen3_5": DELTA,
    "qwen3_5_moe": DELTA,
    "qwen3_moe": ROUTED,
    "gpt_oss": OSS,
}
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
LONG = {"max_position_embeddings": 1024}
WHOLE_LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 33}
WHOLE_LONGROPE |= {"short_factor": [1.5] * 10, "long_factor": [1.0 + i for i in range(10)]}
QUICK = {name: (name, {}) for name in ALL}
QUICK["llama3"] = ("linear", {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 5000.0}})
VARIANTS = {
    "llama with biases": ("linear", UNTIED | {"attention_bias": True, "mlp_bias": True}),
    "llama with longrope": ("linear", LONG | {"rope_parameters": WHOLE_LONGROPE}),
    "yarn without a window": (
        "yarn",
        NO_WINDOW | {"rope_parameters": YARN | {"attention_factor": 0.8}},
    ),
    "phi3 in a short context": (
        "phi3",
        LONG | NO_WINDOW | {"original_max_position_embeddings": 256, "rope_parameters": LONGROPE},
    ),
    "deepseek in halves": (
        "deepseek_v3",
        {"rope_interleave": False, "norm_topk_prob": False, "rope_parameters": YARN},
    ),
    "deepseek as published": (
        "deepseek_v3",
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "gemma2 with yarn": ("gemma2", {"rope_parameters": YARN | {"rope_theta": 500.0}}),
    "gemma2 27b": ("gemma2", {"num_hidden_layers": 46, "layer_types": None}),
    "gemma3 27b": ("gemma3", {"num_hidden_layers": 62, "layer_types": None}),
    "gemma3 without windows": (
        "gemma3",
        {
            "layer_types": ["full_attention"] * 2,
            "rope_scaling": YARN,
        },
    ),
    "granite with biases": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "granite with llama3": ("granite", {"rope_parameters": LLAMA3_ROPE}),
    "granite with longrope": (
        "granite",
        LONG | {"num_attention_heads": 4, "hidden_size": 80, "rope_parameters": WHOLE_LONGROPE},
    ),
    "granitemoe with biases": ("granitemoe", {"attention_bias": True}),
    "mixtral with llama3": ("mixtral", {"head_dim": 18, "rope_parameters": LLAMA3_ROPE}),
    "smollm3 with yarn": ("smollm3", {"rope_parameters": YARN}),
    "qwen3 with yarn": ("qwen3", NO_WINDOW | {"rope_parameters": YARN}),
    "qwen3_5 with yarn": ("qwen3_5", {"head_dim": 64, "rope_parameters": YARN}),
    "lfm2 with yarn": ("lfm2", {"rope_parameters": YARN}),
    "gpt_neox with yarn": ("gpt_neox", {"rope_parameters": YARN}),
    "olmo3 with linear": ("olmo3", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    "gpt_oss with linear": ("gpt_oss", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    **{
        f"{name} tied": (name, TIED | {"around": None})
        for name in ALL
        if name.startswith(("gpt_", "olmo", "phi", "yarn", "qwen3_5", "qwen3_moe", "mis", "deep"))
    },
    **{
        f"{name} untied": (name, UNTIED | {"around": None})
        for name in ("gpt2", "qwen3", "gemma3", "gemma4", "smollm3", "lfm2", "granitemoe")
    },
}
CASES = QUICK | VARIANTS
SLOW = (*VARIANTS, "gpt_neox in sequence", "gemma4 with keys for values", "linear")


def save(folder, name, changes=None, runnable=True, **options):
    family, keys = ALL[name]
    keys = {"num_attention_heads": 4, "num_hidden_layers": 2} | keys
    keys |= RUNNABLE.get(name, {}) if runnable else {}
    make_model(family, **keys | (changes or {})).save_pretrained(folder, **options)
    make_tokenizer().save_pretrained(folder)
    edit_json(folder / "generation_config.json", eos_token_id=1)
    return folder


def key_of(path, name):
    reader = gguf.GGUFReader(path)
    return reader.fields[f"{reader.fields['general.architecture'].contents()}.{name}"].contents()


def error_in_llama_cpp(path, model):
    """The largest difference of a logit, as a share of the largest logit."""
    count = min(150, key_of(path, "context_length"))
    ids = random.Random(0).choices(range(VOCABULARY), k=count)
    with torch.no_grad():
        wanted = model(torch.tensor([ids])).logits[0].numpy()
    return np.abs(llama_cpp_tools.logits(path, ids) - wanted).max() / np.abs(wanted).max()


@pytest.fixture
def reference(monkeypatch):
    """Gives Transformers' model with two of llama.cpp's roundings, and the error to allow."""
    normalize = torch.nn.functional.normalize  # its epsilon bounds the norm, and is not added
    for module in (modeling_qwen3_5, modeling_qwen3_5_moe):
        monkeypatch.setattr(module, "l2norm", lambda x, dim, eps: normalize(x, dim=dim, eps=eps))

    def of(folder):
        model, tolerance = load(folder), 5e-5
        for name, module in model.named_modules():
            if "GELU" in type(module).__name__ and "vis" not in name:
                # It is looked up in a table of fp16, where a value may still take the next step.
                module.forward = lambda x, gelu=module.forward: (
                    gelu(x.half().float()).half().float()
                )
                tolerance = 2 * 2**-10
        return model, tolerance

    return of


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.slow] * (case in SLOW)) for case in CASES],
)
def test_logits_agree(trimtab, tmp_path, reference, case):
    llama_cpp_tools.program("llama-server")
    folder = save(tmp_path / "model", *CASES[case])
    trimtab.ok("export", folder, format="gguf", quantization="f32", output_dir=tmp_path / "out")
    model, tolerance = reference(folder)
    error = error_in_llama_cpp(tmp_path / "out/model.gguf", model)
    print(f"{case}: {error:.1e}")
    assert error < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "granitemoe", "gemma3", "mistral3"])
def test_names_of_modules_and_shards_give_the_same_file(trimtab, tmp_path, name):
    files = []
    for i, options in enumerate([{}, {"save_original_format": False, "max_shard_size": "100KB"}]):
        folder = save(tmp_path / f"model{i}", name, **options)
        trimtab.ok("export", folder, format="gguf", output_dir=tmp_path / f"out{i}")
        files.append((tmp_path / f"out{i}/model.gguf").read_bytes())
    assert files[0] == files[1]


def test_every_family_of_the_engine_is_covered():
    assert {family for family, _ in ALL.values()} == FAMILIES.keys()


def test_a_window_that_llama_cpp_lacks_bounds_the_context(trimtab, tmp_path):
    folder = save(tmp_path / "model", "mistral")
    outcome = trimtab.ok("export", folder, format="gguf", output_dir=tmp_path / "out")
    assert "no sliding_window for mistral" in outcome.err
    assert key_of(tmp_path / "out/model.gguf", "context_length") == 17


def test_gpt_oss_as_published_is_written_with_a_note(trimtab, tmp_path):
    folder = save(tmp_path / "model", "gpt_oss", {"swiglu_limit": 7.0}, runnable=False)
    outcome = trimtab.ok("export", folder, format="gguf", output_dir=tmp_path / "out")
    assert "truncate is false" in outcome.err


IRREGULAR = {"layer_types": ["full_attention", "sliding_attention"]}


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("olmo2", {}, "attention_bias is true"),
        ("smollm3", {}, "no_rope_layers is [1, 0]"),
        ("lfm2", {}, "conv_bias is true"),
        ("qwen3_5", {}, "linear_value_head_dim is 14"),
        ("qwen3_moe", {}, "mlp_only_layers is [1]"),
        ("qwen3_moe", {"mlp_only_layers": []}, "norm_topk_prob is false"),
        ("gpt_oss", {}, "swiglu_limit is 0.9"),
        ("gemma2", UNTIED, "tie_word_embeddings is false"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping is null"),
        ("gemma2", {"layer_types": ["full_attention"] * 2}, "layers of both types"),
        ("gemma3", IRREGULAR, "layer_types"),
        ("gemma3", {"rope_scaling": YARN}, "rope_type is yarn"),
        ("linear", {"hidden_act": "gelu"}, "hidden_act is gelu"),
        ("yarn", {"rope_parameters": YARN | {"beta_fast": 8.0}}, "beta_fast is 8"),
        ("yarn", {"rope_parameters": YARN | {"truncate": False}}, "truncate is false"),
        ("yarn", {"rope_parameters": LLAMA3_ROPE}, "rope_type is llama3"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(
    trimtab, tmp_path, name, changes, expected
):
    folder = save(tmp_path / "model", name, changes, runnable=False)
    outcome = trimtab.run("export", folder, format="gguf", output_dir=tmp_path / "out")
    assert outcome.status == 2
    assert expected in outcome.err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_published_configs_are_accepted(public_data):
    for folder in (public_data / "models").iterdir():
        source = Source(folder.name, folder, None)
        layout = FAMILIES[source["model_type"]](source)
        assert f"blk.{layout.depth - 1}.attn_norm.weight" in layout.tensors
