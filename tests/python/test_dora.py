"""DoRA against PEFT."""

import functools

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from families import text_layers, through_4_bits
from gradients import ONE_STEP, Gradients
from layouts import spread
from masks import KnownMasks
from reference import load, make_adapter, mean_loss
from support import column, weights_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# With biases, transposed weights, a module in several runs, and modules that no rank cuts.
NAMES = ["yarn", "gpt2", "qwen3_5", "phi3", "deepseek_v3"]
DROPS = ["yarn", "gpt2"]


@pytest.fixture(scope="module")
def case(folder_of, rows, rows_file, tmp_path_factory):
    @functools.cache
    def prepare(name, dropout=0.0):
        base, folder = folder_of(name), tmp_path_factory.mktemp("adapter")
        targets = text_layers(base) if name != "deepseek_v3" else r".*attn\..*(proj|mqa)"
        if name == "yarn" and not dropout:
            targets = ["q_proj", "v_proj", "down_proj"]
        make_adapter(base, folder, target_modules=targets, use_dora=True, lora_dropout=dropout)
        tensors = load_file(path := folder / "adapter_model.safetensors")
        for key in (key for key in tensors if "magnitude" in key):
            tensors[key] *= torch.empty_like(tensors[key]).uniform_(0.7, 1.3)
        save_file(tensors, path)
        model = load(base, folder)
        with pytest.MonkeyPatch.context() as patch:
            masks = None
            if dropout:
                model.set_attn_implementation("eager")
                masks = KnownMasks(model, 42, patch)
            expected = Gradients(model, rows, masks)
        settings = {"model_name_or_path": base, "adapter_name_or_path": folder}
        return (
            ONE_STEP | settings | {"dataset_name": rows_file},
            lambda out: expected.check(out, load(base, out), tolerance=1e-5),
        )

    return prepare


every_case = pytest.mark.parametrize(
    ("name", "dropout"), [(name, 0.0) for name in NAMES] + [(name, 0.25) for name in DROPS]
)


@every_case
@pytest.mark.parametrize(("kernels", "recomputed"), [("auto", False), ("aten", True)])
def test_every_gradient(trimtab, case, tmp_path, name, dropout, kernels, recomputed):
    settings, check = case(name, dropout)
    changes = {"kernels": kernels, "gradient_checkpointing": recomputed, "poison_buffers": True}
    check(trimtab.train(settings | changes, output_dir=tmp_path / "out"))


@pytest.mark.long
@every_case
def test_on_two_ranks(workers, case, tmp_path, name, dropout):
    settings, check = case(name, dropout)
    check(workers.train(spread(settings, tmp_path, 1, 0, tensor_parallel_size=2), 2))
    check(workers.train(spread(settings, tmp_path, 2, 3, "cpu", "cpu"), 2, order=1))


def test_on_4_bits(trimtab, case, rows, tmp_path):
    settings = case("phi3")[0] | {"load_in_4bit": True, "output_dir": tmp_path / "out"}
    base, adapter = settings["model_name_or_path"], settings["adapter_name_or_path"]
    expected = Gradients(through_4_bits(load(base, adapter), base), rows)
    expected.check(trimtab.train(settings), load(base, tmp_path / "out"), tolerance=1e-5)


@pytest.mark.parametrize("name", ["gpt2", "phi3"])
def test_a_new_adapter_starts_as_pefts(trimtab, folder_of, job, name):
    base = folder_of(name)
    settings = {"model_name_or_path": base, "use_peft": True, "use_dora": True, "warmup_steps": 1}
    out = trimtab.train(job | settings, lora_target_modules="all-linear", max_steps=1)
    fresh = get_peft_model(load(base), LoraConfig(use_dora=True, target_modules="all-linear"))
    ours = dict(load(base, out).named_parameters())
    magnitudes = {key: value for key, value in fresh.named_parameters() if "magnitude" in key}
    assert len(magnitudes) == 8
    torch.testing.assert_close({key: ours[key] for key in magnitudes}, magnitudes)


@pytest.mark.parametrize("name", ["gpt2", "yarn"])
def test_a_merge(trimtab, case, rows, rows_file, tmp_path, name):
    base, adapter = (case(name)[0][f"{part}_name_or_path"] for part in ("model", "adapter"))
    trimtab.ok("export", adapter, "--merge", output_dir=tmp_path / "merged")
    merged = load(base, adapter).merge_and_unload().state_dict()
    torch.testing.assert_close(load(tmp_path / "merged").state_dict(), merged)
    loss = trimtab.loss(model_name_or_path=adapter, dataset_name=rows_file)
    assert loss == pytest.approx(mean_loss(load(base, adapter), rows), rel=1e-5)


def test_a_resumed_run_in_bf16_has_the_same_bits(trimtab, job, tmp_path):
    job |= {"use_peft": True, "use_dora": True, "bf16": True, "save_steps": 2}
    whole, again = trimtab.train(job), tmp_path / "again"
    trimtab.train(job, output_dir=again, resume_from_checkpoint=whole / "checkpoint-2")
    assert weights_of(again) == weights_of(whole)
    wide = trimtab.train(job, bf16=False, output_dir=tmp_path / "wide")
    assert column(whole, "loss") == pytest.approx(column(wide, "loss"), rel=2e-3)
    changed = {"use_dora": False, "resume_from_checkpoint": True}
    trimtab.refuses("train", job | changed, "use_dora")


def test_what_it_cannot_adapt(trimtab, folder_of, job):
    job |= {"use_peft": True, "use_dora": True}
    trimtab.refuses("train", job | {"lora_target_modules": "lm_head"}, "use_dora cannot adapt")
    of_experts = {"model_name_or_path": folder_of("mixtral")}
    of_experts |= {"lora_target_parameters": "experts.down_proj"}
    trimtab.refuses("train", job | of_experts, "no DoRA on routers or experts")
