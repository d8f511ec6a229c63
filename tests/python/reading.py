"""Rows as the readers give them, before any tokenizer."""

import json
from collections import Counter

from trimtab.data.sources import Source, Sources
from trimtab.settings.config import SFTConfig

KNOWN = {"text", "prompt", "completion", "messages", "input_ids", "labels", "instruction", "output"}


def rows_of(source, notes=None):
    source = Source(*json.loads(json.dumps(source)))  # as it reaches the child
    return [row for _, row in source.rows(KNOWN, Counter() if notes is None else notes)]


def sources(name, **settings):
    return Sources(SFTConfig(dataset_name=str(name), **settings))


def read(name, notes=None, **settings):
    return rows_of(sources(name, **settings).training(), notes)


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_files(folder, files):
    """A name alone gives a file with one row, whose text is that name."""
    for name in files:
        content = files[name] if isinstance(files, dict) else None
        if content is None:
            content = f"text\n{name}\n" if name.endswith(".csv") else lines({"text": name})
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def texts(rows):
    return [row["text"] for row in rows]
