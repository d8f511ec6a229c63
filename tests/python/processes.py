"""Ranks as real processes, started the way that a launcher does."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from support import flags

PIPES = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}


def train_command(settings):
    return [sys.executable, "-m", "trimtab", "train", *flags(settings)]


def start_training(settings):
    """In a process group of its own, so that a signal can reach all its ranks."""
    return subprocess.Popen(train_command(settings), text=True, start_new_session=True, **PIPES)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_ranks(commands, local=None, ranks=None, **options):
    """A process for each command. They are told that they are on nodes of `local` ranks."""
    ranks = ranks or len(commands)
    local = local or ranks
    common = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": local, "GLOO_SOCKET_IFNAME": "lo"}
    common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    processes = []
    for rank, command in enumerate(commands):
        seat = common | {"RANK": rank, "LOCAL_RANK": rank % local}
        environment = os.environ | {name: str(value) for name, value in seat.items()}
        processes.append(subprocess.Popen(command, env=environment, text=True, **options))
    return processes


def wait_until(condition, seconds=120, pause=0.05):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


class Workers:
    """Trains jobs on ranks that stay alive between them."""

    def __init__(self):
        self._teams = {}

    def train(self, settings, ranks, local=None, native=False, order=""):
        key = (ranks, local)
        if key not in self._teams:
            self.close()
            command = [sys.executable, str(Path(__file__).with_name("rank_worker.py"))]
            self._teams[key] = start_ranks(
                [command] * ranks, local, stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        job = json.dumps({"flags": flags(settings), "native": native, "order": str(order)})
        for process in self._teams[key]:
            print(job, file=process.stdin, flush=True)
        answers = [process.stdout.readline() for process in self._teams[key]]
        if answers != ["done\n"] * ranks:
            self.close()
        assert answers == ["done\n"] * ranks
        return Path(settings["output_dir"])

    def close(self):
        for process in (process for team in self._teams.values() for process in team):
            process.kill()
            process.communicate()
        self._teams.clear()
