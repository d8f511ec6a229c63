"""Jobs on two hosts: finding each other, and the folders that they have to share."""

import contextlib
import shutil
import socket
import subprocess
import sys
import time

import pytest
import torch.distributed as dist

from hosts import ADDRESSES, LONG, VANISHING, check_same_as_undisturbed, require, two_hosts
from processes import PIPES, start_ranks, train_command
from support import flags
from test_faults import errors_of, wait_for_steps
from trimtab.launch import network
from trimtab.settings.launcher import last_slurm_node

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def hosts():
    with two_hosts() as made:
        yield made


def seat(rank, **changes):
    variables = {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1}
    return variables | {"MASTER_ADDR": "node1", "MASTER_PORT": 29400} | changes


def test_torchrun_on_hosts_whose_names_are_loopback_addresses(hosts, job):
    job |= LONG
    torchrun = ["torchrun", "--nnodes", 2, "--nproc_per_node", 1, "--master_addr", "node1"]
    nodes = [
        hosts.start(host, [*torchrun, "--node_rank", host, "-m", "trimtab", "train", *flags(job)])
        for host in (0, 1)
    ]
    for node in nodes:
        errors = node.communicate(timeout=120)[1]
        assert node.returncode == 0, errors
    check_same_as_undisturbed(job)
    assert not list(job["output_dir"].parent.rglob(".probe-*"))


@contextlib.contextmanager
def second_address(hosts):
    change = ["ip", "-n", hosts.spaces[0], "address", "{}", "10.78.0.1/24", "dev", "cable"]
    subprocess.run([word.format("add") for word in change], check=True)
    try:
        yield
    finally:
        subprocess.run([word.format("del") for word in change], check=True)


def listeners(hosts, job, places, **variables):
    """The addresses that the first host listens on, while ranks train on the hosts `places`."""
    job |= {"max_steps": 10**6, "save_strategy": "no"}
    local = places.count(0)
    ranks = [
        hosts.start(
            host,
            train_command(job),
            seat(rank, LOCAL_RANK=rank % local, LOCAL_WORLD_SIZE=local, **variables),
            stdout=subprocess.DEVNULL,
        )
        for rank, host in enumerate(places)
    ]
    try:
        wait_for_steps(job)
        lines = hosts.run(0, ["ss", "--listening", "--tcp", "--numeric", "--no-header"]).stdout
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    found = [line.split()[3].rpartition(":") for line in lines.splitlines()]
    store = [host for host, _, port in found if port == "29400"]
    return store, {host for host, _, port in found if port != "29400"}


@pytest.mark.parametrize(
    ("places", "address", "store", "gloo"),
    [
        ([0, 0], "127.0.0.1", "127.0.0.1", "127.0.0.1"),
        ([0, 0], ADDRESSES[0], ADDRESSES[0], "127.0.0.1"),
        ([0, 1], "node1", ADDRESSES[0], ADDRESSES[0]),
    ],
)
def test_ranks_listen_only_where_they_have_to(hosts, job, places, address, store, gloo):
    require("ss")
    assert listeners(hosts, job, places, MASTER_ADDR=address) == ([store], {gloo})


def test_a_first_node_with_two_addresses_and_a_name_that_tells_neither(hosts, job):
    with second_address(hosts):
        (message,) = errors_of([hosts.start(0, train_command(job), seat(0))], 2)
        assert message.endswith(f"reach it, one of {ADDRESSES[0]}, 10.78.0.1")
        under_slurm = (
            "from trimtab.launch.network import *; print(outward_address('node1', 'node2'))"
        )
        assert hosts.run(0, [sys.executable, "-c", under_slurm]).stdout == f"{ADDRESSES[0]}\n"


@pytest.mark.parametrize(
    ("nodes", "last"),
    [("a,b", "b"), ("gpu[007-019]", "gpu019"), ("a,rack[03-04]-gpu[1,3-8]", "rack04-gpu8")],
)
def test_the_node_that_slurms_first_one_faces(monkeypatch, nodes, last):
    monkeypatch.setenv("SLURM_STEP_NODELIST", nodes)
    assert last_slurm_node() == last


