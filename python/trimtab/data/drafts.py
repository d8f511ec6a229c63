"""A row as text with its supervised characters, and the tokens and labels that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from trimtab.data.row_file import NO_LABEL, Tokens
from trimtab.data.rows import Row, RowError
from trimtab.data.tokenizer import Encoded, Span, Tokenizer


class Chat(NamedTuple):
    turns: list[Row]
    variables: Row  # of the template
    prompt_turns: int = 0  # the first so many have no loss
    unlearned: frozenset[int] = frozenset()  # nor have the turns of these indices


@dataclass(frozen=True, slots=True)
class Draft:
    text: str
    chat: Chat | None = None  # what the chat template wrote it from
    spans: list[Span] | None = None  # the supervised characters, in order; None for all
    prompt: str | None = None  # TRL's rule: tokens that the text shares with this have no loss
    note: str | None = None  # counted in the summary
    hidden: Sequence[Span] = ()  # in order; no token with one of these characters is supervised

    def __post_init__(self) -> None:
        try:
            self.text.encode()
            (self.prompt or "").encode()
        except UnicodeError as error:
            raise RowError(f"the text has half of a \\u surrogate pair ({error})") from None


@dataclass(frozen=True)
class Dropped:
    reason: str


@dataclass(frozen=True)
class Judged:
    """The chosen and the rejected answer, or a labelled one. Each follows its prompt."""

    sequences: Sequence[Draft] | Sequence[Tokens]
    mark: float  # a margin, or a label


Converted = Tokens | Draft | Judged | Dropped


def tokenise(drafts: Sequence[Draft], tokenizer: Tokenizer) -> list[Tokens]:
    tokens: dict[int, Tokens] = {}
    for from_template in (False, True):
        group = {i: draft for i, draft in enumerate(drafts) if bool(draft.chat) == from_template}
        texts = tokenizer.encode([draft.text for draft in group.values()], from_template)
        prompts = [draft.prompt for draft in group.values() if draft.prompt is not None]
        prompt_tokens = iter(tokenizer.encode(prompts, from_template))
        for (i, draft), encoded in zip(group.items(), texts, strict=True):
            labels = encoded.ids if draft.spans is None else _labels(encoded, draft.spans)
            if draft.hidden:
                pairs = zip(labels, _labels(encoded, draft.hidden), strict=True)
                labels = [label if hides == NO_LABEL else NO_LABEL for label, hides in pairs]
            if draft.prompt is not None:
                masked = common_prefix(next(prompt_tokens).ids, encoded.ids)
                labels = [NO_LABEL] * masked + labels[masked:]
            tokens[i] = Tokens(encoded.ids, labels)
    return [tokens[i] for i in range(len(drafts))]


def _labels(encoded: Encoded, spans: Sequence[Span]) -> list[int]:
    """A token is supervised if any of its characters is."""
    labels = []
    span, supervised = 0, False
    for token, (start, end) in zip(encoded.ids, encoded.offsets, strict=True):
        if end > 0:  # one that the tokenizer put after the text goes with the token before it
            start = min(start, end - 1)  # some tokenizers give a space no width
            while span < len(spans) and spans[span][1] <= max(start, spans[span][0]):
                span += 1
            supervised = span < len(spans) and spans[span][0] < end
        labels.append(token if supervised else NO_LABEL)
    return labels


def common_prefix(a: Sequence[Any], b: Sequence[Any]) -> int:
    shorter = min(len(a), len(b))
    if a[:shorter] == b[:shorter]:
        return shorter
    return next(i for i in range(shorter) if a[i] != b[i])
