"""Makes sure, before training, that all ranks were given the same job."""

import hashlib
import json
import os
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

from trimtab.data.dataset import Dataset
from trimtab.errors import InputError
from trimtab.model import SourceModel
from trimtab.ranks.team import Team
from trimtab.settings.config import SETTINGS, SFTConfig
from trimtab.settings.sources import INPUT_PATHS

# Nodes may differ in these. Of an input, what counts is whether it is given, and what it holds.
_OF_A_NODE = ("device_memory", "host_memory", "nvme_path", "ddp_timeout", "deepspeed")


def same_settings(team: Team, config: SFTConfig) -> None:
    settings = {name: getattr(config, name) for name in SETTINGS if name not in _OF_A_NODE}
    settings |= {name: "given" for name in INPUT_PATHS if settings.get(name) is not None}
    settings["the DeepSpeed JSON's recipe"] = repr(config.recipe)
    settings |= {f"the version of {name}": metadata.version(name) for name in ("trimtab", "torch")}
    _require_same(team, settings, "start every rank with the same settings")


def same_rows(team: Team, dataset: Dataset) -> None:
    if team.seat.ranks == 1:
        return
    rows = {}
    for name, summary in dataset.splits.items():
        with Path(dataset.path(name)).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:12]
        rows[f"the {name} data"] = f"{summary.rows} rows, {summary.tokens} tokens, hash {digest}"
    _require_same(team, rows, "give every rank all the rows, and the same tokenizer")


def same_model(team: Team, model: SourceModel) -> None:
    if team.seat.ranks == 1:
        return
    facts = {f"config.json's {key}": value for key, value in model.config.items()}
    if model.lora:
        facts |= {f"the adapter's {key}": value for key, value in model.lora.peft_config.items()}
    facts["a sample of the weights"] = f"hash {_sample(model.files)}"
    _require_same(team, facts, "give every rank the same model")


def _sample(paths: Iterable[str]) -> str:
    """Hashes 256 pages spread over each file: no rank should have to read a whole model."""
    digest = hashlib.sha256()
    for path in paths:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            for i in range(256):
                digest.update(os.pread(file.fileno(), 4096, size * i // 256))
    return digest.hexdigest()[:12]


def _require_same(team: Team, facts: dict[str, Any], advice: str) -> None:
    first, *others = team.gather(facts)
    if not team.leads:
        team.gather(None)  # rank 0 gives the verdict, so that it always reads the same
        return
    for rank, other in enumerate(others, 1):
        for name in first | other:
            ours, theirs = (json.dumps(side.get(name), sort_keys=True) for side in (first, other))
            if ours != theirs:
                raise InputError(
                    f"the ranks differ: {name} is {ours} on rank 0, but {theirs} on rank {rank}; "
                    f"{advice}"
                )
    team.gather(None)
