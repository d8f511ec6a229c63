"""What both tools hand to Transformers' trainer: the optimizer, the schedule and the sharding."""

from typing import Any

from trimtab.convert.job import Kind
from trimtab.convert.section import Section, as_written, matches, word
from trimtab.errors import InputError
from trimtab.settings import schedules, values
from trimtab.settings.config import SETTINGS

_STAGES = {"no_shard": 0, "shard_grad_op": 2, "hybrid_shard_zero2": 2}
_STAGES |= {"full_shard": 3, "hybrid_shard": 3}
_SHARED = (
    *("gradient_accumulation_steps", "learning_rate", "max_steps", "weight_decay", "adam_beta1"),
    *("adam_beta2", "adam_epsilon", "max_grad_norm", "neftune_noise_alpha", "seed", "ddp_timeout"),
    *("output_dir", "logging_steps", "save_strategy", "save_steps", "save_total_limit"),
    "resume_from_checkpoint",
)


def add_shared(source: Section) -> None:
    source.copy(*_SHARED, evaluation_strategy="eval_strategy")
    source.copy("eval_strategy", "eval_steps", "eval_on_start", "load_best_model_at_end")
    source.job.set(deepspeed=as_written(source.take("deepspeed", values.location_or_object)))
    _add_fsdp(source)


def add_optimizer(source: Section, key: str) -> None:
    if (name := source.take(key, word)) is None:
        return
    try:
        source.job.set(optim=SETTINGS["optim"].metadata["parse"](name))
    except ValueError:
        nearest = "adamw_8bit" if matches(name, "*adam*[48]bit* *adam*fp8") else "adamw_torch"
        source.job.set(optim=nearest)
        source.note(Kind.LOST, key, f"{nearest} takes its place; check the learning rate")


def add_schedule(source: Section, key: str, default: str) -> None:
    name = source.take(key, word, default)
    if name not in schedules.SCHEDULES:
        source.job.set(lr_scheduler_type=default)
        source.note(Kind.LOST, key, f"{default} takes its place")
        return
    try:
        arguments = schedules.arguments(name, source.take("lr_scheduler_kwargs", values.keywords))
    except InputError as error:
        raise source.error(key, str(error).removeprefix(f"{source.file}: ")) from None
    source.job.set(lr_scheduler_type=name, lr_scheduler_kwargs=arguments or None)


def add_warmup(source: Section, steps: float | None) -> None:
    """Steps win over a ratio."""
    if steps is None:
        steps = source.take("warmup_ratio", values.number(0, 1))
    elif "warmup_ratio" in source:
        source.note(Kind.IDLE, "warmup_ratio")
    source.job.set(warmup_steps=steps)


def _options(value: Any) -> list[str]:
    return (["full_shard"] if value else []) if isinstance(value, bool) else values.words(value)


def _add_fsdp(source: Section) -> None:
    options = source.take("fsdp", _options, [])
    if isinstance(source.peek("fsdp_config"), str):
        source.note(Kind.HARMLESS, "fsdp_config", "see zero_stage and offload_param")
        config = source.within("fsdp_config", {})
    elif options or "fsdp_config" in source:
        config = source.section("fsdp_config")
    else:
        return

    def option(name: str, parse: values.Parser) -> Any:
        return config.take(name, parse, config.take(f"fsdp_{name}", parse))

    strategy = values.choice(*_STAGES, true="full_shard", no="shard_grad_op", false="shard_grad_op")
    named = option("sharding_strategy", strategy) or option("reshard_after_forward", strategy)
    named = named or next((name for name in options if name in _STAGES), "full_shard")
    source.job.set(zero_stage=_STAGES[named])
    if option("offload_params", values.boolean) or "offload" in options:
        source.job.set(offload_param="cpu", offload_optimizer="cpu")
    if option("activation_checkpointing", values.boolean):
        source.job.set(gradient_checkpointing=True)
    config.finish(lambda key, value: (Kind.HARMLESS, ""))


def settle(source: Section, batch_key: str) -> None:
    """What trimtab would refuse or remark on, though the other tools let it pass."""
    settings = source.job.settings
    if source.job.objective in ("dpo", "kto") and settings.get("lora_dropout") == 0:
        source.job.unset("lora_dropout")  # which disable_dropout turns off
    if source.job.objective == "kto" and settings.get("per_device_train_batch_size") == 1:
        batches = settings.get("gradient_accumulation_steps", 1)
        size = 2 if batches % 2 == 0 or batches == 1 else batches
        source.job.set(
            per_device_train_batch_size=size, gradient_accumulation_steps=max(batches // size, 1)
        )
        rows = "the rows of a step stay the same" if batches > 1 else "a step has twice the rows"
        source.note(Kind.INEXACT, batch_key, f"KTO's KL term needs batches of 2 or more; {rows}")
