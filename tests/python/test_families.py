"""Each family and RoPE scaling against Transformers and PEFT, on one rank and on two."""

import functools
import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer, Trainer

from downloads import download
from families import MODELS, MULTIMODAL, by_turns, text_layers, through_4_bits
from gradients import ONE_STEP, Gradients
from layouts import spread
from reference import load, make_adapter, mean_loss
from support import VOCABULARY, column, read_json, write_rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

every_model = pytest.mark.parametrize("name", MODELS)
both_methods = pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])


@pytest.fixture(scope="module")
def case(folder_of, rows, rows_file, tmp_path_factory):
    """A job's settings, and the check of its output folder."""

    @functools.cache
    def prepare(name, lora):
        base = folder_of(name)
        folder = tmp_path_factory.mktemp("adapter")
        adapter = make_adapter(base, folder, target_modules=text_layers(base)) if lora else None
        expected = Gradients(load(base, adapter), rows)
        settings = {"model_name_or_path": base, "adapter_name_or_path": adapter}
        return (
            ONE_STEP | settings | {"dataset_name": rows_file},
            lambda out: expected.check(out, load(base, out) if lora else load(out)),
        )

    return prepare


@every_model
@both_methods
@pytest.mark.parametrize(("kernels", "recomputed"), [("auto", False), ("aten", True)])
@pytest.mark.halved
def test_one_rank(trimtab, case, tmp_path, name, lora, kernels, recomputed):
    settings, check = case(name, lora)
    changes = {"kernels": kernels, "gradient_checkpointing": recomputed, "poison_buffers": True}
    check(trimtab.train(settings | changes, output_dir=tmp_path / "out"))


@by_turns(MODELS, 0)
def test_two_ranks_at_stage_3(workers, case, tmp_path, name, lora):
    settings, check = case(name, lora)
    check(workers.train(spread(settings, tmp_path, 2, 3, vocabulary_slices=2), 2))


@by_turns(MODELS, 1)
def test_offloaded(trimtab, case, tmp_path, name, lora):
    settings, check = case(name, lora)
    settings = settings | {"gradient_checkpointing": True, "activation_offloading": True}
    check(trimtab.train(spread(settings, tmp_path, 1, 0, "cpu", "nvme", vocabulary_slices=2)))


@every_model
def test_qlora_against_bitsandbytes(trimtab, case, rows, tmp_path, name):
    if name == "gpt2":
        pytest.skip("its layers cannot be quantised")
    settings = case(name, True)[0] | {"load_in_4bit": True, "output_dir": tmp_path / "out"}
    base, adapter = settings["model_name_or_path"], settings["adapter_name_or_path"]
    expected = Gradients(through_4_bits(load(base, adapter), base), rows)
    expected.check(trimtab.train(settings), load(base, tmp_path / "out"))


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "gemma2", "gemma4", "phi3"])
@pytest.mark.parametrize("kernels", ["auto", "aten"])
def test_no_bit_of_a_loss_follows_from_a_neighbour(trimtab, folder_of, tmp_path, name, kernels):
    """The rows around the changed one hold the supervised tokens, but for one at its start."""
    settings = {"model_name_or_path": folder_of(name), "kernels": kernels}
    settings |= {"per_device_eval_batch_size": 3, "micro_batch_tokens": 400}
    rng = random.Random(0)
    around = [rng.choices(range(VOCABULARY), k=length) for length in (101, 67)]

    def loss(rest, supervised=1):
        ids = [5, 6, *rest]
        changed = {"input_ids": ids, "labels": ids[: supervised + 1] + [-100] * (89 - supervised)}
        rows = [{"input_ids": row, "labels": row} for row in around]
        rows.insert(1, changed)
        path = write_rows(tmp_path / "rows.jsonl", rows)
        return trimtab.loss(**settings, dataset_name=path)

    first, second = (rng.choices(range(VOCABULARY), k=88) for _ in range(2))
    assert loss(first) == loss(second)
    assert loss(first, supervised=2) != loss(second, supervised=2)


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2"])
def test_weight_decay_takes_what_the_trainer_does(trimtab, case, tmp_path, name):
    settings = case(name, False)[0] | {
        "learning_rate": 0.5,
        "weight_decay": 1,
        "adam_epsilon": 1e9,
    }
    start = load(settings["model_name_or_path"])
    end = dict(load(trimtab.train(settings, output_dir=tmp_path / "out")).named_parameters())
    decayed = Trainer.get_decay_parameter_names(None, start)
    for key, tensor in start.get_decoder().named_parameters():
        (whole,) = (k for k, p in start.named_parameters() if p is tensor)
        torch.testing.assert_close(end[whole], tensor * (0.5 if whole in decayed else 1), msg=key)


