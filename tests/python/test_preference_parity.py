"""dpo, kto and reward against TRL, on one rank and on several."""

import copy

import pytest
import torch
import trl
from peft import LoraConfig, get_peft_model

import trimtab as library
from preferences import (
    SETTINGS,
    check_logs,
    check_same_run,
    distance,
    labelled,
    load_scorer,
    pairs,
    trainer_of,
)
from reference import load, make_adapter, trainable
from support import make_tokenizer, metrics, write_rows
from trimtab.settings.objectives import LOSS_TYPES

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
]

SMOOTHED = {"label_smoothing": 0.2}
ASKED = ("sigmoid", "hinge", "ipo", "robust", "apo_zero", "apo_down", "sft")
OTHERS = [name for name in LOSS_TYPES["dpo"] if name not in ASKED]
CASES = {
    **{name: ("dpo", {"loss_type": [name], "beta": 0.2} | SMOOTHED) for name in ASKED},
    "the others together": (
        "dpo",
        {"loss_type": OTHERS, "loss_weights": [3, 0.5, 1, 2, 0.01, 0.7, 1.5]} | SMOOTHED,
    ),
    "ld_alpha": ("dpo", {"loss_type": ["sigmoid", "sft"], "ld_alpha": 0.4}),
    **{
        name: ("dpo", {"f_divergence_type": name, "learning_rate": 2e-5})
        for name in ("forward_kl", "js_divergence", "alpha_divergence")
    },
    "kto": ("kto", {"undesirable_weight": 1.4}),
    "apo_zero_unpaired": ("kto", {"loss_type": "apo_zero_unpaired", "desirable_weight": 0.7}),
    "reward": ("reward", {}),
    "centred": ("reward", {"center_rewards_coefficient": 0.05}),
}


def rows_for(objective, chats=False):
    make = labelled if objective == "kto" else pairs
    train, held = make(38, 0, chats), [row for row in make(30, 1, chats) if len(str(row)) < 300]
    if objective == "reward" and chats:
        train, held = ([r | {"margin": i / 9} for i, r in enumerate(own)] for own in (train, held))
    return train, held[:8]


def job_of(objective, model, folder, train, held, **changes):
    files = {"dataset_name": train, "eval_dataset_name": held}
    files = {name: write_rows(folder / f"{name}.jsonl", rows) for name, rows in files.items()}
    job = {"objective": objective, "model_name_or_path": model, "output_dir": folder / "out"}
    return SETTINGS | files | job | changes


def scoring_adapter(base, folder):
    torch.manual_seed(1)
    config = LoraConfig(r=4, target_modules="all-linear", task_type="SEQ_CLS")
    get_peft_model(load_scorer(base), config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        pytest.param(name, lora, marks=[pytest.mark.slow] * ((index + lora) % 2))
        for index, name in enumerate(CASES)
        for lora in (False, True)
    ],
)
def test_ten_steps(trimtab, models, tmp_path, name, lora):
    """With LoRA the rows are chats, and the adapter that it starts from is the reference."""
    (objective, changes), base = CASES[name], models["llama"]
    scores = objective == "reward"
    make, opened = (scoring_adapter, load_scorer) if scores else (make_adapter, load)
    adapter = make(base, tmp_path / "start") if lora else None
    train, held = rows_for(objective, chats=lora)
    settings = SETTINGS | changes | {"output_dir": str(tmp_path / "trl")}
    model = opened(base, adapter) if lora else str(base)
    theirs = trainer_of(trl, objective, model, train, held, settings)
    start = trainable(theirs.model)
    theirs.train()

    job = job_of(objective, base, tmp_path, train, held, adapter_name_or_path=adapter, **changes)
    out = trimtab.train(job, micro_batch_tokens=300)
    check_logs(metrics(out, "step"), theirs.state.log_history)
    print(gap := distance(opened(base, out) if lora else opened(out), theirs.model, start))
    assert gap < 1e-3
    last = metrics(out, "eval_loss")[-1]["eval_loss"]
    name = "adapter_name_or_path" if lora else "model_name_or_path"
    assert trimtab.loss(**{name: out}) == pytest.approx(last, rel=1e-5)


@pytest.mark.parametrize("objective", ["dpo", "kto", "reward"])
def test_the_mesh_and_the_capacity_change_nothing(trimtab, workers, models, tmp_path, objective):
    loss = {"dpo": {"loss_type": ["sigmoid", "sft"]}}.get(objective, {})
    job = job_of(objective, models["qwen2"], tmp_path, *rows_for(objective), **loss)
    job |= {"max_steps": 6, "poison_buffers": True}
    alone = trimtab.train(job)
    layouts = {
        "stage 3": {"zero_stage": 3, "gradient_accumulation_steps": 1, "vocabulary_slices": 2},
        "tensor": {"tensor_parallel_size": 2},
    }
    for name, layout in layouts.items():
        check_same_run(workers.train(job | layout | {"output_dir": tmp_path / name}, 2), alone)
    small = {"micro_batch_tokens": 180, "offload_optimizer": "cpu", "offload_param": "cpu"}
    check_same_run(trimtab.train(job | small, output_dir=tmp_path / "small"), alone)


@pytest.mark.long
@pytest.mark.parametrize("objective", ["dpo", "kto", "reward"])
@pytest.mark.halved
def test_a_script_moves_over_by_its_import(models, tmp_path, objective):
    """DPO has another model for its reference, and KTO takes pairs that begin with the prompt."""
    base = models["llama"]
    train, held = rows_for("dpo", chats=objective == "dpo")
    arguments = {"processing_class": make_tokenizer()}
    if objective == "kto":
        train, held = (
            [{k: row["prompt"] + row[k] for k in ("chosen", "rejected")} for row in own]
            for own in (train, held[:4])
        )
    torch.manual_seed(0)
    model = load_scorer(base) if objective == "reward" else load(base)
    if objective == "dpo":
        arguments["ref_model"] = load(models["qwen2"])
    else:
        task = "SEQ_CLS" if objective == "reward" else "CAUSAL_LM"
        model = get_peft_model(model, LoraConfig(r=4, task_type=task))

    def script(module):
        settings = SETTINGS | {"output_dir": str(tmp_path / module.__name__)}
        own = copy.deepcopy(model)
        trainer = trainer_of(module, objective, own, train, held, settings, **arguments)
        trainer.train()
        trainer.evaluate()
        return trainer

    theirs, ours = script(trl), script(library)
    check_logs(ours.state.log_history, theirs.state.log_history)
    assert distance(ours.model, theirs.model, trainable(model)) < 1e-3
