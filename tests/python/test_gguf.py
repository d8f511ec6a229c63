"""trimtab export --format gguf: its sources, types, folder and memory."""

import os
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import llama_cpp_tools
from reference import load, make_adapter
from support import MEASURED, claimed, edit_json, make_model, make_tokenizer

IDS = list(range(5, 65))
# Half a step, as a share of the largest weight. The types that end in _0 may clip a whole one.
ROUNDING = {"f32": 0, "f16": 2**-11, "bf16": 2**-8, "q8_0": 1 / 254}
ROUNDING |= {"q5_1": 1 / 31, "q5_0": 1 / 16, "q4_1": 1 / 15, "q4_0": 1 / 8}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Only ffn_down's rows are no whole blocks."""
    folder = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "head_dim": 16}
    make_model("qwen3", **sizes).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def export(trimtab, tmp_path):
    def to_gguf(source, name="gguf", **settings):
        trimtab.ok("export", source, format="gguf", output_dir=tmp_path / name, **settings)
        assert {path.name for path in (tmp_path / name).iterdir()} == {"Modelfile", "model.gguf"}
        return tmp_path / name / "model.gguf"

    return to_gguf


@pytest.fixture
def refuses(trimtab, tmp_path):
    def check(source, expected, *words, status=2, **settings):
        folder = Path(settings.setdefault("output_dir", tmp_path / "new/gguf"))
        before = {path: path.read_bytes() for path in folder.glob("*")}
        outcome = trimtab.run("export", source, *words, **{"format": "gguf"} | settings)
        assert outcome.status == status, outcome.err
        assert expected in outcome.err
        assert outcome.err.count("error: ") == 1
        assert {path: path.read_bytes() for path in folder.glob("*")} == before
        assert not (tmp_path / "new").exists()

    return check


def tensors_of(path):
    return {
        tensor.name: (tensor.tensor_type.name, gguf.dequantize(tensor.data, tensor.tensor_type))
        for tensor in gguf.GGUFReader(path).tensors
    }


def check_logits(path, reference):
    with torch.no_grad():
        wanted = reference.eval()(torch.tensor([IDS])).logits[0].numpy()
    np.testing.assert_allclose(llama_cpp_tools.logits(path, IDS), wanted, atol=5e-5)


@pytest.mark.parametrize("quantization", ROUNDING)
def test_types(export, model, quantization):
    path = export(model, quantization=None if quantization == "bf16" else quantization)
    tensors, wanted = tensors_of(path), quantization.upper()
    in_blocks = quantization.startswith("q")
    assert tensors["blk.1.ffn_up.weight"][0] == wanted
    assert tensors["blk.1.ffn_down.weight"][0] == ("F16" if in_blocks else wanted)
    assert tensors["output.weight"][0] == ("Q8_0" if in_blocks else wanted)
    assert tensors["blk.1.ffn_norm.weight"][0] == "F32"
    weight = load_file(model / "model.safetensors")["model.layers.1.mlp.up_proj.weight"].numpy()
    error = np.abs(tensors["blk.1.ffn_up.weight"][1] - weight).max() / np.abs(weight).max()
    assert error <= ROUNDING[quantization] + in_blocks * 2**-10  # a block's scale is in fp16


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ROUNDING)
def test_llama_cpp_runs_each_type(export, model, quantization):
    """Against the model with the file's weights. llama.cpp rounds activations too, to 8 bits."""
    path, reference = export(model, quantization=quantization), load(model)
    tensors, names = tensors_of(path), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    with torch.no_grad():
        for name, weight in reference.named_parameters():
            weight.copy_(torch.tensor(tensors[names.get_name(name, [".weight"])][1]))
        wanted = reference(torch.tensor([IDS])).logits[0].numpy()
    error = np.linalg.norm(llama_cpp_tools.logits(path, IDS) - wanted) / np.linalg.norm(wanted)
    assert error < 0.03


def test_an_adapter_is_merged(export, model, tmp_path):
    make_adapter(model, tmp_path / "adapter")
    check_logits(
        export(tmp_path / "adapter", quantization="f32"), load(model, tmp_path / "adapter")
    )


