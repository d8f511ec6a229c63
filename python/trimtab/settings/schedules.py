"""Transformers' schedules of the learning rate, and what lr_scheduler_kwargs may say of each."""

from typing import Any

from trimtab.errors import InputError
from trimtab.settings import values

_RAMP = values.choice("linear", "cosine", "1-sqrt")
_RATE, _STEPS = values.number(), values.integer(0)
_FLOOR: dict[str, values.Parser] = {"num_cycles": _RATE, "min_lr": _RATE, "min_lr_rate": _RATE}

SCHEDULES: dict[str, dict[str, values.Parser]] = {
    "linear": {},
    "cosine": {"num_cycles": _RATE},
    "constant": {},
    "constant_with_warmup": {},
    "cosine_with_restarts": {"num_cycles": _RATE},
    "cosine_with_min_lr": _FLOOR,
    "cosine_warmup_with_min_lr": _FLOOR | {"warmup_lr_rate": _RATE},
    "polynomial": {"lr_end": _RATE, "power": _RATE},
    "inverse_sqrt": {"timescale": values.integer()},
    "warmup_stable_decay": {"num_decay_steps": _STEPS, "num_stable_steps": _STEPS}
    | {"warmup_type": _RAMP, "decay_type": _RAMP, "min_lr_ratio": _RATE, "num_cycles": _RATE},
}


def arguments(schedule: str, given: dict[str, Any] | None) -> dict[str, Any]:
    known = SCHEDULES[schedule]
    found: dict[str, Any] = {}
    for name, value in (given or {}).items():
        if name not in known:
            owners = [other for other, own in SCHEDULES.items() if name in own]
            advice = f"it is for {' and '.join(owners)}" if owners else "leave it out"
            raise InputError(
                f"lr_scheduler_kwargs has {str(name)[:40]}, but {schedule} takes "
                f"{', '.join(known) or 'none'}; {advice}"
            )
        try:
            found |= {} if value is None else {name: known[name](value)}
        except ValueError as error:
            raise InputError(f"lr_scheduler_kwargs' {name}: {error}") from None
    if "min_lr" in known and len(found.keys() & {"min_lr", "min_lr_rate"}) != 1:
        raise InputError(f"{schedule} needs either min_lr or min_lr_rate in lr_scheduler_kwargs")
    if "num_decay_steps" in known and "num_decay_steps" not in found:
        raise InputError(f"{schedule} needs num_decay_steps in lr_scheduler_kwargs")
    return found
