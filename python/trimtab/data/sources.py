"""Where a job's rows come from."""

import functools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.data import arrow_rows, first_reading, formats, hub_dataset, json_rows, readers, splits
from trimtab.data.content import Content
from trimtab.data.memory_rows import SpooledRows
from trimtab.data.rows import Placed
from trimtab.data.split_names import UNSPLIT
from trimtab.data.splits import Found
from trimtab.data.text_file import TextFile
from trimtab.errors import InputError
from trimtab.host import child
from trimtab.host.terminal import notice
from trimtab.settings import mixture
from trimtab.settings.config import SETTINGS, SFTConfig
from trimtab.settings.rules import evaluates

_TRAIN, _TEST = "dataset_train_split", "dataset_test_split"
_MOST_SHARDS, _MOST_LINES = 3, 20  # that are listed one by one


class Source(NamedTuple):
    """The rows of one split. It travels to the child as JSON."""

    label: str
    files: list[str]
    kind: str = "files"  # or "converted" or "memory", whose files mean nothing to the user
    first_reading: bool = False
    other_splits: str = ""
    parts: Sequence[Any] = ()  # the sources of a mixture, which has no files itself
    # Of a part:
    span: str = ""  # such as [:10%]
    columns: Sequence[str] = ()
    fraction: float | None = None

    @staticmethod
    def of_json(fields: list[Any]) -> "Source":
        source = Source(*fields)
        return source._replace(parts=[Source.of_json(part) for part in source.parts])

    @staticmethod
    def of_memory(rows: SpooledRows) -> "Source":
        return Source(rows.label, [f"/proc/self/fd/{rows.file.fileno()}"], "memory")

    def describe(self) -> list[str]:
        """Lines that list the files that are read. Shards of one name share a line."""
        if self.kind == "memory" or self.parts:
            return [line for part in self.parts for line in part.describe()]
        others = [f"not its other splits: {self.other_splits}"] if self.other_splits else []
        if self.kind == "converted":
            return [self.label, *others]
        groups: dict[str, list[str]] = {}
        for file in self.files:
            groups.setdefault(re.sub(r"\d+", "0", file), []).append(file)
        lines = []
        for files in groups.values():
            shards = f"{files[0]} to {files[-1]} ({len(files):,} files)"
            lines += files if len(files) <= _MOST_SHARDS else [shards]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES - 1 :] = [f"and so on to {self.files[-1]}: {len(self.files):,} files"]
        return lines + others

    def rows(self, known: Collection[str], notes: Counter[str]) -> Iterator[Placed]:
        """`known` are the column names that matter. Lines that are skipped go into `notes`."""
        count = 0
        for content in map(Content, map(Path, self.files)):
            if self.kind == "memory":
                with TextFile(content).open() as file:
                    yield from json_rows.read_lines(file, self.label, "row")
            elif self.kind == "converted":
                for placed in arrow_rows.read(content, self.label, count, self.first_reading):
                    count += 1
                    yield placed
            else:
                read = first_reading.read if self.first_reading else readers.read
                yield from read(content, known, notes)


