"""Rows in tiles, offloaded and divided between ranks, against autograd.

Rows have 2 to 150 tokens, so some take a micro-batch, and the rest end inside a tile and a round.
"""

import functools

import pytest

from families import EXPERTS, MODELS, by_turns, text_layers
from gradients import ONE_STEP, Gradients
from layouts import spread
from preferences import ONE_DPO_STEP, DpoGradients, balance_of, labelled, pairs, pairs_of_ids
from reference import load, make_adapter, mean_loss
from support import column, metrics, read_json, weights_of, write_rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TILES = {"micro_batch_tokens": 13, "poison_buffers": True}
# Full attention, a window, the delta rule, and experts with a balancing loss.
KINDS = ["linear", "mistral", "qwen3_5", "qwen3_moe"]
MIXERS = ["gemma2", "gemma4", "qwen3_5", "lfm2", "gpt_oss", "deepseek_v3"]


@pytest.fixture(scope="module")
def case(folder_of, rows, rows_file, tmp_path_factory):
    """A job's settings, and the check of its output folder."""
    pairs_file = write_rows(tmp_path_factory.mktemp("data") / "pairs.jsonl", pairs_of_ids())

    @functools.cache
    def prepare(name, lora=False, dpo=False):
        base, folder = folder_of(name), tmp_path_factory.mktemp("adapter")
        adapter = make_adapter(base, folder, target_modules=text_layers(base)) if lora else None
        model, balance = load(base, adapter), balance_of(base)
        if dpo:
            expected = DpoGradients(model, pairs_of_ids(), balance)
            step = ONE_DPO_STEP | {"dataset_name": pairs_file}
        else:
            expected = Gradients(model, rows, balance=balance)
            step = ONE_STEP | {"dataset_name": rows_file}
        return (
            step | TILES | {"model_name_or_path": base, "adapter_name_or_path": adapter},
            lambda out: expected.check(out, load(base, out) if lora else load(out)),
        )

    return prepare


def divided(settings, tmp_path, context, stage=1, offload="none", **changes):
    layout = {"context_parallel_size": context, "nvme_path": tmp_path}
    layout["total_train_batch_size"] = settings["per_device_train_batch_size"]
    return spread(settings, tmp_path, 1, stage, offload, offload, **changes) | layout


@by_turns(MODELS | EXPERTS, 0)
def test_tiles(trimtab, case, tmp_path, name, lora):
    settings, check = case(name, lora)
    check(trimtab.train(settings, output_dir=tmp_path / "out"))


@pytest.mark.parametrize("name", ["mistral", *MIXERS])
@pytest.mark.parametrize(("where", "kernels"), [(True, "aten"), ("nvme", "auto")])
def test_offloaded_tiles(trimtab, case, tmp_path, name, where, kernels):
    settings, check = case(name)
    changes = {"activation_offloading": where, "kernels": kernels, "micro_batch_tokens": 40}
    check(trimtab.train(spread(settings, tmp_path, 1, 0, "cpu", "nvme", **changes)))


@by_turns(MIXERS, 1)
def test_dpo_in_tiles(trimtab, case, tmp_path, name, lora):
    settings, check = case(name, lora, dpo=True)
    check(trimtab.train(settings, output_dir=tmp_path / "out", activation_offloading=lora))


@pytest.mark.parametrize(("name", "dpo"), [*((name, False) for name in KINDS), ("qwen3_5", True)])
@pytest.mark.parametrize("context", [2, 3, 4])
@pytest.mark.halved
def test_context_sizes(workers, case, tmp_path, context, name, dpo):
    """The models have 6 heads and 2 key-value heads."""
    settings, check = case(name, dpo=dpo)
    changes = {"stage": context - 1, "activation_offloading": context == 3}
    check(workers.train(divided(settings, tmp_path, context, **changes), context))


