"""The files of each split of a folder, which may stand on the hub. Runs in a child process."""

import contextlib
import glob
import os
import posixpath
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.data import formats, split_names
from trimtab.data.split_names import UNSPLIT, Splits
from trimtab.errors import InputError, reason_of
from trimtab.host import child
from trimtab.host.files import read_json_object, read_text

MOST_FILES = 100_000
LARGEST_CARD, MOST_CARD_VALUES = 4 * 2**20, 500_000

Options = dict[str, Any]  # data_dir and data_files, which choose files in place of the card

_PLAIN_CONFIG = {"data_files", "data_dir", "default", "description", "version"}


class Found(NamedTuple):
    """It travels from the child as JSON."""

    splits: Splits
    skipped: list[str]  # the files in no split
    converted: bool = False  # by `datasets`, into Arrow files of its cache


class Folder(NamedTuple):
    label: str
    names: list[str]  # of its files, relative to it
    fetch: Callable[[str], Path]

    def inside(self, folder: str) -> "Folder":
        names = [n.removeprefix(f"{folder}/") for n in self.names if n.startswith(f"{folder}/")]
        return Folder(f"{self.label}/{folder}", names, lambda n: self.fetch(f"{folder}/{n}"))


def of_folder(name: str, config: str | None, wanted: list[str], options: Options) -> Found:
    """`wanted` are the names of the splits to train and to evaluate on."""
    folder = Folder(name, _list(Path(name)), Path(name).joinpath)
    if (found := choose(folder, config, wanted, options)) is None:
        return convert(name, config, options)
    splits = {split: [str(Path(name, n)) for n in names] for split, names in found.splits.items()}
    return Found(splits, found.skipped)


def _list(root: Path) -> list[str]:
    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    names: list[str] = []
    for parent, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(parent).resolve()
        above = {path.resolve() for path in Path(parent, "_").parents if path.is_relative_to(root)}
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__"))
            and not any(path.is_relative_to((here / name).resolve()) for path in above)
        ]
        names += (Path(parent, name).relative_to(root).as_posix() for name in files)
        if len(names) > MOST_FILES:
            raise InputError(f"{root} has more than the limit of {MOST_FILES:,} files; name a part")
    return sorted(names)


def choose(folder: Folder, config: str | None, wanted: list[str], options: Options) -> Found | None:
    """None if the card asks for more than a choice of files, which only `datasets` can do."""
    configs = _configs(folder)
    if options and not config:
        settings = options
    else:
        settings = _config(folder, configs, config) if configs else {"data_dir": config}
        if options:
            settings = {key: settings[key] for key in settings.keys() - {"data_files"}} | options
    if ".huggingface.yaml" in folder.names or settings.keys() - _PLAIN_CONFIG:
        return None
    part = posixpath.normpath(str(settings.get("data_dir") or "."))
    inner, prefix = folder.inside(part), f"{part}/"
    if part == "." or (part == "default" and not inner.names):
        inner, prefix = folder, ""
    elif not inner.names:
        setting = "data_dir" if "data_dir" in options else "dataset_config"
        raise InputError(f"{setting} is {part}, but {folder.label} has no folder of that name")
    if patterns := settings.get("data_files"):
        place = "data_files" if "data_files" in options else f"{inner.label}/README.md"
        if (splits := _by_patterns(inner, patterns, place)) is None:
            return None
    else:
        splits = _saved(inner) or _by_names(inner, wanted)
    used = {name for names in splits.values() for name in names}
    skipped = [name for name in inner.names if split_names.is_listed(name) and name not in used]
    chosen = {split: [prefix + name for name in names] for split, names in splits.items()}
    is_whole = len(configs) < 2 and "data_files" not in options  # else some are left on purpose
    return Found(chosen, skipped if is_whole else [])


def _configs(folder: Folder) -> Any:
    if "README.md" not in folder.names:
        return {}
    card = folder.fetch("README.md")
    with card.open("rb") as file:
        if not re.search(rb"(?m)^configs\s*:", file.read(LARGEST_CARD)):
            return {}
    from huggingface_hub import DatasetCard

    text = read_text(card, LARGEST_CARD)
    metadata = split_names.import_datasets().utils.metadata
    try:
        _check_aliases(text.partition("---")[2].partition("\n---")[0])
        return metadata.MetadataConfigs.from_dataset_card_data(DatasetCard(text).data)
    except Exception as error:  # its errors have no common base
        raise InputError(
            f"the configs in {folder.label}/README.md are not valid ({reason_of(error)})"
        ) from None


