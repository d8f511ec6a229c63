"""Fine-tuning of language models inside a memory plan that is known before launch."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trimtab.api.callbacks import TrainerControl, TrainerState
    from trimtab.api.config import DPOConfig, KTOConfig, RewardConfig, SFTConfig
    from trimtab.api.preference_trainers import DPOTrainer, KTOTrainer, RewardTrainer
    from trimtab.api.trainer import SFTTrainer, TrainOutput
    from trimtab.errors import DoesNotFitError, InputError, TrimtabError

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "DoesNotFitError",
    "InputError",
    "KTOConfig",
    "KTOTrainer",
    "RewardConfig",
    "RewardTrainer",
    "SFTConfig",
    "SFTTrainer",
    "TrainOutput",
    "TrainerControl",
    "TrainerState",
    "TrimtabError",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Every rank and helper process imports this package, so names load when first used."""
        if name in __all__:
            for module in (
                "errors",
                "api.config",
                "api.callbacks",
                "api.trainer",
                "api.preference_trainers",
            ):
                if found := getattr(importlib.import_module(f"trimtab.{module}"), name, None):
                    return found
        raise AttributeError(f"module 'trimtab' has no attribute {name!r}")
