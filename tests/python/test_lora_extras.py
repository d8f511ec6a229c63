"""What trains beside LoRA's factors, and the rows of added tokens, against PEFT."""

import json

import pytest
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file

from gradients import ONE_STEP, Gradients
from layouts import spread
from reference import load, make_adapter, mean_loss
from support import (
    VOCABULARY,
    column,
    edit_json,
    make_model,
    make_tokenizer,
    random_rows,
    read_json,
    weights_of,
    write_rows,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SIZE = len(make_tokenizer())
TOKENS = ["### End", "### Response:"]
SEEN = sorted(set(random_rows(6)[1]["input_ids"][1:]))[:3]  # ids that the step's rows hold


@pytest.fixture(scope="module")
def bases(models, tmp_path_factory):
    """Llama is tied and Qwen2 is not. The full ones have no row to spare for a new token."""
    changes = {
        "gpt2": ("gpt2", {"bos_token_id": 0, "eos_token_id": 1}),
        "full tied": ("llama", {"vocab_size": SIZE}),
        "full untied": ("llama", {"vocab_size": SIZE, "tie_word_embeddings": False}),
        "roomy": ("llama", {"tie_word_embeddings": False}),
    }
    folders = {name: tmp_path_factory.mktemp("base") for name in changes}
    for name, (family, options) in changes.items():
        make_model(family, num_hidden_layers=1, **options).save_pretrained(folders[name])
        make_tokenizer().save_pretrained(folders[name])
    return models | folders


@pytest.mark.parametrize(
    ("name", "options", "ranks"),
    [
        ("gpt2", {"bias": "all", "modules_to_save": ["ln_f", "wpe"]}, "stage 3"),
        ("qwen2", {"bias": "lora_only", "target_modules": ["q_proj", "o_proj"]}, "tensor"),
        ("qwen2", {"modules_to_save": ["k_proj", "2.mlp", "lm_head", "score"]}, "stage 3"),
        ("llama", {"modules_to_save": ["lm_head", "up_proj"]}, "tensor"),
        ("llama", {"modules_to_save": ["embed_tokens"]}, None),
        ("llama", {"trainable_token_indices": SEEN[::-1]}, "tensor"),
        ("llama", {"trainable_token_indices": {"embed_tokens": SEEN, "lm_head": SEEN}}, "stage 3"),
        ("qwen2", {"trainable_token_indices": SEEN}, None),
        ("qwen2", {"trainable_token_indices": {"embed_tokens": SEEN, "lm_head": SEEN}}, "tensor"),
    ],
    ids=str,
)
def test_an_adapter_of_peft_is_continued_and_merged(
    trimtab, workers, job, bases, rows, tmp_path, name, options, ranks
):
    base = bases[name]
    start = make_adapter(base, tmp_path / "start", **options)
    expected = Gradients(load(base, start), rows)
    job |= ONE_STEP | {"model_name_or_path": base, "adapter_name_or_path": start}
    out = trimtab.train(job)
    expected.check(out, load(base, out))
    if ranks:
        data, stage = (1, 0) if ranks == "tensor" else (2, 3)
        changes = {"tensor_parallel_size": 2 // data, "vocabulary_slices": 2}
        out = workers.train(spread(job, tmp_path, data, stage, **changes), 2)
        expected.check(out, load(base, out))

    trimtab.ok("export", out, "--merge", output_dir=tmp_path / "merged")
    loss = mean_loss(load(base, out), rows[:3])
    assert mean_loss(load(tmp_path / "merged"), rows[:3]) == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("bias", ["all", "lora_only"])
def test_the_settings_train_what_peft_trains(trimtab, job, bases, rows, tmp_path, bias):
    base = bases["gpt2"]
    job |= {"model_name_or_path": base, "use_peft": True, "lora_bias": bias, "max_steps": 2}
    out = trimtab.train(job, lora_modules_to_save="wpe", save_steps=1)
    options = {"bias": bias, "modules_to_save": ["wpe"], "target_modules": None}
    theirs = make_adapter(base, tmp_path / "theirs", **options)
    ours, expected = (load_file(f / "adapter_model.safetensors") for f in (out, theirs))
    assert ours.keys() == expected.keys()
    assert not any(ours[key].equal(expected[key]) for key in ours)

    again = {"config": out / "training_config.json", "output_dir": tmp_path / "resumed"}
    again["resume_from_checkpoint"] = out / "checkpoint-1"
    trimtab.refuses("train", again | {"lora_bias": "none"}, "lora_bias is null")
    trimtab.refuses("train", again | {"lora_modules_to_save": "ln_f"}, "ln_f is saved")
    assert weights_of(trimtab.train(again)) == weights_of(out)


@pytest.fixture
def with_tokens(job, tmp_path):
    """A job whose rows hold the added tokens, and those rows."""
    rows = [[5, SIZE + 1, 9, 11, SIZE], [7, 8, SIZE + 1, 20, SIZE, 1]]
    rows = [{"input_ids": ids, "labels": ids} for ids in rows]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    return job | {"dataset_name": path, "additional_special_tokens": TOKENS}, rows


def resized(base):
    """The model with two more words, each the mean of the others."""
    model = load(base)
    model.resize_token_embeddings(SIZE + 2, mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[SIZE:] = table.weight.data[:SIZE].mean(0)
    return model


@pytest.mark.parametrize("name", ["full tied", "full untied", "roomy"])
def test_added_tokens_in_full(trimtab, with_tokens, bases, name):
    job, rows = with_tokens
    out = trimtab.train(job | ONE_STEP, model_name_or_path=bases[name])
    has_room = name == "roomy"
    assert read_json(out / "config.json")["vocab_size"] == (VOCABULARY if has_room else SIZE + 2)
    Gradients(load(bases[name]) if has_room else resized(bases[name]), rows).check(out, load(out))


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("full tied", None),
        ("full untied", None),
        ("roomy", None),
        ("full untied", "lm_head"),
        ("full tied", "lm_head"),
        ("full tied", "embed_tokens"),
    ],
)
def test_added_tokens_under_lora(trimtab, with_tokens, bases, tmp_path, name, saved):
    job, rows = with_tokens
    job |= {"model_name_or_path": bases[name], "use_peft": True, "lora_modules_to_save": saved}
    job |= {"eval_dataset_name": job["dataset_name"], "eval_on_start": True, "learning_rate": 0.02}
    out = trimtab.train(job, save_steps=2)
    start = load(bases[name]) if name == "roomy" else resized(bases[name])
    before, after = column(out, "eval_loss")
    assert before == pytest.approx(mean_loss(start, rows), rel=1e-5)
    assert mean_loss(AutoPeftModelForCausalLM.from_pretrained(out), rows) == pytest.approx(
        after, rel=1e-5
    )

    result = json.loads(trimtab.ok("eval", out, "--json", dataset_name=job["dataset_name"]).out)
    assert result["eval_loss"] == pytest.approx(after, rel=1e-6)
    trimtab.ok("export", out / "checkpoint-3", "--merge", output_dir=tmp_path / "merged")
    merged = load(tmp_path / "merged")
    assert mean_loss(merged, rows) == pytest.approx(after, rel=1e-5)
    for table in ("get_input_embeddings", "get_output_embeddings"):
        moved = (getattr(merged, table)().weight != getattr(start, table)().weight).any(1)
        assert moved[SIZE : SIZE + 2].all()
        assert saved or moved.sum() == 2

    again = {"config": out / "training_config.json", "output_dir": tmp_path / "resumed"}
    resumed = trimtab.train(again, resume_from_checkpoint=out / "checkpoint-2")
    assert weights_of(resumed) == weights_of(out)
    del job["lora_modules_to_save"]
    continued = trimtab.train(job, adapter_name_or_path=out, output_dir=tmp_path / "continued")
    assert column(continued, "eval_loss")[0] == pytest.approx(after, rel=1e-6)


@pytest.mark.parametrize(
    ("name", "options", "continues"),
    [
        ("full untied", {}, False),
        ("full untied", {"trainable_token_indices": [SIZE, SIZE + 1]}, False),
        ("full tied", {"trainable_token_indices": [SIZE, SIZE + 1]}, True),
        ("roomy", {}, False),
        ("roomy", {"modules_to_save": ["embed_tokens", "lm_head"]}, True),
    ],
    ids=str,
)
def test_an_adapter_of_a_model_that_was_resized_to_its_tokenizer(
    trimtab, with_tokens, bases, tmp_path, name, options, continues
):
    """That makes the tables larger, or with rows to spare smaller. PEFT then saves them whole."""
    job, rows = with_tokens
    model, start = load(bases[name]), tmp_path / "start"
    model.resize_token_embeddings(SIZE + 2, mean_resizing=False)
    adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options))
    adapted.save_pretrained(start)
    loss = pytest.approx(mean_loss(adapted, rows), rel=1e-5)

    def evaluated(folder):
        outcome = trimtab.ok("eval", folder, "--json", dataset_name=job["dataset_name"])
        return json.loads(outcome.out)["eval_loss"]

    assert evaluated(start) == loss
    trimtab.ok("export", start, "--merge", output_dir=tmp_path / "merged")
    assert mean_loss(load(tmp_path / "merged"), rows) == loss
    job |= {"model_name_or_path": bases[name], "adapter_name_or_path": start}
    job |= {"additional_special_tokens": None, "learning_rate": 0}
    if continues:
        assert evaluated(trimtab.train(job)) == loss
    else:
        trimtab.refuses("train", job, "rows that it does not train")


