"""Pairs and labelled rows, and what TRL makes of them."""

import random

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoConfig, AutoModelForSequenceClassification

from gradients import ONE_STEP, Gradients
from reference import load, trainable
from support import PAD, VOCABULARY, metrics

SETTINGS = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "per_device_eval_batch_size": 4,
    "max_steps": 10,
    "learning_rate": 3e-4,
    "adam_epsilon": 1e-6,  # or else a gradient that cancels to its rounding takes a whole step
    "max_length": 90,
    "train_sampling_strategy": "sequential",
    "logging_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 5,
    "save_strategy": "no",
    "bf16": False,
}
CLASSES = {"dpo": "DPO", "kto": "KTO", "reward": "Reward"}
_NOT_LOGGED = ("entropy", "logits/", "num_tokens", "runtime", "per_second", "train_loss", "flos")
_WORDS = "the sky is blue and sea green it not a stone falls".split()  # noqa: SIM905


def sentence(rng, most):
    return " ".join(rng.choices(_WORDS, k=rng.randint(1, most)))


def pairs(count, seed=0, chats=False):
    """Some are cut by max_length, and a few prompts fill it."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        prompt = sentence(rng, rng.choice([3, 10, 10, 45]))
        row = {"prompt": prompt} | {k: " " + sentence(rng, 14) for k in ("chosen", "rejected")}
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        rows.append({k: [{"role": roles[k], "content": row[k]}] for k in row} if chats else row)
    return rows


def labelled(count, seed=0, chats=False):
    rng = random.Random(seed)
    return [
        {"prompt": row["prompt"], "completion": row["chosen"], "label": rng.random() < 0.6}
        for row in pairs(count, seed, chats)
    ]


def load_scorer(folder, adapter=None):
    model = AutoModelForSequenceClassification.from_pretrained(
        folder, num_labels=1, dtype=torch.float32, experts_implementation="eager"
    )
    return PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model


def trainer_of(library, objective, model, train, held, settings, **arguments):
    """The same script for both libraries."""
    name = CLASSES[objective]
    args = getattr(library, f"{name}Config")(
        **settings, use_cpu=True, report_to="none", gradient_checkpointing=False, disable_tqdm=True
    )
    rows = {"train_dataset": Dataset.from_list(train), "eval_dataset": Dataset.from_list(held)}
    return getattr(library, f"{name}Trainer")(model=model, args=args, **rows, **arguments)


def check_logs(ours, theirs):
    """Each line has all of TRL's numbers, but for those that need whole logits."""
    theirs = [line for line in theirs if {"loss", "eval_loss"} & line.keys()]
    ours = [line for line in ours if {"loss", "eval_loss"} & line.keys()]
    assert len(ours) == len(theirs) > 0
    for own, line in zip(ours, theirs, strict=True):
        for name, value in line.items():
            if not any(part in name for part in _NOT_LOGGED) and name != "epoch":
                relative = 1e-3 if name == "grad_norm" else 1e-4
                assert own[name] == pytest.approx(value, rel=relative, abs=1e-4), (name, line)


def check_same_run(folder, other):
    check_logs(metrics(folder, "step"), metrics(other, "step"))


def distance(ours, theirs, start):
    return (
        (trainable(ours) - trainable(theirs)).norm() / (trainable(theirs) - start).norm()
    ).item()


def pairs_of_ids():
    """With prompts of one token and of most of the row, and answers of one token."""
    rng = random.Random(0)
    sizes = [(1, 20, 7), (40, 1, 30), (70, 45, 2), (9, 9, 9), (25, 60, 70), (12, 5, 1)]
    names = ("prompt_ids", "chosen_ids", "rejected_ids")
    return [
        {k: [rng.randrange(PAD + 1, VOCABULARY) for _ in range(n)] for k, n in zip(names, row)}  # noqa: B905
        for row in sizes
    ]


ONE_STEP_OF_PAIRS = ONE_STEP | {"micro_batch_tokens": 190}
ONE_DPO_STEP = ONE_STEP_OF_PAIRS | {
    "objective": "dpo",
    "loss_type": ["sigmoid", "sft"],
    "beta": 0.3,
}


class DpoGradients(Gradients):
    """Of that step, with each sequence by itself. At the start, the model is its reference."""

    def __init__(self, model, rows, balance=0):
        def log_probability(row, side):
            ids, answer = torch.tensor([row["prompt_ids"] + row[side]]), len(row[side])
            out = model.eval()(ids, **{"output_router_logits": True} if balance else {})
            each = out.logits[0, -answer - 1 : -1].log_softmax(1).gather(1, ids[0, -answer:, None])
            balancing.append(balance * out.aux_loss if balance else 0)
            return each.sum()

        balancing = []
        chosen, rejected = (
            torch.stack([log_probability(row, side) for row in rows])
            for side in ("chosen_ids", "rejected_ids")
        )
        gap = chosen - rejected
        loss = -torch.nn.functional.logsigmoid(0.3 * (gap - gap.detach())).mean()
        loss -= chosen.sum() / sum(len(row["chosen_ids"]) for row in rows)
        self._take(model, loss + sum(balancing) / len(balancing))


class RewardGradients(Gradients):
    def __init__(self, model, rows):
        chosen, rejected = (
            torch.cat(
                [model.eval()(torch.tensor([r["prompt_ids"] + r[side]])).logits for r in rows]
            )
            for side in ("chosen_ids", "rejected_ids")
        )
        loss = -torch.nn.functional.logsigmoid(chosen - rejected).mean()
        self._take(model, loss + 0.1 * (chosen + rejected).square().mean())


def has_scorer(folder):
    config = AutoConfig.from_pretrained(folder)
    return type(config) in AutoModelForSequenceClassification._model_mapping


def balance_of(folder):
    config = load(folder).config.get_text_config()
    return (
        getattr(config, "router_aux_loss_coef", 0) if hasattr(config, "output_router_logits") else 0
    )
