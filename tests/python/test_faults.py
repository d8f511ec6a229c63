"""One rank's trouble ends all of them, with one message and nothing left behind."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from processes import PIPES, start_ranks, start_training, train_command, wait_until
from support import write_rows

pytestmark = pytest.mark.long


def errors_of(processes, status):
    """All end within a minute; returns what they wrote to standard error, but for notices."""
    try:
        wait_until(lambda: all(process.poll() is not None for process in processes), 60)
    finally:
        for process in processes:
            process.kill()
    lines = [line for process in processes for line in process.communicate()[1].splitlines()]
    assert [process.returncode for process in processes] == [status] * len(processes), lines
    return [line for line in lines if not line.startswith("note: ")]


@pytest.fixture
def endless(job, tmp_path):
    """It has arenas in shared memory and on disk."""
    (tmp_path / "disk").mkdir()
    job |= {"max_steps": 10**6, "zero_stage": 2, "save_strategy": "no", "offload_param": "cpu"}
    return job | {"offload_optimizer": "nvme", "nvme_path": tmp_path / "disk"}


def wait_for_steps(settings):
    log = settings["output_dir"] / "metrics.jsonl"
    wait_until(lambda: log.exists() and log.stat().st_size > 0)


def holders(text):
    """The processes that have a file open whose path has `text` in it."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if any(text in str(link.readlink()) for link in (process / "fd").iterdir()):
                found.add(int(process.name))
        except OSError:
            pass
    return found


@pytest.mark.parametrize(
    ("victim", "how", "words"),
    [
        (2, signal.SIGKILL, "error: rank 2 stopped without a message"),
        (0, signal.SIGKILL, "error: lost contact with rank 0"),
        pytest.param(
            1, signal.SIGSTOP, "error: rank 1 stopped without a message", marks=pytest.mark.slow
        ),
    ],
    ids=["killed", "rank 0 killed", "frozen"],
)
def test_a_rank_dies_with_no_launcher_to_notice(endless, victim, how, words):
    ranks = start_ranks([train_command(endless)] * 3, **PIPES)
    dying = ranks.pop(victim)
    try:
        wait_for_steps(endless)
        dying.send_signal(how)
        (message,) = errors_of(ranks, 1)
    finally:
        for process in (dying, *ranks):
            process.kill()
        dying.communicate()
    assert message.startswith(words)


@pytest.mark.parametrize("victim", ["a rank", "the parent"])
def test_nothing_outlives_a_kill(endless, victim):
    disk = str(endless["nvme_path"])
    shared_memory = set(Path("/dev/shm").iterdir())
    parent = start_training(endless | {"nproc_per_node": 2})
    try:
        wait_for_steps(endless)
        ranks = holders(disk)
        assert len(ranks) == 2
        assert ranks <= holders("memfd:trimtab")
        if victim == "a rank":
            os.kill(max(ranks), signal.SIGKILL)
            (message,) = errors_of([parent], 1)
            assert "was ended by signal 9" in message
        wait_until(lambda: parent.kill() or not holders(disk), 60)
    finally:
        parent.kill()
    assert not ranks & holders("memfd:trimtab")
    assert not list(endless["nvme_path"].iterdir())
    assert set(Path("/dev/shm").iterdir()) <= shared_memory


@pytest.mark.parametrize("difference", ["setting", "data", "weights", "bad file", "bad flag"])
def test_ranks_that_were_started_differently(job, rows, tmp_path, difference):
    model = shutil.copytree(job["model_name_or_path"], tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"] *= 2
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    changes, words = {
        "setting": ({"seed": 7}, "error: the ranks differ: seed is 42 on rank 0, but 7 on rank 1"),
        "data": (
            {"dataset_name": write_rows(tmp_path / "other.jsonl", rows[::-1])},
            "error: the ranks differ: the train data",
        ),
        "weights": (
            {"model_name_or_path": model},
            "error: the ranks differ: the checksum of model.embed_tokens",
        ),
        "bad file": ({"dataset_name": tmp_path / "absent.jsonl"}, "error: rank 1: "),
        "bad flag": ({"sead": 7}, "error: rank 1: --sead is not a setting"),
    }[difference]
    (message,) = errors_of(
        start_ranks([train_command(job), train_command(job | changes)], **PIPES), 2
    )
    assert message.startswith(words)
    assert not job["output_dir"].exists()


def test_a_late_rank_hears_of_rank_0s_bad_flag(job):
    late = ["sh", "-c", 'sleep 6; exec "$@"', "sh", *train_command(job)]
    (message,) = errors_of(start_ranks([train_command(job | {"sead": 7}), late], **PIPES), 2)
    assert "--sead is not a setting" in message


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_second_ctrl_c_does_not_wait_for_a_long_step(job, tmp_path, ranks):
    """The step is one micro-batch on each rank, so the first Ctrl-C has to wait for it."""
    rows = write_rows(tmp_path / "long.jsonl", [{"input_ids": [5] * 50_000}] * ranks)
    job |= {"dataset_name": rows, "per_device_train_batch_size": 1, "nproc_per_node": ranks}
    job |= {"max_length": 50_000, "micro_batch_tokens": 50_000, "tensor_parallel_size": 1}
    parent = start_training(job)
    wait_until((job["output_dir"] / "metrics.jsonl").exists)
    for _ in range(2):
        time.sleep(1.5)
        os.killpg(parent.pid, signal.SIGINT)
    assert errors_of([parent], 1) == ["error: interrupted"]
    assert not list(job["output_dir"].iterdir())


def test_a_rank_that_never_starts_is_named(job):
    ranks = start_ranks([train_command(job | {"ddp_timeout": 8})], ranks=2, **PIPES)
    (message,) = errors_of(ranks, 1)
    assert "rank 1 did not start within 8 s" in message


def test_an_error_on_all_ranks_is_told_once(job):
    settings = job | {"nproc_per_node": 2, "zero_stage": 3, "device_memory": "100MiB"}
    message, *remedies = errors_of([start_training(settings)], 3)
    assert "more than the device_memory of 100.0 MiB" in message
    assert [line.split()[0] for line in remedies] == ["--device_memory"]


def test_offload_to_disk_needs_a_folder_with_room(trimtab, job, tmp_path, small_disk):
    job |= {"offload_param": "nvme", "nvme_path": tmp_path / "absent"}
    trimtab.refuses("train", job, "nvme_path", "create it")
    job["nvme_path"] = small_disk(8192)
    trimtab.refuses("train", job, "free space of nvme_path", status=3)
    assert not job["output_dir"].exists()
