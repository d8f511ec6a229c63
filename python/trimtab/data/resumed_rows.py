"""Gives a resumed run the tokens that it started with, though its rows may now read otherwise."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import date, timedelta

from trimtab import hub
from trimtab.data import cache
from trimtab.data.dataset import Dataset
from trimtab.engine import engine
from trimtab.errors import InputError
from trimtab.host.terminal import notice
from trimtab.settings.config import SFTConfig

_DAYS_TRIED = 8


def read(
    config: SFTConfig, checkpoint: engine.SavedRun, read_with: Callable[[SFTConfig], Dataset]
) -> tuple[SFTConfig, Dataset]:
    """If no reading gives the checkpoint's tokens, one that the run will be refused for."""
    job = checkpoint.job
    if not checkpoint.is_of_first_release:
        day = job["template_date"] or config.template_date
        config = replace(config, first_reading=job["first_reading"], template_date=day)
        config = replace(config, batch_rows=job.get("batch_rows"))
        return config, read_with(config)

    readable = config
    for day in _likely_days(checkpoint):
        writes_date = False
        for first_reading in (False, True):
            reading = replace(config, first_reading=first_reading, template_date=day.isoformat())
            with contextlib.suppress(InputError), contextlib.ExitStack() as opened:
                dataset = opened.enter_context(read_with(reading))
                if _has_its_rows(dataset, checkpoint, first_reading):
                    opened.pop_all()
                    if first_reading:
                        notice(
                            "the run goes on with its rows as an earlier release read them; a new "
                            "run would read them otherwise, as `trimtab data` shows"
                        )
                    return reading, dataset
                readable, writes_date = reading, dataset.template_date is not None
        if not writes_date:
            break
    return readable, read_with(readable)


def _likely_days(checkpoint: engine.SavedRun) -> Iterator[date]:
    """The first release did not record the date that a chat template wrote into the rows."""
    digest = str(checkpoint.job["data"].get("the train data")).rpartition(" ")[2]
    if built := cache.built_at(digest):
        yield date.fromtimestamp(built)
    saved = date.fromtimestamp((checkpoint.path / hub.MANIFEST).stat().st_mtime)
    yield from (saved - timedelta(days) for days in range(_DAYS_TRIED))


def _has_its_rows(dataset: Dataset, checkpoint: engine.SavedRun, first_reading: bool) -> bool:
    """Evaluation rows may change as a run resumes, unless they choose its best model."""
    job = checkpoint.job
    if not dataset.facts("train").items() <= job["data"].items():
        return False
    chooses_best = job["settings"].get("load_best_model_at_end") and not first_reading
    return not chooses_best or dataset.facts("eval") == job["eval_data"]
