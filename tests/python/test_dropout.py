"""The dropouts of a model's config, against Transformers and PEFT with the same masks."""

import functools

import pytest
import torch

import reference
from gradients import ONE_STEP, Gradients
from layouts import spread
from masks import KnownMasks
from reference import SETTINGS, load, make_adapter, mean_loss
from support import column, edit_json, make_model, read_json, weights_of, write_rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SEED = 7
GPT2 = {"n_inner": 150, "bos_token_id": 0, "eos_token_id": 1}
NEOX = {"attention_dropout": 0.3, "hidden_dropout": 0.2}
MODELS = {
    "gpt2": ("gpt2", GPT2 | {"attn_pdrop": 0.3, "embd_pdrop": 0.15, "resid_pdrop": 0.2}),
    "gpt_neox": ("gpt_neox", NEOX),
    "gpt_neox in sequence": ("gpt_neox", NEOX | {"use_parallel_residual": False}),
    "llama": ("llama", {"attention_dropout": 0.3, "num_key_value_heads": 1}),
    "qwen2": ("qwen2", {"attention_dropout": 0.3}),
    "qwen3": ("qwen3", {"attention_dropout": 0.3, "head_dim": 24}),
    "mistral": ("mistral", {"attention_dropout": 0.3, "sliding_window": 17}),
}
CASES = [(name, False) for name in MODELS] + [("gpt2", True), ("gpt_neox", True), ("qwen2", True)]


def eager(base, adapter=None):
    model = load(base, adapter)
    model.set_attn_implementation("eager")
    return model


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def save(name):
        family, changes = MODELS[name]
        model = make_model(family, num_attention_heads=4, num_hidden_layers=2, **changes)
        model.save_pretrained(folder := tmp_path_factory.mktemp(family))
        return folder

    return save


@pytest.fixture(scope="module")
def case(folder_of, rows, rows_file, tmp_path_factory):
    """A job's settings, and the check of its output folder."""

    @functools.cache
    def prepare(name, lora):
        base, adapter = folder_of(name), None
        if lora:
            adapter = make_adapter(base, tmp_path_factory.mktemp("adapter"), lora_dropout=0.25)
        model = eager(base, adapter)
        with pytest.MonkeyPatch.context() as patch:
            expected = Gradients(model, rows, KnownMasks(model, SEED, patch))
        settings = {"model_name_or_path": base, "adapter_name_or_path": adapter, "seed": SEED}
        return (
            ONE_STEP | settings | {"dataset_name": rows_file},
            lambda out: expected.check(out, load(base, out) if lora else load(out)),
        )

    return prepare


@pytest.mark.parametrize(("name", "lora"), CASES)
@pytest.mark.parametrize(
    ("kernels", "recomputed", "capacity"), [("auto", True, 170), ("aten", False, 400)]
)
def test_every_gradient(trimtab, case, tmp_path, name, lora, kernels, recomputed, capacity):
    settings, check = case(name, lora)
    changes = {"kernels": kernels, "gradient_checkpointing": recomputed, "poison_buffers": True}
    check(
        trimtab.train(settings | changes, micro_batch_tokens=capacity, output_dir=tmp_path / "out")
    )


@pytest.mark.parametrize(
    ("name", "lora", "sequence_parallel"),
    [
        ("gpt2", False, True),
        ("gpt2", True, False),
        ("gpt_neox", False, False),
        ("gpt_neox", True, True),
        ("llama", False, True),
    ],
)
def test_a_tensor_group_drops_the_same(workers, case, tmp_path, name, lora, sequence_parallel):
    settings, check = case(name, lora)
    changes = {"tensor_parallel_size": 2, "sequence_parallel": sequence_parallel}
    check(workers.train(spread(settings, tmp_path, 1, 0, **changes), 2))


@pytest.mark.parametrize(("name", "lora"), [("gpt2", True), ("mistral", False)])
def test_the_tiles_of_a_context_group_drop_the_same(workers, case, tmp_path, name, lora):
    settings, check = case(name, lora)
    changes = {"context_parallel_size": 2, "micro_batch_tokens": 19}
    check(workers.train(spread(settings, tmp_path, 1, 0, **changes), 2))


def test_two_ranks_at_stage_3_drop_the_same(workers, case, tmp_path):
    settings, check = case("gpt2", False)
    check(workers.train(spread(settings, tmp_path, 2, 3, vocabulary_slices=2), 2))


def test_gpt2s_defaults_in_training_and_not_in_evaluation(
    trimtab, job, rows, tmp_path, monkeypatch
):
    base = tmp_path / "model"
    make_model("gpt2", num_hidden_layers=1, **GPT2).save_pretrained(base)
    config = read_json(base / "config.json")
    (base / "config.json").write_text("{}")
    edit_json(base / "config.json", **{k: v for k, v in config.items() if "pdrop" not in k})
    settings = SETTINGS | {
        "max_steps": 4,
        "save_steps": 2,
        "seed": SEED,
        "model_name_or_path": base,
    }
    settings |= {"eval_dataset_name": write_rows(tmp_path / "held.jsonl", rows[:5])}
    out = trimtab.train(job | settings)
    assert column(out, "eval_loss") == pytest.approx([mean_loss(load(out), rows[:5])], rel=1e-5)

    model = eager(base)
    masks = KnownMasks(model, SEED, monkeypatch)
    run = reference.train(model, rows, settings, before_row=masks.start_row)
    assert column(out, "loss") == pytest.approx(run.losses, rel=1e-5)
    assert column(out, "grad_norm") == pytest.approx(run.norms, rel=1e-4)

    again = {"resume_from_checkpoint": out / "checkpoint-2", "output_dir": tmp_path / "resumed"}
    assert weights_of(trimtab.train(job | settings | again)) == weights_of(out)


def test_attentions_masks_are_independent_of_each_other(folder_of, monkeypatch):
    """Across heads, layers, queries and keys, and at the rate that was asked for."""
    KnownMasks(eager(folder_of("llama")), SEED, monkeypatch).start_row(1, 0)
    ones = torch.ones(1, 4, 256, 256)
    kept = torch.cat([torch.nn.functional.dropout(ones, 0.3, True) for _ in range(2)]).ne(0).float()
    assert kept.mean().item() == pytest.approx(0.7, abs=0.003)
    for dim in range(4):
        pair = torch.stack([kept.flatten(), kept.roll(1, dim).flatten()])
        assert abs(torch.corrcoef(pair)[0, 1]) < 0.01


def test_without_dropout_the_program_has_none(trimtab, tmp_path):
    for changes in (GPT2, MODELS["gpt2"][1]):
        make_model("gpt2", num_hidden_layers=1, **changes).config.save_pretrained(tmp_path)
        program = trimtab.ok("plan", "--program", model_name_or_path=tmp_path).out
        training, evaluation = program.split("\neval.begin:")
        assert ("dropout" in training) == ("head_keys" in training) == (changes != GPT2)
        assert "dropout" not in evaluation
        assert "head_keys" not in evaluation
