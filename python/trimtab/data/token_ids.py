"""Rows that come as token ids."""

from trimtab.data.row_file import NO_LABEL, Tokens
from trimtab.data.rows import Row, RowError, column, excerpt
from trimtab.errors import InputError
from trimtab.settings.config import SFTConfig


def _masks(config: SFTConfig) -> list[str]:
    return ["completion_mask"] * (config.completion_only_loss is not False) + ["assistant_masks"]


def label_columns(config: SFTConfig, first: Row) -> list[str]:
    """Every row needs the first's label columns: one without would train on its prompt."""
    wanted = config.completion_only_loss
    sources = ["labels"] if "labels" in first else [n for n in _masks(config) if n in first]
    if wanted and not sources:
        raise InputError("completion_only_loss needs labels or a completion_mask; leave it out")
    if wanted is False and "labels" in sources:
        raise InputError("completion_only_loss is false, but the rows have labels; keep one")
    if config.assistant_only_loss and not {"labels", "assistant_masks"} & set(sources):
        raise InputError("assistant_only_loss needs labels or assistant_masks; leave it out")
    return sources


def tokens_of(config: SFTConfig, sources: list[str], row: Row) -> Tokens:
    ids = labels = integers(row, "input_ids")
    if "labels" in sources:
        labels = integers(row, "labels", len(ids))
    else:
        for name in ("labels", *(() if config.first_reading else _masks(config))):
            if name in row and name not in sources:
                raise RowError(
                    f'this row has "{name}", but the first has none; give them in all or none'
                )
        for name in sources:
            mask = integers(row, name, len(ids))
            labels = [label if keep else NO_LABEL for label, keep in zip(labels, mask, strict=True)]
    if "attention_mask" not in row:
        return Tokens(ids, labels)
    mask = integers(row, "attention_mask", len(ids))
    if not {0, 1}.issuperset(mask) and not config.first_reading:
        raise RowError(
            "attention_mask has other numbers than 0 and 1, as for rows that are already packed; "
            "give each on its own, and set packing"
        )
    start = next((index for index, attended in enumerate(mask) if attended), 0)
    end = start + len(mask) - mask.count(0)
    if not all(mask[start:end]):
        raise RowError("attention_mask has a 0 between tokens; pad a row only at its ends")
    return Tokens(ids[start:end], labels[start:end])


def integers(row: Row, name: str, length: int | None = None) -> list[int]:
    items: list[int] = column(row, name, list, "a list of whole numbers")
    kinds = {int, bool} if "mask" in name else {int}
    if not kinds.issuperset(map(type, items)):
        other = next(item for item in items if type(item) not in kinds)
        raise RowError(f'"{name}" must hold whole numbers, but has {excerpt(other)}')
    if length is not None and len(items) != length:
        raise RowError(f'"{name}" has {len(items)} entries, but "input_ids" has {length}')
    return items
