"""What a DeepSpeed JSON asks for, against DeepSpeed's own schedulers, scaler and optimizer."""

import json
import math

import pytest
import torch
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.fp16 import loss_scaler

import reference
from reference import SETTINGS, load, make_adapter
from support import column, metrics

pytestmark = pytest.mark.long


@pytest.fixture
def train(trimtab, job, tmp_path):
    def run(document, **settings):
        (tmp_path / "ds.json").write_text(json.dumps(document))
        return trimtab.train(job | settings, deepspeed=tmp_path / "ds.json")

    return run


def deepspeeds_rates(kind, rate, steps, **params):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=rate)
    scheduler = getattr(lr_schedules, kind)(optimizer, **params)
    return [(optimizer.param_groups[0]["lr"], scheduler.step())[0] for _ in range(steps)]


@pytest.mark.parametrize(
    "warmup",
    [
        {"warmup_num_steps": 5},
        {"warmup_num_steps": 1},
        {"warmup_num_steps": 4, "warmup_type": "linear"},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("WarmupLR", {"warmup_min_lr": 1e-4, "warmup_max_lr": 1e-3}),
        ("WarmupDecayLR", {"warmup_min_lr": 2e-4, "warmup_max_lr": 1e-3, "total_num_steps": 11}),
        ("WarmupCosineLR", {"warmup_min_ratio": 0.1, "cos_min_ratio": 0.2, "total_num_steps": 11}),
    ],
)
def test_learning_rates(train, kind, params, warmup):
    out = train({"scheduler": {"type": kind, "params": params | warmup}}, max_steps=14)
    expected = deepspeeds_rates(kind, 1e-3, 14, **params | warmup)
    assert column(out, "learning_rate") == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("warmup", [0, 0.3])
def test_an_automatic_schedule(train, warmup):
    automatic = dict.fromkeys(
        ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"
    )
    out = train(
        {"scheduler": {"type": "WarmupDecayLR", "params": automatic}},
        max_steps=8,
        warmup_steps=warmup,
    )
    expected = [1e-3 * (1 - done / 8) for done in range(8)]
    if warmup:
        expected = deepspeeds_rates(
            "WarmupDecayLR", 0, 8, total_num_steps=8, warmup_num_steps=math.ceil(8 * warmup)
        )
    assert column(out, "learning_rate") == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("kernels", ["auto", "aten"])
@pytest.mark.parametrize(
    ("kind", "params", "optimizer"),
    [
        ("AdamW", {}, torch.optim.AdamW),
        ("Adam", {}, torch.optim.AdamW),
        ("Adam", {"adam_w_mode": False}, torch.optim.Adam),
    ],
)
def test_its_optimizers_decay_every_parameter(
    train, models, rows, kind, params, optimizer, kernels
):
    document = {"optimizer": {"type": kind, "params": params | {"lr": "auto", "weight_decay": 0.1}}}
    out = train(document, **SETTINGS, model_name_or_path=models["qwen2"], kernels=kernels)
    run = reference.train(load(models["qwen2"]), rows, optimizer=optimizer, decay_vectors=True)
    run.check(out, load(out))


@pytest.mark.parametrize("consecutive", [False, True])
def test_loss_scaling(train, monkeypatch, consecutive):
    """It starts too high, and then keeps growing into overflow."""
    fp16 = {"enabled": True, "initial_scale_power": 22, "loss_scale_window": 2, "hysteresis": 2}
    schedule = {"warmup_max_lr": 1e-3, "warmup_num_steps": 30}
    document = {"fp16": fp16 | {"consecutive_hysteresis": consecutive}}
    out = train(document | {"scheduler": {"type": "WarmupLR", "params": schedule}}, max_steps=40)
    skipped = [norm is None for norm in column(out, "grad_norm")]
    assert skipped[0]
    assert 3 < sum(skipped[skipped.index(False) :]) < 25

    monkeypatch.setattr(loss_scaler.dist, "get_rank", lambda: 1)
    arguments = {"init_scale": 2**22, "scale_window": 2, "delayed_shift": 2, "min_scale": 1}
    scaler = loss_scaler.CreateLossScaler(
        torch.half, 0, True, arguments | {"consecutive_hysteresis": consecutive}
    )
    assert column(out, "loss_scale") == [
        (scaler.cur_scale, scaler.update_scale(bad))[0] for bad in skipped
    ]
    used = [line["learning_rate"] for line in metrics(out) if line["grad_norm"] is not None]
    assert used == pytest.approx(deepspeeds_rates("WarmupLR", 0, len(used), **schedule), rel=1e-12)


@pytest.mark.parametrize("kernels", ["auto", "aten"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_fp16_follows_fp32(trimtab, job, models, rows, tmp_path, lora, kernels):
    base = models["qwen2"]
    adapter = make_adapter(base, tmp_path / "adapter") if lora else None
    job |= SETTINGS | {"model_name_or_path": base, "adapter_name_or_path": adapter}
    out = trimtab.train(job, fp16=True, kernels=kernels, vocabulary_slices=2)
    run = reference.train(load(base, adapter), rows)
    assert set(column(out, "loss_scale")) == {65536}
    assert column(out, "loss") == pytest.approx(run.losses, rel=2e-3)
    assert column(out, "loss") != pytest.approx(run.losses, rel=1e-7), "it has to be fp16 at all"
    assert column(out, "grad_norm") == pytest.approx(run.norms, rel=0.01)
    moved = reference.trainable(load(base, out) if lora else load(out)) - run.start
    assert torch.cosine_similarity(moved, run.end - run.start, dim=0) > 0.995


def test_a_skipped_step_changes_no_weight(train, job):
    out = train({"fp16": {"enabled": True, "loss_scale": 2**30}}, weight_decay=0.1)
    assert column(out, "grad_norm") == [None] * 3
    assert reference.trainable(load(out)).equal(
        reference.trainable(load(job["model_name_or_path"]))
    )


def test_overflow_at_the_least_scale_ends_the_run(trimtab, job, tmp_path):
    fp16 = {"enabled": True, "initial_scale_power": 30, "min_loss_scale": 2**29, "hysteresis": 1}
    (tmp_path / "ds.json").write_text(json.dumps({"fp16": fp16}))
    trimtab.refuses(
        "train", job | {"deepspeed": tmp_path / "ds.json"}, "least loss scale", status=1
    )


def test_wall_clock_breakdown(train):
    for line in metrics(train({"wall_clock_breakdown": True})):
        seconds = line["seconds"]
        parts = [seconds[name] for name in ("forward_backward", "reduce", "update")]
        assert min(parts) > 0
        assert seconds["waiting"] <= sum(parts) <= line["tokens"] / line["tokens_per_second"]


def test_every_public_config_plans(trimtab, public_data):
    files = sorted((public_data / "deepspeed").glob("*.json"))
    assert files
    model = {"model_name_or_path": public_data / "models" / "Qwen2.5-0.5B", "device": "cuda"}
    for path in files:
        plan = trimtab.plan(deepspeed=path, nproc_per_node=4, **model)
        assert (
            plan["settings"]["zero_stage"]
            == json.loads(path.read_text())["zero_optimization"]["stage"]
        )
        assert len(plan["ranks"]) == 4
