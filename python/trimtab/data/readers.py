"""Picks the reader for a file."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

from trimtab.data import (
    arrow_rows,
    formats,
    json_layouts,
    split_names,
    table_rows,
    text_file,
    workbook_rows,
)
from trimtab.data.content import Content
from trimtab.data.rows import Placed
from trimtab.data.text_file import TextFile
from trimtab.errors import InputError

_JSON = re.compile(r'[\s\ufeff]*(\[\s*)?\{\s*"')


def read(content: Content, known: Collection[str], notes: Counter[str]) -> Iterator[Placed]:
    """`known` are the column names that matter. What is skipped or in doubt goes into `notes`."""
    content.try_unpacking()
    if (members := content.members()) is not None:
        return _read_archive(content, members, known, notes)
    start, kind = content.start(512), formats.FORMATS.get(content.suffix, "json")
    if start[257:].startswith((b"ustar\0", b"ustar  \0")):
        raise InputError(f"{content} is a tar archive; unpack it, and give the folder")
    if kind == "arrow" or (kind == "json" and start.startswith(b"PAR1")):
        return arrow_rows.read(content, str(content))
    if kind == "workbook":
        return workbook_rows.read(content, known, notes)
    source = TextFile.of(content, notes, is_json=kind == "json")
    if kind == "json" or (kind == "text" and _JSON.match(source.start(2**16))):
        return json_layouts.read(source, known, notes)
    if kind == "table" or table_rows.is_table(source, known):
        return table_rows.read(source, known, notes)
    return text_file.read(source, notes)


def _read_archive(
    archive: Content, members: list[str], known: Collection[str], notes: Counter[str]
) -> Iterator[Placed]:
    names = sorted(filter(split_names.is_listed, members))
    chosen = split_names.of_rows(names)
    if not chosen:
        raise InputError(f"{archive} holds no file of rows: {formats.NAMES}")
    if len(chosen) > 1 and len(splits := split_names.assign(chosen)) > 1:
        first, second, *_ = (files[0] for files in splits.values())
        raise InputError(
            f"{archive} holds more than one split, as in {first} and {second}; unpack it, and give "
            "the folder"
        )
    for name in names:
        notes[f"file {'read' if name in chosen else 'skipped'}, {name} in {archive.path.name}"] += 1
    for name in chosen:
        yield from read(Content(archive.path, name), known, notes)
