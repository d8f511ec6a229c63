"""What each objective asks of the other settings."""

from typing import Any

from trimtab.errors import suggestion
from trimtab.settings.config import SETTINGS
from trimtab.settings.given import Given

LOSS_TYPES = {
    "sft": ("nll",),
    "dpo": (
        *("sigmoid", "hinge", "ipo", "robust", "apo_zero", "apo_down", "sft", "sigmoid_norm"),
        *("exo_pair", "nca_pair", "bco_pair", "sppo_hard", "discopop", "udpo"),
    ),
    "kto": ("kto", "apo_zero_unpaired"),
    "reward": (),
}
# Where TRL's differ from those of supervised tuning.
DEFAULTS: dict[str, dict[str, Any]] = {
    "sft": {"loss_type": ["nll"]},
    "dpo": {"learning_rate": 1e-6, "disable_dropout": True, "loss_type": ["sigmoid"]},
    "kto": {"learning_rate": 1e-6, "disable_dropout": True, "loss_type": ["kto"], "shuffle": False},
    "reward": {"learning_rate": 1e-4, "disable_dropout": True, "overlong": "drop"},
}

_ON_LOG_RATIOS = {"nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down"}
_ONLY_FOR_SFT = ("packing", "assistant_only_loss", "response_template", "dataset_text_field")


def apply(given: Given) -> None:
    """Sets the objective's defaults, and refuses what it cannot honour."""
    if given.problems.doubts(["objective"]):
        return
    objective, said, refuse = given["objective"], given.statements, given.problems.add
    for name, value in DEFAULTS[objective].items():
        given.set_default(name, value)
    _check_loss_types(given)
    if objective == "sft":
        return
    for name in _ONLY_FOR_SFT:
        if given[name] != SETTINGS[name].default:
            refuse(f"{said[name]}, which is for sft, but the objective is {objective}; drop it")
    if given["completion_only_loss"] is False:
        refuse(f"{said['completion_only_loss']}, but {objective} has no loss on a prompt; drop it")
    sizes = ("per_device_train_batch_size", "total_train_batch_size")
    if given["loss_type"] == ["kto"] and (ones := [name for name in sizes if given[name] == 1]):
        refuse(
            f"{said[ones[0]]}, but KTO's KL term pairs each row with another of its batch; raise "
            "it, which takes no more memory"
        )
    if objective == "dpo":
        _check_dpo(given)


def _check_loss_types(given: Given) -> None:
    objective, types = given["objective"], given["loss_type"] or []
    known, said, refuse = LOSS_TYPES[objective], given.statements, given.problems.add
    for name in (name for name in types if name not in known):
        owner = next((other for other, own in LOSS_TYPES.items() if name in own), None)
        advice = f"it is for --objective {owner}" if owner else f"it has {', '.join(known)}"
        if name in ("aot", "aot_unpaired"):
            advice = "it sorts a whole batch, whose rows never run together here"
        elif not (owner or known):
            advice = "leave it out"
        refuse(
            f"{said['loss_type']}, but {objective} has no loss {name[:40]}; "
            f"{advice if owner or name.startswith('aot') else suggestion(name, known, advice)}"
        )
    if len(types) > 1 and objective != "dpo":
        refuse(f"{said['loss_type']}, but only dpo sums several losses; keep one")


def _check_dpo(given: Given) -> None:
    types, said, refuse = given["loss_type"], given.statements, given.problems.add
    weights, smoothing = given["loss_weights"], given["label_smoothing"]
    if weights and len(weights) != len(types):
        refuse(
            f"{said['loss_weights']}, but loss_type has {len(types)}; give one weight for each",
            ["loss_type"],
        )
    if "exo_pair" in types and smoothing == 0:
        refuse("exo_pair needs a label_smoothing above 0, such as 0.001", ["label_smoothing"])
    if smoothing >= 0.5 and (limited := {"robust", "udpo"}.intersection(types)):
        refuse(f"{said['label_smoothing']}, but {min(limited)} needs it below 0.5")
    if given["f_divergence_type"] != "reverse_kl" and (plain := _ON_LOG_RATIOS.intersection(types)):
        refuse(f"{said['f_divergence_type']}, but {min(plain)} has only reverse_kl; drop one")
