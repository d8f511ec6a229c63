"""A run's output folder. Nothing that was there before is ever replaced."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trimtab import hub
from trimtab.errors import InputError
from trimtab.files import write_json

_RECORDS = ("plan.json", "metrics.jsonl", "memory.json", "training_config.json")
# What a run writes, or what would be loaded in place of what it writes.
_OF_A_RUN = (
    *_RECORDS,
    "checkpoint-*",
    *("config.json", "generation_config.json", "*.safetensors", hub.MODEL_INDEX),
    hub.ADAPTER_CONFIG,
    *hub.TOKENIZER_FILES,
)


class RunFolder:
    def __init__(self, path: Path, keep_checkpoints: int | None) -> None:
        self.path = path
        self._keep = keep_checkpoints
        self._checkpoints: list[Path] = []

    def check(self) -> None:
        """Makes sure that the folder can be used, and touches nothing."""
        path = self.path
        existing = next(part for part in (path, *path.absolute().parents) if part.exists())
        if not existing.is_dir():
            raise InputError(f"output_dir cannot be {path}: {existing} is a file")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(f"output_dir cannot be {path}: {existing} is not writable")
        for pattern in _OF_A_RUN:
            for found in path.glob(pattern):
                raise self._taken(found.name)

    def _taken(self, name: str) -> InputError:
        return InputError(
            f"{self.path} holds another run or model ({name}); choose another output_dir, or move "
            "that one away"
        )

    def start(self, settings: dict[str, Any], plan: dict[str, Any]) -> None:
        """Claims the folder. Of two runs that start at once, only one gets it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            write_json(self.path / "training_config.json", settings, mode="x")
        except FileExistsError:
            raise self._taken("training_config.json") from None
        except OSError as error:
            raise InputError(f"output_dir cannot be {self.path}: {error.strerror}") from None
        write_json(self.path / "plan.json", plan)
        (self.path / "metrics.jsonl").touch()

    def abandon(self) -> None:
        """Gives the folder up again, so that a run that trained nothing does not block the next."""
        for name in _RECORDS:
            (self.path / name).unlink(missing_ok=True)

    def remove_partial(self) -> None:
        """Clears away a save that will never be finished."""
        for folder in self.path.glob(".partial-*"):
            shutil.rmtree(folder, ignore_errors=True)

    def log(self, metrics: dict[str, Any]) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")

    @contextlib.contextmanager
    def _partial(self) -> Iterator[Path]:
        """A folder to write in, so that what has its final name is always whole."""
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=self.path) as parent:
            folder = Path(parent, "files")
            folder.mkdir()
            yield folder

    @contextlib.contextmanager
    def new_checkpoint(self, step: int) -> Iterator[Path]:
        with self._partial() as folder:
            yield folder
            self._checkpoints.append(folder.rename(self.path / f"checkpoint-{step}"))
        while self._keep is not None and len(self._checkpoints) > self._keep:
            shutil.rmtree(self._checkpoints.pop(0), ignore_errors=True)

    @contextlib.contextmanager
    def final_model(self) -> Iterator[Path]:
        with self._partial() as folder:
            yield folder
            for path in sorted(folder.iterdir(), key=lambda path: path.suffix == ".safetensors"):
                path.rename(self.path / path.name)
