"""What only a DeepSpeed JSON can say about the update. The engine does the arithmetic."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WarmupSchedule:
    kind: str
    """WarmupLR, WarmupDecayLR or WarmupCosineLR."""
    peak: float
    floor: float
    """The rate at which the warm-up starts."""
    end_ratio: float
    """The cosine's last rate, as a fraction of the peak."""
    warmup_steps: float
    """A count, or below 1 a fraction of all steps. 0 is no warm-up."""
    total_steps: int
    """0 is the run's own."""
    logarithmic: bool


@dataclass(frozen=True)
class LossScaling:
    """How fp16 scales the loss. The defaults are those of torch's GradScaler."""

    initial: float = 65536
    dynamic: bool = True
    window: int = 2000
    hysteresis: int = 1
    consecutive_hysteresis: bool = False
    least: float = 0
    by_deepspeed: bool = False


@dataclass(frozen=True)
class Recipe:
    schedule: WarmupSchedule | None = None
    """Replaces lr_scheduler_type."""
    loss_scaling: LossScaling = LossScaling()
    decay_all: bool = False
    """Norms and biases decay too."""
    decoupled_decay: bool = True
    """If false, the decay is added to the gradient."""
    time_breakdown: bool = False
