"""A checkpoint: the engine's reader of its state, and what it records of its job."""

import contextlib
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from trimtab import hub
from trimtab.choices import CHOOSABLE, LAYOUT
from trimtab.engine import engine
from trimtab.errors import DamagedCheckpointError, InputError
from trimtab.facts import Facts, difference
from trimtab.host.files import read_json_object
from trimtab.host.terminal import notice
from trimtab.identity import of_model_by_samples, without_config
from trimtab.model import SourceModel
from trimtab.settings.config import SETTINGS, SFTConfig

_OF_A_JOB = ("model", "adapter", "data", "eval_data", "settings")
# While these stay, so do the choices: others would change the rounding.
_SITE = ("nnodes", "nproc_per_node", "bf16", "fp16", "device_memory", "host_memory")
# A run may change these as it resumes, and is told that it has.
_RECIPE = (
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "max_steps", "num_train_epochs"),
    *("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"),
    *("lora_dropout", "bf16", "fp16", "dtype"),
)


class Checkpoint:
    def __init__(self, path: Path) -> None:
        """Checks all that can be checked without reading the tensors or the other files."""
        if not path.is_dir():
            raise InputError(f"there is no checkpoint {path}; name a checkpoint-N folder")
        if (path / "training_config.json").exists() or (path / "trainer_state.json").exists():
            raise InputError(
                f"{path} is not a checkpoint that trimtab wrote; name a checkpoint-N folder in a "
                "run's output_dir"
            )
        self.path = path
        self.state = engine.Checkpoint(str(path))
        manifest = read_json_object(path / hub.MANIFEST)
        self.documents: list[str] = [file["name"] for file in manifest["documents"]]
        self.parameters: int = sum(map(math.prod, manifest["tensors"].values()))
        self.job: dict[str, Any] = manifest.get("run", {})
        if not all(isinstance(self.job.get(part), dict) for part in _OF_A_JOB):
            raise DamagedCheckpointError(f"{path / hub.MANIFEST} does not describe its job")

    @property
    def is_of_first_release(self) -> bool:
        """Those know their model by samples of its tensors, and read some rows otherwise."""
        return "first_reading" not in self.job

    def require_same(self, part: str, facts: Facts, advice: str) -> None:
        self._require_equal(facts, self.job[part], advice)

    def require_same_model(self, model: SourceModel, facts: Facts, advice: str) -> None:
        """`facts` lack the config if a script has loaded the model."""
        recorded = self.job["model"]
        has_configs = all(side != without_config(side) for side in (facts, recorded))
        if self.is_of_first_release:
            facts = of_model_by_samples(model)
        if not has_configs:
            facts, recorded = without_config(facts), without_config(recorded)
        self._require_equal(facts, recorded, advice)

    def _require_equal(self, facts: Facts, recorded: Facts, advice: str) -> None:
        if found := difference(facts, recorded):
            name, ours, theirs = found
            raise InputError(
                f"{name} is {ours}, but {self.path} was trained with {theirs}; {advice}"
            )

    def continuing(self, config: SFTConfig) -> SFTConfig:
        """The settings with which a run goes on from here."""
        rows = self.job["rows_per_step"]
        if rows != config.rows_per_step:
            notice(
                f"a step keeps the checkpoint's {rows} rows, where the batch size, accumulation "
                f"and ranks would make {config.rows_per_step}"
            )
        return replace(config, resumed_rows_per_step=rows)

    def choices(self, config: SFTConfig, longest_row: int) -> dict[str, Any]:
        """Those of its plan that the settings leave open, if all that they fix is the same."""
        # A setting that is newer than the checkpoint, or was unused, was at its default.
        before: Facts = {name: setting.default for name, setting in SETTINGS.items()}
        before |= {name: value for name, value in self.job["settings"].items() if value is not None}
        if before["tensor_parallel_size"] == 1:
            before["sequence_parallel"] = config.sequence_parallel
        fixed = (*_SITE, *(name for name in LAYOUT if name in config.given))
        if any(before[name] != getattr(config, name) for name in fixed):
            return {}
        if before["activation_offloading"] and not config.gradient_checkpointing:
            return {}
        if before["micro_batch_tokens"] < longest_row:
            return {}
        names = (*CHOOSABLE, "vocabulary_slices")
        return {name: before[name] for name in names if name not in config.given}

    def note_changes(self, settings: dict[str, Any]) -> None:
        before, now = (_recipe_in(side) for side in (self.job["settings"], settings))
        if changed := [name for name in now if before[name] != now[name]]:
            changes = (f"{name} from {before[name]} to {now[name]}" for name in changed)
            notice(f"changed since the checkpoint: {', '.join(changes)}")


def find_best(progress: engine.Progress, job: dict[str, Any], output: Path) -> str | None:
    """The best checkpoint of a job. A folder of that name counts only if it is that job's."""
    for folder in (output, *job["earlier_folders"]):
        with contextlib.suppress(InputError):
            found = Checkpoint(Path(folder, f"checkpoint-{progress.best_step}").absolute())
            saved = found.state.progress
            # Checksums of samples cannot be held against those of whole tensors.
            parts = ["adapter", "data", *["model"] * (not found.is_of_first_release)]
            same_job = all(found.job[part] == job[part] for part in parts)
            if same_job and (saved.best_loss == progress.best_loss or saved.evaluation_pending):
                return str(found.path)
    return None


def _recipe_in(settings: dict[str, Any]) -> dict[str, Any]:
    document = settings.get("deepspeed") or {}
    return {name: settings.get(name) for name in _RECIPE} | {
        f"DeepSpeed's {key}": document.get(key) for key in ("optimizer", "scheduler")
    }
