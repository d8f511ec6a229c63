"""The setting `datasets`: a list whose entries have the keys of TRL's DatasetConfig."""

import contextlib
import glob
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trimtab.errors import suggestion
from trimtab.host.files import unique_keys
from trimtab.settings import values

Part = dict[str, Any]

_LOADERS = ("json", "csv", "parquet", "arrow", "text")  # paths that say to read local data_files
_SPLIT = re.compile(r"([\w.-]+)(\[(?:-?\d[\d_]*%?)?:(?:-?\d[\d_]*%?)?\])?")


def spans(split: str) -> list[tuple[str, str]]:
    """Of train[:10%]+test, each name with its slice."""
    found = [_SPLIT.fullmatch(term.strip()) for term in split.split("+")]
    if not all(found):
        raise ValueError("expected such as train, train[:100] or train[10%:]+test")
    return [(match[1], match[2] or "") for match in found if match]


def names_files(part: Part) -> bool:
    return part["path"] in _LOADERS and not part.keys().isdisjoint(("data_files", "data_dir"))


def _split(value: Any) -> str:
    spans(word := values.identifier(value))
    return word


def _each(value: Any, parse: values.Parser) -> list[Any]:
    if not (items := value if isinstance(value, list) else [value]):
        raise ValueError("expected at least one")
    return [parse(item) for item in items]


def _files(value: Any) -> dict[str, list[str]]:
    """By split. As for `datasets`, files with none are the split train."""
    splits = value if isinstance(value, dict) and value else {"train": value}
    return {values.text(split): _each(names, values.location) for split, names in splits.items()}


_KEYS: dict[str, values.Parser] = {
    "path": values.location,
    "name": values.identifier,
    "data_dir": values.location,
    "data_files": _files,
    "split": _split,
    "columns": lambda value: _each(value, values.text),
    "fraction": values.number(),
}


def parts(value: Any) -> list[Part]:
    """An entry may be its path alone. A flag may give the list, or each entry, as JSON."""
    entries = _each(_from_json(value), _from_json)
    found = [_part(entry, f"dataset {number}") for number, entry in enumerate(entries, 1)]
    fractions = [part["fraction"] for part in found if "fraction" in part]
    if 0 < len(fractions) < len(found):
        raise ValueError("only some have a fraction; give one to all or to none")
    if fractions and not any(fractions):
        raise ValueError("every fraction is 0; raise one")
    return found


def _from_json(value: Any) -> Any:
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value, object_pairs_hook=unique_keys)
    raise ValueError('expected JSON such as [{"path": "rows.jsonl", "fraction": 0.5}]')


def _part(entry: Any, label: str) -> Part:
    part: Part = {}
    for key, value in (entry if isinstance(entry, dict) else {"path": entry}).items():
        if key not in _KEYS:
            advice = suggestion(str(key), _KEYS, f"it takes {', '.join(_KEYS)}")
            convert = "; `trimtab convert` reads Axolotl's files" * (key == "type")
            raise ValueError(f"{label} cannot have {str(key)[:40]}; {advice}{convert}")
        try:
            part |= {} if value is None else {key: _KEYS[key](value)}
        except ValueError as error:
            raise ValueError(f"the {key} of {label}: {error}") from None
    if "path" not in part:
        raise ValueError(f"{label} has no path; give a file, a folder or a hub name")
    return part


def located(part: Part, folder: Path) -> Part:
    """With absolute names for what is local, which is tried in `folder` first."""

    def found(name: str, exists: Callable[[Path], Any] = Path.exists) -> str:
        return next((str(p.absolute()) for p in (folder / name, Path(name)) if exists(p)), name)

    if not names_files(part):
        return part | {"path": found(part["path"])}
    if "data_dir" in part:
        return part | {"data_dir": found(part["data_dir"])}
    files = part["data_files"].items()
    return part | {"data_files": {s: [found(n, matches) for n in names] for s, names in files}}


def matches(pattern: Path) -> list[str]:
    """The files that a name or a pattern stands for."""
    names = [str(pattern)] if pattern.is_file() else glob.glob(str(pattern), recursive=True)  # noqa: PTH207
    return sorted(name for name in names if Path(name).is_file())
