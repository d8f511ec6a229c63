"""A job's tokenised rows, as the training process holds them."""

import tempfile
from pathlib import Path
from typing import Self

from trimtab import child
from trimtab.data.prepare import Summary, prepare
from trimtab.errors import InputError
from trimtab.settings.config import SETTINGS, SFTConfig


class Dataset:
    """The rows lie in temporary files without names, which even a kill cannot leave behind."""

    def __init__(self, config: SFTConfig, tokenizer_folder: Path, vocabulary: int) -> None:
        if config.dataset_name is None:
            raise InputError("no data is named; give --dataset_name a JSON Lines file")
        self._files = {name: tempfile.TemporaryFile() for name in ("train", "eval")}  # noqa: SIM115
        result = child.call(
            prepare,
            {name: getattr(config, name) for name in SETTINGS},
            str(tokenizer_folder),
            vocabulary,
            [self.path(name) for name in self._files],
            descriptors=[file.fileno() for file in self._files.values()],
        )
        self.splits = {name: Summary(**summary) for name, summary in result["splits"].items()}
        self.eos_token_id: int | None = result["eos_token_id"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        for file in self._files.values():
            file.close()

    def path(self, split: str) -> str:
        return f"/proc/self/fd/{self._files[split].fileno()}"

    @property
    def longest(self) -> int:
        return max(summary.longest for summary in self.splits.values())

    def describe(self) -> list[str]:
        splits = self.splits.items()
        return [line for name, split in splits for line in summary_lines(name.capitalize(), split)]


def summary_lines(label: str, summary: Summary) -> list[str]:
    parts = [f"{summary.rows:,} rows, {summary.tokens:,} tokens, {summary.supervised:,} supervised"]
    if summary.truncated:
        parts.append(f"{summary.truncated:,} truncated")
    parts += [f"{count:,} dropped, {why}" for why, count in summary.dropped.items()]
    lines = [f"{label:<7}{'; '.join(parts)}"]
    if summary.form:
        unused = ", ".join(summary.unused_columns)
        lines.append(f"       {summary.form}" + (unused and f"; columns not used: {unused}"))
    return lines
