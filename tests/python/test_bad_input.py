"""Bad models and data get one message and a status, and cost nothing that was there."""

import shutil
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file

from reference import make_adapter
from support import column, edit_json, make_model, write_rows

pytestmark = pytest.mark.real_children


@pytest.fixture
def model(job, tmp_path):
    """The job's model, as a copy to damage."""
    job["model_name_or_path"] = shutil.copytree(job["model_name_or_path"], tmp_path / "model")
    return job["model_name_or_path"]


@pytest.fixture
def refused(trimtab, job):
    def check(*expected, **changes):
        trimtab.refuses("train", job | changes, *expected)
        assert not job["output_dir"].exists()

    return check


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_missing_file(refused, model, name):
    (model / name).unlink()
    refused(f"has no {name}")


def test_missing_folder_and_data(refused, tmp_path):
    refused("there is no folder", model_name_or_path=tmp_path / "absent")
    refused("absent.jsonl does not exist", dataset_name=tmp_path / "absent.jsonl")


def test_missing_shard(refused, tmp_path):
    make_model("llama").save_pretrained(tmp_path / "sharded", max_shard_size="300KB")
    shard = sorted((tmp_path / "sharded").glob("*.safetensors"))[1]
    shard.unlink()
    refused(f"has no {shard.name}", model_name_or_path=tmp_path / "sharded")


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_truncated_weights(refused, model, kept):
    path = model / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    refused("model.safetensors is truncated")


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (b"[1, 2]", "not a JSON object"),
        (b'{"a": 1}', "entry of a is malformed"),
        (b'{"a": {"dtype": "F32", "shape": [-2], "data_offsets": [0, 8]}}', "malformed"),
        (b'{"a": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}}', "do not match"),
        (b'{"a": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}}', "leave a gap"),
        (b'{"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}', "is missing from"),
    ],
)
def test_damaged_weights(refused, model, header, expected):
    (model / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(8))
    refused("model.safetensors", expected)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model_type": "falcon"}, "gpt2, gpt_neox, gpt_oss"),
        ({"architectures": ["LlamaForTokenClassification"]}, "only LlamaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "with one label"),
        ({"rope_parameters": {"rope_type": "longrope"}}, '"rope_parameters.short_factor" is'),
        ({"rope_parameters": {"rope_type": "linear"}}, '"rope_parameters.factor" is missing'),
        ({"rope_scaling": {"type": "dynamic"}}, '"rope_scaling.type" is "dynamic"'),
        ({"partial_rotary_factor": 0.5}, "partial rotation"),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"attention_dropout": 1.0}, "attention_dropout"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"model_type": "qwen2", "layer_types": ["chunked_attention"] * 3}, "layer_types"),
        ({"num_key_value_heads": 4}, "must divide"),
        ({"hidden_size": "72"}, "expected a whole number"),
        ({"vocab_size": None}, '"vocab_size" is missing'),
    ],
    ids=str,
)
def test_unsupported_config(refused, model, changes, expected):
    edit_json(model / "config.json", **changes)
    refused("config.json", expected)


def test_weights_of_another_model(refused, model):
    edit_json(model / "config.json", intermediate_size=151)
    refused("has the shape [150, 72], but the config implies [151, 72]")


def test_damaged_tokenizer(refused, model, tmp_path):
    (model / "tokenizer.json").write_text('{"version": ')
    refused("cannot be loaded", dataset_name=write_rows(tmp_path / "text.jsonl", [{"text": "a"}]))