@pytest.mark.parametrize(
    ("name", "dpo", "changes"),
    [
        ("gemma4", False, {"stage": 3, "offload": "nvme", "activation_offloading": "nvme"}),
        ("gemma4", True, {"stage": 0}),
        ("lfm2", False, {"stage": 2, "micro_batch_tokens": 2}),
        ("gpt_oss", True, {"expert_parallel_size": 4}),
        ("deepseek_v3", False, {"expert_parallel_size": 2, "stage": 3}),
        ("qwen3_5", True, {"tensor_parallel_size": 2, "sequence_parallel": True}),
        ("gemma2", False, {"tensor_parallel_size": 2, "stage": 3, "kernels": "aten"}),
        ("qwen3_moe", False, {"tensor_parallel_size": 2, "sequence_parallel": True}),
    ],
)
def test_context_groups_among_four_ranks(workers, case, tmp_path, name, dpo, changes):
    settings, check = case(name, dpo=dpo)
    check(workers.train(divided(settings, tmp_path, 2, **changes), 4))


@pytest.mark.parametrize(("name", "where"), [("gemma4", "nvme"), ("mistral", True)])
def test_a_gpus_streams_and_collectives(workers, case, tmp_path, name, where):
    settings, check = case(name, lora=where is True)
    settings = divided(settings, tmp_path, 2, 3, "cpu", activation_offloading=where)
    check(workers.train(settings, 4, native=True, order=1))


@pytest.mark.parametrize("objective", ["dpo", "kto", "reward"])
def test_each_objective_logs_what_whole_rows_do(workers, trimtab, job, tmp_path, objective):
    data = write_rows(tmp_path / "rows.jsonl", (labelled if objective == "kto" else pairs)(20))
    job |= {"objective": objective, "dataset_name": data, "test_size": 4, "adam_epsilon": 1e-6}
    job["neftune_noise_alpha"] = 5
    whole = trimtab.train(job, output_dir=tmp_path / "whole")
    tiled = workers.train(divided(job | TILES, tmp_path, 4), 4)
    for key in ("loss", "eval_loss"):
        for ours, expected in zip(metrics(tiled, key), metrics(whole, key), strict=True):
            names = [
                n for n in expected if any(w in n for w in ("loss", "reward", "logp", "acc", "kl"))
            ]
            assert [ours[n] for n in names] == pytest.approx([expected[n] for n in names], abs=1e-4)


def test_kl_sequences_that_are_shorter_than_their_rows(workers, trimtab, job, models, tmp_path):
    """Every other row goes in tiles, but not with its neighbour's completion."""
    rows = [
        {"prompt_ids": [5 + i], "completion_ids": [40 + i] * (30 if i % 2 else 2), "label": i < 5}
        for i in range(12)
    ]
    job |= {"objective": "kto", "dataset_name": write_rows(tmp_path / "rows.jsonl", rows)}
    job |= {"ref_model_name_or_path": models["qwen2"], "shuffle": False, "adam_epsilon": 1e-6}
    whole = trimtab.train(job, output_dir=tmp_path / "whole")
    tiled = workers.train(divided(job | TILES, tmp_path, 4), 4)
    assert max(column(whole, "kl")) > 0.1
    for key in ("kl", "loss"):
        assert column(tiled, key) == pytest.approx(column(whole, key), abs=1e-4)


def test_evaluation_and_resuming(trimtab, job, rows, tmp_path):
    job |= TILES | {"eval_dataset_name": job["dataset_name"], "save_steps": 2, "eval_samples": 1}
    whole = trimtab.train(job, max_new_tokens=2)
    assert column(whole, "eval_loss")[-1] == pytest.approx(mean_loss(load(whole), rows), rel=1e-5)
    job |= {"resume_from_checkpoint": whole / "checkpoint-2", "micro_batch_tokens": None}
    again = trimtab.train(job, output_dir=tmp_path / "again", max_new_tokens=2)
    assert read_json(again / "plan.json")["settings"]["micro_batch_tokens"] == 13
    assert weights_of(again) == weights_of(whole)


def test_bf16_stays_near_whole_rows(trimtab, job, tmp_path):
    job |= {"bf16": True, "use_peft": True, "load_in_4bit": True, "neftune_noise_alpha": 5}
    whole, tiled = trimtab.train(job), trimtab.train(job | TILES, output_dir=tmp_path / "tiled")
    assert column(tiled, "loss") == pytest.approx(column(whole, "loss"), rel=2e-3)
    assert column(tiled, "grad_norm") == pytest.approx(column(whole, "grad_norm"), rel=2e-2)
