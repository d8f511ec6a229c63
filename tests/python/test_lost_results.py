"""Neither a resume nor a divergence costs a result."""

import json
import re
import resource
import shutil
from datetime import date, timedelta
from pathlib import Path

import pytest

from support import CHAT_TEMPLATE, column, make_tokenizer, read_json, weights_of, write_rows
from trimtab import SFTTrainer, TrimtabError
from trimtab.engine import engine


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


@pytest.mark.parametrize("logging", ["steps", "no"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_later_model_is_set_aside(trimtab, job, lora, logging):
    job |= {"use_peft": lora, "logging_strategy": logging, "resume_from_checkpoint": True}
    out = trimtab.train(job)
    early = weights_of(out)
    trimtab.train(job, max_steps=6, save_strategy="no")
    assert not list(out.glob("set-aside-*"))
    late, losses = weights_of(out), column(out, "loss")
    tokenizer = read_json(out / "tokenizer.json")

    assert "the saved model" in trimtab.ok("train", **job).err
    (aside,) = out.glob("set-aside-*")
    assert (weights_of(out), column(out, "loss")) == (early, losses[:3])
    assert (weights_of(aside), column(aside, "loss")) == (late, losses)
    assert read_json(aside / "training_config.json")["max_steps"] == 6
    assert read_json(aside / "tokenizer.json") == tokenizer
    trimtab.ok("eval", aside)


def test_a_resume_that_fails_to_load_leaves_the_records(trimtab, job):
    out = trimtab.train(job)
    shard = next((out / "checkpoint-3").glob("state-*"))
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    trimtab.refuses("train", job | {"resume_from_checkpoint": True, "max_steps": 9}, "altered")
    assert {path: path.read_bytes() for path in out.rglob("*.*")} == before


@pytest.mark.parametrize("rate", [1e9, 1e3, 1])
@pytest.mark.parametrize("steps", [4, 9], ids=["in the last step", "earlier"])
def test_the_last_sound_checkpoint_survives_a_divergence(trimtab, job, tmp_path, rate, steps):
    if rate == 1:  # which shows only against a model that has learned something
        easy = write_rows(tmp_path / "easy.jsonl", [{"input_ids": list(range(20))}] * 4)
        job |= {"dataset_name": easy, "learning_rate": 1e-2}
    job |= {"resume_from_checkpoint": True, "save_steps": 1, "save_total_limit": 1}
    out = trimtab.train(job)
    assert checkpoints(out) == ["checkpoint-3"]
    diverging = job | {"max_steps": steps, "learning_rate": rate, "lr_scheduler_type": "constant"}
    outcome = trimtab.run("train", **diverging)
    assert "checkpoint-3" in checkpoints(out)
    assert len(checkpoints(out)) == 2
    (named,) = re.findall(r"\S*checkpoint-\d+", outcome.err.splitlines()[-1])
    assert named == str(out / "checkpoint-3")

    trimtab.train(job, max_steps=steps, resume_from_checkpoint=named)
    assert checkpoints(out) == [f"checkpoint-{steps}"]
    assert max(column(out, "loss")) < 7


def test_a_stored_run_goes_on_with_the_tokens_that_it_started_with(trimtab, tmp_path):
    """Release 0.1 wrote the fixture, from rows that are read otherwise now."""
    fixture = Path(__file__).parents[1] / "fixtures" / "first-reading"
    job = {"config": fixture / "job.yaml", "output_dir": tmp_path / "out"}
    stored = job | {"resume_from_checkpoint": fixture / "checkpoint-2"}
    assert "as an earlier release read them" in trimtab.ok("train", **stored, max_steps=3).err
    out = trimtab.train(job, resume_from_checkpoint=True)
    expected = read_json(fixture / "expected.json")
    assert column(out, "loss") == pytest.approx(expected, rel=1e-5)

    other = shutil.copytree(fixture / "rows", tmp_path / "rows")
    (other / "testing.jsonl").unlink()
    elsewhere = {"dataset_name": other, "output_dir": tmp_path / "elsewhere"}
    trimtab.refuses("train", stored | elsewhere, "the train data is")


@pytest.mark.parametrize("release", ["this", "first"])
def test_a_template_keeps_the_date_of_the_runs_start(trimtab, job, tmp_path, monkeypatch, release):
    class Earlier(date):
        @classmethod
        def today(cls):
            return date.today() - timedelta(3)

    (tmp_path / "dated.jinja").write_text('{{ strftime_now("%d %b") }}' + CHAT_TEMPLATE)
    chat = [{"role": "user", "content": "sky?"}, {"role": "assistant", "content": "blue"}]
    job |= {
        "dataset_name": write_rows(tmp_path / "chats.jsonl", [{"messages": chat}] * 5),
        "chat_template_path": tmp_path / "dated.jinja",
        "test_size": 1,
    }
    with monkeypatch.context() as patch:
        patch.setattr("trimtab.cli.train.date", Earlier)
        out = trimtab.train(job)
    if release == "first":
        monkeypatch.setattr(engine.SavedRun, "is_of_first_release", True)  # for the reader of rows
    trimtab.train(job, max_steps=4, resume_from_checkpoint=True)
    assert read_json(out / "trimtab.json")["settings"]["template_date"] == str(Earlier.today())
    evaluated = json.loads(trimtab.ok("eval", out, "--json").out)
    assert evaluated["eval_loss"] == pytest.approx(column(out, "eval_loss")[-1], rel=1e-6)


@pytest.mark.parametrize("cause", ["turned off", "checkpoint gone"])
def test_a_best_model_that_a_resume_forgets_is_set_aside(trimtab, job, rows, tmp_path, cause):
    job |= {"eval_dataset_name": write_rows(tmp_path / "held.jsonl", rows[:3]), "eval_steps": 1}
    job |= {"load_best_model_at_end": True, "save_total_limit": 1, "learning_rate": 0.3}
    job |= {"resume_from_checkpoint": True, "lr_scheduler_type": "constant"}
    out = trimtab.train(job)
    best, losses = weights_of(out), column(out, "eval_loss")
    step = 1 + losses.index(min(losses))
    assert step < 3
    trimtab.train(job)
    assert (weights_of(out), list(out.glob("set-aside-*"))) == (best, [])

    if cause == "turned off":
        trimtab.train(job, load_best_model_at_end=False)
    else:
        shutil.rmtree(out / f"checkpoint-{step}")
        trimtab.refuses("train", job | {"learning_rate": 0.1}, "the best, is gone")
        assert read_json(out / "training_config.json")["learning_rate"] == 0.3
        trimtab.train(job, max_steps=4)
    (aside,) = out.glob("set-aside-*")
    assert weights_of(aside) == best != weights_of(out)


def test_a_failed_write_names_its_file(trimtab, job, children):
    job |= {"use_peft": True, "lora_r": 1, "save_strategy": "no", "profile": True, "max_steps": 12}
    tokenizer, before = make_tokenizer(), resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, before[1]))
        outcome = trimtab.run("train", **job)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2_000, before[1]))
        with pytest.raises(TrimtabError, match=r"copied to \S+: File too large"):
            SFTTrainer(job["model_name_or_path"], processing_class=tokenizer)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "profile-trace.json.0: File too large" in outcome.err
