"""Training and evaluation by Transformers, PEFT and torch: what trimtab has to match."""

from dataclasses import dataclass

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, get_scheduler

from support import auto_class, column

SETTINGS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 10,
    "learning_rate": 2e-3,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 2,
    "weight_decay": 0.1,
    "max_grad_norm": 1.0,
    "shuffle": False,
    "logging_steps": 1,
    "micro_batch_tokens": 170,
}


def load(model, adapter=None, **options):
    kind = auto_class(AutoConfig.from_pretrained(model))
    options |= {"experts_implementation": "eager"}  # the default needs aligned sizes
    loaded = kind.from_pretrained(model, dtype=torch.float32, **options)
    return PeftModel.from_pretrained(loaded, adapter, is_trainable=True) if adapter else loaded


def make_adapter(model, folder, **options):
    """B starts away from zero, so that A has a gradient from the first step."""
    torch.manual_seed(1)
    options = {"r": 5, "lora_alpha": 12, "target_modules": "all-linear"} | options
    adapted = get_peft_model(load(model), LoraConfig(task_type="CAUSAL_LM", **options))
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.02)
    adapted.save_pretrained(folder)
    return folder


def trainable(model):
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad]).double()


def supervised(rows):
    return sum(label != -100 for row in rows for label in row["labels"][1:])


def row_loss(model, row, denominator):
    ids, labels = torch.tensor([row["input_ids"]]), torch.tensor([row["labels"]])
    return model(input_ids=ids, labels=labels, num_items_in_batch=denominator).loss


@torch.no_grad()
def mean_loss(model, rows):
    return sum(row_loss(model.eval(), row, 1).item() for row in rows) / supervised(rows)


@dataclass
class Run:
    losses: list
    norms: list
    rates: list
    start: torch.Tensor
    end: torch.Tensor

    def check(self, folder, saved_model):
        """Holds trimtab's run in `folder`, and the model that it saved, against this one."""
        assert column(folder, "loss") == pytest.approx(self.losses, rel=1e-4)
        assert column(folder, "grad_norm") == pytest.approx(self.norms, rel=1e-3)
        assert column(folder, "learning_rate") == pytest.approx(self.rates, rel=1e-12)
        distance = (trainable(saved_model) - self.end).norm() / (self.end - self.start).norm()
        print(
            f"loss {worst(column(folder, 'loss'), self.losses):.1e}, "
            f"norm {worst(column(folder, 'grad_norm'), self.norms):.1e}, weights {distance:.1e}"
        )
        assert distance < 1e-3


def worst(actual, expected):
    return max(abs(a / b - 1) for a, b in zip(actual, expected, strict=True))


def train(
    model,
    rows,
    settings=SETTINGS,
    before_row=lambda step, row: None,
    optimizer=torch.optim.AdamW,
    decay_vectors=False,
):
    parameters = [p for p in model.train().parameters() if p.requires_grad]
    decay = settings["weight_decay"]
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": decay},
        {"params": [p for p in parameters if p.ndim == 1], "weight_decay": decay * decay_vectors},
    ]
    optimizer = optimizer(
        groups,
        lr=settings["learning_rate"],
        betas=(settings.get("adam_beta1", 0.9), settings.get("adam_beta2", 0.999)),
        eps=settings.get("adam_epsilon", 1e-8),
    )
    steps = settings["max_steps"]
    schedule = get_scheduler(
        settings["lr_scheduler_type"], optimizer, settings["warmup_steps"], steps
    )
    size = settings["per_device_train_batch_size"] * settings["gradient_accumulation_steps"]
    batches = [range(i, min(i + size, len(rows))) for i in range(0, len(rows), size)]

    run = Run([], [], [], trainable(model), None)
    for step in range(steps):
        batch = batches[step % len(batches)]
        run.losses.append(0.0)
        for index in batch:
            before_row(step + 1, index)
            loss = row_loss(model, rows[index], supervised([rows[i] for i in batch]))
            loss.backward()
            run.losses[-1] += loss.item()
        limit = settings["max_grad_norm"] or torch.inf
        run.norms.append(torch.nn.utils.clip_grad_norm_(parameters, limit).item())
        run.rates.append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    run.end = trainable(model)
    return run


def count_parameters(folder):
    """Of the text model that the folder's config describes."""
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = auto_class(config).from_config(config)
    parts = torch.nn.ModuleList([model.get_decoder(), model.get_output_embeddings()])
    return sum(parameter.numel() for parameter in parts.parameters())
