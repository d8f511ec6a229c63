"""What a run tells its listeners, and what Ray is told of that."""

import pytest

from support import flags, metrics
from trimtab.cli import train
from trimtab.errors import TrimtabError
from trimtab.launch.ray.reports import Report, Reports
from trimtab.launch.team import Team
from trimtab.settings.flags import parse_flags
from trimtab.settings.sources import load_config
from trimtab.trackers.listeners import Listener


def run(settings, listener):
    train.run(load_config(parse_flags(flags(settings))), set(), Team(), [listener])


def test_a_listener_hears_all_in_order(job):
    heard = []

    class Recorder(Listener):
        def on_start(self, step):
            heard.append(("start", step))

        def on_log(self, metrics):
            heard.append(metrics)

        on_evaluate = on_log

        def on_save(self, step, checkpoint):
            heard.append((step, checkpoint.name, (checkpoint / "manifest.json").exists()))

        def on_finish(self, step, model):
            heard.append((step, (model / "model.safetensors").exists()))

    run(job | {"max_steps": 2, "save_steps": 1, "eval_steps": 2, "test_size": 4}, Recorder())
    first, second, evaluation = metrics(job["output_dir"], "step")
    saves = [(step, f"checkpoint-{step}", True) for step in (1, 2)]
    assert heard == [("start", 0), first, saves[0], second, evaluation, saves[1], (2, True)]


def test_a_listeners_error_stops_the_run_with_a_checkpoint(job):
    class Broken(Listener):
        def on_log(self, metrics):
            raise OSError("the logger is down")

    with pytest.raises(TrimtabError, match="the logger is down; step 1 is saved"):
        run(job, Broken())
    assert (job["output_dir"] / "checkpoint-1" / "manifest.json").exists()


def test_events_that_come_together_are_merged_for_ray():
    def event(kind, folder=None, **values):
        return {"kind": kind, "metrics": values, "folder": folder}

    reports = Reports()
    assert reports.of([event("start", step=0)]) == []
    events = [event("save", "one", step=1), event("log", step=2, loss=5)]
    events += [event("evaluate", step=2, eval_loss=6), event("save", "two", step=2)]
    events += [event("log", step=3, loss=4), event("log", step=4, loss=3)]
    assert reports.of(events) == [
        Report({"step": 2, "loss": 5, "eval_loss": 6}, "two"),
        Report({"step": 4, "loss": 3}, None),
    ]
    assert reports.of([event("save", "four", step=4)]) == [Report({"step": 4, "loss": 3}, "four")]
