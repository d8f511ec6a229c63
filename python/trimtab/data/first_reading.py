"""Finds and reads files as for the checkpoints of formats 1 and 2, to resume such a run."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from trimtab.data import arrow_rows, json_rows, splits, table_rows
from trimtab.data.content import Content
from trimtab.data.rows import Placed
from trimtab.data.split_names import UNSPLIT, Splits
from trimtab.data.splits import Found
from trimtab.data.text_file import TextFile
from trimtab.host import child
from trimtab.host.files import read_text, unicode_encoding

_TABLES, _ARROW = (".csv", ".tsv", ".tab"), (".parquet", ".arrow")
_SUFFIXES = (".jsonl", ".ndjson", ".json", *_TABLES, *_ARROW)
_USUAL_SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")
_NOT_ROWS = re.compile(r"\..*|(dataset_(infos?|dict)|state)\.json|cache-.*\.arrow")
_CARD_WITH_CONFIGS = re.compile(r"---\n((?!---\n).*\n)*configs:")


def find(name: str, config: str | None, wanted: list[str]) -> Found:
    card = Path(name, "README.md")
    if not Path(name).is_dir() or (card.is_file() and _CARD_WITH_CONFIGS.match(read_text(card))):
        return Found(*child.call(splits.convert, name, config))
    folder, paths = Path(name, config or ""), []
    for parent, folders, files in os.walk(folder):
        folders[:] = [part for part in folders if not part.startswith((".", "__"))]
        paths += [Path(parent, file) for file in files if not _NOT_ROWS.fullmatch(file)]
    words = sorted({*wanted, *_USUAL_SPLITS}, key=lambda word: (-len(word), word))
    found: Splits = {}
    for path in sorted(path for path in paths if path.suffix.lower() in _SUFFIXES):
        named = (
            word
            for part in path.relative_to(folder).parts
            for word in words
            if re.search(rf"(?i)(?<![a-z]){re.escape(word)}(?![a-z])", part)
        )
        found.setdefault(next(named, UNSPLIT), []).append(str(path))
    return Found(found, found.pop(UNSPLIT, []) if len(found) > 1 else [])


def read(content: Content, known: Collection[str], notes: Counter[str]) -> Iterator[Placed]:
    start, suffix = content.start(4), content.path.suffix.lower()
    source = TextFile(content, unicode_encoding(start))
    if suffix in _TABLES:
        return table_rows.read(source, known, notes, first_reading=True)
    if start == b"PAR1" or suffix in _ARROW:
        return arrow_rows.read(content, str(content), as_stored=True)
    return json_rows.read(source)
