"""Reads Parquet, and the Arrow files that `datasets` keeps, a batch at a time."""

import datetime
import json
from collections.abc import Iterator
from typing import Any

from trimtab.data.content import TOO_PACKED, Content, is_bomb
from trimtab.data.rows import LONGEST_ROW, TOO_LONG, Placed, RowError, check_depth, tidied
from trimtab.errors import InputError, reason_of

_BATCH_ROWS = 16


def read(
    content: Content, label: str, rows_before: int = 0, as_stored: bool = False
) -> Iterator[Placed]:
    """With `as_stored`, dates and maps keep Arrow's types."""
    import pyarrow  # type: ignore[import-untyped]

    number = rows_before
    try:
        for batch in _batches(content):
            kinds = {field.name: field.type for field in batch.schema}
            nested = [name for name, kind in kinds.items() if _needs_restoring(kind)]
            for index in range(batch.num_rows if batch.nbytes > LONGEST_ROW else 0):
                if batch.slice(index, 1).nbytes > LONGEST_ROW:
                    raise InputError(f"{label}, row {number + index + 1}: {TOO_LONG}; remove it")
            for values in batch.to_pylist():
                number += 1
                if nested:
                    values |= {
                        name: _restored(values[name], kinds[name], as_stored) for name in nested
                    }
                    check_depth(values)
                yield f"{label}, row {number}", tidied(values.items())
    except RowError as error:
        raise InputError(f"{label}, row {number}: {error}") from None
    except (pyarrow.ArrowException, OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"{label} cannot be read after row {number} ({reason_of(error)}); "
            "download or write it again"
        ) from None


def _batches(content: Content) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    with content.seekable() as file:
        magic = file.read(6)
        file.seek(0)
        if magic == b"ARROW1":
            whole = ipc.open_file(file)
            batches = map(whole.get_batch, range(whole.num_record_batches))
        elif magic.startswith(b"PAR1") or content.suffix == ".parquet":
            table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            parts = [group.column(i) for group in groups for i in range(group.num_columns)]
            if any(is_bomb(p.total_uncompressed_size, p.total_compressed_size) for p in parts):
                raise InputError(f"{content} {TOO_PACKED}; if it is sound, write it uncompressed")
            if any(
                p.total_uncompressed_size > 2 * LONGEST_ROW * (p.num_values or 1) for p in parts
            ):
                raise InputError(f"{content} has a row {TOO_LONG}; remove it")
            batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
        else:
            batches = ipc.open_stream(file)
        for batch in batches:
            for start in range(0, batch.num_rows, _BATCH_ROWS):
                yield batch.slice(start, _BATCH_ROWS)


def _needs_restoring(kind: Any) -> bool:
    return any(name in str(kind) for name in ("struct<", "map<", "arrow.json", "timestamp", "date"))


def _restored(value: Any, kind: Any, as_stored: bool) -> Any:
    """Arrow pads objects with nulls for the keys that others have, or stores them as JSON text.

    It also takes a text such as 2024-03-01 for a time.
    """
    if isinstance(value, datetime.date) and not as_stored:
        day = value.isoformat().removesuffix("T00:00:00")
        return value if "T" in day else day
    if isinstance(value, list) and hasattr(kind, "item_type") and not as_stored:
        return {key: _restored(item, kind.item_type, as_stored) for key, item in value}
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        present = ((key, item) for key, item in value.items() if item is not None)
        return {key: _restored(item, kind.field(key).type, as_stored) for key, item in present}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_restored(item, kind.value_type, as_stored) for item in value]
    return value
