"""Tokenises a job's rows into row files, and counts what happened to each row."""

import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from trimtab.data.drafts import Converted, Draft, Dropped, Judged, tokenise
from trimtab.data.fields import WEIGHTS, Renaming
from trimtab.data.forms import Form, Forms
from trimtab.data.mixture import Share, shares
from trimtab.data.preferences import PreferenceForms
from trimtab.data.prompts import Sample, sample_of
from trimtab.data.row_file import NO_LABEL, Tokens
from trimtab.data.rows import RowError
from trimtab.data.sources import Source
from trimtab.data.stops import Stops
from trimtab.data.summary import Summary
from trimtab.data.tokenizer import Tokenizer
from trimtab.data.writers import (
    EQUAL,
    MADE_EQUAL,
    Drafts,
    LabelledWriter,
    PairWriter,
    ScoredWriter,
    Writer,
)
from trimtab.errors import InputError, writing
from trimtab.settings.config import SFTConfig, settings_with
from trimtab.settings.traits import Trait
from trimtab.settings.values import PROMPT_FORMATS

# The child is given only these, so no other can change the tokens behind the cache's back.
SETTINGS_USED = (*settings_with(Trait.READS_ROWS | Trait.TOKENS), "first_reading", "template_date")

_BATCH_ROWS = 1024
_BATCH_CHARACTERS = 2**18


class _Waiting(NamedTuple):
    drafts: Sequence[Draft]
    mark: float
    place: str
    split: Writer


class _Preparer:
    def __init__(self, config: SFTConfig, folder: Path, vocabulary: int) -> None:
        self._config = config
        self._vocabulary = vocabulary
        self._renaming = Renaming(config.dataset_columns)
        self._renamed = self._renaming.names
        self.samples: list[Sample] = []
        self.sampled: Writer | None = None  # the split that gives those
        self.prompt_form: str | None = None  # that of the first row with text
        self.tokenizer = Tokenizer(folder, config)
        self.stops = Stops(self.tokenizer)
        forms = Forms if config.objective == "sft" else PreferenceForms
        self._forms = forms(config, self.tokenizer, self.stops)
        self._known = self._forms.columns | self._renamed.keys()
        self._batch: list[_Waiting] = []
        self._batch_characters = 0

    def shares(self, source: Source) -> list[Share]:
        return shares(source, self._known, self._config.max_samples)

    def held_out(self, source: Source, parts: list[Share]) -> Callable[[int], bool]:
        """Whether test_size takes the row of an index."""
        size = self._config.test_size
        if size is None:
            return lambda _: False
        taken = bytearray(sum(part.count(self._known) for part in parts))
        count = math.ceil(size * len(taken)) if size < 1 else int(size)
        if count >= len(taken):
            raise InputError(
                f"test_size takes {count} rows, but {source.label} gives only {len(taken)}; "
                "lower it"
            )
        for index in random.Random(self._config.seed).sample(range(len(taken)), count):
            taken[index] = True
        return lambda index: index < len(taken) and bool(taken[index])

    def read(
        self,
        source: Source,
        parts: list[Share],
        summary: Summary,
        split_of: Callable[[int], Writer],
    ) -> None:
        """Each part has the form of its own first row."""
        columns: dict[str, None] = {}
        unused: dict[str, None] = {}
        forms: dict[str, None] = {}
        counts: list[int] = []
        skipped: Counter[str] = Counter()
        drop = self._forms.drop
        left_out = Counter(dict.fromkeys(drop.names, 0))
        everywhere = {*drop.names, *(() if self._config.first_reading else WEIGHTS)}
        self._forms.mixed |= len(parts) > 1
        for part in parts:
            form: Form | None = None
            own: dict[str, None] = {}
            counts.append(0)
            for index, (place, original) in enumerate(part.rows(self._known, skipped), sum(counts)):
                try:
                    row = drop.kept(self._renaming.of(original))
                    form = form or self._forms.choose(row)
                    self._take(self._forms.convert(form, row), place, split_of(index))
                except RowError as error:
                    raise InputError(f"{place}: {error}") from None
                own |= dict.fromkeys(original)
                counts[-1] += 1
                left_out.update(drop.met)
                drop.met.clear()
            if form is not None:
                used = {*form.columns, *everywhere}
                unused |= {name: None for name in own if self._renamed.get(name, name) not in used}
                columns |= own
                forms[form.description] = None
            elif part.start != part.stop:
                raise InputError(f"{part.source.label} has no rows")
        self._tokenise_batch()
        if missing := [
            old for old, new in self._renamed.items() if not {old, new} & columns.keys()
        ]:
            raise InputError(
                f"dataset_columns renames {missing[0]}, but {source.label} has no such column"
            )
        summary.form = "; and ".join(forms)
        if len(parts) > 1:
            self._forms.require_served()
            summary.form += f"; a mixture of {' + '.join(f'{count:,}' for count in counts)} rows"
        summary.notes |= skipped
        summary.notes.update(
            {f"with {name} left out by drop_fields": n for name, n in left_out.items()}
        )
        summary.unused_columns = [*unused, *self._forms.take_unused_fields()]

    def _take(self, row: Converted, place: str, split: Writer) -> None:
        if isinstance(row, Dropped):
            split.summary.dropped[row.reason] += 1
            return
        parts, mark = (row.sequences, row.mark) if isinstance(row, Judged) else ([row], 0)
        drafts = [part for part in parts if isinstance(part, Draft)]
        if not drafts:
            tokens = [part for part in parts if isinstance(part, Tokens)]
            self._add(tokens, _Waiting([], mark, place, split))
            return
        usual = self._forms.prompt_format if self._forms.prompt_format in PROMPT_FORMATS else "text"
        self.prompt_form = self.prompt_form or ("chat" if drafts[0].chat else usual)
        for note in {draft.note for draft in drafts if draft.note}:
            split.summary.notes[note] += 1
        self._batch.append(_Waiting(drafts, mark, place, split))
        self._batch_characters += sum(len(draft.text) for draft in drafts)
        if len(self._batch) == _BATCH_ROWS or self._batch_characters > _BATCH_CHARACTERS:
            self._tokenise_batch()

    def _tokenise_batch(self) -> None:
        rows = iter(
            tokenise([d for waiting in self._batch for d in waiting.drafts], self.tokenizer)
        )
        for waiting in self._batch:
            self._add([next(rows) for _ in waiting.drafts], waiting)
        self._batch, self._batch_characters = [], 0

    def _add(self, rows: list[Tokens], of: _Waiting) -> None:
        for row in rows:
            used = set(row.labels) - {NO_LABEL} | set(row.ids)
            for token in (min(used, default=0), max(used, default=0)):
                if not 0 <= token < self._vocabulary:
                    raise InputError(
                        f"{of.place}: token id {token} is outside the model's vocabulary, 0 to "
                        f"{self._vocabulary - 1}; use the tokenizer that belongs to this model"
                    )
        drafts: Drafts = of.drafts or [None for _ in rows]
        before = of.split.summary.rows
        of.split.add(rows, drafts, of.mark)
        wanted = of.split is self.sampled and len(self.samples) < self._config.eval_samples
        if wanted and of.split.summary.rows > before:
            self.samples.append(
                sample_of(rows[0], drafts[0], self.tokenizer, self._config.max_length)
            )

    def padding(self) -> tuple[int | None, str | None]:
        """The padding token for the saved model, if that is to have another than its source."""
        config = self._config
        if not (config.pad_token or (config.objective == "reward" and self.tokenizer.exists)):
            return None, None
        backend = self.tokenizer.backend
        token = backend.pad_token or self.tokenizer.end_token
        return backend.convert_tokens_to_ids(token), token

    def writer(self, file: BinaryIO, trains: bool) -> Writer:
        config, stops = self._config, self.stops if trains else None
        if config.objective == "reward":
            return ScoredWriter(config, file, self.padding()[0])
        if config.objective == "kto":
            return LabelledWriter(config, file, stops, shuffles=trains)
        return (PairWriter if config.objective == "dpo" else Writer)(config, file, stops)


