"""Rows that come as token ids."""

from trimtab.data.row_file import NO_LABEL, Tokens
from trimtab.data.rows import Row, RowError, column, excerpt
from trimtab.errors import InputError
from trimtab.settings.config import SFTConfig


def label_columns(config: SFTConfig, first: Row) -> list[str]:
    """Every row needs the first's label columns: one without would train on its prompt."""
    wanted = config.completion_only_loss
    if "labels" in first:
        sources = ["labels"]
    else:
        masks = ["completion_mask"] * (wanted is not False) + ["assistant_masks"]
        sources = [name for name in masks if name in first]
    if wanted and not sources:
        raise InputError("completion_only_loss needs labels or a completion_mask; leave it out")
    if wanted is False and "labels" in sources:
        raise InputError("completion_only_loss is false, but the rows have labels; keep one")
    if config.assistant_only_loss and not {"labels", "assistant_masks"} & set(sources):
        raise InputError("assistant_only_loss needs labels or assistant_masks; leave it out")
    return sources


def tokens_of(sources: list[str], row: Row) -> Tokens:
    ids = _integers(row, "input_ids")
    if "attention_mask" in row and not all(_integers(row, "attention_mask", len(ids))):
        raise RowError("attention_mask marks padding; give rows without padding")
    if "labels" in sources:
        return Tokens(ids, _integers(row, "labels", len(ids)))
    if "labels" in row:
        raise RowError('this row has "labels", but the first has none; give them in all or none')
    labels = ids
    for name in sources:
        mask = _integers(row, name, len(ids))
        labels = [label if keep else NO_LABEL for label, keep in zip(labels, mask, strict=True)]
    return Tokens(ids, labels)


def _integers(row: Row, name: str, length: int | None = None) -> list[int]:
    items: list[int] = column(row, name, list, "a list of whole numbers")
    kinds = {int, bool} if "mask" in name else {int}
    if not kinds.issuperset(map(type, items)):
        other = next(item for item in items if type(item) not in kinds)
        raise RowError(f'"{name}" must hold whole numbers, but has {excerpt(other)}')
    if length is not None and len(items) != length:
        raise RowError(f'"{name}" has {len(items)} entries, but "input_ids" has {length}')
    return items
