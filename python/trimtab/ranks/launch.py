"""Runs `train` or `eval` alone, as one of a launcher's ranks, or as the launcher."""

import importlib
import os
import signal
from collections.abc import Callable, Sequence
from pathlib import Path

from trimtab import signals, terminal
from trimtab.child import end_with_parent
from trimtab.errors import InputError, TrimtabError
from trimtab.ranks import spawn
from trimtab.settings.config import SFTConfig
from trimtab.settings.launcher import Seat, launched
from trimtab.settings.rules import evaluates

Parse = Callable[[], tuple[SFTConfig, set[str]]]


def run(command: str, arguments: Sequence[str], parse: Parse) -> None:
    """`parse` gives the settings and the options that `arguments` stand for."""
    _forget_launchers_thread_count()
    seat = launched()
    if seat is not None and seat.ranks > 1:
        _run_as_rank(command, seat, parse)
        return
    config, options = parse()
    _check(command, config)
    if config.nnodes > 1:
        raise InputError(
            f"nnodes is {config.nnodes}, but trimtab starts ranks on this node only; run "
            f"`torchrun --nnodes N --nproc_per_node K ... -m trimtab {command} ...` on each node, "
            "or give --nnodes 1"
        )
    if config.ranks > 1:
        spawn.run_ranks(config.ranks, [command, *arguments])
        return
    from trimtab.ranks.team import Team

    importlib.import_module(f"trimtab.commands.{command}").run(config, options, Team())


def _check(command: str, config: SFTConfig) -> None:
    if config.device != "cpu":
        raise InputError("device is cuda, but this version runs on the CPU only; set it to cpu")
    has_rows = config.test_size is not None or config.eval_dataset_name is not None
    if command == "train" and evaluates(config) and not has_rows:
        raise InputError("evaluation is on, but has no rows; give test_size or eval_dataset_name")


def _run_as_rank(command: str, seat: Seat, parse: Parse) -> None:
    for number in signals.STOP_SIGNALS:  # nothing needs tidying yet
        signal.signal(number, signal.SIG_DFL)
    spawned = spawn.PARENT in os.environ
    if spawned:
        end_with_parent(int(os.environ[spawn.PARENT]))
    terminal.mute(spawned or seat.rank > 0)  # a parent has given the settings' notices
    problem: InputError | None = None
    try:
        config, options = parse()
        _check(command, config)
    except InputError as error:
        problem = error
    terminal.mute(seat.rank > 0)

    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")  # c10d logs lost connections at length
    from trimtab.ranks.group import Group
    from trimtab.ranks.watch import PATIENCE

    module = importlib.import_module(f"trimtab.commands.{command}")
    try:
        group = Group(seat, PATIENCE if problem else config.ddp_timeout)
    except TrimtabError as error:
        raise problem or error from None
    with signals.listening(lambda _: group.abort(KeyboardInterrupt())):
        try:
            if problem:
                raise problem
            group.connect(config.device)
            module.run(config, options, group)
            group.leave()
        except BaseException as error:
            group.abort(error)


def _forget_launchers_thread_count() -> None:
    """torchrun and accelerate set OMP_NUM_THREADS to 1 where the user has left it unset."""
    by_launcher = {"TORCHELASTIC_RUN_ID", "ACCELERATE_MIXED_PRECISION"} & os.environ.keys()
    if not by_launcher or os.environ.get("OMP_NUM_THREADS") != "1":
        return
    try:
        started_with = Path(f"/proc/{os.getppid()}/environ").read_bytes().split(b"\0")
    except OSError:
        return
    if b"OMP_NUM_THREADS=1" not in started_with:
        del os.environ["OMP_NUM_THREADS"]
