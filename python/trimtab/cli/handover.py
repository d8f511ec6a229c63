"""What a script gives a job besides its settings. The command line gives nothing."""

from dataclasses import dataclass, field
from pathlib import Path

from trimtab.cli.source_model import SourceModel
from trimtab.data.dataset import Dataset
from trimtab.data.memory_rows import SpooledRows
from trimtab.hub.provenance import Reference
from trimtab.settings.config import SFTConfig


@dataclass(frozen=True)
class Handover:
    train_rows: SpooledRows | None = None
    eval_rows: SpooledRows | None = None
    tokenizer_folder: Path | None = None
    # For the settings that name a temporary copy of a loaded model: what to record instead. For one
    # from the hub, also its commit as model_revision.
    origin: dict[str, str | None] = field(default_factory=dict)
    reference: Reference | None = None  # for an evaluation: the model as it was before training

    def model(self, config: SFTConfig, frozen: bool = False) -> SourceModel:
        has_rows = self.train_rows is not None or self.eval_rows is not None
        return SourceModel(config, frozen, has_rows, self.tokenizer_folder, self.origin)

    def dataset(self, config: SFTConfig, model: SourceModel, evaluating: bool = False) -> Dataset:
        return Dataset(
            config,
            model.tokenizer_folder,
            model.vocabulary,
            train_rows=self.train_rows,
            eval_rows=self.eval_rows,
            evaluating=evaluating,
        )
