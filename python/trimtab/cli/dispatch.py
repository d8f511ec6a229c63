"""The command line: picks the command, and turns every failure into one message and a status."""

import importlib
import io
import os
import signal
import sys
from functools import partial
from importlib import metadata

from trimtab.api import request
from trimtab.cli.commands import COMMANDS, overview
from trimtab.errors import Failure, InputError, suggestion
from trimtab.host import scratch
from trimtab.launch import start
from trimtab.launch.spawn import report
from trimtab.safe_text import up_to_a_secret
from trimtab.settings.config import SFTConfig
from trimtab.settings.flags import FlagParser, parse_flags
from trimtab.settings.launcher import launched
from trimtab.settings.sources import load_config, load_doctors_config


def _without_local_rank(arguments: list[str]) -> list[str]:
    """Launchers add this flag, anywhere; the environment says the same."""
    parser = FlagParser()
    parser.add_option("local_rank", nargs="?", type=int)
    return parser.parse_known_args(arguments)[1]


def _dispatch(arguments: list[str]) -> None:
    name, *rest = _without_local_rank(arguments) or [""]
    if name in ("-h", "--help", "help"):
        print(overview(), end="")
    elif name == "--version":
        print(f"trimtab {metadata.version('trimtab')}")
    elif name == request.COMMAND:
        request.serve()
    elif name not in COMMANDS:
        advice = suggestion(name, COMMANDS, f"start with one of {', '.join(COMMANDS)}")
        raise InputError(
            f"{up_to_a_secret(name)!r} is not a command of this version; {advice}"
            if name
            else f"no command is given\n{overview().rstrip()}"
        )
    elif "-h" in rest or "--help" in rest:
        print(COMMANDS[name].help(name), end="")
    elif objective := COMMANDS[name].objective:
        if any(word.partition("=")[0] == "--objective" for word in rest):
            raise InputError(f"the command {name} and --objective both name one; keep one")
        start.run("train", [*rest, f"--objective={objective}"], partial(_load, "train"))
    elif name in ("train", "eval", "generate"):
        start.run(name, rest, partial(_load, name))
    elif name == "doctor":
        start.run(name, rest, lambda words: (load_doctors_config(parse_flags(words)), set()))
    elif name == "ray":
        found = vars(COMMANDS[name].parser(name).read(rest))
        options = {key: found[key] for key in COMMANDS[name].options if key in found}
        importlib.import_module("trimtab.cli.ray").run(found["flags"], options)
    elif (info := launched()) is None or info.rank == 0:  # one answer is enough
        html = COMMANDS[name].html and COMMANDS[name].parser(name).read(rest).html
        parsed = (rest,) if name in ("report", "convert") else _load(name, rest)
        # Imported late: help and bad settings should not wait for torch.
        run = importlib.import_module(f"trimtab.cli.{name}").run
        run(*parsed, **({"html": html} if html else {}))


def _load(name: str, arguments: list[str]) -> tuple[SFTConfig, set[str]]:
    """A command's settings, and those of its switches that are on."""
    command = COMMANDS[name]
    found = command.parser(name).read(arguments)
    switches = {switch for switch in command.switches if getattr(found, switch)}
    if len(formats := switches - {"longest"}) > 1:
        raise InputError(f"--{' and --'.join(sorted(formats))} print different things; keep one")
    if command.with_subject:
        return load_config(*command.with_subject(found.subject, found.flags)), switches
    return load_config(found.flags, check=command.check), switches


def main(arguments: list[str] | None = None) -> int:
    if arguments is None:
        scratch.sweep()
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, signal.default_int_handler)  # so that they clean up too
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale may lack the characters of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _dispatch(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as with `trimtab data --json | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Exception, KeyboardInterrupt) as error:
        failure = Failure.of(error)
        report(failure)
        return failure.status
    return 0
