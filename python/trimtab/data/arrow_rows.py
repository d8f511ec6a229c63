"""Reads Parquet, and the Arrow files that `datasets` keeps, a batch at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trimtab.data.rows import LONGEST_ROW, TOO_LONG, Placed, RowError, check_depth, tidied
from trimtab.errors import InputError, reason_of

_BATCH_ROWS = 64


def read(path: Path, label: str, rows_before: int = 0) -> Iterator[Placed]:
    try:
        import pyarrow  # type: ignore[import-untyped]
    except ImportError:
        raise InputError(f"reading {label} needs pyarrow; run `pip install datasets`") from None
    number = rows_before
    try:
        for batch in _batches(path):
            kinds = {field.name: field.type for field in batch.schema}
            nested = [name for name, kind in kinds.items() if _needs_restoring(kind)]
            for index in range(batch.num_rows if batch.nbytes > LONGEST_ROW else 0):
                if batch.slice(index, 1).nbytes > LONGEST_ROW:
                    raise InputError(f"{label}, row {number + index + 1}: {TOO_LONG}; remove it")
            for values in batch.to_pylist():
                number += 1
                if nested:
                    values |= {name: _restored(values[name], kinds[name]) for name in nested}
                    check_depth(values)
                yield f"{label}, row {number}", tidied(values.items())
    except RowError as error:
        raise InputError(f"{label}, row {number}: {error}") from None
    except (pyarrow.ArrowException, OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"{label} cannot be read after row {number} ({reason_of(error)}); "
            "download or write it again"
        ) from None


def _batches(path: Path) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    with path.open("rb") as file:
        magic = file.read(6)
        file.seek(0)
        if magic == b"ARROW1":
            whole = ipc.open_file(file)
            batches = map(whole.get_batch, range(whole.num_record_batches))
        elif magic.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
            table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
        else:
            batches = ipc.open_stream(file)
        for batch in batches:
            for start in range(0, batch.num_rows, _BATCH_ROWS):
                yield batch.slice(start, _BATCH_ROWS)


def _needs_restoring(kind: Any) -> bool:
    return "struct<" in str(kind) or "arrow.json" in str(kind)


def _restored(value: Any, kind: Any) -> Any:
    """Arrow pads objects with nulls for the keys that others have, or stores them as JSON text."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        present = ((key, item) for key, item in value.items() if item is not None)
        return {key: _restored(item, kind.field(key).type) for key, item in present}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_restored(item, kind.value_type) for item in value]
    return value
