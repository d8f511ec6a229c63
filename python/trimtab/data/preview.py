"""A tokenised row as text again, for people to check what is supervised."""

import itertools

from trimtab.data.row_file import NO_LABEL, Tokens
from trimtab.data.tokenizer import Tokenizer
from trimtab.host.terminal import plain


def pieces(row: Tokens, tokenizer: Tokenizer, start: int = 0) -> list[tuple[str, bool]]:
    """Each run of tokens, and whether it is supervised. Without a tokenizer, they show as ids."""
    supervised = [i > 0 and label != NO_LABEL for i, label in enumerate(row.labels)]
    found = []
    for marked, pairs in itertools.groupby(
        zip(supervised[start:], row.ids[start:], strict=True), lambda pair: pair[0]
    ):
        ids = [token for _, token in pairs]
        text = tokenizer.backend.decode(ids) if tokenizer.exists else " ".join(map(str, ids))
        found.append((plain(text), marked))
    return found
