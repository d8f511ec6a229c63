"""The runs of DPO, on pairs whose prompt and two answers are equally long."""

import json
import shutil
import statistics
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from harness import Python, Run, lora_settings, script, write_lines
from turns import LOSS, PEAK, SPEED, Contender, Figures

PART_TOKENS = 128
_PARTS = ("prompt", "chosen", "rejected")


class DpoBench:
    """Each step's time includes its share of the reference pass."""

    def __init__(
        self, model: Path, dataset: Path, pairs: tuple[int, int], folder: Path, timeout: int
    ) -> None:
        """`pairs` is the steps, and those of each."""
        self._model, self._dataset, self._folder = model, dataset, folder
        self._steps, self._batch = pairs
        self._python = Python(timeout, {"TRIMTAB_CACHE": str(folder / "cache")})

    def contenders(
        self, name: str, lora: dict[str, Any] | None, dtype: str
    ) -> dict[str, Contender]:
        single = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": self._batch}
        ways = {
            "accumulating": single,
            "batched": {"per_device_train_batch_size": self._batch},
            "precomputing": single | {"precompute_ref_log_probs": True},
        }
        peers = {f"{name}, TRL {way}": partial(self._trl, lora, dtype, ways[way]) for way in ways}
        return {f"{name}, trimtab": partial(self._trimtab, lora, dtype), **peers}

    @cached_property
    def _rows(self) -> Path:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(self._model / "tokenizer.json"))
        lines = self._dataset.read_text().splitlines()[: 20 * self._steps * self._batch]
        ids = tokenizer.encode(" ".join(json.loads(line)["response"] for line in lines)).ids
        parts = (
            tokenizer.decode(ids[i : i + PART_TOKENS]) for i in range(0, len(ids), PART_TOKENS)
        )
        rows = [{name: next(parts) for name in _PARTS} for _ in range(self._steps * self._batch)]
        return write_lines(self._folder / "pairs.jsonl", rows)

    def _figures(self, seconds: Sequence[float], run: Run) -> Figures:
        speed = self._batch * len(_PARTS) * PART_TOKENS / statistics.mean(seconds[1:])
        return {SPEED: speed, PEAK: run.peak_mib, LOSS: statistics.mean(run.losses)}

    def _trimtab(self, lora: dict[str, Any] | None, dtype: str) -> Figures:
        """The time to load the weights counts with that of the reference."""
        shutil.rmtree(self._folder / "cache" / "reference", ignore_errors=True)
        job = {"objective": "dpo", "model_name_or_path": self._model, "dataset_name": self._rows}
        job |= {"per_device_train_batch_size": self._batch, "gradient_checkpointing": False}
        job |= {"device": "cpu", "bf16": dtype == "bfloat16"}
        run = self._python.trimtab(job | (lora_settings(lora) if lora else {}))
        return self._figures([s + run.loading_seconds / self._steps for s in run.seconds], run)

    def _trl(self, lora: dict[str, Any] | None, dtype: str, settings: dict[str, Any]) -> Figures:
        settings = settings | {"gradient_checkpointing": False, "pad_to_multiple_of": None}
        settings |= {"model_init_kwargs": {"dtype": dtype}}
        job = {"model": str(self._model), "rows": str(self._rows), "lora": lora}
        command = script("trl_dpo_run.py", json.dumps(job | {"settings": settings}))
        report, peak = self._python.report(command)
        return self._figures(report["seconds"], Run(**report, peak_mib=peak))
