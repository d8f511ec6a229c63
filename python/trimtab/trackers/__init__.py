"""The clients that report_to names.

The command line runs them in a child process, whose memory is no part of a rank's plan.
"""

import contextlib
import importlib
import importlib.util
import subprocess
import sys
from collections.abc import Iterator, Sequence

from trimtab.errors import InputError
from trimtab.settings.config import SFTConfig
from trimtab.settings.values import TRACKERS
from trimtab.trackers.listeners import Listener
from trimtab.trackers.relay import Line, Relay
from trimtab.trackers.tracker import Tracker

_PATIENCE = 10  # seconds for a client to write out a run that has failed


def chosen(config: SFTConfig) -> list[str]:
    """As in Transformers, all means those that are installed."""
    if config.report_to == "none":
        return []
    installed = [name for name in TRACKERS if importlib.util.find_spec(name)]
    names = (installed or TRACKERS) if config.report_to == "all" else config.report_to
    for name in names:
        if name not in installed:
            raise InputError(
                f"report_to needs {name}, which is not installed; run `pip install {name}`, or "
                "set report_to to none"
            )
    return list(names)


def create(names: Sequence[str]) -> list[Tracker]:
    return [importlib.import_module(f"{__name__}.to_{name}").Client() for name in names]


@contextlib.contextmanager
def in_child(names: Sequence[str]) -> Iterator[list[Listener]]:
    """The child ends when its input does, and so with this process, however that ends."""
    if not names:
        yield []
        return
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, *names],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # a Ctrl-C is for the run, which still has steps to report
    )
    assert child.stdin and child.stdout
    try:
        with child.stdin, child.stdout:
            line = Line(child.stdout.fileno(), child.stdin.fileno())
            yield [Relay(line, f"the report to {' and '.join(names)}")]
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_PATIENCE)
