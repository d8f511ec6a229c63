"""report_to, with the real clients, offline."""

import contextlib
import json
import os
import sqlite3
import struct
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support import column, metrics
from trimtab import InputError, SFTConfig, SFTTrainer

_CLIENTS = ("WANDB_", "TENSORBOARD_", "MLFLOW_", "TRACKIO_")


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(_CLIENTS)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("TRACKIO_DIR", str(tmp_path / "trackio"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    for name in ("MLFLOW_ALLOW_FILE_STORE", "MLFLOW_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"):
        monkeypatch.setenv(name, "true")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))


def board(folder, tag):
    events = EventAccumulator(str(folder)).Reload()
    return {event.step: event.value for event in events.Scalars(tag)}, len(events.Scalars(tag))


def wandb_records(folder):
    """The file is LevelDB's log: blocks of 32 KiB, whose pieces have 7-byte headers."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, position, pieces, records = path.read_bytes(), 7, b"", []
    while position + 7 <= len(data):
        if (left := -position % 2**15) and left < 7:
            position += left
        _, size, kind = struct.unpack_from("<IHB", data, position)
        pieces += data[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):  # whole, or the last
            records.append(Record.FromString(pieces))
            pieces = b""
    return records


def history(records, key):
    lines = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
        for items in (record.history.item for record in records)
    ]
    return [(line["train/global_step"], line[key]) for line in lines if key in line]


def test_the_command_line_reports_to_both(trimtab, job):
    job["deepspeed"] = '{"comet": {"enabled": false, "api_key": "s3cr3t"}}'
    out = trimtab.train(job, report_to=["wandb", "tensorboard"], run_name="a\u202eb", test_size=4)
    records = wandb_records(out)
    for key, tag in [("loss", "train/loss"), ("eval_perplexity", "eval/perplexity")]:
        expected = [(line["step"], line[key]) for line in metrics(out, key)]
        assert history(records, tag) == expected != []
        assert board(out / "runs" / r"a\u202eb", tag)[0] == pytest.approx(dict(expected))
    assert next(r.run.display_name for r in records if r.HasField("run")) == r"a\u202eb"
    settings = {item.key: item.value_json for r in records for item in r.config.update}
    assert settings["learning_rate"] == "0.001"
    assert json.loads(settings["run_name"]) == r"a\u202eb"
    assert "comet" in str(records)
    assert "s3cr3t" not in str(records)
    assert [r.exit.exit_code for r in records if r.HasField("exit")] == [0]


def test_tensorboard_shows_each_step_once_after_a_resume(trimtab, job, tmp_path):
    job |= {"report_to": "tensorboard", "logging_dir": tmp_path / "logs", "save_steps": 1}
    out = trimtab.train(job)
    trimtab.train(job, resume_from_checkpoint=out / "checkpoint-1", learning_rate=0.1)
    expected = dict(enumerate(column(out, "loss"), 1))
    assert board(tmp_path / "logs", "train/loss") == (pytest.approx(expected), 3)


def trackio_history(folder, project, key):
    with contextlib.closing(sqlite3.connect(folder / "trackio" / f"{project}.db")) as store:
        lines = store.execute("SELECT run_name, step, metrics FROM metrics ORDER BY id").fetchall()
    return [(run, step, json.loads(text)[key]) for run, step, text in lines if key in str(text)]


def mlflow_history(run, key):
    from mlflow import MlflowClient

    return [(m.step, m.value) for m in MlflowClient().get_metric_history(run.info.run_id, key)]


@pytest.mark.parametrize("store", ["files", pytest.param("sqlite", marks=pytest.mark.slow)])
def test_the_command_line_reports_to_trackio_and_mlflow(trimtab, job, tmp_path, monkeypatch, store):
    import mlflow

    if store == "sqlite":  # the default
        monkeypatch.chdir(tmp_path)
        monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "trials")
    out = trimtab.train(job, report_to="mlflow,trackio", run_name="one", project="p", test_size=4)
    (run,) = mlflow.search_runs(experiment_names=["trials"], output_format="list")
    assert (run.info.run_name, run.info.status) == ("one", "FINISHED")
    assert run.data.params["learning_rate"] == "0.001"
    for key, tag in [("loss", "train/loss"), ("eval_loss", "eval/loss")]:
        expected = [(line["step"], line[key]) for line in metrics(out, key)]
        assert sorted(mlflow_history(run, key)) == expected != []
        assert trackio_history(tmp_path, "p", tag) == [("one", *line) for line in expected]


@pytest.mark.slow
def test_a_scripts_later_evaluation_joins_the_run(models, rows, tmp_path, monkeypatch):
    import mlflow

    for module in ("trackio", "trackio.utils", "trackio.sqlite_storage"):
        monkeypatch.setattr(f"{module}.TRACKIO_DIR", tmp_path / "trackio")
    args = SFTConfig(
        tmp_path / "out", max_steps=1, logging_steps=1, report_to=["mlflow", "trackio"]
    )
    trainer = SFTTrainer(models["llama"], args, train_dataset=rows)
    first, last = trainer.train().training_loss, trainer.evaluate(rows[:2])["eval_loss"]
    assert mlflow.active_run() is None
    (run,) = mlflow.search_runs(search_all_experiments=True, output_format="list")
    assert mlflow_history(run, "loss") + mlflow_history(run, "eval_loss") == [(1, first), (1, last)]
    ((name, *trained),) = trackio_history(tmp_path, "huggingface", "train/loss")
    assert trained == [1, first]
    assert trackio_history(tmp_path, "huggingface", "eval/loss") == [(name, 1, last)]


def test_a_script_reports_to_its_own_run(models, rows, tmp_path, monkeypatch):
    import wandb

    for absent in ("mlflow", "trackio"):
        monkeypatch.setitem(sys.modules, absent, None)
    out = tmp_path / "out"
    args = SFTConfig(out, max_steps=2, logging_steps=1, report_to="all")
    try:
        with wandb.init(dir=tmp_path) as run:
            SFTTrainer(models["llama"], args, train_dataset=rows).train()
            run.log({"mine": 1, "train/global_step": 2})
    finally:
        wandb.teardown()
    expected = list(enumerate(column(out, "loss"), 1))
    assert history(wandb_records(tmp_path), "train/loss") == expected
    assert history(wandb_records(tmp_path), "mine") == [(2, 1)]
    assert board(out / "runs", "train/loss") == (pytest.approx(dict(expected)), 2)


def test_a_client_that_fails_stops_the_run(trimtab, job):
    job |= {"report_to": "tensorboard", "logging_dir": job["dataset_name"] / "logs"}
    trimtab.refuses("train", job, "tensorboard failed", "before the first step", status=1)


@pytest.mark.parametrize("client", ["wandb", "tensorboard", "trackio", "mlflow"])
def test_a_missing_client(trimtab, job, monkeypatch, client):
    monkeypatch.setitem(sys.modules, client, None)
    trimtab.refuses("train", job | {"report_to": client}, f"pip install {client}")
    assert not job["output_dir"].exists()
    with pytest.raises(InputError, match=f"pip install {client}"):
        SFTTrainer(job["model_name_or_path"], SFTConfig(report_to=[client]))