@pytest.mark.parametrize(
    ("stored", "given", "expected"),
    [
        ({"use_dora": True}, {}, "lora_magnitude_vector"),
        ({"lora_bias": True}, {}, "lora_bias is True"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights"),
        ({"r": 6}, {}, "has the shape [5, 72]"),
        ({"target_modules": ["q_proj"]}, {}, "is not a LoRA factor"),
        ({}, {"lora_r": 8}, "lora_r is 8, but the adapter"),
    ],
    ids=str,
)
def test_unusable_adapter(refused, job, tmp_path, stored, given, expected):
    adapter = make_adapter(job["model_name_or_path"], tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", **stored)
    refused(expected, adapter_name_or_path=adapter, **given)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (b'{"input_ids": [1, 2', "not valid JSON"),
        (b"[1, 2]", "one JSON object"),
        (b'{"text": "another form"}', '"input_ids" is missing'),
        (b'{"input_ids": [1, 2.5]}', "whole numbers"),
        (b'{"input_ids": [1, 2], "labels": [1]}', '"labels" has 1 entries'),
        (b'{"input_ids": [1, 331], "labels": [1, 2]}', "token id 331 is outside"),
        (b'{"input_ids": [1, 2], "labels": null}', '"labels" is missing or null'),
        (b'{"input_ids": [1, 2], "labels": [1, -1]}', "token id -1 is outside"),
        (b'{"input_ids": [1, 2], "note": "caf\xe9"}', "not UTF-8"),
        (b'{"input_ids": [1], "input_ids": [2]}', "given twice"),
        (b'{"a":' + b"[" * 100000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_malformed_row(refused, tmp_path, line, expected):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(b'{"input_ids": [1, 2], "labels": [1, 2]}\n\n' + line + b"\n")
    refused(f"{path}, line 3: ", expected, dataset_name=path)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ([], "has no rows"),
        ([{"input_ids": [1, 2], "labels": [1, -100]}], "no supervised token"),
        ([{"question": "a"}], "(question) fit no form"),
        ([{"instruction": "a", "input": "b", "context": "c", "output": "d"}], "has both"),
        ([{"messages": [{"role": "user"}]}], 'message 1 of "messages" must have'),
        (
            [{"messages": [{"role": "user", "content": [{"type": "image"}]}]}],
            "only text is trained",
        ),
        ([{"conversations": [{"from": "human.", "value": "a"}]}], 'is from "human."'),
        ([{"conversations": [], "id": 1}], "has no message"),
        ([{"text": "half an emoji \ud83d"}], "line 1: the text has half of"),
        ([{"prompt": "a", "completion": {"a": 7}}], '"completion" must be a string'),
    ],
)
@pytest.mark.usefixtures("children")
def test_unusable_data(refused, tmp_path, content, expected):
    refused("rows.jsonl", expected, dataset_name=write_rows(tmp_path / "rows.jsonl", content))


def test_a_folder_with_another_run_or_model_is_left_alone(trimtab, job, model):
    for folder in (trimtab.train(job), model):
        before = {path: path.read_bytes() for path in folder.rglob("*.*")}
        trimtab.refuses("train", job | {"output_dir": folder, "seed": 1}, "holds another run")
        assert {path: path.read_bytes() for path in folder.rglob("*.*")} == before
    trimtab.refuses("train", job | {"output_dir": model / "config.json" / "out"}, "is a file")


@pytest.mark.parametrize("kernels", ["auto", "aten"])
def test_a_loss_that_is_not_finite_stops_before_the_weights(trimtab, job, tmp_path, kernels):
    model = tmp_path / "model"
    make_model("qwen2").save_pretrained(model)
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][9] = torch.inf
    save_file(tensors, model / "model.safetensors")
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"input_ids": [4, token, 6]} for token in (7, 8, 9)]
    )
    job |= {"model_name_or_path": model, "dataset_name": rows, "use_peft": True, "kernels": kernels}
    job |= {"per_device_train_batch_size": 1, "shuffle": False, "save_steps": 1}
    trimtab.refuses("train", job, "the loss of step 3 is not finite", status=1)

    out = job["output_dir"]
    assert len(column(out, "loss")) == 2
    saved = sorted(out.rglob("adapter_model.safetensors"))
    assert [path.parent.name for path in saved] == ["checkpoint-1", "checkpoint-2"]
    assert all(tensor.isfinite().all() for tensor in load_file(saved[-1]).values())


def test_a_run_that_fails_in_its_first_step_does_not_block_the_next(trimtab, job, model):
    tensors = load_file(model / "model.safetensors")
    tensors["model.norm.weight"][0] = torch.nan
    save_file(tensors, model / "model.safetensors")
    trimtab.refuses("train", job, "step 1 is not finite", "check the model's weights", status=1)
    assert not list(job["output_dir"].iterdir())


def test_weights_beyond_float16_are_not_saved_as_infinity(trimtab, job):
    job |= {"learning_rate": 1e5, "max_steps": 1, "save_dtype": "float16"}
    trimtab.refuses("train", job, "beyond the range of float16", status=1)
    assert not list(job["output_dir"].glob("*.safetensors"))