def prepare(
    settings: dict[str, Any],
    folder: str,
    vocabulary: int,
    given: dict[str, list[Any]],
    outputs: dict[str, str],
    trains: bool,
) -> dict[str, Any]:
    """Writes the sources `given` to the train and eval `outputs`. Runs in a child process."""
    config = SFTConfig(**settings)
    sources = {name: Source.of_json(source) for name, source in given.items()}
    preparer = _Preparer(config, Path(folder), vocabulary)
    with (
        writing(f"the tokenised rows in {Path(outputs['train']).resolve().parent}"),
        Path(outputs["train"]).open("wb") as first,
        Path(outputs["eval"]).open("wb") as second,
    ):
        train, held = preparer.writer(first, trains), preparer.writer(second, False)
        preparer.sampled = held
        parts = preparer.shares(source := sources["train"])
        is_held = preparer.held_out(source, parts)
        preparer.read(source, parts, train.summary, lambda i: held if is_held(i) else train)
        if other := sources.get("eval"):
            preparer.read(other, preparer.shares(other), held.summary, lambda _: held)
        train.finish()
        held.finish()

    summaries = {"train": train.summary}
    if "eval" in sources or config.test_size is not None:
        summaries["eval"] = held.summary
    for name, summary in summaries.items():
        if summary.rows == 0:
            raise _nothing_left(config, sources.get(name, sources["train"]), name, summary)
    _require_a_difference(sources["train"], train.summary)
    overridden = any((config.eos_token, config.chat_template, config.chat_template_path))
    return {
        "splits": {name: vars(summary) for name, summary in summaries.items()},
        "eos_token_id": preparer.tokenizer.backend.eos_token_id if overridden else None,
        "padding": preparer.padding(),
        "stop_tokens": list(preparer.stops.found().items()),
        "prompt_form": preparer.prompt_form,
        "samples": preparer.samples,
        "never_stops": preparer.stops.fault,
    }


def _require_a_difference(source: Source, summary: Summary) -> None:
    notes = summary.notes
    if notes.get(EQUAL, 0) + notes.get(MADE_EQUAL, 0) == summary.rows:
        advice = "raise max_length" if MADE_EQUAL in notes else "check its columns"
        raise InputError(f"the two answers of every pair in {source.label} are equal; {advice}")


def _nothing_left(config: SFTConfig, source: Source, split: str, summary: Summary) -> InputError:
    reasons = ", ".join(f"{count} {why}" for why, count in summary.dropped.items())
    advice = "check its labels"
    if "max_length" in reasons:
        advice = "raise max_length"
    elif "response_template" in reasons:
        advice = f"write it exactly as the rows do: it is {config.response_template!r}"
        if "\\n" in str(config.response_template):
            advice += ", with a backslash and an n for a line break; in a shell, write $'...\\n'"
    elif "assistant" in reasons:
        advice = "check its roles"
    return InputError(
        f"{source.label} leaves no supervised token to {split} on "
        f"(dropped rows: {reasons}); {advice}"
    )
