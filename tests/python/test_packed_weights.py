"""Frozen weights in MXFP4, FP8 and, for experts, NF4, against their dequantised values."""

import json

import bitsandbytes as bnb
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config, Mxfp4Config

from families import EXPERTS, save_model
from gradients import ONE_STEP, Gradients
from layouts import spread
from reference import load, make_adapter, mean_loss
from support import make_model, read_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BLOCK = (8, 16)
WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
WHOLE_BLOCKS |= {"num_attention_heads": 4, "num_hidden_layers": 2}


def in_fp8(name, tensor):
    if not name.endswith("_proj.weight"):
        return {name: tensor}
    blocks = tensor.unflatten(1, (-1, BLOCK[1])).unflatten(0, (-1, BLOCK[0]))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn).view_as(tensor)
    return {name: codes, name + "_scale_inv": scales.squeeze((1, 3))}


def in_mxfp4(name, tensor):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: tensor}
    experts, inputs, outputs = tensor.shape
    shape = (experts, outputs, inputs // 32)
    return {
        name + "_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8),
        name + "_scales": torch.randint(120, 124, shape, dtype=torch.uint8),
    }


FP8 = (in_fp8, {"quant_method": "fp8", "weight_block_size": BLOCK}, FineGrainedFP8Config)
FORMATS = {
    "dense fp8": ("qwen3", {}, *FP8),
    "fp8": ("qwen3_moe", EXPERTS["qwen3_moe"][1] | {"moe_intermediate_size": 48}, *FP8),
    "mxfp4": ("gpt_oss", EXPERTS["gpt_oss"][1], in_mxfp4, {"quant_method": "mxfp4"}, Mxfp4Config),
}


@pytest.fixture(scope="module", params=FORMATS)
def stored(request, tmp_path_factory):
    """A quantised model, and one with the weights that Transformers dequantises from it."""
    family, changes, quantise, method, reader = FORMATS[request.param]
    folder, plain = (tmp_path_factory.mktemp(name) for name in ("packed", "plain"))
    make_model(family, **changes | WHOLE_BLOCKS).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors = {k: v for item in tensors.items() for k, v in quantise(*item).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = read_json(folder / "config.json")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": method}))
    theirs = load(folder, quantization_config=reader(dequantize=True))
    model = make_model(family, **changes | WHOLE_BLOCKS)
    model.load_state_dict(theirs.state_dict())
    model.save_pretrained(plain)
    return folder, plain


def one_step(base, rows_file, tmp_path, **changes):
    settings = {"model_name_or_path": base, "dataset_name": rows_file, "router_aux_loss_coef": 0}
    return ONE_STEP | settings | {"output_dir": tmp_path / "out", "poison_buffers": True} | changes


@pytest.mark.parametrize("way", ["auto", "aten", "two ranks"])
def test_lora_uses_them_as_they_are_stored(
    trimtab, workers, stored, rows, rows_file, tmp_path, way
):
    packed, plain = stored
    adapter = make_adapter(plain, tmp_path / "adapter")
    settings = one_step(packed, rows_file, tmp_path, adapter_name_or_path=adapter)
    if way == "two ranks":
        settings = spread(settings, tmp_path, 1, 0, "none", "cpu", tensor_parallel_size=2)
        out = workers.train(settings | {"vocabulary_slices": 2}, 2)
    else:
        out = trimtab.train(settings, kernels=way)
    Gradients(load(plain, adapter), rows).check(out, load(plain, out))


def test_full_tuning_and_merging_dequantise_them(trimtab, stored, rows, rows_file, tmp_path):
    packed, plain = stored
    out = trimtab.train(one_step(packed, rows_file, tmp_path))
    assert "quantization_config" not in read_json(out / "config.json")
    Gradients(load(plain), rows).check(out, load(out))

    adapter = make_adapter(plain, tmp_path / "adapter")
    merged = tmp_path / "merged"
    trimtab.ok("export", adapter, "--merge", model_name_or_path=packed, output_dir=merged)
    expected = load(plain, adapter).merge_and_unload().state_dict()
    torch.testing.assert_close(load(merged).state_dict(), expected)


def test_random_weights_are_packed_too(trimtab, stored, rows_file):
    loss = trimtab.loss(model_name_or_path=stored[0], random_weights=True, dataset_name=rows_file)
    assert 5 < loss < 9


def test_a_scale_of_another_block_size_is_refused(trimtab, stored, rows_file, tmp_path):
    tensors = load_file(stored[0] / "model.safetensors")
    name = next(name for name in tensors if name.endswith(("_scales", "_scale_inv")))
    save_file(tensors | {name: tensors[name][1:].clone()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((stored[0] / "config.json").read_bytes())
    trimtab.refuses("eval", {"model_name_or_path": tmp_path, "dataset_name": rows_file}, name)


def through_nf4(model):
    for name, tensor in model.named_parameters():
        if name.endswith(("_proj", "_proj.weight")):
            codes, state = bnb.functional.quantize_4bit(tensor.data.view(1, -1), quant_type="nf4")
            tensor.data = bnb.functional.dequantize_4bit(codes, state).view_as(tensor)
    return model


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("kernels", ["auto", "aten"])
def test_experts_in_nf4(trimtab, rows, rows_file, tmp_path, name, kernels):
    base = save_model(name, tmp_path / "base")
    adapter = make_adapter(base, tmp_path / "adapter")
    changes = {"adapter_name_or_path": adapter, "load_in_4bit": True, "kernels": kernels}
    out = trimtab.train(one_step(base, rows_file, tmp_path, vocabulary_slices=5, **changes))
    adapted = PeftModel.from_pretrained(through_nf4(load(base)), adapter, is_trainable=True)
    Gradients(adapted, rows).check(out, load(base, out))


def test_nested_scales_do_not_follow_from_the_slices(trimtab, rows, rows_file, tmp_path):
    base = save_model("qwen3_moe", tmp_path)
    settings = {"model_name_or_path": base, "dataset_name": rows_file, "load_in_4bit": True}
    whole, sliced = (
        trimtab.loss(**settings, use_bnb_nested_quant=True, vocabulary_slices=n) for n in (1, 5)
    )
    assert sliced == pytest.approx(whole, rel=1e-6)
    assert whole == pytest.approx(mean_loss(through_nf4(load(base)), rows), rel=1e-3)
