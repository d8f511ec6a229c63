"""A job's tokenised rows, as the training process holds them."""

import contextlib
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, Self

from trimtab.data import cache, template_limits
from trimtab.data.added_tokens import added_tokens
from trimtab.data.memory_rows import Rows, SpooledRows
from trimtab.data.prepare import SETTINGS_USED, prepare
from trimtab.data.prompts import Sample
from trimtab.data.sources import Source, Sources
from trimtab.data.summary import Summary, summary_lines
from trimtab.data.tokenizer import Tokenizer
from trimtab.errors import InputError
from trimtab.host import child
from trimtab.settings.chat_template import read_template_file, template_name
from trimtab.settings.config import SETTINGS, SFTConfig
from trimtab.settings.rules import evaluates
from trimtab.settings.values import PROMPT_FORMATS

__all__ = ["Dataset", "summary_lines"]


class Dataset:
    """The row files of the splits `train` and, if there are rows for it, `eval`."""

    def __init__(
        self,
        config: SFTConfig,
        tokenizer_folder: Path,
        vocabulary: int,
        *,
        train_rows: Rows | SpooledRows | None = None,
        eval_rows: Rows | SpooledRows | None = None,
        evaluating: bool = False,
        previewing: bool = False,
    ) -> None:
        """Rows in memory stand for dataset_name and eval_dataset_name.

        With `evaluating`, only the rows to evaluate on are read. They are the split `train`, or
        `eval` if test_size takes them. Unless evaluating or `previewing`, rows that would teach
        a model never to stop are refused.
        """
        self.vocabulary = vocabulary  # that all ids are below, with any added tokens
        if config.additional_special_tokens and (added := added_tokens(config, tokenizer_folder)):
            self.vocabulary = max(vocabulary, added.size)
        self.template_date: str | None = None  # if the chat template writes one
        if Tokenizer(tokenizer_folder, config).writes_date:
            self.template_date = config.template_date or date.today().isoformat()
        config = replace(config, template_date=self.template_date)
        _refuse_clashes(config, train_rows is not None, eval_rows is not None)
        with contextlib.ExitStack() as own:

            def spool(rows: Rows | SpooledRows, label: str) -> SpooledRows:
                if isinstance(rows, SpooledRows):
                    return rows
                return own.enter_context(SpooledRows.of(rows, label, config.max_samples))

            given = {"train": train_rows, "eval": eval_rows}
            spooled = {
                name: spool(rows, f"{name}_dataset")
                for name, rows in given.items()
                if rows is not None
            }
            sources = _sources(config, spooled, evaluating)
            self.files = {name: source.describe() for name, source in sources.items()}
            descriptors = [rows.file.fileno() for rows in spooled.values()]
            self._entry = _tokenise(
                config, tokenizer_folder, self.vocabulary, sources, descriptors, not evaluating
            )
        result = self._entry.result
        self.splits = {name: Summary(**summary) for name, summary in result["splits"].items()}
        self.eos_token_id: int | None = result["eos_token_id"]
        # Of the setting pad_token, or that by which a reward model finds a sequence's end.
        self.pad_token_id: int | None = result["padding"][0]
        self.pad_token: str | None = result["padding"][1]
        # The tokens that end a reply of the split `train`, the most frequent first.
        self.stop_token_ids: list[int] = [token for token, _ in result["stop_tokens"]]
        self.stop_token: str | None = next((text for _, text in result["stop_tokens"]), None)
        self.prompt_form: str | None = result["prompt_form"]
        self.samples: list[Sample] = result["samples"]
        self.never_stops: str | None = result["never_stops"]
        if self.never_stops and not (evaluating or previewing or config.first_reading):
            self._entry.close()
            raise InputError(self.never_stops)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._entry.close()

    def path(self, split: str) -> str:
        return cache.path_of(self._entry.files[split])

    def facts(self, split: str) -> dict[str, str]:
        """What tells these rows from others. Checkpoints store it, so it must not change."""
        if split not in self.splits:
            return {}
        summary, digest = self.splits[split], self._entry.digests[split][:16]
        return {f"the {split} data": f"{summary.rows} rows, {summary.tokens} tokens, hash {digest}"}

    def describe(self) -> list[str]:
        lines = []
        for name, split in self.splits.items():
            lines += summary_lines(name.capitalize(), split, self.files.get(name, ()))
        return lines


def _refuse_clashes(config: SFTConfig, has_train_rows: bool, has_eval_rows: bool) -> None:
    named = ("datasets", "dataset_name", "dataset_config", "dataset_train_split")
    held = ("eval_dataset_name", "dataset_test_split", "test_size")
    clashes = {
        "train_dataset": named if has_train_rows else (),
        "eval_dataset": held if has_eval_rows else (),
    }
    for rows, names in clashes.items():
        for name in names:
            if getattr(config, name) != SETTINGS[name].default:
                raise InputError(f"{rows} and {name} both choose the rows; keep one")


def _sources(
    config: SFTConfig, spooled: dict[str, SpooledRows], evaluating: bool
) -> dict[str, Source]:
    named = Sources(config)
    given = {name: Source.of_memory(rows) for name, rows in spooled.items()}
    if evaluating:
        in_memory = given.get("eval") or (None if config.eval_dataset_name else given.get("train"))
        return {"train": in_memory or named.evaluation_alone()}
    sources = {"train": given.get("train") or named.training()}
    if evaluation := given.get("eval") or named.evaluation():
        sources["eval"] = evaluation
    elif "train" in given and evaluates(config) and config.test_size is None:
        raise InputError("evaluation is on, but has no rows; give eval_dataset or test_size")
    return sources


def _identity(source: Source) -> list[Any]:
    """All that decides its rows, wherever its files lie."""
    return [
        source._replace(label="", files=[], parts=[]),
        [(path.suffixes[-2:], cache.fingerprint(path)) for path in map(Path, source.files)],
        [_identity(part) for part in source.parts],
    ]


def _tokenise(
    config: SFTConfig,
    folder: Path,
    vocabulary: int,
    sources: dict[str, Source],
    spooled: list[int],
    trains: bool,
) -> cache.Entry:
    settings = {name: getattr(config, name) for name in SETTINGS_USED}
    settings["batch_rows"] = config.rows_per_batch if config.estimates_kl else None
    settings["eval_samples"] = config.eval_samples
    trains |= config.objective != "kto"  # whose rows alone are ordered for that
    if config.test_size is None and config.objective != "kto":
        del settings["seed"]

    def inputs() -> Any:
        files = {name: _identity(source) for name, source in sources.items()}
        template = config.prompt_format in PROMPT_FORMATS or read_template_file(
            Path(config.prompt_format)
        )
        return [
            settings,
            trains,
            vocabulary,
            files,
            template,
            Tokenizer(folder, config).fingerprint(),
        ]

    def build(files: cache.Files) -> Any:
        return child.call(
            prepare,
            settings | {"model_name_or_path": config.model_name_or_path},  # for messages
            str(folder),
            vocabulary,
            sources,
            {name: cache.path_of(file) for name, file in files.items()},
            trains,
            descriptors=[*spooled, *(file.fileno() for file in files.values())],
        )

    try:
        return cache.fetch(inputs, ["train", "eval"], build)
    except child.OutOfTimeError:
        built_in = config.prompt_format in PROMPT_FORMATS
        name = template_name(config) if built_in else config.prompt_format
        raise template_limits.refusal(name, template_limits.TOO_SLOW) from None