def _check_aliases(front_matter: str) -> None:
    """An alias counts for all that it stands for."""
    import yaml

    total, opened = 0, []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(front_matter, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if total > MOST_CARD_VALUES:
            raise ValueError(f"with aliases written out, they pass {MOST_CARD_VALUES:,} values")


def _config(folder: Folder, configs: Any, name: str | None) -> dict[str, Any]:
    if name is None:
        with contextlib.suppress(ValueError):  # several are marked as the default
            name = configs.get_default_config_name()
    if name not in configs:
        raise InputError(
            f"{folder.label} has the configurations {list(configs)}; name one as dataset_config"
        )
    return dict(configs[name])


def _by_patterns(folder: Folder, patterns: Any, place: str) -> Splits | None:
    """None if they name files of a format that only `datasets` reads."""
    splits: Splits = {}
    try:
        named = split_names.import_datasets().data_files.sanitize_patterns(patterns)
    except ValueError as error:
        raise InputError(f"{place}: {reason_of(error)}") from None
    with split_names.matcher(folder.names) as match:
        for split, parts in named.items():
            found = {pattern: match([pattern]) for pattern in map(str, parts)}
            for pattern, names in found.items():
                if not names and ("://" in pattern or not glob.has_magic(pattern)):
                    raise InputError(
                        f"{place} names {pattern}, which is not a file of {folder.label}; put it "
                        "there"
                    )
            if every := [name for names in found.values() for name in names]:
                splits[split] = split_names.of_one_format(list(filter(formats.holds_rows, every)))
    return splits if all(splits.values()) else None


def _saved(folder: Folder) -> Splits:
    """What save_to_disk wrote last. It leaves the shards and splits of earlier saves in place."""
    if (shards := _shards(folder)) is not None:
        return {UNSPLIT: shards}
    if "dataset_dict.json" not in folder.names:
        return {}
    splits: Splits = {}
    for split in _listed(folder, "dataset_dict.json", "splits"):
        if (shards := _shards(folder.inside(split))) is None:
            raise InputError(f"{folder.label} lacks its split {split}; save or copy it again")
        splits[split] = [f"{split}/{name}" for name in shards]
    return splits


def _shards(folder: Folder) -> list[str] | None:
    if "state.json" not in folder.names or not any(n.endswith(".arrow") for n in folder.names):
        return None
    shards = _listed(folder, "state.json", "_data_files")
    if missing := set(shards).difference(folder.names):
        raise InputError(f"{folder.label} lacks its shard {min(missing)}; save or copy it again")
    return shards


def _listed(folder: Folder, name: str, key: str) -> list[str]:
    items = read_json_object(folder.fetch(name)).get(key)
    if not isinstance(items, list):
        raise InputError(f'{folder.label}/{name} has no list "{key}"; save or copy it again')
    return [str(item.get("filename") if isinstance(item, dict) else item) for item in items]


def _by_names(folder: Folder, wanted: list[str]) -> Splits:
    names = folder.names
    for state in (name for name in folder.names if name.endswith("/state.json")):
        part = posixpath.dirname(state)
        if (shards := _shards(folder.inside(part))) is not None:
            others = [name for name in names if not name.startswith(f"{part}/")]
            names = others + [f"{part}/{name}" for name in shards]
    if not (names := split_names.of_rows(names)):
        raise InputError(f"{folder.label} has no file of rows: {formats.NAMES}")
    splits = split_names.assign(names)
    train, test = wanted
    for split in (train, test):
        if split not in splits and split not in ("train", "test"):
            held = splits.get(test, []) if split != test else []
            own = [name for name in split_names.with_word(names, split) if name not in held]
            splits = {s: [name for name in files if name not in own] for s, files in splits.items()}
            splits[split] = own
    for other in splits.keys() - {train}:
        if both := set(splits.get(train, [])).intersection(splits[other]):
            raise InputError(
                f"{folder.label}/{min(both)} has the names of two splits, {train} and {other}; "
                "rename it, or give the file itself"
            )
    splits = {split: files for split, files in splits.items() if files}
    if len(splits) > 1:
        splits.pop(UNSPLIT, None)
    return splits


def convert(name: str, config: str | None, options: Options | None = None) -> Found:
    """Has `datasets` load a folder or a dataset of the hub, into Arrow files of its cache."""
    datasets = split_names.import_datasets()
    child.unhide_torch()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    # This one says when the hub is out of reach and an earlier download is used.
    datasets.logging.get_logger("datasets.load").setLevel(datasets.logging.WARNING)
    local = Path(name).is_dir()
    datasets.config.HF_HUB_OFFLINE |= local
    try:
        path = str(Path(name).absolute()) if local else name  # a folder may be named json
        splits = datasets.load_dataset(path, config, keep_in_memory=False, **options or {})
    except Exception as error:  # its errors have no common base
        cause = f": {reason_of(error.__cause__)}" if isinstance(error.__cause__, Exception) else ""
        what = "" if local else " is not a file or folder, and"
        raise InputError(
            f"{name}{what} could not be loaded by datasets ({reason_of(error)}{cause})"
        ) from None
    files = {str(s): [file["filename"] for file in rows.cache_files] for s, rows in splits.items()}
    return Found(files, [], converted=True)
