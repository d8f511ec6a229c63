"""Which files hold rows, and of which split, by their names. `datasets` matches the names."""

import contextlib
import os
import posixpath
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any

from trimtab.data import formats
from trimtab.host import child

UNSPLIT = ""  # the split of files whose names have none

_HIDDEN = re.compile(r"(.*/)?(\.|~\$|__[^/]*/)")
_ABOUT_ROWS = re.compile(
    r"(?i)(readme|licen[cs]e|notice|requirements)(\.txt)?|.*\.md"
    r"|(config|dataset_infos?|dataset_dict|state)\.json|cache-.*\.arrow"
)
_USUAL = ("train", "validation", "test")
_ROOT = "memory://names"

Splits = dict[str, list[str]]


def import_datasets() -> Any:
    """Only in a child process."""
    os.environ["USE_TORCH"] = "0"
    hidden = sys.modules.get("torch", "") is None
    child.unhide_torch()  # `datasets` takes the name's presence to mean that torch is loaded
    import datasets  # type: ignore[import-untyped]

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    if hidden:
        sys.modules["torch"] = None  # type: ignore[assignment]
    return datasets


def is_listed(name: str) -> bool:
    """False of hidden files, and of those that describe a dataset."""
    return not (_HIDDEN.match(name) or _ABOUT_ROWS.fullmatch(PurePosixPath(name).name))


def of_rows(names: Iterable[str]) -> list[str]:
    """Without copies in other formats, and without .txt files beside others: those are notes."""
    order = [*formats.FORMATS, ""]
    found = [name for name in names if is_listed(name) and formats.holds_rows(name)]
    found = [name for name in found if formats.suffix_of(name) != ".txt"] or found

    def rank(name: str) -> tuple[int, int]:
        suffix = formats.suffix_of(name)
        return order.index(suffix if suffix in order else ""), len(name)

    by_stem: dict[Any, str] = {}
    for name in sorted(found, key=rank):
        path = formats.unpacked_name(name)
        by_stem.setdefault(path.with_suffix("") if path.suffix.lower() in order else path, name)
    return sorted(by_stem.values())


def of_one_format(names: list[str]) -> list[str]:
    """`datasets` takes the commonest format of a repository or a pattern for that of the rows."""
    kinds = [formats.FORMATS.get(formats.suffix_of(name)) for name in names]
    best = max(formats.FORMATS.values(), key=Counter(kinds).__getitem__)
    return [name for name, kind in zip(names, kinds, strict=True) if kind in (best, None)]


def assign(names: list[str]) -> Splits:
    """A file is in two splits if its path names both.

    `datasets` lets a folder's name outrank a file's, and would train on training_data/test.csv.
    """
    if top := posixpath.commonpath([posixpath.dirname(name) for name in names]):
        inner = _in_rounds([name.removeprefix(f"{top}/") for name in names])
        if "train" in inner and len(inner.keys() - {UNSPLIT}) > 1:
            return {split: [f"{top}/{name}" for name in files] for split, files in inner.items()}
    splits = _in_rounds(names)
    nested = [name for name in splits.get("train", []) if "/" in name]
    by_file = _in_rounds(list(map(posixpath.basename, nested)))
    for split in ("validation", "test"):
        if held := set(by_file.get(split, [])) if "train" in by_file or split not in splits else ():
            splits.setdefault(split, []).extend(n for n in nested if posixpath.basename(n) in held)
    return splits


def _in_rounds(names: list[str]) -> Splits:
    """`datasets` stops at the first pattern that fits, such as train/a.csv, and would miss a
    test.csv beside that folder. So what it leaves is matched again, for further splits.
    """
    splits: Splits = {}
    while names:
        try:
            found = _by_default_patterns(names, _plainly)
        except ValueError:  # data/my-rows-00000-of-00002.json, as my-rows cannot name a split
            found = {UNSPLIT: names}
        if len(found) == 1 and found.keys().isdisjoint(_USUAL):  # shards, but of no split
            found = _by_default_patterns(names, lambda name: _plainly(name.replace("-of-", "_")))
        if not found:
            return splits | {UNSPLIT: names}
        splits |= {split: files for split, files in found.items() if split not in splits}
        taken = {name for files in found.values() for name in files}
        names = [name for name in names if name not in taken]
    return splits


def _by_default_patterns(names: list[str], spelling: Callable[[str], str]) -> Splits:
    with matcher(names, spelling) as match:
        try:
            patterns = import_datasets().data_files.get_data_patterns(_ROOT)
        except FileNotFoundError:  # it ignores them all, as it would Config.json
            return {}
        found = {str(split): match(own) for split, own in patterns.items() if own != ["**"]}
    return {split: files for split, files in found.items() if files}


def with_word(names: list[str], word: str) -> list[str]:
    """The files of a split with a name of the user's own."""
    pattern = re.compile(rf"(?i)(?<![a-z]){re.escape(word)}(?![a-z])")
    return [name for name in names if pattern.search(name)]


def _plainly(name: str) -> str:
    """`datasets` knows test.csv, but would train on myTest.csv, testset.csv and test(1).csv."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name) if "-of-" not in name else name
    name = re.sub(r"[^\w/.-]", "_", name.lower())
    name = (
        re.sub(r"(?<![a-z])h[eo]ld[-_]?out(set|data)?(?![a-z])", "test", name)
        if "-of-" not in name
        else name
    )
    words = "train|training|test|testing|val|valid|validation|dev|eval|evaluation"
    return re.sub(rf"(?<![a-z])({words})(set|data|dataset|split)(?![a-z])", r"\1", name)


@contextlib.contextmanager
def matcher(
    names: list[str], spelling: Callable[[str], str] = str
) -> Iterator[Callable[[list[str]], list[str]]]:
    """Gives the names that fit any of some patterns, in the order of `datasets`.

    It looks at empty files in memory, so that no pattern can reach the disk or the network.
    """
    import fsspec  # type: ignore[import-untyped]

    resolve_pattern = import_datasets().data_files.resolve_pattern
    memory = fsspec.filesystem("memory")
    spelt: dict[str, list[str]] = {}
    for name in names:
        spelt.setdefault(spelling(name), []).append(name)

    def match(patterns: list[str]) -> list[str]:
        found: list[str] = []
        for pattern in (pattern for pattern in patterns if "::" not in pattern):
            with contextlib.suppress(FileNotFoundError):
                paths = resolve_pattern(f"{_ROOT}/{posixpath.normpath(pattern)}", "")
                found += (name for path in paths for name in spelt[path.partition("/names/")[2]])
        return list(dict.fromkeys(found))

    try:
        memory.pipe({f"/names/{name}": b"" for name in spelt})
        yield match
    finally:
        memory.store.clear()
