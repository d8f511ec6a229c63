"""NF4 and FP4 weights against bitsandbytes, and QLoRA against PEFT on it."""

import functools
import json
import shutil

import bitsandbytes.functional as bnb
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import reference
from layouts import spread
from reference import SETTINGS, load, make_adapter
from support import column, edit_json, make_model, read_json, weights_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

both_forms = pytest.mark.parametrize("nested", [False, True], ids=["plain", "nested"])
STEPS = SETTINGS | {"max_steps": 4, "warmup_steps": 0, "save_strategy": "no"}


def load_in_4bit(folder, nested, dtype=torch.float32, kind="nf4"):
    method = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_compute_dtype=dtype,
    )
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, device_map="cpu", quantization_config=method
    )


@pytest.fixture(scope="module", autouse=True)
def _nearest_scales():
    """On a CPU, bitsandbytes finds a scale's code in a table that misses the nearest one for 1 in
    500. Its kernel for any device searches."""
    quantise = bnb.quantize_blockwise

    def exactly(values, blocksize):
        _, state = quantise(values, blocksize=blocksize)
        search = torch.ops.bitsandbytes.quantize_blockwise.default._op_dk
        default = torch.DispatchKey.CompositeExplicitAutograd
        return search(default, values, state.code, blocksize)[0], state

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bnb, "quantize_blockwise", exactly)
        yield


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The MLP's matrices have two groups of scales, the second a short one."""
    folder = tmp_path_factory.mktemp("base")
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4}
    make_model("qwen2", num_hidden_layers=2, **sizes).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    return make_adapter(base, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def quantised(base, tmp_path_factory):
    """The base as bitsandbytes saves it."""

    @functools.cache
    def save(nested):
        folder = tmp_path_factory.mktemp("quantised")
        load_in_4bit(base, nested).save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="module")
def case(base, adapter, rows, rows_file):
    """A job's settings, and the check of its output folder."""

    @functools.cache
    def prepare(nested):
        model = PeftModel.from_pretrained(load_in_4bit(base, nested), adapter, is_trainable=True)
        run = reference.train(model, rows, STEPS)
        settings = {"model_name_or_path": base, "adapter_name_or_path": adapter}
        settings |= {
            "load_in_4bit": True,
            "use_bnb_nested_quant": nested,
            "dataset_name": rows_file,
        }
        return STEPS | settings, lambda out: run.check(out, load(base, out))

    return prepare


@both_forms
@pytest.mark.parametrize("kernels", ["auto", "aten"])
def test_against_peft(trimtab, case, tmp_path, nested, kernels):
    settings, check = case(nested)
    changes = {"kernels": kernels, "gradient_checkpointing": nested, "poison_buffers": True}
    check(trimtab.train(settings | changes, output_dir=tmp_path / "out"))


@both_forms
def test_fp4(trimtab, base, adapter, rows, rows_file, tmp_path, nested):
    stored = load_in_4bit(base, nested, kind="fp4")
    stored.save_pretrained(tmp_path / "stored")
    run = reference.train(
        PeftModel.from_pretrained(stored, adapter, is_trainable=True), rows, STEPS
    )
    job = STEPS | {"adapter_name_or_path": adapter, "dataset_name": rows_file}
    method = {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "use_bnb_nested_quant": nested}
    out = trimtab.train(job | method, output_dir=tmp_path / "out")
    run.check(out, load(base, out))
    rest = {"model_name_or_path": tmp_path / "stored", "output_dir": tmp_path / "of stored"}
    run.check(trimtab.train(job | rest), load(base, tmp_path / "of stored"))
    # The adapter remembers the type.
    loss = trimtab.loss(model_name_or_path=out, dataset_name=rows_file)
    tuned = PeftModel.from_pretrained(load_in_4bit(base, nested, kind="fp4"), out)
    # In evaluation, bitsandbytes' CPU kernel would compute in bf16.
    terms = [reference.row_loss(tuned.train(), row, reference.supervised(rows)) for row in rows]
    assert loss == pytest.approx(sum(terms).item(), rel=1e-5)


def test_bf16_stays_near(trimtab, case, tmp_path):
    wide, narrow = (
        trimtab.train(case(True)[0], bf16=bf16, output_dir=tmp_path / str(bf16))
        for bf16 in (False, True)
    )
    assert column(narrow, "grad_norm") == pytest.approx(column(wide, "grad_norm"), rel=0.02)
    assert column(narrow, "loss") != column(wide, "loss")


def test_the_comparison_tells_quantised_weights_from_others(trimtab, case, tmp_path):
    settings, check = case(True)
    out = trimtab.train(settings, output_dir=tmp_path / "out", use_bnb_nested_quant=False)
    with pytest.raises(AssertionError):
        check(out)


