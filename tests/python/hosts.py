"""Two hosts made of network namespaces, joined by a cable and with no route to anywhere else."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from processes import start_training, wait_until
from support import column, weights_of

NAMES = ("node1", "node2")
ADDRESSES = ("10.77.0.1", "10.77.0.2")
VANISHING = "10.77.0.9"  # packets for it go down the cable, and no one takes them
EXAMPLES = Path(__file__).parents[2] / "examples"

# Long enough to be disturbed midway.
LONG = {"max_steps": 120, "save_steps": 20, "save_total_limit": 2, "zero_stage": 3}
LONG |= {"per_device_train_batch_size": 2, "logging_steps": 10}
_undisturbed = {}


def check_same_as_undisturbed(settings):
    """Holds a finished run of LONG against that of two ranks on one node."""
    out = settings["output_dir"]
    if not _undisturbed:
        folder = out.with_name("undisturbed")
        alone = {"output_dir": folder, "nnodes": 1, "nproc_per_node": 2}
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OMP_NUM_THREADS", "1")
            process = start_training(settings | alone)
        errors = process.communicate(timeout=120)[1]
        assert process.returncode == 0, errors
        _undisturbed.update(weights=weights_of(folder), losses=column(folder, "loss"))
    assert column(out, "loss") == _undisturbed["losses"]
    assert weights_of(out) == _undisturbed["weights"]


def require(*programs):
    for program in programs:
        if shutil.which(program) is None:
            pytest.skip(f"{program} is not installed")


def _ip(words):
    return subprocess.run(["ip", *words.split()], check=True, capture_output=True, text=True).stdout


class Hosts:
    """As Debian sets it up, a host's own name resolves to 127.0.1.1 there."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="hosts"))  # short, for the names of sockets
        self.spaces = []
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "OMP_NUM_THREADS": "1",
            "HOME": str(self.folder),
            "RAY_TMPDIR": str(self.folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "none",  # or a head reports that they are off
            # Loopback only, or Ray finds its address by asking for a route to a public name server.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        for name in ("GLOO_SOCKET_IFNAME", "RAY_ADDRESS", "MASTER_ADDR", "MASTER_PORT"):
            self.environment.pop(name, None)
        # A head that finds no cluster config asks the clouds' metadata services where it runs.
        (self.folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")

    def create(self):
        for name in NAMES:
            _ip(f"netns add {self.folder.name}-{name}")
            self.spaces.append(f"{self.folder.name}-{name}")
        first, second = self.spaces
        _ip(f"-n {first} link add cable type veth peer name cable netns {second}")
        (self.folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        for space, name, address in zip(self.spaces, NAMES, ADDRESSES, strict=True):
            _ip(f"-n {space} address add {address}/24 dev cable")
            _ip(f"-n {space} link set lo up")
            _ip(f"-n {space} link set cable up")
            _ip(f"-n {space} neighbour add {VANISHING} lladdr 02:00:00:00:00:09 dev cable")
            known = dict(zip(NAMES, ADDRESSES, strict=True))
            known |= {"localhost": "127.0.0.1", name: "127.0.1.1"}
            (self.folder / name).write_text("".join(f"{ip} {it}\n" for it, ip in known.items()))

    def start(self, host, command, variables=None, mounts=None, **options):
        """`mounts` gives this command its own view: a path, and what it sees there."""
        name = NAMES[host]
        view = {"/etc/hosts": self.folder / name, "/etc/resolv.conf": self.folder / "resolv.conf"}
        steps = [["hostname", name]]
        steps += [
            ["mount", "--bind", str(own), str(at)] for at, own in (view | (mounts or {})).items()
        ]
        script = " && ".join([*map(shlex.join, steps), 'exec "$@"'])
        enter = ["nsenter", f"--net=/run/netns/{self.spaces[host]}", "unshare", "--mount", "--uts"]
        return subprocess.Popen(
            [*enter, "sh", "-c", script, "sh", *map(str, command)],
            env=self.environment | {key: str(value) for key, value in (variables or {}).items()},
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": self.folder} | options,
        )

    def run(self, host, command, **options):
        process = self.start(host, command, **options)
        out, err = process.communicate(timeout=180)
        return subprocess.CompletedProcess(command, process.returncode, out, err)

    def serve(self, host, command, log):
        with (self.folder / log).open("w") as file:
            return self.start(host, command, stdout=file, stderr=file)

    def processes(self, host):
        return [int(pid) for pid in _ip(f"netns pids {self.spaces[host]}").split()]

    def _kill_all(self):
        found = [pid for host in range(len(self.spaces)) for pid in self.processes(host)]
        for pid in found:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return not found

    def remove(self):
        wait_until(self._kill_all)
        for space in self.spaces:
            _ip(f"netns delete {space}")
        shutil.rmtree(self.folder)


@contextlib.contextmanager
def two_hosts():
    if os.geteuid() != 0:
        pytest.skip("only root can make network namespaces")
    require("ip", "nsenter", "unshare", "hostname", "mount")
    hosts = Hosts()
    try:
        try:
            hosts.create()
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.strip()}")
        if (trial := hosts.run(0, ["true"])).returncode:
            pytest.skip(f"mount namespaces cannot be made here: {trial.stderr.strip()}")
        yield hosts
    finally:
        hosts.remove()
