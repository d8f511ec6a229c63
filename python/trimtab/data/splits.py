"""The files of each split of a folder, or of a dataset on the Hugging Face hub."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from trimtab import child
from trimtab.errors import InputError, reason_of
from trimtab.files import read_text
from trimtab.terminal import notice

TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
ARROW_SUFFIXES = (".parquet", ".arrow")
PACKED_SUFFIXES = (".gz", ".zip", ".bz2", ".xz", ".zst", ".xlsx", ".xls", ".ods")
SUFFIXES = (".jsonl", ".ndjson", ".json", *TABLE_SUFFIXES, *ARROW_SUFFIXES, *PACKED_SUFFIXES)
UNSPLIT = ""  # the one split of a folder whose files name none

_USUAL_SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")
_NOT_ROWS = re.compile(r"(dataset_(infos?|dict)|state)\.json|cache-.*\.arrow")
_CARD_WITH_CONFIGS = re.compile(r"---\n((?!---\n).*\n)*configs:")

Splits = dict[str, list[Path]]


def find(name: str, config: str | None, wanted: Collection[str]) -> Splits:
    """`wanted` are names that a folder's splits may have, besides the usual ones."""
    card = Path(name, "README.md")
    if not Path(name).is_dir() or (card.is_file() and _CARD_WITH_CONFIGS.match(read_text(card))):
        found = child.call(download, name, config)
        return {split: [Path(file) for file in files] for split, files in found.items()}
    folder = Path(name, config or "")
    if not folder.is_dir():
        raise InputError(f"dataset_config is {config}, but {name} has no folder of that name")
    return _of_folder(folder, sorted({*wanted, *_USUAL_SPLITS}, key=lambda s: (-len(s), s)))


def _of_folder(folder: Path, names: list[str]) -> Splits:
    splits: Splits = {}
    for path in _data_files(folder):
        splits.setdefault(_split_of(path.relative_to(folder), names), []).append(path)
    if not splits:
        raise InputError(f"{folder} has no JSON Lines, JSON, CSV, TSV, Parquet or Arrow file")
    if len(splits) > 1 and (others := splits.pop(UNSPLIT, [])):
        notice(f"not read, as their names have no split: {len(others)} files, such as {others[0]}")
    return splits


def _data_files(folder: Path) -> list[Path]:
    paths = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        paths += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(
        path
        for path in paths
        if path.suffix.lower() in SUFFIXES and not _NOT_ROWS.fullmatch(path.name)
    )


def _split_of(path: Path, names: list[str]) -> str:
    """The split that a folder above the file, or else the file, has as a word of its name."""
    for part in path.parts:
        rest, found = part, []
        for name in names:
            rest, count = re.subn(rf"(?i)(?<![a-z]){re.escape(name)}(?![a-z])", "", rest)
            found += [name] * bool(count)
        if len(found) > 1:
            raise InputError(
                f"{path} has the names of two splits, {found[0]} and {found[1]}; rename it, or "
                "give the file itself"
            )
        if found:
            return found[0]
    return UNSPLIT


def download(name: str, config: str | None) -> dict[str, list[str]]:
    """Each split's Arrow files in the cache of `datasets`. Runs in a child process."""
    child.unhide_torch()  # `datasets` takes the name's presence to mean that torch is loaded
    os.environ["USE_TORCH"] = "0"
    try:
        import datasets  # type: ignore[import-untyped]
    except ImportError:
        raise InputError(
            f"{name} is not a file; to read a dataset of the hub, run `pip install datasets`"
        ) from None
    if int(datasets.__version__.split(".")[0]) < 4:  # those can run a repository's script
        raise InputError(f"reading {name} needs datasets 4 or later; run `pip install -U datasets`")
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    # This one says when the hub is out of reach and an earlier download is used.
    datasets.logging.get_logger("datasets.load").setLevel(datasets.logging.WARNING)
    try:
        splits = datasets.load_dataset(name, config, keep_in_memory=False)
    except Exception as error:  # its errors have no common base
        what = "" if Path(name).is_dir() else " is not a file or folder, and"
        raise InputError(
            f"{name}{what} could not be loaded as a dataset of the Hugging Face hub "
            f"({reason_of(error)}); check the name, dataset_config and the network, or for a "
            "gated dataset run `hf auth login`"
        ) from None
    return {
        str(split): [file["filename"] for file in rows.cache_files]
        for split, rows in splits.items()
    }
