"""Runs a function in a short-lived process.

Tokenizers and the hub client take hundreds of megabytes that a process never gives back. In a child
they do not count against the training process's plan. Arguments and results travel as JSON.
"""

import contextlib
import ctypes
import importlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

from trimtab.errors import InputError, TrimtabError


class OutOfTimeError(InputError):
    """A child was ended by the timer ITIMER_PROF, which it had set for itself."""


def call(function: Callable[..., Any], *arguments: Any, descriptors: Sequence[int] = ()) -> Any:
    """Calls a module's function in a child that inherits the open files `descriptors`."""
    request = {"module": function.__module__, "name": function.__name__, "arguments": arguments}
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__, str(os.getpid())],
        input=json.dumps(request),
        stdout=subprocess.PIPE,
        text=True,
        pass_fds=descriptors,
        check=False,
    )
    if child.returncode == -signal.SIGPROF:
        raise OutOfTimeError(f"{function.__name__} ran past its limit of processor time")
    if child.returncode != 0:
        raise TrimtabError(
            f"the helper process for {function.__name__} ended with status {child.returncode}"
        )
    reply = json.loads(child.stdout)
    if "os_error" in reply:
        raise OSError(*reply["os_error"])
    if "error" in reply:
        raise (InputError if reply["bad_input"] else TrimtabError)(reply["error"])
    return reply["result"]


def end_with_parent(parent: int) -> None:
    """Has the kernel kill this process when its parent ends, even by SIGKILL."""
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        sys.exit(1)


def unhide_torch() -> None:
    if sys.modules.get("torch") is None:
        sys.modules.pop("torch", None)


def _serve() -> None:
    end_with_parent(int(sys.argv[1]))
    # Transformers imports torch if it can, which costs seconds and which no child needs.
    sys.modules["torch"] = None  # type: ignore[assignment]
    request = json.load(sys.stdin)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            function = getattr(importlib.import_module(request["module"]), request["name"])
            reply = {"result": function(*request["arguments"])}
    except TrimtabError as error:
        reply = {"error": str(error), "bad_input": isinstance(error, InputError)}
    except OSError as error:
        reply = {"os_error": [error.errno, error.strerror or str(error), error.filename]}
    except Exception as error:
        reply = {"error": f"{request['name']}: {type(error).__name__}: {error}", "bad_input": False}
    json.dump(reply, sys.stdout, default=str)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):  # the parent gets it too, and reports it
        _serve()
