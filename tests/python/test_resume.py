"""A resumed run is the run that never stopped."""

import json
import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file

import reference
from processes import start_training, wait_until
from reference import load
from support import claimed, column, edit_json, metrics, read_json, weights_of, write_rows
from trimtab.report.progress import RunProgress

LORA = {"use_peft": True, "lora_target_modules": "all-linear", "lora_dropout": 0.3}


def history(folder):
    """The metrics without the speed."""
    return [line | {"tokens_per_second": 0} for line in metrics(folder, "step")]


@pytest.fixture
def job(job, rows, tmp_path):
    """An epoch has seven steps, of which the last is short."""
    held = write_rows(tmp_path / "held.jsonl", rows[:5])
    job |= {"per_device_train_batch_size": 6, "max_steps": 16, "warmup_steps": 2, "save_steps": 5}
    return job | {"eval_dataset_name": held, "eval_steps": 4, "eval_on_start": True}


@pytest.mark.parametrize(
    "options",
    [
        {"logging_steps": 3},
        LORA,
        {"bf16": True, "packing": True, "max_length": 200, "per_device_train_batch_size": 2},
        {"fp16": True},
    ],
    ids=["full", "lora with dropout", "bf16 packed", "fp16"],
)
def test_in_the_second_epoch_no_bit_changes(trimtab, job, tmp_path, options):
    if options.get("fp16"):  # a scale that keeps moving, and skips steps on both sides of the stop
        scaling = {"enabled": True, "initial_scale_power": 20, "loss_scale_window": 1}
        (tmp_path / "ds.json").write_text(json.dumps({"fp16": scaling}))
        job["deepspeed"] = tmp_path / "ds.json"
    whole = trimtab.train(job | options, output_dir=tmp_path / "whole")
    out = shutil.copytree(whole, job["output_dir"])
    for path in out.glob("*.safetensors"):
        path.unlink()
    outcome = trimtab.ok("train", **job | options, resume_from_checkpoint=out / "checkpoint-10")
    assert "after step 10" in outcome.out
    assert weights_of(out) == weights_of(whole)
    assert history(out) == history(whole)
    (aside,) = out.glob("set-aside-*")
    assert sorted(path.name for path in aside.iterdir()) == [
        "checkpoint-15",
        "checkpoint-16",
        *("memory.json", "metrics.jsonl", "plan.json", "training_config.json"),
    ]


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, LORA], ids=["full", "lora"])
@pytest.mark.halved
def test_from_two_ranks_at_stage_3_onto_any_mesh(workers, trimtab, job, tmp_path, options):
    job |= options
    two = job | {"per_device_train_batch_size": 3, "zero_stage": 3, "vocabulary_slices": 3}
    whole = workers.train(two, 2)
    resume = {"resume_from_checkpoint": whole / "checkpoint-10"}
    same = workers.train(two | resume | {"output_dir": tmp_path / "same"}, 2)
    assert weights_of(same) == weights_of(whole)

    outcome = trimtab.ok(
        "train", **job | resume | {"output_dir": tmp_path / "one", "per_device_train_batch_size": 2}
    )
    assert "keeps the checkpoint's 6 rows" in outcome.err
    offloaded = {
        "zero_stage": 1,
        "offload_param": "cpu",
        "offload_optimizer": "nvme",
        "nvme_path": tmp_path,
    }
    three = workers.train(job | resume | offloaded | {"output_dir": tmp_path / "three"}, 3)

    def saved(folder):
        return load(job["model_name_or_path"], folder) if options else load(folder)

    trimtab.ok("export", whole / "checkpoint-10", output_dir=tmp_path / "start")
    expected = reference.Run(
        *(column(whole, key)[10:] for key in ("loss", "grad_norm", "learning_rate")),
        *(reference.trainable(saved(folder)) for folder in (tmp_path / "start", whole)),
    )
    for out in (tmp_path / "one", three):
        expected.check(out, saved(out))
        assert column(out, "tokens") == column(whole, "tokens")[10:]


