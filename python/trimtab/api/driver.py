"""Runs a request in a child process, and answers its events until it ends.

So the script's libraries and objects are no part of a rank's planned memory, that memory is given
back after each call, and a rank that has to end on the spot does not take the script with it.
"""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trimtab.api.request import COMMAND, EVENTS, FOLDER, REPLIES, REQUEST, RESULT, Request
from trimtab.errors import writing
from trimtab.host import scratch, signals
from trimtab.launch import causes, spawn
from trimtab.launch.start import has_launchers_thread_count
from trimtab.trackers import relay
from trimtab.trackers.listeners import Listener


def run(request: Request, listeners: Sequence[Listener] = ()) -> dict[str, Any]:
    """A listener's exception is raised once the run has saved its checkpoint."""
    with contextlib.ExitStack() as opened:
        folder = opened.enter_context(scratch.Folder())
        with writing(folder / REQUEST):
            (folder / REQUEST).write_text(json.dumps(vars(request)))
        pipes = []
        for name in (EVENTS, REPLIES):
            os.mkfifo(folder / name)
            pipes.append(os.open(folder / name, os.O_RDWR))  # which needs no other end yet
            opened.callback(os.close, pipes[-1])
        reports = opened.enter_context(tempfile.TemporaryFile("a+"))
        child = _start(folder, reports.fileno())
        opened.callback(child.wait)
        opened.callback(child.kill)

        error = _serve(child, relay.Line(*pipes), listeners)
        status = child.returncode
        failure = causes.of_exit("the rank's process", status, reports) if status else None
        if error:
            if failure:
                error.add_note(f"trimtab: {failure.message}")
            raise error
        if failure:
            raise failure.as_error()
        return json.loads((folder / RESULT).read_text()) if (folder / RESULT).exists() else {}


def _start(folder: Path, reports: int) -> "subprocess.Popen[bytes]":
    own = {FOLDER: str(folder), spawn.REPORTS: str(reports), spawn.PARENT: str(os.getpid())}
    environment = os.environ | own
    if has_launchers_thread_count():
        del environment["OMP_NUM_THREADS"]
    sys.stdout.flush()
    command = [sys.executable, "-P", "-m", "trimtab", COMMAND]
    return subprocess.Popen(command, env=environment, pass_fds=[reports], stdin=subprocess.DEVNULL)


def _serve(
    child: "subprocess.Popen[bytes]", line: relay.Line, listeners: Sequence[Listener]
) -> Exception | None:
    error: Exception | None = None
    events = select.poll()
    events.register(line.incoming, select.POLLIN)
    with signals.listening(child.send_signal):
        while child.poll() is None:
            if events.poll(50):
                error = relay.answer(line, () if error else listeners) or error
    return error
