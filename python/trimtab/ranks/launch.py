"""Runs `train` alone, as one of a launcher's ranks, or as the launcher."""

import os
import signal
from collections.abc import Callable, Sequence
from pathlib import Path

from trimtab import terminal
from trimtab.child import end_with_parent
from trimtab.errors import InputError, TrimtabError
from trimtab.ranks import spawn
from trimtab.settings.config import SFTConfig
from trimtab.settings.launcher import Seat, launched
from trimtab.settings.rules import evaluates

# A rank with bad settings waits only this long for a chance to tell the others.
_PATIENCE = 20


def train(arguments: Sequence[str], load_config: Callable[[], SFTConfig]) -> None:
    seat = launched()
    if seat is not None and seat.ranks > 1:
        _train_as_rank(seat, load_config)
        return
    config = _checked(load_config())
    if config.nnodes > 1:
        raise InputError(
            f"nnodes is {config.nnodes}, but trimtab starts ranks on this node only; run "
            "`torchrun --nnodes N --nproc_per_node K ... -m trimtab train ...` on each node"
        )
    if config.ranks > 1:
        spawn.run_ranks(config.ranks, arguments)
        return
    from trimtab.commands.train import run
    from trimtab.ranks.team import Team

    run(config, Team())


def _checked(config: SFTConfig) -> SFTConfig:
    if config.device != "cpu":
        raise InputError("device is cuda, but this version trains on the CPU only; set it to cpu")
    if evaluates(config) and config.test_size is None and config.eval_dataset_name is None:
        raise InputError("evaluation is on, but has no rows; give test_size or eval_dataset_name")
    return config


def _train_as_rank(seat: Seat, load_config: Callable[[], SFTConfig]) -> None:
    # Nothing needs tidying yet, and waiting for the store is deaf to Python's handlers.
    _on_stop_signals(signal.SIG_DFL)
    spawned = spawn.PARENT in os.environ
    if spawned:
        end_with_parent(int(os.environ[spawn.PARENT]))
    terminal.mute(spawned or seat.rank > 0)  # a parent has given the settings' notices
    config: SFTConfig | InputError
    try:
        config = _checked(load_config())
    except InputError as error:
        config = error
    terminal.mute(seat.rank > 0)

    _forget_launchers_thread_count()
    os.environ.setdefault(
        "TORCH_CPP_LOG_LEVEL", "FATAL"
    )  # c10d logs each lost connection at length
    from trimtab.commands.train import run
    from trimtab.ranks.group import Group

    try:
        group = Group(seat, _PATIENCE if isinstance(config, InputError) else config.ddp_timeout)
    except TrimtabError:
        if isinstance(config, InputError):
            raise config from None
        raise
    try:
        _on_stop_signals(_interrupt_once)
        if isinstance(config, InputError):
            raise config
        group.connect(config.device)
        run(config, group)
        group.leave()
    except BaseException as error:
        _on_stop_signals(signal.SIG_IGN)
        group.watch.fail(error)


def _on_stop_signals(handler: Callable[..., None] | signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _interrupt_once(*_signal: object) -> None:
    """A terminal and a launcher may each send one. The second must not cut the tidying short."""
    _on_stop_signals(lambda *_: None)
    raise KeyboardInterrupt


def _forget_launchers_thread_count() -> None:
    """torchrun and accelerate set OMP_NUM_THREADS to 1 where the user has left it unset."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("OMP_NUM_THREADS") != "1":
        return
    try:
        started_with = Path(f"/proc/{os.getppid()}/environ").read_bytes().split(b"\0")
    except OSError:
        return
    if b"OMP_NUM_THREADS=1" not in started_with:
        del os.environ["OMP_NUM_THREADS"]