def test_the_recorded_config_of_a_resumed_run_goes_on_from_its_end(trimtab, job):
    out = trimtab.train(job, max_steps=5)
    trimtab.train(job, max_steps=7, resume_from_checkpoint=out / "checkpoint-5")
    assert (
        "after step 7" in trimtab.ok("train", config=out / "training_config.json", max_steps=8).out
    )


def test_the_choices_of_the_plan_are_kept(trimtab, job):
    out = trimtab.train(job, max_steps=5, micro_batch_tokens=170, gradient_checkpointing=2)
    outcome = trimtab.ok("train", "--resume_from_checkpoint", **job)
    assert "max_steps from 5 to 16" in outcome.err
    settings = read_json(out / "plan.json")["settings"]
    assert (settings["micro_batch_tokens"], settings["recomputed_layers"]) == (170, 2)


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "number"),
    [(1, signal.SIGINT), (1, signal.SIGTERM), (2, signal.SIGUSR1), (2, signal.SIGINT)],
)
@pytest.mark.halved
def test_a_signal_saves_at_the_next_step(workers, trimtab, job, tmp_path, ranks, number):
    job |= LORA | {
        "save_strategy": "no",
        "save_steps": None,
        "lr_scheduler_type": "constant_with_warmup",
    }
    out = job["output_dir"]
    with start_training(job | {"max_steps": 10**6, "nproc_per_node": ranks}) as process:
        try:
            wait_until(
                lambda: (
                    (out / "metrics.jsonl").exists()
                    and 'loss": ' in (out / "metrics.jsonl").read_text().replace("eval_loss", "")
                )
            )
            (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    step = column(out, "step")[-1]
    assert process.returncode == 1
    assert errors.splitlines()[-1].startswith(
        f"error: stopped by {number.name}; step {step} is saved"
    )
    assert [path.name for path in out.iterdir() if path.is_dir()] == [f"checkpoint-{step}"]

    train = trimtab.train if ranks == 1 else lambda settings: workers.train(settings, ranks)
    job["max_steps"] = step + 3
    whole = train(job | {"output_dir": tmp_path / "whole"})
    train(job | {"resume_from_checkpoint": True})
    assert weights_of(out) == weights_of(whole)
    assert history(out) == history(whole)


def test_an_error_in_a_logger_saves_and_leaves_the_evaluation_for_later(
    trimtab, job, tmp_path, monkeypatch
):
    whole = trimtab.train(job, output_dir=tmp_path / "whole")

    def failing(_bar, report, _seconds):
        if report.step == 8:
            raise RuntimeError("the logger broke")

    with monkeypatch.context() as patched:
        patched.setattr(RunProgress, "log", failing)
        trimtab.refuses("train", job, "the logger broke", "step 8 is saved", status=1)
    assert [line["step"] for line in metrics(job["output_dir"], "eval_loss")] == [0, 4]
    out = trimtab.train(job, resume_from_checkpoint=True)
    assert weights_of(out) == weights_of(whole)
    assert history(out) == history(whole)


@pytest.mark.parametrize("resumed", [False, True])
def test_the_best_checkpoint_is_spared_and_ends_the_run(trimtab, job, rows, tmp_path, resumed):
    """The rows are random, so the loss on other rows falls at first and then rises."""
    job |= {"dataset_name": write_rows(tmp_path / "few.jsonl", rows[5:17]), "learning_rate": 2e-3}
    job |= {
        "eval_steps": 1,
        "save_total_limit": 2,
        "load_best_model_at_end": True,
        "lr_scheduler_type": "constant_with_warmup",
    }
    if resumed:
        trimtab.train(job, max_steps=12)
    out = trimtab.train(job, resume_from_checkpoint=resumed)
    # Twice more, elsewhere: the best stays behind in the first folder.
    moved = job | {"output_dir": tmp_path / "elsewhere"}
    trimtab.train(moved, resume_from_checkpoint=out / "checkpoint-16", max_steps=17)
    assert weights_of(
        trimtab.train(moved, resume_from_checkpoint=True, max_steps=18)
    ) == weights_of(out)
    loss, step = min((line["eval_loss"], line["step"]) for line in metrics(out, "eval_loss")[1:])
    assert step < 10
    assert {path.name for path in out.glob("checkpoint-*")} == {
        f"checkpoint-{step}",
        "checkpoint-16",
    }
    assert reference.mean_loss(load(out), rows[:5]) == pytest.approx(loss, rel=1e-6)
    shutil.rmtree(out / f"checkpoint-{step}")
    trimtab.refuses("train", job | {"resume_from_checkpoint": True}, "the best, is gone")


@pytest.mark.parametrize(
    "difference", ["weights", "config", "rows", "seed", "lora_r", "targets", "method", "steps"]
)
def test_another_job_is_refused_with_the_difference(trimtab, job, rows, tmp_path, difference):
    model = shutil.copytree(job["model_name_or_path"], tmp_path / "moved")
    job |= {"use_peft": True, "max_steps": 5}
    out = trimtab.train(job)
    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    if difference == "weights":
        tensors = load_file(model / "model.safetensors")
        tensors["model.layers.1.mlp.up_proj.weight"] += torch.tensor(1e-3)
        save_file(tensors, model / "model.safetensors")
    if difference == "config":
        edit_json(model / "config.json", rms_norm_eps=0.5)
    changes, words = {
        "weights": ({}, "the checksum of model.layers.1.mlp.up_proj.weight is"),
        "config": ({}, "config.json's rms_norm_eps is 0.5, but"),
        "rows": (
            {"dataset_name": write_rows(tmp_path / "less.jsonl", rows[1:])},
            'the train data is "39 rows',
        ),
        "seed": ({"seed": 1}, "seed is 1, but"),
        "lora_r": ({"lora_r": 4}, "LoRA's r is 4, but"),
        "targets": ({"lora_target_modules": "q_proj"}, "self_attn.v_proj is adapted"),
        "method": ({"use_peft": False}, "use_peft is false, but"),
        "steps": ({"max_steps": 3}, "is of step 5, but this run ends at 3"),
    }[difference]
    trimtab.refuses(
        "train",
        job | changes | {"model_name_or_path": model, "resume_from_checkpoint": True},
        words,
    )
    assert {path: path.read_bytes() for path in out.rglob("*.*")} == before


def test_true_without_a_checkpoint_starts_but_replaces_no_model(trimtab, job):
    job |= {
        "resume_from_checkpoint": True,
        "save_strategy": "no",
        "save_steps": None,
        "max_steps": 1,
    }
    assert "starts from step 1" in trimtab.ok("train", **job).err
    trimtab.refuses("train", job, "holds another run or model")


def test_the_base_models_folder_is_never_the_output(trimtab, job, tmp_path):
    base = shutil.copytree(job["model_name_or_path"], tmp_path / "base")
    out = trimtab.train(job, use_peft=True, max_steps=5)
    shutil.copytree(out / "checkpoint-5", base / "checkpoint-5")
    job |= {"model_name_or_path": base, "output_dir": base, "resume_from_checkpoint": True}
    trimtab.refuses("train", job | {"use_peft": True}, "the one to train")


def test_a_run_saves_after_its_source_is_gone(trimtab, job, tmp_path, monkeypatch):
    base = shutil.copytree(job["model_name_or_path"], tmp_path / "base")
    monkeypatch.setattr(RunProgress, "log", lambda *_: shutil.rmtree(base, ignore_errors=True))
    out = trimtab.train(job, model_name_or_path=base, max_steps=2)
    assert read_json(out / "tokenizer.json") == read_json(
        job["model_name_or_path"] / "tokenizer.json"
    )


def test_a_folder_that_another_run_is_writing_to(trimtab, job):
    with claimed(trimtab.train(job, max_steps=5)):
        trimtab.refuses("train", job | {"resume_from_checkpoint": True}, "another run is writing")