@pytest.mark.parametrize(
    ("nested", "data", "stage", "offload", "kernels"),
    [
        (False, 2, 3, "none", "auto"),
        (True, 2, 3, "cpu", "aten"),
        (True, 2, 3, "nvme", "auto"),
        (False, 2, 1, "cpu", "auto"),
        (True, 1, 0, "none", "auto"),
        (False, 1, 0, "cpu", "aten"),
    ],
)
def test_on_two_ranks(workers, case, tmp_path, nested, data, stage, offload, kernels):
    settings, check = case(nested)
    changes = {"kernels": kernels, "tensor_parallel_size": 2 // data}
    check(workers.train(spread(settings, tmp_path, data, stage, offload, offload, **changes), 2))


@both_forms
def test_a_quantised_folder_trains_and_merges(trimtab, case, base, quantised, tmp_path, nested):
    settings, check = case(nested)
    settings = settings | {"load_in_4bit": None, "use_bnb_nested_quant": None}
    out = trimtab.train(settings, model_name_or_path=quantised(nested), output_dir=tmp_path / "out")
    check(out)

    trimtab.ok("export", out, "--merge", output_dir=tmp_path / "merged")
    assert "quantization_config" not in read_json(tmp_path / "merged" / "config.json")
    expected = load(base)
    for name, weight in load_in_4bit(base, nested).named_parameters():
        if hasattr(weight, "quant_state"):
            expected.get_parameter(name).data = bnb.dequantize_4bit(weight.data, weight.quant_state)
    expected = PeftModel.from_pretrained(expected, out).merge_and_unload()
    torch.testing.assert_close(
        load(tmp_path / "merged").state_dict(), expected.state_dict(), rtol=0, atol=1e-7
    )


@pytest.mark.parametrize(
    ("nested", "dtype"), [(False, "float32"), (True, "float32"), (False, "bfloat16")]
)
def test_the_codes_are_those_of_bitsandbytes(trimtab, workers, job, tmp_path, nested, dtype):
    """One other code would change the bits of a run. Blocks straddle rows here, and ranks."""
    original, theirs = tmp_path / "original", tmp_path / "theirs"
    make_model("llama", num_hidden_layers=1, intermediate_size=301).save_pretrained(original)
    load_in_4bit(original, nested, getattr(torch, dtype)).save_pretrained(theirs)
    if dtype == "bfloat16":  # Transformers rounds the norms too
        tensors = load_file(theirs / "model.safetensors")
        norms = {k: v for k, v in load_file(original / "model.safetensors").items() if v.ndim == 1}
        save_file(tensors | norms, theirs / "model.safetensors")
    job |= {"use_peft": True, "lora_target_modules": "all-linear", "dtype": dtype, "max_steps": 2}
    job |= {"load_in_4bit": True, "use_bnb_nested_quant": nested, "bf16": False}
    ours, expected = (
        trimtab.train(job, model_name_or_path=model, output_dir=tmp_path / f"of-{model.name}")
        for model in (original, theirs)
    )
    if nested:  # the mean of the scales is summed in another order
        assert column(ours, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=1e-6)
    else:
        assert weights_of(ours) == weights_of(expected)
    split = workers.train(job | {"model_name_or_path": original, "tensor_parallel_size": 2}, 2)
    assert column(split, "grad_norm") == pytest.approx(column(ours, "grad_norm"), rel=1e-5)


def test_resuming_and_evaluating(trimtab, case, tmp_path):
    settings = case(True)[0] | {"save_strategy": "steps", "save_steps": 2, "test_size": 3}
    whole = trimtab.train(settings, output_dir=tmp_path / "whole")
    again = {"config": whole / "training_config.json", "output_dir": tmp_path / "resumed"}
    again["resume_from_checkpoint"] = whole / "checkpoint-2"
    trimtab.refuses("train", again | {"load_in_4bit": False}, "the quantisation is null")
    assert weights_of(trimtab.train(again)) == weights_of(whole)
    result = json.loads(trimtab.ok("eval", whole, "--json", config=again["config"]).out)
    assert [result["eval_loss"]] == pytest.approx(column(whole, "eval_loss"), rel=1e-6)


def test_llama_8b_plans_under_7_gib(trimtab, public_data):
    settings = {"model_name_or_path": public_data / "models" / "Llama-3.1-8B", "device": "cuda"}
    settings |= {"use_peft": True, "lora_r": 8, "lora_target_modules": "all-linear"}
    settings |= {"load_in_4bit": True, "use_bnb_nested_quant": True, "max_length": 2048}
    settings |= {"per_device_train_batch_size": 1, "gradient_checkpointing": True}
    (rank,) = trimtab.plan(**settings)["ranks"]
    print(f"{rank['device_bytes'] / 2**30:.3f} GiB")
    assert rank["host_bytes"] < 2**27, "only staging buffers"
    assert rank["device_bytes"] < 7 * 2**30


def test_what_cannot_be_quantised_or_trained(trimtab, job, quantised, tmp_path):
    trimtab.refuses("train", job | {"load_in_4bit": True}, "load_in_4bit is true", "add --use_peft")
    model = shutil.copytree(quantised(True), tmp_path / "model")
    job |= {"model_name_or_path": model}
    trimtab.refuses("train", job, "is quantised", "add --use_peft")
    method = read_json(model / "config.json")["quantization_config"]
    for changes, words in [
        ({"bnb_4bit_quant_type": "int4"}, "only bitsandbytes' 4 bits"),
        ({"bnb_4bit_use_double_quant": False}, "is not quantised as the config"),
    ]:
        edit_json(model / "config.json", quantization_config=method | changes)
        trimtab.refuses("train", job | {"use_peft": True}, words)
