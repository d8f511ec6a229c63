"""A Slurm of its own on the two hosts: its config, key, sockets and state lie in their folder."""

import os

from hosts import ADDRESSES, NAMES, require
from processes import wait_until

_CONFIG = """\
ClusterName=test
SlurmctldHost={names[0]}({addresses[0]})
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
KillWait=2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
SlurmdParameters=config_overrides
NodeName={names[0]} NodeAddr={addresses[0]} CPUs=2 Gres=gpu:8
NodeName={names[1]} NodeAddr={addresses[1]} CPUs=2 Gres=gpu:8
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, hosts):
        require("munged", "slurmctld", "slurmd", "srun", "sbatch", "scontrol", "scancel")
        self.hosts = hosts
        folder = hosts.folder
        config = folder / "slurm.conf"
        config.write_text(_CONFIG.format(folder=folder, names=NAMES, addresses=ADDRESSES))
        for index in range(8):  # Slurm hands out any device as it would a GPU
            (folder / f"gpu{index}").symlink_to(os.devnull)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7]\n")
        hosts.environment["SLURM_CONF"] = str(config)

        folder.chmod(0o755)  # munged wants its socket within everyone's reach
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        hosts.serve(0, ["munged", "-F", f"--socket={folder}/munge.socket", *files], "munged.out")
        wait_until((folder / "munge.socket").exists, 20)
        hosts.serve(0, ["slurmctld", "-D"], "slurmctld.out")
        for host, name in enumerate(NAMES):
            hosts.serve(host, ["slurmd", "-D", "-N", name], f"slurmd-{name}.out")
        wait_until(lambda: self.ask("sinfo", "-h", "-o", "%D %t") == "2 idle", 60)

    def run(self, *command):
        return self.hosts.run(0, command)

    def ask(self, *command):
        return self.run(*command).stdout.strip()

    def submit(self, log, *words):
        submitted = self.run("sbatch", "--parsable", f"--output={log}", *words)
        assert submitted.returncode == 0, submitted.stderr
        return submitted.stdout.strip()

    def state(self, job):
        return self.ask("squeue", "-h", "--states=all", "-j", job, "-o", "%T")

    def wait_for(self, job, *states):
        """Returns the first of these, or of the final ones, that the job is in."""
        found = []

        def reached():
            found[:] = [self.state(job)]
            return found[0] in (*states, "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

        wait_until(reached, 180, pause=0.5)
        return found[0]
