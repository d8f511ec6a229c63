"""The reference's log-probabilities: when they are computed, and where they are kept."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from preferences import check_same_run, labelled, load_scorer, pairs
from reference import make_adapter
from support import (
    column,
    make_model,
    metrics,
    read_json,
    train_within_plan,
    weights_of,
    write_rows,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

COMPUTING = "Computing the reference's log-probabilities of"


def references():
    return Path(os.environ["TRIMTAB_CACHE"], "reference")


@pytest.fixture
def job(job, tmp_path):
    shutil.rmtree(references(), ignore_errors=True)
    return job | {
        "objective": "dpo",
        "dataset_name": write_rows(tmp_path / "pairs.jsonl", pairs(40)),
        "eval_dataset_name": write_rows(tmp_path / "held.jsonl", pairs(5, 1)),
        "micro_batch_tokens": 300,
    }


def test_only_rows_that_are_used_and_not_cached_are_computed(trimtab, job, tmp_path):
    def said(name, **changes):
        return trimtab.ok("train", **job | changes | {"output_dir": tmp_path / name}).out

    assert f"{COMPUTING} 17 rows" in said("first")
    assert COMPUTING not in said("again")
    assert weights_of(tmp_path / "again") == weights_of(tmp_path / "first")
    assert COMPUTING not in said("lora", use_peft=True, beta=0.5)
    assert f"{COMPUTING} 8 rows" in said("longer", max_steps=5)
    assert f"{COMPUTING} 17 rows" in said("other", model_name_or_path=tmp_path / "first")
    assert f"{COMPUTING} 17 rows" in said("narrow", bf16=True)
    for path in references().iterdir():
        path.write_bytes(b"\1" * path.stat().st_size)
    assert f"{COMPUTING} 17 rows" in said("damaged")
    assert weights_of(tmp_path / "damaged") == weights_of(tmp_path / "first")


@pytest.mark.parametrize("objective", ["dpo", "kto", "reward"])
def test_a_run_resumes_bit_for_bit_and_on_another_mesh(trimtab, workers, job, tmp_path, objective):
    job |= {"objective": objective, "max_steps": 6, "save_steps": 3, "logging_steps": 2}
    if objective == "kto":
        job["dataset_name"] = write_rows(tmp_path / "labelled.jsonl", labelled(40))
    whole = trimtab.train(job)
    shutil.rmtree(references(), ignore_errors=True)

    def stopped(name):
        shutil.copytree(whole, tmp_path / name)
        shutil.rmtree(tmp_path / name / "checkpoint-6")
        return job | {"output_dir": tmp_path / name, "resume_from_checkpoint": True}

    assert COMPUTING not in trimtab.ok("train", **stopped("same")).out
    assert weights_of(tmp_path / "same") == weights_of(whole)
    for ours, theirs in zip(metrics(tmp_path / "same"), metrics(whole), strict=True):
        assert ours | {"tokens_per_second": 0} == theirs | {"tokens_per_second": 0}
    spread = stopped("spread") | {"zero_stage": 3, "per_device_train_batch_size": 2}
    check_same_run(workers.train(spread, 2), whole)
    assert not references().exists()


def test_a_resumed_run_computes_what_it_lacks_from_the_starting_weights(trimtab, job, tmp_path):
    start = make_adapter(job["model_name_or_path"], tmp_path / "start")
    job |= {"adapter_name_or_path": start, "lr_scheduler_type": "constant", "eval_strategy": "no"}
    whole = trimtab.train(job, max_steps=5, output_dir=tmp_path / "whole")
    shutil.rmtree(references())
    out = trimtab.train(job)
    job |= {"max_steps": 5, "resume_from_checkpoint": True}
    trimtab.refuses("train", job | {"adapter_name_or_path": whole}, "lacks the reference of 8 rows")
    trimtab.refuses("train", job | {"ref_model_name_or_path": start}, "the reference's checksum")
    trimtab.refuses(
        "train", job | {"objective": "reward", "adapter_name_or_path": None}, "objective"
    )
    assert f"{COMPUTING} 8 rows" in trimtab.ok("train", **job).out
    assert weights_of(out) == weights_of(whole)


def test_a_result_names_its_reference_wherever_it_goes(trimtab, job, tmp_path):
    job |= {"beta": 0.4, "additional_special_tokens": [f"<new{i}>" for i in range(40)]}
    out = trimtab.train(job)
    trimtab.ok("export", out / "checkpoint-3", output_dir=tmp_path / "copy")
    assert not list((tmp_path / "copy").glob("reference*"))
    shutil.rmtree(references())
    rows = {"model_name_or_path": tmp_path / "copy", "dataset_name": job["eval_dataset_name"]}
    assert trimtab.loss(**rows) == pytest.approx(column(out, "eval_loss")[-1], rel=1e-5)
    (tmp_path / "copy" / "trimtab.json").unlink()
    trimtab.refuses("eval", rows | {"objective": "dpo"}, "ref_model_name_or_path")
    trimtab.ok("report", out)
    assert "pairs whose chosen answer is ahead" in (out / "report.html").read_text()


def test_a_larger_reference_is_in_the_plan(trimtab, job, tmp_path):
    make_model("qwen2", num_hidden_layers=40).save_pretrained(tmp_path / "large")
    make_model("qwen2", vocab_size=400).save_pretrained(tmp_path / "other")
    job |= {"use_peft": True}
    own, larger = (
        trimtab.plan(**job, ref_model_name_or_path=name)["node"]["host_bytes"]
        for name in (None, tmp_path / "large")
    )
    assert larger > own
    trimtab.refuses("train", job | {"ref_model_name_or_path": tmp_path / "other"}, "400 words")


def test_qlora_has_its_quantised_base_for_a_reference(trimtab, job, tmp_path):
    out = trimtab.train(job | {"use_peft": True, "load_in_4bit": True})
    assert column(out, "rewards/chosen")[0] == 0
    shutil.rmtree(references())
    loss = trimtab.loss(adapter_name_or_path=out)
    assert loss == pytest.approx(column(out, "eval_loss")[-1], rel=1e-5)


def test_a_reward_adapter_scores_in_peft_and_merged(trimtab, job, tmp_path):
    base = job["model_name_or_path"]
    out = trimtab.train(job | {"objective": "reward", "use_peft": True})
    assert read_json(out / "adapter_config.json")["task_type"] == "SEQ_CLS"
    trimtab.ok("export", out, "--merge", output_dir=tmp_path / "merged")
    held = {"objective": "reward", "dataset_name": job["eval_dataset_name"]}
    rows = trimtab.rows(model_name_or_path=base, **held)
    for model in (load_scorer(base, out), load_scorer(tmp_path / "merged")):
        chosen, rejected = (
            torch.cat([model.eval()(torch.tensor([row[k]["input_ids"]])).logits for row in rows])
            for k in ("chosen", "rejected")
        )
        margin = (chosen - rejected).mean().item()
        assert column(out, "eval_margin")[-1] == pytest.approx(margin, abs=1e-5)
    sft = job | {"objective": "sft", "model_name_or_path": tmp_path / "merged"}
    trimtab.refuses("train", sft | {"output_dir": tmp_path / "no"}, "is a reward model")


@pytest.mark.parametrize("objective", ["dpo", "reward"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_follow_fp32(trimtab, job, tmp_path, objective, precision):
    job |= {"objective": objective, "learning_rate": 1e-4, "max_steps": 8}
    wide = trimtab.train(job)
    narrow = trimtab.train(job | {precision: True}, output_dir=tmp_path / "narrow")
    assert column(narrow, "loss")[0] == pytest.approx(column(wide, "loss")[0], rel=0.02)
    step = next(line for line in metrics(narrow) if line["grad_norm"])["step"]
    if step > 1:  # fp16 has lowered its scale, so the same rows meet the starting weights
        wide = trimtab.train(job | {"learning_rate": 0}, output_dir=tmp_path / "still")
    norms = (column(out, "grad_norm")[step - 1] for out in (narrow, wide))
    assert next(norms) == pytest.approx(next(norms), rel=0.05)


@pytest.mark.long
def test_no_order_of_a_gpus_streams_changes_a_bit(workers, job, tmp_path):
    job |= {"zero_stage": 3, "offload_param": "cpu", "activation_offloading": True}
    expected = workers.train(job | {"poison_buffers": True}, 2)
    for order in range(2):
        out = workers.train(job | {"output_dir": tmp_path / str(order)}, 2, order=order)
        assert weights_of(out) == weights_of(expected)


@pytest.mark.long
@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_dpo_peaks_as_sft_does(tmp_path, lora):
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 6}
    make_model("qwen2", vocab_size=20000, **sizes).save_pretrained(tmp_path / "model")
    job = {"model_name_or_path": tmp_path / "model", "use_peft": lora, "max_steps": 1}
    job |= {"micro_batch_tokens": 1024, "gradient_checkpointing": False, "save_strategy": "no"}
    ids = list(range(3, 345))
    rows = {
        "sft": {"input_ids": (ids * 3)[:1024]},
        "dpo": {"prompt_ids": ids[1:], "chosen_ids": ids[1:], "rejected_ids": ids[:-1]},
    }
    (sft, sft_plan), (dpo, dpo_plan) = (
        train_within_plan(
            job
            | {"objective": name, "output_dir": tmp_path / name}
            | {"dataset_name": write_rows(tmp_path / f"{name}.jsonl", [row])}
        )
        for name, row in rows.items()
    )
    assert dpo <= 1.1 * sft
    assert dpo_plan <= 1.1 * sft_plan
