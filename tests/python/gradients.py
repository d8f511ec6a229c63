"""One step that moves each weight by a multiple of its gradient, against autograd."""

import pytest
import torch

from reference import row_loss, supervised
from support import column

_MULTIPLE = 1000
# With an epsilon far above every gradient, AdamW's first step is -gradient * rate / epsilon.
ONE_STEP = {
    "per_device_train_batch_size": 6,
    "max_steps": 1,
    "adam_epsilon": 1e6,
    "learning_rate": 1e6 * _MULTIPLE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "shuffle": False,
    "logging_steps": 1,
    "micro_batch_tokens": 170,
    "save_dtype": "float32",
    "save_strategy": "no",
}


class Gradients:
    """Of a model of Transformers or PEFT, on the rows of that step. Only `masks` drop anything.

    `balance` weighs the experts' balancing loss, as TRL does with one row a micro-batch.
    """

    def __init__(self, model, rows, masks=None, balance=0):
        batch = rows[: ONE_STEP["per_device_train_batch_size"]]
        loss = 0
        for index, row in enumerate(batch):
            if masks:
                masks.start_row(1, index)
            loss += row_loss(model.train(masks is not None), row, supervised(batch))
            if balance:
                routed = model(torch.tensor([row["input_ids"]]), output_router_logits=True)
                loss += balance * routed.aux_loss / len(batch)
        self._take(model, loss)

    def _take(self, model, loss):
        loss.backward()
        self._loss = loss.item()
        self._start = {name: p for name, p in model.named_parameters() if p.grad is not None}

    def check(self, folder, saved_model, tolerance=1e-4):
        """Holds each tensor by itself, so that a small one cannot hide behind the large."""
        assert column(folder, "loss") == pytest.approx([self._loss], rel=1e-5)
        norm = torch.stack([start.grad.norm() for start in self._start.values()]).norm().item()
        assert column(folder, "grad_norm") == pytest.approx([norm], rel=1e-4)
        ends, errors = dict(saved_model.named_parameters()), {}
        for name, start in self._start.items():
            gradient = (start - ends[name]).detach() / _MULTIPLE
            errors[name] = ((gradient - start.grad).norm() / start.grad.norm()).item()
        loss_error = abs(column(folder, "loss")[0] / self._loss - 1)
        print(f"loss {loss_error:.1e}, worst gradient {max(errors.values()):.1e}")
        assert {name: error for name, error in errors.items() if not error < tolerance} == {}