def test_an_adapter_with_an_altered_frozen_table_is_not_continued(trimtab, job, tmp_path):
    adapted = get_peft_model(load(job["model_name_or_path"]), LoraConfig(task_type="CAUSAL_LM"))
    adapted.save_pretrained(tmp_path / "same", save_embedding_layers=True)
    adapted.get_input_embeddings().weight.data[300] += 1
    adapted.save_pretrained(tmp_path / "altered", save_embedding_layers=True)
    altered = job | {"adapter_name_or_path": tmp_path / "altered"}
    trimtab.refuses("train", altered, "differs from the model's in row 300")
    trimtab.train(job, adapter_name_or_path=tmp_path / "same")


def test_added_tokens_where_a_tied_head_turns_out_to_differ(trimtab, job, tmp_path):
    make_model("llama", tie_word_embeddings=False).save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    job |= {"model_name_or_path": tmp_path / "model", "additional_special_tokens": TOKENS}
    job |= {"use_peft": True, "lora_modules_to_save": "lm_head"}
    expected = weights_of(trimtab.train(job, output_dir=tmp_path / "untied"))
    edit_json(tmp_path / "model" / "config.json", tie_word_embeddings=True)
    assert weights_of(trimtab.train(job)) == expected


@pytest.mark.parametrize(
    ("stored", "given", "words"),
    [
        (None, {"lora_modules_to_save": "lm_haed"}, "did you mean lm_head?"),
        (None, {"lora_modules_to_save": "self_attn"}, "leaves LoRA no layer"),
        (None, {"lora_modules_to_save": ".*norm"}, "not a pattern"),
        (None, {"lora_target_modules": "lm_head", "additional_special_tokens": "a b"}, "both LoRA"),
        ({}, {"additional_special_tokens": "a b"}, "does not train"),
        ({}, {"lora_bias": "all"}, "lora_bias is all, but the adapter"),
        ({"bias": "some"}, {}, "bias is 'some'"),
        ({"lora_bias": True}, {}, "lora_bias is True"),
        ({"modules_to_save": "lm_head"}, {}, "must be a list"),
        ({"modules_to_save": ["norm"]}, {}, "model.norm.weight is missing"),
        ({"trainable_token_indices": [4, 4]}, {}, "each once"),
        ({"trainable_token_indices": {"lm_head": [4]}}, {}, "a tied head"),
        ({"trainable_token_indices": {"q_proj": [4]}}, {}, "neither embedding nor head"),
        ({"trainable_token_indices": {"embed_tokens": [3], "lm_head": [4]}}, {}, "the same ids"),
    ],
    ids=str,
)
def test_refusals(trimtab, job, tmp_path, stored, given, words):
    if stored is not None:
        job["adapter_name_or_path"] = make_adapter(job["model_name_or_path"], tmp_path / "start")
        edit_json(tmp_path / "start" / "adapter_config.json", **stored)
    trimtab.refuses("train", job | {"use_peft": True} | given, words)
