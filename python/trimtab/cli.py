"""The command line: picks the command, and turns every failure into one message and a status."""

import importlib
import os
import re
import signal
import sys
from dataclasses import dataclass
from importlib import metadata

from trimtab.errors import Failure, InputError, suggestion
from trimtab.ranks import launch
from trimtab.ranks.spawn import report
from trimtab.settings.launcher import launched
from trimtab.settings.reference import help_text
from trimtab.settings.sources import load_config, split_flags


@dataclass(frozen=True)
class Command:
    summary: str
    options: dict[str, str]  # switches that choose what is printed, and are not settings


COMMANDS = {
    "train": Command("Fine-tune a model: print the plan, train, evaluate and save.", {}),
    "plan": Command(
        "Print a job's memory by phase and purpose, from the model's config.json alone.",
        {"json": "Print the plan as JSON.", "program": "Print the compiled program, an op a line."},
    ),
    "data": Command(
        "Print length statistics, and rows as they will be trained.",
        {"json": "Print every kept row as a line with input_ids and labels."},
    ),
}


def _overview() -> str:
    lines = ["usage: trimtab COMMAND [--config FILE] [--SETTING VALUE ...]", "", "Commands:"]
    lines += [f"  {name:<7}{command.summary}" for name, command in COMMANDS.items()]
    return "\n".join([*lines, "", "`trimtab COMMAND --help` lists the settings."])


def _command_help(name: str) -> str:
    command = COMMANDS[name]
    options = {"config": "A YAML or JSON file of settings; flags win over it."} | command.options
    lines = [
        f"usage: trimtab {name} [--config FILE] [--SETTING VALUE ...]",
        "",
        command.summary,
        "",
    ]
    lines += [f"{'  --' + option:<33}{doc}" for option, doc in options.items()]
    return "\n".join([*lines, help_text()])


def _without_local_rank(arguments: list[str]) -> list[str]:
    """Launchers add this flag, anywhere; the environment says the same."""
    kept: list[str] = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        is_value = re.fullmatch(r"--local[-_]rank", previous) and re.fullmatch(r"-?\d+", argument)
        if not is_value and not re.fullmatch(r"--local[-_]rank(=-?\d+)?", argument):
            kept.append(argument)
    return kept


def _dispatch(arguments: list[str]) -> None:
    name, *rest = _without_local_rank(arguments) or [""]
    if name in ("-h", "--help", "help"):
        print(_overview())
    elif name == "--version":
        print(f"trimtab {metadata.version('trimtab')}")
    elif name not in COMMANDS:
        advice = suggestion(name, COMMANDS, f"start with one of {', '.join(COMMANDS)}")
        raise InputError(
            f"{name!r} is not a command of this version; {advice}"
            if name
            else f"no command is given\n{_overview()}"
        )
    elif "-h" in rest or "--help" in rest:
        print(_command_help(name))
    else:
        flags = split_flags(rest)
        switches = {key: words for key, words in flags if key in COMMANDS[name].options}
        if any(words not in ([], ["true"], ["false"]) for words in switches.values()):
            raise InputError(f"--{' and --'.join(switches)} can only be true or false")
        options = {key for key, words in switches.items() if words != ["false"]}
        if len(options) > 1:
            raise InputError(
                f"--{' and --'.join(sorted(options))} print different things; keep one"
            )
        settings = [flag for flag in flags if flag[0] not in switches]
        if name == "train":
            launch.train([name, *rest], lambda: load_config(settings))
        elif (seat := launched()) is None or seat.rank == 0:  # one answer is enough
            config = load_config(settings)
            # Imported late: help and bad settings should not wait for torch.
            importlib.import_module(f"trimtab.commands.{name}").run(config, options)


def main(arguments: list[str] | None = None) -> int:
    if arguments is None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up too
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