class Sources:
    """Finds the rows that the settings name."""

    def __init__(self, config: SFTConfig) -> None:
        self._config = config
        self._splits = functools.cache(self._find_splits)

    def training(self) -> Source:
        if parts := self._config.datasets:
            return Source("the mixture of datasets", [], parts=[*map(self._part, parts)])
        return self._find(self._config.dataset_name, _TRAIN)

    def evaluation(self) -> Source | None:
        """The rows to evaluate on while training, unless test_size takes them."""
        config = self._config
        if config.eval_dataset_name is not None:
            return self._find(config.eval_dataset_name, _TEST)
        if config.test_size is not None or not evaluates(config) or config.dataset_name is None:
            return None
        if config.datasets:
            return None
        if Path(config.dataset_name).is_file():
            self._refuse_for_a_file(config.dataset_name, _TEST)
            return None
        return self._find(config.dataset_name, _TEST, whole=False)

    def evaluation_alone(self) -> Source:
        """The rows to evaluate on when nothing is trained, or those that test_size takes from."""
        config = self._config
        if config.test_size is not None or (config.datasets and not config.eval_dataset_name):
            return self.training()
        if config.dataset_train_split != SETTINGS[_TRAIN].default:
            notice(f"{_TRAIN} has no effect, as {_TEST} names the split to evaluate on")
        return self._find(config.eval_dataset_name or config.dataset_name, _TEST)

    def _part(self, part: mixture.Part) -> Source:
        terms = []
        for split, span in mixture.spans(part.get("split", "train")):
            source = self._split_of_part(part, split)
            own = {"span": span, "columns": part.get("columns", ()), "other_splits": ""}
            terms.append(source._replace(label=source.label + span, **own))
        label = " and ".join(term.label for term in terms)
        return Source(label, [], parts=terms, fraction=part.get("fraction"))

    def _split_of_part(self, part: mixture.Part, split: str) -> Source:
        name, options = part["path"], {k: part[k] for k in ("data_dir", "data_files") if k in part}
        if mixture.names_files(part):
            if "name" in part:
                raise InputError(f"datasets has a name for {name} files, which have none; drop it")
            if "data_files" in part:
                return _of_data_files(part, split)
            name, options = options["data_dir"], {}
        if Path(name).is_file():
            if key := "split" if split != "train" else next(iter({"name", *options} & {*part}), ""):
                raise InputError(
                    f"in datasets, {key} is for a folder or a hub dataset, but {name} is a file; "
                    "leave it out"
                )
            return Source(name, [name])
        _require_dataset(name)
        found = self._splits(name, part.get("name"), json.dumps([[split, "test"], options]))
        return self._split(found, name, split, "a split in datasets", split == "train")

    def _find(self, name: str | None, setting: str, whole: bool = True) -> Source:
        """With `whole`, a folder with no splits stands for the split of the default name."""
        if name is None:
            raise InputError("no data is named; give --dataset_name a file, a folder or a hub name")
        path, split = Path(name), getattr(self._config, setting)
        takes_config = self._config.dataset_name in (name, None)
        if path.is_file():
            self._refuse_for_a_file(name, setting, *["dataset_config"] * takes_config)
            return Source(name, [name], first_reading=self._config.first_reading)
        _require_dataset(name)
        wanted = [self._config.dataset_train_split, self._config.dataset_test_split]
        config = self._config.dataset_config if takes_config else None
        found = self._splits(name, config, json.dumps([wanted, {}]))
        return self._split(
            found, name, split, setting, whole and split == SETTINGS[setting].default
        )

    def _split(self, found: Found, name: str, split: str, setting: str, whole: bool) -> Source:
        label, named = f"{name}, split {split}", sorted(filter(None, found.splits))
        if UNSPLIT in found.splits and whole:
            label, split = name, UNSPLIT
        if split not in found.splits:
            advice = "name one" if setting != _TEST else "name one, or give test_size"
            unnamed = list(filter(formats.holds_rows, found.skipped))
            if unnamed and setting != _TEST:
                advice = (
                    f'give the file, such as {Path(name, unnamed[0])}, or put "{split}" in its name'
                )
            raise InputError(
                f"{setting} is {split}, but the splits of {name} are: "
                f"{', '.join(named) or 'none'}; {advice}"
            )
        for file in map(Path, found.splits[split]):
            if file.exists() and not file.is_file():
                raise InputError(f"{file} is not a regular file; save its rows in one")
        kind = "converted" if found.converted else "files"
        others = ", ".join(other for other in named if other != split and setting == _TRAIN)
        return Source(label, found.splits[split], kind, self._config.first_reading, others)

    def _find_splits(self, name: str, config: str | None, request: str) -> Found:
        """`request` is JSON, so that it can be a key: the splits, and any choice of files."""
        wanted, options = json.loads(request)
        if self._config.first_reading:
            found = first_reading.find(name, config, wanted)
        else:
            find = splits.of_folder if Path(name).is_dir() else hub_dataset.download
            found = Found(*child.call(find, name, config, wanted, options))
        if skipped := found.skipped:
            more = f", and {len(skipped) - _MOST_LINES:,} more" * (len(skipped) > _MOST_LINES)
            notice(f"not read, of the files in {name}: {', '.join(skipped[:_MOST_LINES])}{more}")
        return found

    def _refuse_for_a_file(self, name: str, *settings: str) -> None:
        for setting in settings:
            if getattr(self._config, setting) != SETTINGS[setting].default:
                raise InputError(
                    f"{setting} is for a folder or a hub dataset, but {name} is a file; "
                    "leave it out"
                )


def _of_data_files(part: mixture.Part, split: str) -> Source:
    if split not in (named := part["data_files"]):
        raise InputError(
            f"a split in datasets is {split}, but its data_files have: {', '.join(named)}; name one"
        )
    files = []
    for pattern in named[split]:
        if not (found := mixture.matches(path := Path(part.get("data_dir", ""), pattern))):
            advice = "download it, or give a hub name as the path" * ("://" in pattern)
            raise InputError(
                f"data_files names {pattern if advice else path}, which is no local file; "
                f"{advice or 'check the name'}"
            )
        files += found
    return Source(", ".join(named[split]), files)


def _require_dataset(name: str) -> None:
    """Of a name that is no file's."""
    if (path := Path(name)).exists() and not path.is_dir():
        raise InputError(f"{name} is not a regular file; save its rows in one")
    if not path.exists() and not _may_be_on_hub(name):
        raise InputError(f"{name} does not exist; name a file, a folder or a hub dataset")


def _may_be_on_hub(name: str) -> bool:
    is_path = name.startswith((".", "/", "~")) or name.count("/") > 1 or name.endswith("/")
    return not is_path and Path(name).suffix.lower() not in (*formats.FORMATS, *formats.PACKED)