def test_weights_are_rounded_once(trimtab, export, model, tmp_path):
    adapter = tmp_path / "adapter"
    make_adapter(model, adapter)
    for quantization, dtype in (("bf16", "bfloat16"), ("q8_0", "float32")):
        trimtab.ok("export", adapter, "--merge", save_dtype=dtype, output_dir=tmp_path / dtype)
        merged = load_file(tmp_path / dtype / "model.safetensors")
        kind = gguf.GGMLQuantizationType[quantization.upper()]
        weight = merged["model.layers.0.mlp.up_proj.weight"].float().numpy()
        _, found = tensors_of(export(adapter, quantization, quantization=quantization))[
            "blk.0.ffn_up.weight"
        ]
        assert np.array_equal(found, gguf.dequantize(gguf.quantize(weight, kind), kind))


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_checkpoint_equals_its_runs_result(trimtab, export, job, use_peft):
    run = trimtab.train(job, use_peft=use_peft, max_steps=1)
    of_run = export(run, "of_run", quantization="f32")
    assert export(run / "checkpoint-1", quantization="f32").read_bytes() == of_run.read_bytes()
    check_logits(of_run, load(job["model_name_or_path"], run) if use_peft else load(run))


@pytest.mark.slow
def test_a_model_in_nf4_is_dequantised(export, model, tmp_path):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    folder = shutil.copytree(model, tmp_path / "nf4")
    weights, decoded = load_file(folder / "model.safetensors"), {}
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name], state = quantize_4bit(weights[name], blocksize=64, quant_type="nf4")
        weights |= {f"{name}.{key}": part for key, part in state.as_dict(packed=True).items()}
        decoded[name] = dequantize_4bit(weights[name], state)
    save_file({name: one.clone() for name, one in weights.items()}, folder / "model.safetensors")
    method = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    edit_json(folder / "config.json", quantization_config=method)
    _, found = tensors_of(export(folder, quantization="f32"))["blk.0.ffn_up.weight"]
    np.testing.assert_allclose(found, decoded["model.layers.0.mlp.up_proj.weight"], rtol=1e-6)


def test_settings_that_do_not_apply_are_refused(refuses, model):
    refuses(model, "add --format gguf", format=None, quantization="q8_0")
    refuses(model, "no use for save_dtype", save_dtype="float16")
    refuses(model, "no use for max_shard_size", max_shard_size="1GB")
    refuses(model, "no adapter to --merge", "--merge")


def test_other_models_are_refused(refuses, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    adapter = tmp_path / "adapter"
    make_adapter(model, adapter)
    edit_json(adapter / "adapter_config.json", task_type="SEQ_CLS", modules_to_save=["score"])
    refuses(adapter, "is a reward model")
    edit_json(folder / "config.json", intermediate_size=151)
    refuses(folder, "layers.0.mlp.gate_proj.weight")
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "config.json", intermediate_size=150)
    refuses(folder, "has no tokenizer files")
    os.truncate(folder / "model.safetensors", 5000)
    refuses(folder, "download or copy it again")
    classifier = ["Qwen3ForSequenceClassification"]
    edit_json(folder / "config.json", architectures=classifier, id2label={"0": "LABEL_0"})
    refuses(folder, "is a reward model")
    edit_json(folder / "config.json", model_type="mamba")
    refuses(folder, "mamba")


def test_a_failure_part_way_leaves_nothing(refuses, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    make_adapter(folder, tmp_path / "adapter")
    for value, expected in ((1e6, "too large for fp16"), (torch.nan, "NaN or infinity")):
        weights["model.layers.1.mlp.down_proj.weight"][3, 3] = value
        save_file(weights, tmp_path / "changed")
        (tmp_path / "changed").replace(folder / "model.safetensors")
        refuses(tmp_path / "adapter", expected, quantization="q8_0")


def test_no_result_is_overwritten(export, refuses, model, tmp_path):
    folder = export(model).parent
    refuses(model, "holds another model (model.gguf)", output_dir=folder)
    (folder / "model.gguf").unlink()
    refuses(model, "holds another model (Modelfile)", output_dir=folder)
    refuses(model, "holds another run or model", output_dir=model)
    (folder / "Modelfile").unlink()
    with claimed(folder):
        refuses(model, "another run is writing", output_dir=folder)
    (folder / ".partial-killed/whole").mkdir(parents=True)
    export(model)


def test_a_full_disk_is_refused(refuses, model, small_disk):
    refuses(model, "make room", status=1, output_dir=small_disk(2**16) / "out")


@pytest.mark.slow
def test_memory_does_not_grow_with_the_model(model, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2**15, "num_attention_heads": 4}
    make_model("qwen3", num_hidden_layers=1, **sizes).save_pretrained(tmp_path / "large")
    make_tokenizer().save_pretrained(tmp_path / "large")
    peaks = []
    for i, source in enumerate((model, tmp_path / "large")):
        words = ["export", source, "--format", "gguf", "--output_dir", tmp_path / str(i)]
        peaks.append(int(subprocess.check_output([*MEASURED, *words])))
    print(peaks)
    assert peaks[1] - peaks[0] < 2**25  # one matrix has four times that
