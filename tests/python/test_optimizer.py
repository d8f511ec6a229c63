"""AdamW's 8-bit state against bitsandbytes, and the schedules against Transformers'."""

import json

import bitsandbytes as bnb
import pytest
import torch
from transformers import get_scheduler

import reference
from layouts import spread
from reference import SETTINGS, load
from support import column, read_json, weights_of

EIGHT_BIT = {"optim": "adamw_8bit"}


@pytest.mark.parametrize("kernels", ["auto", pytest.param("aten", marks=pytest.mark.slow)])
def test_the_loss_follows_bitsandbytes(trimtab, job, rows, kernels):
    settings = SETTINGS | {"max_steps": 100, "learning_rate": 5e-4}
    theirs = reference.train(
        load(job["model_name_or_path"]), rows, settings, optimizer=bnb.optim.AdamW8bit
    )
    losses = column(trimtab.train(job | settings | EIGHT_BIT, kernels=kernels), "loss")
    print(f"worst {reference.worst(losses, theirs.losses):.2%}, at the end {losses[-1]:.3f}")
    assert losses == pytest.approx(theirs.losses, rel=0.01)
    assert sum(losses[-10:]) < 0.8 * sum(losses[:10])


def test_it_saves_six_bytes_a_weight(trimtab, job):
    def state(**changes):
        plan = trimtab.plan(**job, **changes)
        return plan["ranks"][0]["purposes"]["eval"]["optimizer"] / plan["job"]["parameters"]

    assert 5.9 < state() - state(optim="paged_adamw_8bit") < 6


@pytest.mark.parametrize(
    "layout", [("none", "none"), ("cpu", "none"), ("nvme", "nvme")], ids="-".join
)
def test_offload_and_a_resume_change_no_bit(trimtab, job, monkeypatch, tmp_path, layout):
    job |= EIGHT_BIT | {"max_steps": 4, "save_steps": 2, "micro_batch_tokens": 200}
    plain = trimtab.train(job)
    monkeypatch.setenv("TRIMTAB_STREAM_ORDER", "2")
    resumed = {"resume_from_checkpoint": plain / "checkpoint-2"}
    assert weights_of(trimtab.train(spread(job, tmp_path, 1, 0, *layout))) == weights_of(plain)
    again = spread(job, tmp_path, 1, 0, *layout, output_dir=tmp_path / "again", **resumed)
    assert weights_of(trimtab.train(again)) == weights_of(plain)


def test_a_checkpoint_serves_either_width(trimtab, job, tmp_path):
    job |= {"max_steps": 6, "save_steps": 3}
    for first, then in [({}, EIGHT_BIT), (EIGHT_BIT, {})]:
        whole = trimtab.train(job | first, output_dir=tmp_path / f"whole{len(first)}")
        resumed = {"resume_from_checkpoint": whole / "checkpoint-3"}
        rest = trimtab.train(job | then | resumed, output_dir=tmp_path / f"rest{len(first)}")
        assert column(rest, "loss") == pytest.approx(column(whole, "loss")[3:], rel=1e-4)
        assert weights_of(rest) != weights_of(whole)


@pytest.mark.long
@pytest.mark.parametrize("stage", [0, 3])
def test_sharded(trimtab, workers, job, tmp_path, stage):
    job |= EIGHT_BIT | {"max_steps": 6, "save_steps": 3}
    settings = spread(job, tmp_path, 2, stage)
    out = workers.train(settings, 2)
    assert column(out, "loss") == pytest.approx(column(trimtab.train(job), "loss"), rel=1e-4)
    resumed = {"resume_from_checkpoint": out / "checkpoint-3", "output_dir": tmp_path / "again"}
    assert weights_of(workers.train(settings | resumed, 2)) == weights_of(out)
    plans = [read_json(folder / "plan.json") for folder in (out, job["output_dir"])]
    state = [plan["ranks"][0]["purposes"]["eval"] for plan in plans]
    assert state[0]["optimizer"] / state[1]["optimizer"] == pytest.approx(0.5 if stage else 1, 0.03)


@pytest.mark.parametrize(
    ("schedule", "arguments", "warmup"),
    [
        ("cosine", {"num_cycles": 1.3}, 2),
        ("cosine_with_restarts", {"num_cycles": 3}, 2),
        ("cosine_with_min_lr", {"min_lr": 2e-4}, 0),
        ("cosine_with_min_lr", {"min_lr_rate": 0.1, "num_cycles": 1}, 3),
        ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.1}, 3),
        ("cosine_warmup_with_min_lr", {"min_lr": 1e-4, "warmup_lr_rate": 0.2}, 4),
        ("polynomial", {}, 0),
        ("polynomial", {"power": 2.5, "lr_end": 1e-4}, 2),
        ("inverse_sqrt", {}, 3),
        ("inverse_sqrt", {"timescale": 5}, 0),
        ("warmup_stable_decay", {"num_decay_steps": 4, "warmup_type": "1-sqrt"}, 3),
        (
            "warmup_stable_decay",
            {"num_decay_steps": 3, "num_stable_steps": 2, "min_lr_ratio": 0.2}
            | {"warmup_type": "cosine", "decay_type": "linear"},
            3,
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Both num_training_steps")
def test_schedules(trimtab, job, schedule, arguments, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=job["learning_rate"])
    theirs, rates = get_scheduler(schedule, optimizer, warmup, 11, arguments), []
    for _ in range(11):
        rates += theirs.get_last_lr()
        optimizer.step()
        theirs.step()
    job |= {"lr_scheduler_type": schedule, "lr_scheduler_kwargs": json.dumps(arguments)}
    out = trimtab.train(job, max_steps=11, warmup_steps=warmup, per_device_train_batch_size=1)
    assert column(out, "learning_rate") == pytest.approx(rates, rel=1e-9)


@pytest.mark.parametrize(
    ("schedule", "arguments", "message"),
    [
        ("linear", {"power": 2}, "it is for polynomial"),
        ("cosine_with_min_lr", {}, "needs either min_lr or min_lr_rate"),
        ("warmup_stable_decay", {"num_decay_steps": "many"}, "num_decay_steps"),
    ],
)
def test_wrong_arguments_of_a_schedule(trimtab, job, schedule, arguments, message):
    job |= {"lr_scheduler_type": schedule, "lr_scheduler_kwargs": json.dumps(arguments)}
    trimtab.refuses("train", job, message)
