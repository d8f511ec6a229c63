"""Greedy replies of every family against Transformers', and what sampling draws."""

import functools
import json
import random
import subprocess
import sys
from collections import Counter

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from families import EXPERTS, MODELS, save_model, through_4_bits
from reference import load, make_adapter
from support import VOCABULARY, edit_json, flags, write_rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NEW = 12
# Phi-3's context of 33 is passed in one reply and one prompt, and the windows in several.
PROMPTS = [random.Random(n).choices(range(3, VOCABULARY), k=n) for n in (28, 1, 70, 5, 17)]


@pytest.fixture(scope="module")
def prompts_file(tmp_path_factory):
    rows = [{"input_ids": ids} for ids in PROMPTS]
    return write_rows(tmp_path_factory.mktemp("prompts") / "rows.jsonl", rows)


@torch.no_grad()
def greedy(model, prompts=PROMPTS, most=NEW):
    """As `generate` gives them, but without a cache that could share a fault with ours."""
    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    replies = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "use_cache": False}
        reply = model.eval().generate(ids, max_new_tokens=most, **options)[0, len(prompt) :]
        stop = "eos" if reply[-1].item() in ends else "length"
        replies.append({"output_ids": reply.tolist(), "stop": stop})
    return replies


@pytest.fixture(scope="module")
def expected(folder_of):
    return functools.cache(lambda name: greedy(load(folder_of(name))))


@pytest.fixture
def generate(trimtab, prompts_file):
    def replies(subject, **settings):
        settings = {"dataset_name": prompts_file, "max_new_tokens": NEW} | settings
        out = trimtab.ok("generate", subject, "--json", poison_buffers=True, **settings).out
        lines = map(json.loads, out.splitlines())
        return [{name: line[name] for name in ("output_ids", "stop")} for line in lines]

    return replies


@pytest.mark.parametrize("name", MODELS | EXPERTS)
def test_alone_and_in_a_batch(generate, folder_of, expected, name):
    assert generate(folder_of(name), per_device_eval_batch_size=1) == expected(name)
    # Prompts come in pieces beside others' replies, and slots are used again.
    batched = {"per_device_eval_batch_size": 3, "micro_batch_tokens": 16}
    assert generate(folder_of(name), **batched) == expected(name)
    assert generate(folder_of(name), **batched, kernels="aten") == expected(name)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4", "gpt_oss"])
def test_offloaded_under_a_gpus_streams(generate, folder_of, expected, monkeypatch, tmp_path, name):
    monkeypatch.setenv("TRIMTAB_STREAM_ORDER", "3")
    layout = {"offload_param": "nvme", "nvme_path": tmp_path, "vocabulary_slices": 3}
    assert generate(folder_of(name), **layout) == expected(name)


@pytest.mark.parametrize("quantised", [False, True])
def test_an_adapter(generate, folder_of, tmp_path, quantised):
    base = folder_of("qwen3")
    adapter = make_adapter(base, tmp_path, target_modules=".*_proj|lm_head", lora_alpha=60)
    model = through_4_bits(load(base, adapter), base) if quantised else load(base, adapter)
    replies = generate(adapter, load_in_4bit=quantised)
    assert replies == greedy(model) != greedy(load(base))


def test_a_checkpoint(trimtab, generate, job):
    out = trimtab.train(job, save_steps=2, learning_rate=1e-2)
    trimtab.ok("export", out / "checkpoint-2", output_dir=out / "second")
    assert generate(out / "checkpoint-2") == greedy(load(out / "second")) != generate(out)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3_5_moe", {"tensor_parallel_size": 2, "sequence_parallel": True}),
        ("deepseek_v3", {"expert_parallel_size": 2, "zero_stage": 3}),
        pytest.param("lfm2", {"tensor_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_on_two_ranks(folder_of, expected, prompts_file, name, layout):
    settings = {"dataset_name": prompts_file, "max_new_tokens": NEW, "nproc_per_node": 2} | layout
    command = [sys.executable, "-m", "trimtab", "generate", folder_of(name), "--json"]
    out = subprocess.run([*command, *flags(settings)], stdout=subprocess.PIPE, check=True).stdout
    assert list(map(json.loads, out.splitlines())) == expected(name)


def test_it_stops_at_any_end_token_and_at_the_last_position(generate, expected, tmp_path):
    folder = save_model("gpt2", tmp_path / "model")
    ends = [expected("gpt2")[row]["output_ids"][3] for row in (0, 2)]
    edit_json(folder / "generation_config.json", eos_token_id=ends)
    replies = generate(folder)
    assert replies == greedy(load(folder))
    assert [replies[row]["stop"] for row in (0, 2)] == ["eos", "eos"]

    edit_json(folder / "generation_config.json", eos_token_id=VOCABULARY)
    long = write_rows(tmp_path / "long.jsonl", [{"input_ids": (PROMPTS[2] * 3)[:149]}])
    assert generate(folder, dataset_name=long) == greedy(load(folder), [(PROMPTS[2] * 3)[:149]], 3)


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0.2}, {"temperature": 0.5, "top_k": 9, "top_p": 0.7}]
)
def test_samples_follow_transformers_distribution(generate, folder_of, tmp_path, sampling):
    base, count = folder_of("gemma2"), 3000
    scores = load(base)(torch.tensor([PROMPTS[3]])).logits[:, -1].detach()
    scores = TemperatureLogitsWarper(sampling["temperature"])(None, scores)
    if "top_k" in sampling:
        scores = TopPLogitsWarper(0.7)(None, TopKLogitsWarper(9)(None, scores))
    wanted = scores.softmax(-1)[0] * count

    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": PROMPTS[3]}] * count)
    settings = {"dataset_name": rows, "max_new_tokens": 1, "per_device_eval_batch_size": 200}
    drawn = Counter(reply["output_ids"][0] for reply in generate(base, **settings, **sampling))
    found = torch.tensor([drawn[word] for word in range(VOCABULARY)])
    assert not found[wanted == 0].any()
    assert ((found - wanted).abs() < 4 * wanted.sqrt() + 2).all()


def test_a_sample_follows_from_its_seed_and_row_alone(generate, folder_of):
    sample = functools.partial(generate, folder_of("mistral"), temperature=1)
    assert sample() == sample(per_device_eval_batch_size=2) != sample(seed=1)


def test_the_cache_is_planned(trimtab, folder_of, prompts_file):
    settings = {"dataset_name": prompts_file, "max_new_tokens": 2**24, "device_memory": "2GiB"}
    trimtab.refuses("generate", settings | {"model_name_or_path": folder_of("qwen3")}, status=3)