def test_an_address_that_is_not_rank_0s_own(hosts, job):
    rank = hosts.start(0, train_command(job), seat(0, MASTER_ADDR=VANISHING))
    (message,) = errors_of([rank], 1)
    assert message.endswith("set MASTER_ADDR to an address of that node's own")


def test_a_restart_that_the_nodes_count_differently(job, monkeypatch):
    """The store is the launcher's, and still holds the failure of the first start."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")

    def start(settings, counts):
        commands = [
            ["env", f"MASTER_PORT={store.port}", f"TORCHELASTIC_RESTART_COUNT={count}"]
            for count in counts
        ]
        return start_ranks([[*words, *train_command(settings)] for words in commands], 1, **PIPES)

    assert len(errors_of(start(job | {"sead": 1}, (0, 0)), 2)) == 2
    assert errors_of(start(job, (1, 0)), 0) == []
    assert (job["output_dir"] / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("address", "reason"), [(VANISHING, "no answer"), ("node7", "the name does not resolve")]
)
def test_an_unreachable_first_node(hosts, job, address, reason):
    started = time.monotonic()
    command = train_command(job | {"ddp_timeout": 2})
    (message,) = errors_of([hosts.start(1, command, seat(1, MASTER_ADDR=address))], 1)
    assert f"rank 1 did not reach rank 0 at {address}:29400 within 2 s ({reason})" in message
    assert time.monotonic() - started < 30


def test_a_host_that_accepts_and_says_nothing():
    with socket.create_server(("127.0.0.1", 0)) as mute, socket.socket() as client:

        def greet(_ip):
            client.connect(mute.getsockname())
            client.recv(1)

        with pytest.raises(TimeoutError, match="no answer"):
            network.reach(network.Address(*mute.getsockname()), 0.5, greet, print)


def test_an_interface_that_the_user_names_is_checked(hosts, job):
    ranks = [
        hosts.start(rank, train_command(job), seat(rank, GLOO_SOCKET_IFNAME=name))
        for rank, name in enumerate(["cable", "ib0"])
    ]
    (message,) = set(errors_of(ranks, 2))
    assert "GLOO_SOCKET_IFNAME is ib0, but node2 has the interfaces lo, " in message


def test_folders_that_the_other_node_has_of_its_own(hosts, trimtab, job, tmp_path):
    """The data is absent, so each is found before it is read. All three wait side by side."""
    shared, local = tmp_path / "shared", tmp_path / "local"
    trimtab.train(job, output_dir=shared / "old")
    trimtab.train(job, output_dir=local / "old", learning_rate=0.1)
    (shared / "empty").mkdir()
    shutil.copytree(local / "old", local / "empty")
    job |= {"dataset_name": tmp_path / "absent.jsonl"}
    checkpoint = shared / "old" / "checkpoint-3"
    unseen = "rank 1, on node2, does not see what rank 0 writes there"
    cases = {
        f"output_dir {shared}/empty: {unseen}": {"output_dir": shared / "empty"},
        f"output_dir {shared}/new/run: {unseen}": {"output_dir": shared / "new" / "run"},
        f"the checkpoint {checkpoint}: rank 1, on node2, sees other files there": {
            "resume_from_checkpoint": checkpoint
        },
    }
    before = set(tmp_path.rglob("*"))
    jobs = {
        words: [
            hosts.start(rank, train_command(job | changes), seat(rank, MASTER_PORT=port), view)
            for rank, view in enumerate([{}, {shared: local}])
        ]
        for port, (words, changes) in enumerate(cases.items(), 29410)
    }
    for words, ranks in jobs.items():
        first, second = errors_of(ranks, 2)
        assert first == second
        assert first.startswith(f"error: not all nodes share {words}; ")
    assert set(tmp_path.rglob("*")) == before
