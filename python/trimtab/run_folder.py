"""A run's output folder. What has its final name in it is always whole."""

import contextlib
import fcntl
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trimtab import hub
from trimtab.errors import InputError, writing
from trimtab.host.files import sync
from trimtab.host.terminal import notice
from trimtab.hub.provenance import Provenance

_RECORDS = ("plan.json", "metrics.jsonl", "memory.json", "training_config.json")
_MODEL_FILES = (hub.MODEL_INDEX, hub.MODEL_WEIGHTS, "model-*-of-*.safetensors")
# What a run writes besides its records, or what would be loaded in place of that.
SAVED = (
    *("config.json", hub.GENERATION_CONFIG, "*.safetensors", hub.MODEL_INDEX),
    *(hub.ADAPTER_CONFIG, hub.ORIGIN, *hub.TOKENIZER_FILES),
)
_RESULTS = ("checkpoint-*", *SAVED, *hub.PICKLED_ENTRIES)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: int | None = None
        self._earlier: dict[str, bytes] = {}  # the records that were here, until `rewind`

    @property
    def nearest_existing(self) -> Path:
        return next(part for part in (self.path, *self.path.absolute().parents) if part.exists())

    def checkpoints(self) -> dict[int, Path]:
        """By step, the oldest first."""
        matches = (
            re.fullmatch(r"checkpoint-([1-9]\d*)", path.name)
            for path in self.path.glob("checkpoint-*")
        )
        return dict(sorted((int(match[1]), self.path / match[0]) for match in matches if match))

    def check(self, resumed: Path | bool = False, training: bool = True) -> None:
        """Makes sure that the folder can be used, and touches nothing.

        It has to hold no run, unless the checkpoint that is `resumed` is its own. A run that asks
        to resume may also take over from one that left only records.
        """
        existing = self.nearest_existing
        if not existing.is_dir():
            raise InputError(f"output_dir cannot be {self.path}: {existing} is a file")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(f"output_dir cannot be {self.path}: {existing} is not writable")
        if isinstance(resumed, Path) and resumed.absolute().parent.resolve() == self.path.resolve():
            return
        for pattern in _RESULTS if resumed else (*_RECORDS, *_RESULTS):
            for found in self.path.glob(pattern):
                can_resume = training and not resumed and bool(self.checkpoints())
                resumable = ", go on with --resume_from_checkpoint true" if can_resume else ""
                raise InputError(
                    f"{self.path} holds another run or model ({found.name}); choose another "
                    f"output_dir{resumable}, or move that one away"
                )

    def claim(self) -> None:
        """Keeps other runs out until `release`, or until this process ends in any way."""
        if self._lock is not None:
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"output_dir cannot be {self.path}: {error.strerror}") from None
        for _ in range(50):  # the ranks of a run that was just killed may take a moment
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.1)
                continue
            except OSError:  # a file system without locks
                pass
            self._remove_partial()
            return
        os.close(self._lock)
        self._lock = None
        raise InputError(
            f"another run is writing to {self.path}; wait, or choose another output_dir"
        )

    def release(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            self._remove_partial()
            os.close(lock)

    def begin(self, records: dict[str, dict[str, Any]]) -> None:
        """Writes a run's first records, and holds on to those that are here."""
        self._earlier = self._earlier or {
            name: (self.path / name).read_bytes()
            for name in _RECORDS
            if (self.path / name).is_file()
        }
        for name, content in records.items():
            self.record(name, content)

    def record(self, name: str, content: dict[str, Any]) -> None:
        self._replace(name, (json.dumps(content, indent=2) + "\n").encode())

    def abandon(self) -> None:
        """A run that trained nothing leaves the records as they were, and blocks no later run."""
        for name in _RECORDS:
            if name in self._earlier:
                with contextlib.suppress(OSError):  # which may be why the run has ended
                    self._replace(name, self._earlier[name])
            elif not self.checkpoints():
                (self.path / name).unlink(missing_ok=True)

    def log(self, metrics: dict[str, Any]) -> None:
        path = self.path / "metrics.jsonl"
        with writing(path), path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")

    def rewind(self, step: int, evaluated: bool, forgets_best: bool) -> None:
        """Takes the folder back to just after `step`, whose evaluation may be yet to come.

        All that is of a later step moves to a folder of its own. So does the final model if the run
        `forgets_best`, as that may be the last copy of the best.
        """
        kept, dropped = [], 0
        for line in self._earlier.get("metrics.jsonl", b"").splitlines():
            with contextlib.suppress(ValueError, TypeError, KeyError):  # cut off by a crash
                metrics = json.loads(line)
                if metrics["step"] + ("eval_loss" in metrics and not evaluated) <= step:
                    kept.append(json.dumps(metrics) + "\n")
                dropped += metrics["step"] > step
        later = [path for number, path in self.checkpoints().items() if number > step]
        model = self._model_after(-1 if forgets_best else step)
        if later or model or dropped:
            aside = Path(tempfile.mkdtemp(prefix="set-aside-", dir=self.path))
            for name, content in self._earlier.items():
                self._replace(f"{aside.name}/{name}", content)
            # The newest first and the metrics last, so that a crash leaves a consistent run.
            for path in (*model, *reversed(later)):
                moved = aside / path.relative_to(self.path)
                moved.parent.mkdir(exist_ok=True)
                path.rename(moved)
            sync(aside)
            sync(self.path)
            names = [*["the saved model"] * bool(model), *(path.name for path in later)]
            names += [f"{dropped:,} line{'s' * (dropped > 1)} of metrics"] * bool(dropped)
            notice(f"moved to {aside}, as the run would replace them: {', '.join(names)}")
        self._replace("metrics.jsonl", "".join(kept).encode())
        self._earlier = {}

    def _model_after(self, step: int) -> list[Path]:
        """The files of the final model, unless it is known to be of that step or an earlier one."""
        if not any((self.path / name).exists() for name in hub.WEIGHT_ENTRIES):
            return []
        with contextlib.suppress(InputError):
            if (saved := Provenance.of(self.path).step) is not None and saved <= step:
                return []
        paths = [path for pattern in SAVED for path in sorted(self.path.glob(pattern))]
        return sorted(paths, key=lambda path: path.name not in hub.WEIGHT_ENTRIES)

    @contextlib.contextmanager
    def new_checkpoint(self, step: int) -> Iterator[Path]:
        with self._partial() as folder:
            yield folder
            sync(folder)
            with contextlib.suppress(OSError):  # a broken log must not cost the checkpoint
                sync(self.path / "metrics.jsonl")
            folder.rename(self.path / f"checkpoint-{step}")
            sync(self.path)

    def sound_checkpoint(self, sound_step: int) -> int | None:
        """The step of the last from which a later step went well."""
        return max((step for step in self.checkpoints() if step <= sound_step), default=None)

    def prune(self, limit: int | None, best_step: int, sound_step: int) -> None:
        """Removes the oldest beyond `limit`, but never the newest, the best or the last sound."""
        checkpoints, spared = self.checkpoints(), (best_step, self.sound_checkpoint(sound_step))
        removable = [path for step, path in list(checkpoints.items())[:-1] if step not in spared]
        for path in removable[: max(0, len(checkpoints) - (limit or len(checkpoints)))]:
            with self._partial() as doomed:
                path.rename(doomed / path.name)

    @contextlib.contextmanager
    def final_model(self) -> Iterator[Path]:
        """The file by which a loader finds the weights is the first to go, and the last to come."""
        with self._partial() as folder:
            yield folder
            if not (folder / hub.ADAPTER_WEIGHTS).exists():  # an earlier end may have other shards
                for path in [path for name in _MODEL_FILES for path in self.path.glob(name)]:
                    path.unlink()
            for path in sorted(
                folder.rglob("*.*"), key=lambda path: path.name in hub.WEIGHT_ENTRIES
            ):
                final = self.path / path.relative_to(folder)
                final.parent.mkdir(exist_ok=True)
                path.replace(final)
            sync(self.path)

    @contextlib.contextmanager
    def new_files(self) -> Iterator[Path]:
        """What is written there joins the folder at the end."""
        with self._partial() as folder:
            yield folder
            for path in list(folder.iterdir()):
                path.replace(self.path / path.name)

    @contextlib.contextmanager
    def _partial(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(
            prefix=".partial-", dir=self.path, ignore_cleanup_errors=True
        ) as parent:
            folder = Path(parent, "files")
            folder.mkdir()
            yield folder

    def _remove_partial(self) -> None:
        for folder in self.path.glob(".partial-*"):
            # Renamed first: another thread may be about to publish what is in it.
            with contextlib.suppress(OSError):
                shutil.rmtree(folder.rename(f"{folder}-removed"), ignore_errors=True)

    def _replace(self, name: str, content: bytes) -> None:
        with writing(self.path / name), self._partial() as folder:
            (folder / "record").write_bytes(content)
            sync(folder / "record")
            (folder / "record").replace(self.path / name)
