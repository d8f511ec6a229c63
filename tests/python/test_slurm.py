"""srun's variables, and jobs under a real Slurm."""

import importlib.util
import re

import pytest

from hosts import EXAMPLES, LONG, check_same_as_undisturbed, two_hosts
from processes import wait_until
from slurm_cluster import Slurm
from support import flags, read_json
from trimtab.errors import InputError
from trimtab.settings.launcher import RankInfo, launched, meeting_address

pytestmark = pytest.mark.long

SCRIPT = EXAMPLES / "slurm" / "train.sbatch"
STEP = {"JOB_ID": 12, "STEP_ID": 0, "STEP_NUM_TASKS": 6, "STEP_TASKS_PER_NODE": "2(x3)"}
STEP |= {"STEP_NODELIST": "n[1-3]", "NODEID": 1, "PROCID": 3, "LOCALID": 1, "GTIDS": "2,3"}


@pytest.fixture
def step(monkeypatch):
    def set_variables(**changes):
        for name, value in (STEP | changes).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return set_variables


@pytest.mark.parametrize("tasks", ["2(x3)", "2,2,2", "2(x2),2"])
def test_a_tasks_rank(step, tasks):
    step(STEP_TASKS_PER_NODE=tasks)
    assert launched() == RankInfo(3, 6, 1, 2)


@pytest.mark.parametrize(
    "changes",
    [{"STEP_ID": ""}, {"STEP_ID": 4294967290}, {"PTY_PORT": 4000}, {"STEP_NUM_TASKS": 1}],
    ids=["batch script", "salloc", "srun --pty", "one task"],
)
def test_what_is_no_rank_of_srun(step, changes):
    step(**changes)
    assert launched() is None


def test_torchrun_under_srun_has_the_last_word(step, monkeypatch):
    step(STEP_TASKS_PER_NODE="2,1")
    for name, value in {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4}.items():
        monkeypatch.setenv(name, str(value))
    assert launched() == RankInfo(5, 8, 1, 4)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("a,b,c", "a"),
        ("gpu[007-009]", "gpu007"),
        ("gpu[9,11-12],cpu1", "gpu9"),
        ("login.example,gpu[1,2]", "login.example"),
        ("rack[03-04]-gpu[1,3-8]", "rack03-gpu1"),
    ],
)
def test_the_first_node(step, nodes, first):
    step(STEP_NODELIST=nodes)
    assert meeting_address()[0] == first


def test_steps_and_jobs_get_ports_of_their_own_unless_one_is_given(step, monkeypatch):
    ports = set()
    for job in range(70_000_000, 70_000_020):
        for number in range(20):
            step(JOB_ID=job, STEP_ID=number)
            ports.add(meeting_address()[1])
    assert len(ports) == 400
    assert all(1024 < port < 29500 for port in ports)
    monkeypatch.setenv("MASTER_ADDR", "fast1")
    monkeypatch.setenv("MASTER_PORT", "1234")
    assert meeting_address() == ("fast1", 1234)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"STEP_TASKS_PER_NODE": "2(x2),1"}, "unequally .* --ntasks-per-node"),
        ({"PROCID": 4, "GTIDS": "1,4"}, "task 1,4 on node 1.* --distribution=block"),
        ({"NODEID": 0, "PROCID": 0, "LOCALID": 0, "GTIDS": "0,3"}, "--distribution=block"),
        ({"STEP_TASKS_PER_NODE": "2(x"}, "SLURM_STEP_TASKS_PER_NODE is '2"),
        ({"STEP_NODELIST": "n[1-"}, "SLURM_STEP_NODELIST is 'n"),
        ({"NODEID": ""}, "but not SLURM_NODEID"),
    ],
)
def test_a_step_that_is_refused(step, changes, words):
    step(**changes)
    with pytest.raises(InputError, match=words):
        meeting_address()


@pytest.fixture(scope="module")
def slurm():
    with two_hosts() as hosts:
        yield Slurm(hosts)


