"""Jobs on a real Ray cluster, which a network namespace keeps to this machine."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from hosts import EXAMPLES, LONG, VANISHING, check_same_as_undisturbed, two_hosts
from processes import wait_until
from support import check_promise, flags, read_json
from trimtab.launch.ray import driver as ray_driver
from trimtab.launch.ray.job import Job
from trimtab.settings.config import SFTConfig

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed"),
]

TWO_NODES = """
import signal
from ray.cluster_utils import Cluster

node = {"num_cpus": 1, "object_store_memory": 100 * 2**20}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
cluster.add_node(**node)
print(cluster.address, flush=True)
signal.pause()
"""


@pytest.fixture(scope="module")
def hosts():
    with two_hosts() as made:
        yield made


@pytest.fixture(scope="module")
def cluster(hosts):
    assert hosts.run(0, ["ray", "get-auth-token", "--generate"]).returncode == 0
    head = hosts.start(0, [sys.executable, "-c", TWO_NODES], stderr=None)
    hosts.environment["RAY_ADDRESS"] = address = head.stdout.readline().strip()
    assert address.startswith("127.0.0.1:")
    return hosts


def ranks_on(cluster):
    found = []
    for pid in cluster.processes(0):
        with contextlib.suppress(psutil.Error):
            if psutil.Process(pid).cmdline()[2:5] == ["-m", "trimtab", "train"]:
                found.append(psutil.Process(pid))
    return found


def error_of(result, status):
    assert result.returncode == status, result.stderr
    (message,) = [line for line in result.stderr.splitlines() if not line.startswith("note: ")]
    return message


def test_a_worker_is_killed_midway(cluster, job):
    out = job["output_dir"].with_name("a run #1 %41")
    job |= LONG | {"nnodes": 2, "output_dir": out}
    driver = cluster.start(0, [sys.executable, EXAMPLES / "ray" / "program.py", *flags(job)])
    wait_until(lambda: (out / "checkpoint-20").exists() or driver.poll() is not None)
    assert driver.poll() is None, driver.communicate()[1]
    worker = ranks_on(cluster)[0].parent()
    assert worker.cmdline()[0].startswith("ray::RayTrainWorker")
    worker.kill()
    printed, errors = driver.communicate(timeout=180)
    assert driver.returncode == 0, errors

    assert errors.count("; starting again") == 1
    assert f"Resumed from {out}/checkpoint-" in printed
    assert "Ray heard {'step': " in printed + errors
    assert f"Ray's last checkpoint is {out}/checkpoint-120, of step 120" in printed
    check_same_as_undisturbed(job)
    assert len(list(out.rglob("state-*"))) == 2 * 2, "the shards are nowhere copied"
    measured, planned = (read_json(out / name)["ranks"] for name in ("memory.json", "plan.json"))
    for rank in (0, 1):
        check_promise(measured[rank]["measured_bytes"], planned[rank])


@pytest.mark.slow
def test_a_lost_rank_is_retried_but_bad_input_is_not(cluster, job, tmp_path):
    job |= {"dataset_name": tmp_path / "absent.jsonl", "output_dir": tmp_path / "new" / "out"}
    driver = cluster.start(0, ["trimtab", "ray", *flags(job)])
    wait_until(lambda: ranks_on(cluster))
    os.kill(ranks_on(cluster)[0].pid, signal.SIGKILL)
    errors = driver.communicate(timeout=180)[1].splitlines()
    assert driver.returncode == 2, errors
    (retry,) = [line for line in errors if "starting again" in line]
    assert retry.startswith("note: rank 0 was ended by signal 9")
    (message,) = [line for line in errors if not line.startswith("note: ")]
    assert message.startswith("error: ")
    assert "absent.jsonl" in message
    assert not (tmp_path / "new").exists()


def test_a_cluster_that_is_too_small(cluster, job):
    result = cluster.run(0, ["trimtab", "ray", *flags(job | {"nnodes": 3, "ddp_timeout": 1})])
    assert "Ray did not provide 3 nodes with 1 free CPUs each within 1 s" in error_of(result, 1)
    assert not job["output_dir"].exists()


def test_an_unreachable_head(hosts, job):
    job |= {"address": f"{VANISHING}:6379", "ddp_timeout": 1}
    message = error_of(hosts.run(1, ["trimtab", "ray", *flags(job)]), 1)
    assert f"did not reach Ray's head at {VANISHING}:6379 within 1 s (no answer)" in message


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"max_failures": -2}, "max_failures is -2: expected a whole number"),
        ({"cpus_per_rank": 0}, "cpus_per_rank is 0"),
        ({"address": "ray://head:10001"}, "give --address the head's HOST:PORT"),
        ({"sead": 1}, "--sead is not a setting"),
    ],
)
def test_refused_before_ray_is_asked(trimtab, job, changes, words):
    trimtab.refuses("ray", job | changes, words)


def test_another_runs_folder_is_refused_before_ray_is_asked(trimtab, job):
    (job["output_dir"] / "checkpoint-5").mkdir(parents=True)
    trimtab.refuses("ray", job, "holds another run")


@pytest.fixture
def batch_script(tmp_path):
    """Runs it among programs that only write down how they were called."""
    record = 'echo "${0##*/} $RAY_USAGE_STATS_ENABLED $RAY_USAGE_STATS_REPORT_URL $*" >>~/calls'
    bodies = {"scontrol": "echo node1", "getent": "echo 10.0.0.1", "ray": record, "trimtab": record}
    bodies["srun"] = 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"'
    for name, body in bodies.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run(*words, **variables):
        variables |= {"HOME": str(tmp_path), "PATH": f"{tmp_path}:{os.defpath}"}
        variables |= {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "node1"}
        command = ["bash", EXAMPLES / "ray" / "train.sbatch", *words]
        return subprocess.run(command, env=variables, capture_output=True, text=True, check=False)

    return run


def test_the_batch_script_leaves_ray_no_one_to_call(batch_script, tmp_path, monkeypatch):
    import requests
    from ray._common.usage import usage_lib

    assert batch_script(SLURM_GPUS_ON_NODE="4").returncode == 0
    calls = (tmp_path / "calls").read_text().splitlines()
    (head,) = [call.split() for call in calls if " --head " in call]
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", head[1])
    monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", head[2])
    assert not usage_lib.usage_stats_enabled()
    with pytest.raises(requests.exceptions.MissingSchema):
        requests.Request("POST", usage_lib._usage_stats_report_url()).prepare()
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: "was asked")
    config = usage_lib.get_cluster_config_to_report(str(tmp_path / "ray_bootstrap_config.yaml"))
    assert config.cloud_provider == "local"


def test_the_batch_script_takes_gpus_unless_told_otherwise(batch_script, tmp_path):
    refused = batch_script()
    assert (refused.returncode, "the job has no GPUs" in refused.stderr) == (2, True)
    assert not (tmp_path / "calls").exists()
    assert batch_script(SLURM_GPUS_ON_NODE="4").returncode == 0
    assert batch_script("--device", "cpu").returncode == 0
    calls = (tmp_path / "calls").read_text()
    assert "--num-gpus=4" in calls
    assert "true --device cuda\n" in calls
    assert "true --device cuda --device cpu\n" in calls  # the later flag wins


def test_gpus_that_join_after_the_head_are_used(monkeypatch):
    joined = []
    monkeypatch.setattr(
        ray_driver.cluster, "even_share", lambda *_: joined.append("a node with GPUs")
    )
    monkeypatch.setattr(ray_driver.cluster, "has_gpus", lambda: bool(joined))
    assert ray_driver._on_gpus(SFTConfig(nnodes=2), waits=True)


def test_a_named_checkpoint_holds_until_the_job_has_got_past_it(tmp_path):
    def takes_newest(names_checkpoint, attempt, has_loaded):
        job = Job((), Path(), tmp_path, names_checkpoint, 1, 1, 1, 0)
        return "--resume_from_checkpoint=true" in job.command(attempt, has_loaded)

    assert not takes_newest(False, 1, False)
    assert takes_newest(False, 2, False)
    assert not takes_newest(True, 2, True)
    (tmp_path / "checkpoint-7").mkdir()
    assert not takes_newest(True, 2, False)
    assert takes_newest(True, 2, True)
