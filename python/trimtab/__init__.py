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

# So that a script's whole import from TRL can name this package. None of them trains.
_OF_TRL = (
    *("TrlParser", "ScriptArguments", "DatasetMixtureConfig", "get_dataset"),
    *("get_peft_config", "get_quantization_config", "init_zero_verbose", "create_reference_model"),
    *("clone_chat_template", "get_training_chat_template", "supports_tool_calling"),
    *("apply_chat_template", "maybe_apply_chat_template", "maybe_convert_to_chatml"),
    *("extract_prompt", "maybe_extract_prompt", "is_conversational"),
    *("is_conversational_from_value", "unpair_preference_dataset"),
    "maybe_unpair_preference_dataset",
)
_OF_EARLIER_TRL = ("get_kbit_device_map", "setup_chat_format")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Every rank and helper process imports this package, so names load when first used."""
        if name in (*_OF_TRL, *_OF_EARLIER_TRL):
            from_trl = importlib.import_module("trimtab.api.from_trl")
            return from_trl.take(name) if name in _OF_TRL else getattr(from_trl, name)
        if name == "ModelConfig":
            return importlib.import_module("trimtab.api.model_config").ModelConfig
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
