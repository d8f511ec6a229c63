"""Runs functions in a child process.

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
    with contextlib.closing(Lasting(descriptors)) as child:
        return child.call(function, *arguments)


class Lasting:
    """A child for many calls, which starts with the first."""

    def __init__(self, descriptors: Sequence[int] = ()) -> None:
        self._descriptors = descriptors
        self._process: subprocess.Popen[str] | None = None
        self._is_busy = False

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        name = function.__name__
        child = self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            pass_fds=self._descriptors,
        )
        assert child.stdin and child.stdout
        self._is_busy = True
        with contextlib.suppress(BrokenPipeError):  # then it has no answer either
            print(json.dumps([function.__module__, name, arguments]), file=child.stdin, flush=True)
        if not (line := child.stdout.readline()).endswith("\n"):
            if child.wait() == -signal.SIGPROF:
                raise OutOfTimeError(f"{name} ran past its limit of processor time")
            raise TrimtabError(
                f"the helper process for {name} ended with status {child.returncode}"
            )
        self._is_busy = False
        reply = json.loads(line)
        if "os_error" in reply:
            raise OSError(*reply["os_error"])
        if "error" in reply:
            raise (InputError if reply["bad_input"] else TrimtabError)(reply["error"])
        return reply["result"]

    def close(self) -> None:
        if self._process:
            with contextlib.suppress(BrokenPipeError), self._process:
                if self._is_busy:
                    self._process.kill()


def end_with_parent(parent: int) -> None:
    """Has the kernel kill this process when its parent ends, even by SIGKILL."""
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        sys.exit(1)


def unhide_torch() -> None:
    if sys.modules.get("torch") is None:
        sys.modules.pop("torch", None)


def _answer(module: str, name: str, arguments: list[Any]) -> dict[str, Any]:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return {"result": getattr(importlib.import_module(module), name)(*arguments)}
    except TrimtabError as error:
        return {"error": str(error), "bad_input": isinstance(error, InputError)}
    except OSError as error:
        return {"os_error": [error.errno, error.strerror or str(error), error.filename]}
    except Exception as error:
        return {"error": f"{name}: {type(error).__name__}: {error}", "bad_input": False}


def _serve() -> None:
    end_with_parent(int(sys.argv[1]))
    # Transformers imports torch if it can, which costs seconds and which no child needs.
    sys.modules["torch"] = None  # type: ignore[assignment]
    for line in sys.stdin:
        print(json.dumps(_answer(*json.loads(line)), default=str), flush=True)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):  # the parent gets it too, and reports it
        _serve()
