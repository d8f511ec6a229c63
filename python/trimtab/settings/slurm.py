"""This process's place among the tasks that srun started."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from trimtab.errors import InputError

_STEP = "SLURM_STEP_ID"
_SPECIAL_STEPS = 0xFFFFFFF0  # from here on: the batch script, salloc's shell and the like
_PORTS = range(20000, 29000)  # below torchrun's, and those that Linux gives to clients


@dataclass(frozen=True)
class Task:
    node: int
    nodes: int
    local_task: int
    local_tasks: int


def task() -> Task | None:
    """None unless srun started this as one of several.

    A batch script has SLURM_PROCID and SLURM_NTASKS too, but no step. A shell from `srun --pty` has
    a step, but is the only task that runs what is typed.
    """
    if not os.environ.get(_STEP) or "SLURM_PTY_PORT" in os.environ:
        return None
    if _number(_STEP) >= _SPECIAL_STEPS or _number("SLURM_STEP_NUM_TASKS") == 1:
        return None
    nodes, local_tasks = _placement()
    found = Task(_number("SLURM_NODEID"), nodes, _number("SLURM_LOCALID"), local_tasks)
    first = found.node * local_tasks
    # A task may be in its place by chance; the numbers of its node's others show that it is not.
    own = str(_number("SLURM_PROCID"))
    on_node = os.environ.get("SLURM_GTIDS", "")
    in_order = on_node in ("", ",".join(map(str, range(first, first + local_tasks))))
    if not in_order or own != str(first + found.local_task):
        raise InputError(
            f"srun put task {on_node or own} on node {found.node}, but ranks have to be numbered "
            "node by node; give srun --distribution=block"
        )
    return found


def tasks_on_node() -> int:
    """Known even where the placement is one that `task` refuses."""
    return os.environ.get("SLURM_GTIDS", "").count(",") + 1


@contextlib.contextmanager
def disregarded() -> Iterator[None]:
    """Within, `task` finds none."""
    step = os.environ.pop(_STEP)
    try:
        yield
    finally:
        os.environ[_STEP] = step


def step_name() -> str:
    return f"{os.environ.get('SLURM_JOB_ID', '')}.{os.environ.get(_STEP, '')}"


def first_node() -> str:
    """The first name of a list such as `rack[03-04]-gpu[1,3-8],spare`."""
    nodes = _variable("SLURM_STEP_NODELIST")
    name = re.sub(r"\[(\d+)[\d,-]*\]", r"\1", nodes).partition(",")[0]
    if not re.fullmatch(r"[\w.:-]+", name):
        raise _unreadable("SLURM_STEP_NODELIST")
    return name


def port() -> int:
    """The same on all nodes, and another for each step of a job and for the jobs next to it."""
    return _PORTS[(61 * _number("SLURM_JOB_ID") + _number(_STEP)) % len(_PORTS)]


def _placement() -> tuple[int, int]:
    """The nodes, and the tasks on each, from a list such as `8(x3),8`."""
    name = "SLURM_STEP_TASKS_PER_NODE"
    nodes, counts = 0, set()
    for part in _variable(name).split(","):
        if not (match := re.fullmatch(r"([1-9]\d{0,8})(?:\(x([1-9]\d{0,8})\))?", part)):
            raise _unreadable(name)
        counts.add(int(match[1]))
        nodes += int(match[2] or 1)
    if len(counts) > 1:
        raise InputError(
            f"srun placed its tasks unequally ({name} is {os.environ[name]}), but every node needs "
            "the same number of ranks; give srun --nodes and --ntasks-per-node instead of --ntasks"
        )
    return nodes, counts.pop()


def _variable(name: str) -> str:
    if not os.environ.get(name):
        raise InputError(
            f"the environment sets {_STEP} but not {name}; start with srun, or unset {_STEP}"
        )
    return os.environ[name]


def _number(name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", _variable(name)):
        raise _unreadable(name)
    return int(os.environ[name])


def _unreadable(name: str) -> InputError:
    return InputError(
        f"the environment's {name} is {os.environ[name]!r}, which is not as srun writes it; start "
        f"with srun, or unset {_STEP}"
    )
