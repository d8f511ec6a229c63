"""The settings and the recipe that a DeepSpeed JSON makes."""

from trimtab.host.terminal import notice
from trimtab.settings.config import BATCH_SETTINGS
from trimtab.settings.deepspeed import keys
from trimtab.settings.deepspeed.document import Document
from trimtab.settings.deepspeed.keys import ADAM, WARMUP
from trimtab.settings.given import Given
from trimtab.settings.recipe import LossScaling, Recipe, WarmupSchedule

_BATCH, _ACCUMULATION = BATCH_SETTINGS
_MESH = ("nproc_per_node", "nnodes", "tensor_parallel_size", "context_parallel_size")


def apply(document: Document, given: Given) -> Recipe:
    """Adds to `given`, which must hold what all other sources gave."""
    for key, value in document.values.items():
        if key in keys.AS_SETTINGS:
            given.add(keys.AS_SETTINGS[key][0], value, document.statement(key))
    for index, beta in enumerate(document.values.get(ADAM + "betas", ()), 1):
        given.add(f"adam_beta{index}", beta, document.statement(ADAM + "betas"))
    _split_batch(document, given)

    optimizer, scheduler = (_type(document, given, name) for name in ("optimizer", "scheduler"))
    decoupled = optimizer != "Adam" or document.values.get(ADAM + "adam_w_mode", True)
    if optimizer and not (scheduler and WARMUP + "warmup_max_lr" in document.written):
        _default(document, given, ADAM + "lr", 1e-3)
    if decoupled and document.values.get(ADAM + "torch_adam"):
        _default(document, given, ADAM + "weight_decay", 0.01)
    recipe = Recipe(
        schedule=_schedule(document, given, scheduler) if scheduler else None,
        loss_scaling=_loss_scaling(document),
        decay_all=optimizer is not None,
        decoupled_decay=decoupled,
        time_breakdown=document.values.get("wall_clock_breakdown", False),
    )
    _report_unnecessary(document, given, recipe)
    return recipe


def _type(document: Document, given: Given, section: str) -> str | None:
    kind: str | None = document.values.get(f"{section}.type")
    if kind is None and document.written.get(section):
        example = "AdamW" if section == "optimizer" else "WarmupLR"
        given.problems.add(
            f'{document.name}: {section} needs a type, such as "type": "{example}"',
            [f"{section}.type"],
        )
    return kind


def _default(document: Document, given: Given, key: str, value: float) -> None:
    """A key that is absent has DeepSpeed's default, where one that is "auto" has trimtab's."""
    name = keys.AS_SETTINGS[key][0]
    left_out = key not in document.written and name not in given and not given.problems
    if left_out and given[name] != value:
        given.set_default(name, value)
        notice(f"{document.name} leaves out {key}, so {name} is DeepSpeed's default, {value}")


def _split_batch(document: Document, given: Given) -> None:
    """train_batch_size = batch x accumulation x ranks. Alone, it means no accumulation."""
    if (total := document.values.get("train_batch_size")) is None:
        return
    if "total_train_batch_size" in given:
        given.add("total_train_batch_size", total, document.statement("train_batch_size"))
        return
    sharing = given["tensor_parallel_size"] * given["context_parallel_size"]
    ranks = max(1, given["nproc_per_node"] * given["nnodes"] // sharing)
    factors = [name for name in (_BATCH, _ACCUMULATION) if name in given]
    product = ranks
    for name in factors:
        product *= given[name]
    free = next((name for name in (_BATCH, _ACCUMULATION) if name not in given), None)
    statement = document.statement("train_batch_size")
    if total % product if free else total != product:
        facts = [given.statements[name] for name in factors]
        kind = "data-parallel rank" if sharing > 1 else "rank"
        facts.append(f"there is 1 {kind}" if ranks == 1 else f"there are {ranks} {kind}s")
        given.problems.add(
            f"{statement}, but it must be {'a multiple of ' if free else ''}{product}, as "
            f'{" and ".join(facts)}; make them agree, or write "auto"',
            (*BATCH_SETTINGS, "total_train_batch_size", *_MESH),
        )
    elif free and not given.problems.doubts((*BATCH_SETTINGS, *_MESH)):
        given.parse_and_add(free, total // product, f"{statement}, so {free} is {total // product}")


def _schedule(document: Document, given: Given, kind: str) -> WarmupSchedule:
    for others in keys.SCHEDULES.values():
        for name in others:
            if WARMUP + name in document.written and name not in keys.SCHEDULES[kind]:
                given.problems.add(
                    f"{document.statement(WARMUP + name)}, but {kind} has no such parameter; it "
                    f"takes {', '.join(keys.SCHEDULES[kind])}, warmup_num_steps and warmup_type"
                )
    _default(document, given, WARMUP + "warmup_num_steps", 1000)
    if kind == "WarmupDecayLR" and ADAM + "lr" not in document.written:
        _default(document, given, WARMUP + "warmup_max_lr", 1e-3)

    values, peak = document.values, given["learning_rate"]
    total = values.get(WARMUP + "total_num_steps", 0)
    if total and 0 < given["max_steps"] != total:
        notice(
            f"{document.statement(WARMUP + 'total_num_steps')} and "
            f"{given.statements['max_steps']}, so the schedule and the run end at different steps"
        )
    cosine = kind == "WarmupCosineLR"
    return WarmupSchedule(
        kind=kind,
        peak=peak,
        floor=peak * values.get(WARMUP + "warmup_min_ratio", 0)
        if cosine
        else values.get(WARMUP + "warmup_min_lr", 0),
        end_ratio=values.get(WARMUP + "cos_min_ratio", 1e-4) if cosine else 0,
        warmup_steps=given["warmup_steps"],
        total_steps=total,
        logarithmic=values.get(WARMUP + "warmup_type", "log") == "log",
    )


def _loss_scaling(document: Document) -> LossScaling:
    values = document.values
    static = values.get("fp16.loss_scale", 0)
    return LossScaling(
        initial=float(static or 2 ** values.get("fp16.initial_scale_power", 16)),
        dynamic=not static,
        window=values.get("fp16.loss_scale_window", 1000),
        hysteresis=values.get("fp16.hysteresis", 2),
        consecutive_hysteresis=values.get("fp16.consecutive_hysteresis", False),
        least=values.get("fp16.min_loss_scale", 1),
        by_deepspeed=True,
    )


def _report_unnecessary(document: Document, given: Given, recipe: Recipe) -> None:
    idle = {key for key in keys.HONOURED if key.startswith("fp16.")}
    if given["fp16"]:
        idle = set() if recipe.loss_scaling.dynamic else idle - {"fp16.loss_scale"}
    if document.values.get("optimizer.type") == "AdamW":
        idle.add(ADAM + "adam_w_mode")
    names = [
        key.removeprefix(keys.ZERO)
        for key in document.written
        if key in keys.UNNECESSARY or key in idle
    ]
    if names and not given.problems:
        notice(f"unnecessary here, in {document.name}: {', '.join(names)}")
