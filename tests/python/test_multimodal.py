"""The text model inside a multimodal one: what does not train comes back as it was."""

import functools

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from families import MULTIMODAL, save_model
from reference import count_parameters, load, make_adapter, mean_loss
from support import edit_json, read_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# As published, with tensors that Transformers passes over.
EXTRA = {
    "qwen3_5": {"mtp.fc.weight": torch.arange(15).view(3, 5).bfloat16()},
    "gemma4": {"model.language_model.layers.5.self_attn.k_norm.weight": torch.ones(16)},
    "gemma3": {"vision_tower.embeddings.position_ids": torch.arange(3)},
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def save(name):
        folder = save_model(name, tmp_path_factory.mktemp(name))
        path = folder / "model.safetensors"
        save_file(load_file(path) | EXTRA.get(name, {}), path, {"format": "pt"})
        return folder

    return save


def tensors_of(folder):
    return {k: v for path in folder.glob("model*.safetensors") for k, v in load_file(path).items()}


def assert_only_text_changed(base, out):
    before, after = tensors_of(base), tensors_of(out)
    assert before.keys() == after.keys()
    changed = {name for name in before if not before[name].equal(after[name])}
    assert changed
    assert all("language_model" in name or "lm_head" in name for name in changed)
    assert all(before[name].dtype == after[name].dtype for name in before)
    assert read_json(out / "config.json")["vision_config"]
    assert type(load(out)) is type(load(base))


@pytest.mark.parametrize("name", MULTIMODAL)
def test_towers_are_carried_into_every_result(trimtab, job, folder_of, tmp_path, name):
    base = folder_of(name)
    job |= {"model_name_or_path": base, "max_steps": 1, "save_steps": 1}
    outcome = trimtab.ok("train", **job)
    assert "no place" not in outcome.err
    assert f"{count_parameters(base):,}" in outcome.out + outcome.err
    checkpoint = job["output_dir"] / "checkpoint-1"
    trimtab.ok("export", checkpoint, output_dir=tmp_path / "exported")
    trimtab.train(job, model_name_or_path=checkpoint, output_dir=tmp_path / "again")
    adapter = trimtab.train(job, use_peft=True, output_dir=tmp_path / "adapter")
    trimtab.ok("export", adapter, "--merge", output_dir=tmp_path / "merged")
    for result in ("out", "exported", "again", "merged"):
        assert_only_text_changed(base, tmp_path / result)


def test_added_words_grow_the_text_config(trimtab, job, folder_of):
    job |= {"model_name_or_path": folder_of("mistral3"), "additional_special_tokens": "<new>"}
    assert load(trimtab.train(job)).lm_head.out_features == 332


def test_the_class_without_towers_refuses_the_adapter(trimtab, job, folder_of):
    """PEFT would otherwise find none of its weights, and go on without them."""
    out = trimtab.train(job, model_name_or_path=folder_of("qwen3_5"), use_peft=True)
    with pytest.raises(ValueError, match="not found"):
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder_of("qwen3_5")), out)


def evaluated(trimtab, base, adapter, rows_file):
    settings = {"model_name_or_path": base, "adapter_name_or_path": adapter}
    return trimtab.loss(**settings, dataset_name=rows_file)


def test_an_adapter_of_the_text_model_alone(trimtab, folder_of, rows, rows_file, tmp_path):
    base = folder_of("qwen3_5")
    AutoModelForCausalLM.from_pretrained(base).save_pretrained(tmp_path / "text")
    settings = {"model_name_or_path": tmp_path / "text", "dataset_name": rows_file}
    out = trimtab.train(
        settings, use_peft=True, max_steps=2, learning_rate=0.05, output_dir=tmp_path / "out"
    )
    expected = mean_loss(load(tmp_path / "text", out), rows)
    assert evaluated(trimtab, base, out, rows_file) == pytest.approx(expected, rel=1e-5)


def test_lora_on_a_tower_is_taken_only_while_it_is_zero(
    trimtab, folder_of, rows, rows_file, tmp_path
):
    base = folder_of("gemma3")
    adapter = make_adapter(base, tmp_path, target_modules=["q_proj"])
    settings = {"model_name_or_path": base, "adapter_name_or_path": adapter}
    trimtab.refuses("eval", settings | {"dataset_name": rows_file}, "holds", "vision_tower")
    tensors = load_file(path := adapter / "adapter_model.safetensors")
    save_file({k: v * ("tower" not in k or "_A" in k) for k, v in tensors.items()}, path)
    expected = mean_loss(load(base, adapter), rows)
    assert evaluated(trimtab, base, adapter, rows_file) == pytest.approx(expected, rel=1e-5)


def test_layers_beyond_the_config_are_no_tower(trimtab, tmp_path):
    config = read_json(save_model("mistral3", tmp_path) / "config.json")
    edit_json(
        tmp_path / "config.json", text_config=config["text_config"] | {"num_hidden_layers": 1}
    )
    assert "no place for 9 stored" in trimtab.ok("plan", model_name_or_path=tmp_path).err
