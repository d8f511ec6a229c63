"""This process's place among those that torchrun, accelerate, deepspeed or srun started."""

import os
import re
from dataclasses import dataclass

from trimtab.errors import InputError
from trimtab.settings import slurm, values

MOST_RANKS = 2**16

_REQUIRED = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE")
_ADVICE = f"start with torchrun, accelerate or deepspeed, or unset {', '.join(_REQUIRED)}"


@dataclass(frozen=True)
class RankInfo:
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int


def launched() -> RankInfo | None:
    """None if no launcher started this process."""
    if task := srun_task():
        rank = task.node * task.local_tasks + task.local_task
        return RankInfo(rank, task.nodes * task.local_tasks, task.local_task, task.local_tasks)
    if not (present := _present()):
        return None
    if missing := [name for name in _REQUIRED if name not in present]:
        raise InputError(f"the environment sets {present[0]} but not {missing[0]}; {_ADVICE}")

    sizes = [name for name in _LOCAL_SIZES if os.environ.get(name)]
    found = {name: _count(name) for name in (*_REQUIRED, *sizes)}
    local_sizes = [found[name] for name in sizes or ["WORLD_SIZE"]]
    info = RankInfo(found["RANK"], found["WORLD_SIZE"], found["LOCAL_RANK"], local_sizes[0])
    shown = ", ".join(f"{name}={value}" for name, value in found.items())
    if (
        len(set(local_sizes)) > 1
        or info.rank >= info.ranks
        or not info.local_rank < info.local_ranks <= info.ranks
    ):
        raise InputError(f"the environment's {shown} contradict each other; {_ADVICE}")
    if info.ranks % info.local_ranks or info.rank % info.local_ranks != info.local_rank:
        raise InputError(
            f"the environment's {shown} do not describe nodes of equal size; start the same "
            "number of ranks on every node, numbered node by node, and set LOCAL_WORLD_SIZE to it"
        )
    return info


def srun_task() -> slurm.Task | None:
    """A launcher that srun started has the last word."""
    return None if _present() else slurm.task()


def meeting_address() -> tuple[str, int]:
    """Where rank 0, or its launcher, listens."""
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if task := srun_task():
        host = host or (slurm.first_node() if task.nodes > 1 else "127.0.0.1")
        port = port or str(slurm.port())
    if not (host and port):
        raise InputError(
            "the environment names several ranks, but not where they meet; set MASTER_ADDR and "
            "MASTER_PORT to the host of rank 0 and a free port there"
        )
    try:
        return host, values.integer(1, 65535)(port)
    except ValueError as error:
        raise InputError(f"the environment's MASTER_PORT is {port!r}: {error}") from None


def last_slurm_node() -> str | None:
    """Of the step that this process runs in, from a list such as `spare,rack[03-04]-gpu[1,3-8]`."""
    nodes = re.sub(r"\[(?:[\d,-]*[,-])?(\d+)\]", r"\1", os.environ.get("SLURM_STEP_NODELIST", ""))
    return nodes.rpartition(",")[2] or None


def _present() -> list[str]:
    # Scripts written for Transformers export LOCAL_RANK=-1 to say that there is no launcher.
    return [name for name in _REQUIRED if os.environ.get(name, "") not in ("", "-1")]


def _count(name: str) -> int:
    try:
        return values.integer(0 if name.endswith("RANK") else 1, MOST_RANKS)(os.environ[name])
    except ValueError as error:
        raise InputError(f"the environment's {name} is {os.environ[name]!r}: {error}") from None