@by_turns(MODELS, 0)
def test_tensor_size_2(workers, case, tmp_path, name, lora):
    settings, check = case(name, lora)
    changes = {"tensor_parallel_size": 2, "sequence_parallel": (len(name) + lora) % 2 == 0}
    check(workers.train(spread(settings, tmp_path, 1, 0, **changes), 2))


@pytest.mark.parametrize("name", ["qwen3", "gpt_neox", "gpt2", "phi3", "lfm2", *MULTIMODAL])
def test_a_new_adapter_loads_in_peft_and_merges(trimtab, job, folder_of, rows, tmp_path, name):
    base = folder_of(name)
    job |= {"model_name_or_path": base, "use_peft": True, "learning_rate": 0.02}
    out = trimtab.train(
        job, lora_target_modules="all-linear", use_rslora=True, test_size=4, shuffle=False
    )
    theirs = make_adapter(base, tmp_path / "theirs", target_modules=text_layers(base))
    ours, expected = (load_file(f / "adapter_model.safetensors") for f in (out, theirs))
    assert ours.keys() == expected.keys()
    assert read_json(out / "adapter_config.json")["fan_in_fan_out"] == (name == "gpt2")
    trimtab.ok("export", out, "--merge", output_dir=tmp_path / "merged")
    ids = torch.tensor([rows[0]["input_ids"]])
    merged, adapted = (
        model.eval().double()(ids).logits for model in (load(tmp_path / "merged"), load(base, out))
    )
    torch.testing.assert_close(merged, adapted, rtol=1e-4, atol=1e-5)
    assert not merged.allclose(load(base).double()(ids).logits, atol=0.01)


def test_pythias_config_and_old_buffers(trimtab, job, folder_of, rows, tmp_path):
    """Transformers 4 spelled the rotation differently, and stored masks and frequencies."""
    config = read_json(folder_of("gpt_neox") / "config.json")
    del config["rope_parameters"]
    model = tmp_path / "model"
    model.mkdir()
    (model / "config.json").write_text(
        json.dumps(config | {"rotary_pct": 0.7, "rotary_emb_base": 300})
    )
    tensors = load_file(folder_of("gpt_neox") / "model.safetensors")
    tensors["gpt_neox.layers.0.attention.bias"] = torch.ones(1, 1, 4, 4, dtype=torch.bool)
    tensors["gpt_neox.layers.0.attention.rotary_emb.inv_freq"] = torch.ones(6)
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    outcome = trimtab.ok("train", **job | ONE_STEP | {"model_name_or_path": model})
    assert "no place" not in outcome.err
    Gradients(load(model), rows).check(job["output_dir"], load(job["output_dir"]))


def test_gpt2s_limits_are_told(trimtab, folder_of):
    settings = {"model_name_or_path": folder_of("gpt2"), "max_length": 151}
    trimtab.ok("plan", **settings)
    trimtab.refuses("plan", settings | {"max_length": 152}, "has learned 151 positions")


@pytest.mark.parametrize("kind", ["falcon", "llava", "qwen2_5_vl"])
def test_other_types_are_refused_with_the_known_ones(trimtab, tmp_path, kind):
    AutoConfig.for_model(kind).save_pretrained(tmp_path)
    trimtab.refuses("plan", {"model_name_or_path": tmp_path}, kind, "gemma4, gemma4_text")


def test_the_real_gpt2_fine_tunes_and_loads_back(trimtab, tmp_path):
    name = "openai-community/gpt2"
    files = ["config.json", "generation_config.json", "tokenizer*.json", "vocab.json", "merges.txt"]
    folder = download(name, *files, "model.safetensors")
    text = "A trim tab is a small surface that steers the rudder."
    data = {
        "model_name_or_path": name,
        "dataset_name": write_rows(tmp_path / "rows.jsonl", [{"text": text}]),
    }
    run = {"max_steps": 2, "learning_rate": 5e-5, "logging_steps": 1, "save_strategy": "no"}
    run |= {"eval_dataset_name": data["dataset_name"], "output_dir": tmp_path / "out"}
    out = trimtab.train(data | run, eval_on_start=True)

    ids = AutoTokenizer.from_pretrained(out)(text + "<|endoftext|>").input_ids
    row = [{"input_ids": ids, "labels": ids}]
    before, after = column(out, "eval_loss")
    print(f"loss {before:.4f} before, {after:.4f} after")
    assert before == pytest.approx(mean_loss(load(folder), row), rel=1e-5)
    assert after == pytest.approx(mean_loss(load(out), row), rel=1e-4)
    assert after < before - 1
    assert column(out, "loss")[0] != pytest.approx(before, rel=1e-3)  # its config has dropout
