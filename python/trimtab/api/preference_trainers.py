"""DPOTrainer, KTOTrainer and RewardTrainer, with TRL's arguments in TRL's order."""

from typing import Any

from trimtab.api.config import DPOConfig, KTOConfig, RewardConfig
from trimtab.api.trainer import Trainer
from trimtab.data.memory_rows import Rows


class _WithReference(Trainer):
    """`ref_model` is needed only for another reference than the model as it starts."""

    def __init__(
        self,
        model: Any = None,
        ref_model: Any = None,
        args: Any = None,
        data_collator: None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | None = None,
        processing_class: Any = None,
        **others: Any,
    ) -> None:
        self.ref_model = None if ref_model is model else ref_model
        super().__init__(
            model, args, data_collator, train_dataset, eval_dataset, processing_class, **others
        )


class DPOTrainer(_WithReference):
    config_class = DPOConfig


class KTOTrainer(_WithReference):
    config_class = KTOConfig


class RewardTrainer(Trainer):
    config_class = RewardConfig
