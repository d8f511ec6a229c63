"""The command line: picks the command, and turns every failure into one message and a status."""

import importlib
import io
import os
import re
import signal
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from trimtab.api import request
from trimtab.errors import Failure, InputError, suggestion
from trimtab.host import scratch
from trimtab.launch import start
from trimtab.launch.spawn import report
from trimtab.safe_text import up_to_a_secret
from trimtab.settings import subject
from trimtab.settings.config import SFTConfig
from trimtab.settings.launcher import launched
from trimtab.settings.reference import help_text
from trimtab.settings.sources import (
    DOCTOR_SETTINGS,
    Check,
    load_config,
    load_doctors_config,
    split_flags,
)


@dataclass(frozen=True)
class Command:
    summary: str
    options: dict[str, str]  # flags that are not settings
    usage: str = "[--config FILE] [--SETTING VALUE ...]"
    # Turns the word before the flags into settings.
    with_subject: Callable[[str | None, subject.Flags], subject.Settings] | None = None
    settings: Collection[str] | None = None  # if it takes only some
    # The options that may name a file to write, and the name that each takes otherwise.
    files: dict[str, str] = field(default_factory=dict)
    check: Check | None = None


COMMANDS = {
    "train": Command(
        "Fine-tune a model: print the plan, train, evaluate and save.",
        {},
        check=start.check_training,
    ),
    "ray": Command(
        "Run train on nnodes nodes of a Ray cluster, and resume it after a lost worker.",
        {
            "address": "The head's HOST:PORT. Default: RAY_ADDRESS, or else this node's cluster.",
            "max_failures": "Lost workers to recover from, or -1 for any number. Default: 3.",
            "cpus_per_rank": "CPUs to reserve, and threads to run. Default: a node's, divided.",
        },
    ),
    "plan": Command(
        "Print a job's memory by phase and purpose, from the model's config.json alone.",
        {
            "json": "Print the plan as JSON.",
            "program": "Print the compiled program, an op a line.",
            "html": "Also write the plan as a page, to this file or to plan.html.",
        },
        files={"html": "plan.html"},
    ),
    "eval": Command(
        "Print the loss and perplexity of a model, an adapter or a checkpoint.",
        {"json": "Print them as JSON."},
        "[FOLDER] [--config FILE] [--SETTING VALUE ...]",
        subject.for_eval,
    ),
    "data": Command(
        "Print length statistics, and rows as they will be trained.",
        {"json": "Print every kept row as a line with input_ids and labels."},
    ),
    "export": Command(
        "Write a checkpoint as a Transformers or PEFT folder.",
        {"merge": "Fold the adapter, of a checkpoint or a PEFT folder, into its base model."},
        "CHECKPOINT --output_dir FOLDER [--merge]",
        subject.for_export,
        subject.EXPORT_SETTINGS,
    ),
    "report": Command(
        "Write report.html into a run's folder: memory, ranks, loss and throughput.",
        {},
        "OUTPUT_DIR",
        settings=(),
    ),
    "doctor": Command(
        "Check the install, and every kernel and collective on the devices present.",
        {},
        "[--device DEVICE] [--nproc_per_node RANKS]",
        settings=DOCTOR_SETTINGS,
    ),
}


def _overview() -> str:
    lines = ["usage: trimtab COMMAND [--config FILE] [--SETTING VALUE ...]", "", "Commands:"]
    lines += [f"  {name:<8}{command.summary}" for name, command in COMMANDS.items()]
    return "\n".join([*lines, "", "`trimtab COMMAND --help` lists the settings."])


def _command_help(name: str) -> str:
    command = COMMANDS[name]
    config = {"config": "A YAML or JSON file of settings; flags win over it."}
    options = config | command.options if command.settings is None else command.options
    lines = [f"usage: trimtab {name} {command.usage}", "", command.summary, ""]
    lines += [f"{'  --' + option:<33}{doc}" for option, doc in options.items()]
    return "\n".join([*lines, help_text(command.settings)] if command.settings != () else lines[:3])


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
    elif name == request.COMMAND:
        request.serve()
    elif name not in COMMANDS:
        advice = suggestion(name, COMMANDS, f"start with one of {', '.join(COMMANDS)}")
        raise InputError(
            f"{up_to_a_secret(name)!r} is not a command of this version; {advice}"
            if name
            else f"no command is given\n{_overview()}"
        )
    elif "-h" in rest or "--help" in rest:
        print(_command_help(name))
    elif name in ("train", "eval"):
        start.run(name, rest, lambda words: _parse(COMMANDS[name], words))
    elif name == "doctor":
        start.run(name, rest, lambda words: (load_doctors_config(split_flags(words)), set()))
    elif name == "ray":
        importlib.import_module("trimtab.cli.ray").run(rest, COMMANDS[name].options)
    elif (info := launched()) is None or info.rank == 0:  # one answer is enough
        files = _files(COMMANDS[name], rest)
        parsed = (rest,) if name == "report" else _parse(COMMANDS[name], rest)
        # Imported late: help and bad settings should not wait for torch.
        importlib.import_module(f"trimtab.cli.{name}").run(*parsed, **files)


def _files(command: Command, arguments: list[str]) -> dict[str, Path]:
    files = {}
    for key, words in dict(split_flags(arguments) if command.files else []).items():
        if key not in command.files or words == ["false"]:
            continue
        usual = Path(command.files[key])
        path = usual if words in ([], ["true"]) else Path(words[0])
        # By its suffix, a slip such as `--html job.yaml` cannot replace another kind of file.
        if len(words) > 1 or path.suffix.lower() != usual.suffix:
            raise InputError(
                f"--{key} takes one name that ends in {usual.suffix}, not {' '.join(words)!r}"
            )
        files[key] = path
    return files


def _parse(command: Command, arguments: list[str]) -> tuple[SFTConfig, set[str]]:
    has_subject = bool(command.with_subject and arguments and not arguments[0].startswith("--"))
    flags = [flag for flag in split_flags(arguments[has_subject:]) if flag[0] not in command.files]
    switches = {key: words for key, words in flags if key in command.options}
    if any(words not in ([], ["true"], ["false"]) for words in switches.values()):
        raise InputError(f"--{' and --'.join(switches)} can only be true or false")
    options = {key for key, words in switches.items() if words != ["false"]}
    if len(options) > 1:
        raise InputError(f"--{' and --'.join(sorted(options))} print different things; keep one")
    settings = [flag for flag in flags if flag[0] not in switches]
    if command.with_subject:
        first = arguments[0] if has_subject else None
        return load_config(*command.with_subject(first, settings)), options
    return load_config(settings, check=command.check), options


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