def test_the_batch_script_saves_at_the_warning_and_resumes(slurm, job, tmp_path):
    job |= LONG
    log = tmp_path / "log"
    place = ["--nodes=2", "--ntasks-per-node=1", "--gpus-per-node=0"]
    number = slurm.submit(log, *place, SCRIPT, *flags(job | {"device": "cpu"}))
    wait_until((job["output_dir"] / "metrics.jsonl").exists)
    slurm.ask("scancel", "--batch", "--signal=USR1", number)  # as before the time limit
    assert slurm.wait_for(number, "PENDING") == "PENDING", log.read_text()
    assert slurm.wait_for(number) == "COMPLETED", log.read_text()
    (saved,) = set(re.findall(r"stopped by SIGUSR1; step (\d+) is saved", log.read_text()))
    assert f"checkpoint-{saved}, after step {saved}" in log.read_text()
    check_same_as_undisturbed(job)


def test_the_batch_script_shows_each_rank_all_gpus_of_its_node(slurm, tmp_path):
    (tmp_path / "trimtab").write_text('#!/bin/sh\necho "sees $CUDA_VISIBLE_DEVICES"\n')
    (tmp_path / "trimtab").chmod(0o755)
    path = f"--export=ALL,PATH={tmp_path}:{slurm.hosts.environment['PATH']}"
    log = tmp_path / "log"
    number = slurm.submit(log, "--nodes=2", "--ntasks-per-node=2", path, SCRIPT)
    assert slurm.wait_for(number) == "COMPLETED", log.read_text()
    assert log.read_text().splitlines() == ["sees 0,1,2,3,4,5,6,7"] * 4

    bound = ["srun", "--nodes=1", "--ntasks=2", "--gpus-per-task=1"]  # which the script avoids
    assert sorted(slurm.ask(*bound, tmp_path / "trimtab").splitlines()) == ["sees 0", "sees 1"]


def test_a_task_on_each_node_starts_that_nodes_ranks(slurm, job):
    job |= {"nproc_per_node": 2, "attn_implementation": "sdpa"}
    result = slurm.run("srun", "--nodes=2", "trimtab", "train", *flags(job))
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Saved the") == result.stderr.count("attn_implementation") == 1
    settings = read_json(job["output_dir"] / "plan.json")["settings"]
    assert (settings["nnodes"], settings["nproc_per_node"]) == (2, 2)


def test_a_batch_script_itself_is_no_rank(slurm, job, tmp_path):
    script = tmp_path / "script"
    script.write_text('#!/bin/sh\ntrimtab train "$@"\n')
    number = slurm.submit(tmp_path / "log", "--ntasks=4", script, *flags(job))
    assert slurm.wait_for(number) == "COMPLETED", (tmp_path / "log").read_text()
    assert len(read_json(job["output_dir"] / "plan.json")["ranks"]) == 1


@pytest.mark.parametrize(
    ("placement", "words"),
    [(["--ntasks=3"], "unequally"), (["--ntasks=4", "--distribution=cyclic"], "node by node")],
)
def test_each_node_refuses_a_placement_once(slurm, job, placement, words):
    result = slurm.run("srun", "--nodes=2", *placement, "trimtab", "train", *flags(job))
    assert result.returncode == 2
    errors = [line for line in result.stderr.splitlines() if not line.startswith("srun: ")]
    assert [words in line for line in errors] == [True, True]


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")
@pytest.mark.slow
def test_the_batch_script_that_starts_ray(slurm, job, tmp_path):
    log = tmp_path / "log"
    script = EXAMPLES / "ray" / "train.sbatch"
    job |= {"max_steps": 10**6, "nproc_per_node": 2, "device": "cpu"}
    number = slurm.submit(log, "--nodes=1", "--cpus-per-task=2", script, *flags(job))
    wait_until(lambda: log.exists() and re.search("^(step|error)", log.read_text(), re.M), 180)
    slurm.ask("scancel", "--batch", "--signal=USR1", number)
    state = slurm.wait_for(number, "PENDING")
    slurm.ask("scancel", number)
    assert state == "PENDING", log.read_text()
    (saved,) = re.findall(r"error: stopped by SIGUSR1; step (\d+) is saved", log.read_text())
    assert (job["output_dir"] / f"checkpoint-{saved}" / "state-00001-of-00002.safetensors").exists()
