"""What long rows take of memory, and how a step of minutes behaves."""

import os
import random
import signal
import subprocess

import pytest
from transformers import AutoConfig

from processes import train_command
from support import train_within_plan, write_rows

GIB = 2**30
HIDDEN = 64


def narrow(folder, layers=2, **changes):
    shape = {"hidden_size": HIDDEN, "intermediate_size": 256, "vocab_size": 1000, "head_dim": 16}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 1, "num_hidden_layers": layers}
    shape |= {"max_position_embeddings": 2**20, "sliding_window": None}
    AutoConfig.for_model("mistral", **shape | changes).save_pretrained(folder / "model")
    return {"model_name_or_path": folder / "model", "random_weights": True, "device": "cpu"}


def one_row(folder, tokens):
    ids = random.Random(0).choices(range(1000), k=tokens)
    rows = write_rows(folder / "rows.jsonl", [{"input_ids": ids}])
    job = {"dataset_name": rows, "max_length": tokens, "per_device_train_batch_size": 1}
    return job | {"output_dir": folder / "out", "max_steps": 1}


@pytest.mark.parametrize(("layers", "window", "vectors"), [(2, None, 6), (9, None, 6), (9, 512, 0)])
def test_growth_of_device_memory(trimtab, tmp_path, layers, window, vectors):
    job = narrow(tmp_path, layers, sliding_window=window)
    job |= {"micro_batch_tokens": 1024, "activation_offloading": True}
    short, long = (trimtab.plan(**job, max_length=n)["ranks"][0] for n in (8192, 65536))
    assert long["device_bytes"] - short["device_bytes"] <= vectors * 4 * HIDDEN * (65536 - 8192)


def test_the_program_does_not_grow_with_the_row(trimtab, tmp_path):
    job = narrow(tmp_path) | {"micro_batch_tokens": 64, "activation_offloading": True}
    short, long = (trimtab.ok("plan", "--program", **job, max_length=n).out for n in (256, 2**20))
    assert short.count("\n") == long.count("\n")


@pytest.mark.parametrize("samples", [None, 8])
def test_the_longest_row_fits_and_a_longer_does_not(trimtab, tmp_path, samples):
    job = narrow(tmp_path) | {"device": "cuda", "device_memory": "2GiB", "host_memory": "8GiB"}
    job |= {"eval_samples": samples, "test_size": samples}
    outcome = trimtab.ok("plan", "--longest", **job)
    length = trimtab.plan(**job, longest=True)["settings"]["max_length"]
    assert f"The largest max_length that fits is {length}\n" in outcome.out
    assert trimtab.plan(**job, max_length=length)["fits"]
    assert not trimtab.plan(**job, max_length=length + length // 100, must_fit=False)["fits"]


def test_the_longest_row_needs_a_budget(trimtab, tmp_path):
    job = narrow(tmp_path) | {"device": "cuda", "host_memory": "8GiB", "longest": True}
    trimtab.refuses("plan", job, "give --device_memory")


def test_a_row_beyond_the_trained_positions(trimtab, tmp_path):
    job = narrow(tmp_path, max_position_embeddings=1000)
    assert "positions" not in trimtab.ok("plan", **job, max_length=1000).err
    assert "trained on 1,000 positions" in trimtab.ok("plan", **job, max_length=1001).err


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "tokens", "device", "host"),
    [(1, 2**18, 22, 96), (1, 2**20, 78, 320), (8, 2**22, 78, 1500)],
)
def test_llama_at_its_true_size(trimtab, public_data, ranks, tokens, device, host):
    job = {"model_name_or_path": public_data / "models" / "Llama-3.1-8B", "device": "cuda"}
    job |= {"use_peft": True, "load_in_4bit": True} if ranks == 1 else {}
    job |= {"nproc_per_node": ranks, "max_length": tokens, "per_device_train_batch_size": 1}
    plan = trimtab.plan(**job, bf16=True, device_memory=f"{device}GiB", host_memory=f"{host}GiB")
    assert plan["ranks"][0]["device_bytes"] + plan["ranks"][0]["runtime_bytes"] <= device * GIB
    assert plan["node"]["host_bytes"] <= host * GIB


@pytest.mark.long
def test_65536_tokens_keep_the_promise(tmp_path):
    job = narrow(tmp_path, 4, hidden_size=256, sliding_window=256) | one_row(tmp_path, 65536)
    train_within_plan(job | {"micro_batch_tokens": 1024, "activation_offloading": True})


@pytest.mark.long
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_long_step_shows_progress_and_stops(tmp_path, ranks):
    """Its step would take hours."""
    job = narrow(tmp_path, 16) | one_row(tmp_path, 2**19) | {"micro_batch_tokens": 256}
    job |= {"nproc_per_node": ranks, "context_parallel_size": ranks}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"}  # for the bar
    with subprocess.Popen(train_command(job), env=environment, **pipes) as process:
        try:
            assert any("step 1: " in line for line in process.stdout)
            process.send_signal(signal.SIGTERM)
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 1
    assert "stopped by SIGTERM" in errors.splitlines()[-1]
