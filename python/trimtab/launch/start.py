"""Runs `train`, `eval` or `doctor` alone, as one of a launcher's ranks, or as the launcher."""

import importlib
import os
import signal
from collections.abc import Callable
from functools import partial

from trimtab import trackers
from trimtab.errors import Failure, InputError, TrimtabError
from trimtab.host import gpu, signals, terminal
from trimtab.host.child import end_with_parent
from trimtab.launch import causes, spawn
from trimtab.settings import slurm
from trimtab.settings.config import SFTConfig
from trimtab.settings.launcher import RankInfo, launched, meeting_address, srun_task
from trimtab.settings.problems import Problems
from trimtab.settings.rules import EVALUATION_SETTINGS, evaluates, may_have_evaluation_rows

Parse = Callable[[list[str]], tuple[SFTConfig, set[str]]]


def run(command: str, arguments: list[str], parse: Parse) -> None:
    """`parse` gives the settings and the options that arguments stand for."""
    if has_launchers_thread_count():
        del os.environ["OMP_NUM_THREADS"]
    if spawn.PARENT in os.environ:
        end_with_parent(int(os.environ[spawn.PARENT]))
    if node := _node_of_srun(arguments, parse):
        spawn.run_node(node, [command, *arguments])
        return
    info = launched()
    if info is not None and info.ranks > 1:
        _run_as_rank(command, info, lambda: parse(arguments))
        return
    terminal.mute(spawn.PARENT in os.environ)  # a parent has given the settings' notices
    config, options = parse(arguments)
    terminal.mute(False)
    _check_here(config)
    if config.nnodes > 1:
        raise InputError(
            f"nnodes is {config.nnodes}, but trimtab starts ranks on this node only; run "
            f"`torchrun --nnodes N --nproc_per_node K ... -m trimtab {command} ...` on each node, "
            "start it with srun or `trimtab ray`, or give --nnodes 1"
        )
    if config.ranks > 1:
        spawn.run_ranks(config.ranks, [command, *arguments])
        return
    from trimtab.launch.team import Team

    team = Team()
    team.connect(config.device)
    if rest := importlib.import_module(f"trimtab.cli.{command}").run(config, options, team):
        rest()


def _node_of_srun(arguments: list[str], parse: Parse) -> spawn.Node | None:
    """A task that is alone on its node starts the ranks there, if the settings ask for several."""
    try:
        task = srun_task()
    except InputError as error:
        tell = partial(spawn.report, Failure.of(error))
        causes.tell_once(f"step {slurm.step_name()}", slurm.tasks_on_node(), tell)
        raise SystemExit(error.exit_status) from None
    if task is None or task.local_tasks > 1:
        return None
    # The ranks get the arguments as they were given, and so refuse another nnodes.
    on_all_nodes = [*arguments, f"--nnodes={task.nodes}"]
    with slurm.disregarded():
        terminal.mute(True)
        try:
            ranks = parse(on_all_nodes)[0].nproc_per_node
        except InputError:
            return None  # as a rank, it can tell the other nodes
        if ranks > 1 and task.node == 0:
            terminal.mute(False)
            parse(on_all_nodes)  # for its notices
    return spawn.Node(task.node, task.nodes, ranks, meeting_address()) if ranks > 1 else None


def check_training(config: SFTConfig, problems: Problems) -> None:
    if config.dataset_name is None:
        problems.add(
            "no data is named; give --dataset_name a file, a folder or a hub name",
            ["dataset_name", "datasets"],
        )
    elif evaluates(config) and not may_have_evaluation_rows(config):
        problems.add(
            "evaluation is on, but has no rows; give test_size or eval_dataset_name",
            EVALUATION_SETTINGS,
        )
    with problems.noting():
        trackers.chosen(config)


def _check_here(config: SFTConfig) -> None:
    if config.device == "cuda":
        gpu.require(bool(config.bf16))


def _run_as_rank(
    command: str, info: RankInfo, parse: Callable[[], tuple[SFTConfig, set[str]]]
) -> None:
    for number in signals.STOP_SIGNALS:  # nothing needs tidying yet
        signal.signal(number, signal.SIG_DFL)
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")  # c10d logs lost connections at length
    spawned = spawn.PARENT in os.environ
    terminal.mute(spawned or info.rank > 0)  # a parent has given the settings' notices
    problem: InputError | None = None
    try:
        config, options = parse()
        _check_here(config)
    except InputError as error:
        problem = error
    terminal.mute(info.rank > 0)

    from trimtab.launch.group import Group
    from trimtab.launch.meeting import UnreachableError
    from trimtab.launch.watch import PATIENCE

    module = importlib.import_module(f"trimtab.cli.{command}")
    try:
        group = Group(info, PATIENCE if problem else config.ddp_timeout)
    except UnreachableError as error:
        failure = Failure.of(problem or error)
        tell = partial(spawn.report, failure if problem else causes.Loss(*failure))
        if spawned:  # the parent tells one of the reports
            tell()
        else:
            causes.tell_once(f"{meeting_address()} {failure.status}", info.local_ranks, tell)
        os._exit(failure.status)  # a thread may still be blocked in its attempt
    except TrimtabError as error:
        raise problem or error from None
    with signals.listening(lambda _: group.abort(KeyboardInterrupt())):
        try:
            if problem:
                raise problem
            group.connect(config.device)
            rest = module.run(config, options, group)
            group.leave()
        except BaseException as error:
            group.abort(error)
    if rest:  # such as an upload, which may take longer than ranks wait
        rest()


def has_launchers_thread_count() -> bool:
    """torchrun and accelerate set OMP_NUM_THREADS to 1 where the user has left it unset.

    They leave no sign of that, but never set MKL_NUM_THREADS, so a 1 in both is the user's.
    """
    variable = os.environ.get
    by_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and variable("LOCAL_WORLD_SIZE") != "1"
    by_launcher = by_torchrun or "ACCELERATE_MIXED_PRECISION" in os.environ
    return by_launcher and variable("OMP_NUM_THREADS") == "1" and variable("MKL_NUM_THREADS") != "1"
