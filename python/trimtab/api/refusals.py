"""What a TRL script can do only because its steps run in Python, each with what replaces it."""

from typing import Any

from trimtab.settings.problems import Problems

_LOSS = (
    "the loss is that of loss_type, and for sft is on the tokens that completion_only_loss, "
    "assistant_only_loss, response_template or a labels column choose"
)
_OPTIMIZER = (
    "the optimizer is AdamW, by optim, learning_rate, weight_decay, lr_scheduler_type and "
    "warmup_steps"
)
_METRICS = "logits never exist whole; eval_strategy gives eval_loss and the objective's metrics"
_BATCHES = "batches follow per_device_train_batch_size, shuffle and packing"

_ARGUMENTS = {
    "data_collator": f"rows are never padded (see packing), and {_LOSS}",
    "compute_loss_func": _LOSS,
    "compute_metrics": _METRICS,
    "preprocess_logits_for_metrics": _METRICS,
    "optimizers": _OPTIMIZER,
    "optimizer_cls_and_kwargs": _OPTIMIZER,
}
_METHODS = {
    "compute_loss": _LOSS,
    "training_step": (
        "a step runs in the engine, by gradient_accumulation_steps, max_grad_norm and the other "
        f"settings; {_LOSS}; callbacks run between steps"
    ),
    "log": "callbacks get on_log, and see report_to",
    **dict.fromkeys(("prediction_step", "evaluation_loop"), _METRICS),
    **dict.fromkeys(
        ("create_optimizer", "create_scheduler", "create_optimizer_and_scheduler"), _OPTIMIZER
    ),
    **dict.fromkeys(
        ("get_train_dataloader", "get_eval_dataloader", "_get_train_sampler"), _BATCHES
    ),
}


def refuse_arguments(trainer: Any, **arguments: Any) -> None:
    problems, config = Problems(), trainer.config_class.__name__
    for name, value in arguments.items():
        if value is not None and value != (None, None):
            advice = _ARGUMENTS.get(name, f"if it is a setting, give it to {config}")
            problems.add(f"{type(trainer).__name__} cannot take {name}: {advice}")
    problems.report()


def refuse_overrides(trainer: object) -> None:
    """No trainer has any of these, so any that the object has is the script's."""
    problems = Problems()
    for name, advice in _METHODS.items():
        if hasattr(trainer, name):
            problems.add(f"{type(trainer).__name__}.{name} would never be called: {advice}")
    with problems.noting():
        refuse_arguments(trainer, **{name: getattr(trainer, name, None) for name in _ARGUMENTS})
    problems.report()
