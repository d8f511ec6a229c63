"""The commands, with the parser and the help of each."""

import argparse
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from trimtab.launch import start
from trimtab.settings import subject, values
from trimtab.settings.flags import FlagParser, Flags
from trimtab.settings.reference import add_to_help
from trimtab.settings.sources import DOCTOR_SETTINGS, Check

_USAGE = "[--config FILE] [--SETTING VALUE ...]"
_LAYOUT = partial(argparse.HelpFormatter, max_help_position=34, width=100)
_OF_A_PAGE = Path("plan.html")


@dataclass(frozen=True)
class Command:
    summary: str
    usage: str = _USAGE
    # Flags that are not settings, each with its help.
    switches: dict[str, str] = field(default_factory=dict)
    options: dict[str, str] = field(default_factory=dict)
    html: str | None = None
    # Turns the word before the flags into settings.
    with_subject: Callable[[str | None, Flags], subject.Settings] | None = None
    settings: Collection[str] | None = None  # if it takes only some
    check: Check | None = None
    objective: str | None = None  # for which it is `train`

    def parser(self, name: str) -> FlagParser:
        parser = FlagParser(
            usage=f"trimtab {name} {self.usage}", description=self.summary, formatter_class=_LAYOUT
        )
        parser.set_defaults(subject=None, html=None)
        if self.with_subject:
            parser.add_argument("subject", nargs="?", help=argparse.SUPPRESS)
        for switch, doc in self.switches.items():
            parser.add_option(switch, nargs="?", const=True, type=_switch, metavar="BOOL", help=doc)
        for option, doc in self.options.items():
            parser.add_option(option, default=argparse.SUPPRESS, metavar="VALUE", help=doc)
        if self.html:
            parser.add_option(
                "html", nargs="?", const=_OF_A_PAGE, type=_page, metavar="FILE", help=self.html
            )
        return parser

    def help(self, name: str) -> str:
        parser = self.parser(name)
        if self.settings is None:
            doc = "A YAML or JSON file of settings; flags win over it."
            parser.add_argument("--config", metavar="FILE", help=doc)
        add_to_help(parser, self.settings)
        return parser.format_help()


def _switch(word: str) -> bool:
    try:
        return values.boolean(word)
    except ValueError:
        raise argparse.ArgumentTypeError("can only be true or false") from None


def _page(word: str) -> Path | None:
    if word in ("true", "false"):
        return _OF_A_PAGE if word == "true" else None
    # By its suffix, a slip such as `--html job.yaml` cannot replace another kind of file.
    if Path(word).suffix.lower() != ".html":
        raise argparse.ArgumentTypeError(f"takes one name that ends in .html, not {word!r}")
    return Path(word)


COMMANDS = {
    "train": Command(
        "Fine-tune a model: print the plan, train, evaluate and save.", check=start.check_training
    ),
    **{
        name: Command(
            f"train --objective {name}: {what}.", check=start.check_training, objective=name
        )
        for name, what in (
            ("sft", "supervised tuning"),
            ("dpo", "prefer the chosen answer of each pair"),
            ("kto", "learn from answers that are labelled good or bad"),
            ("reward", "a model that scores answers, from pairs"),
        )
    },
    "ray": Command(
        "Run train on nnodes nodes of a Ray cluster, and resume it after a lost worker.",
        options={
            "address": "The head's HOST:PORT. Default: RAY_ADDRESS, or else this node's cluster.",
            "max_failures": "Lost workers to recover from, or -1 for any number. Default: 3.",
            "cpus_per_rank": "CPUs to reserve, and threads to run. Default: a node's, divided.",
        },
    ),
    "plan": Command(
        "Print a job's memory by phase and purpose, from the model's config.json alone.",
        switches={
            "json": "Print the plan as JSON.",
            "program": "Print the compiled program, an op a line.",
            "longest": "Find the largest max_length that fits, and plan for that.",
        },
        html=f"Also write the plan as a page, to this file or to {_OF_A_PAGE}.",
    ),
    "eval": Command(
        "Print the loss and metrics of a model, an adapter or a checkpoint.",
        f"[FOLDER] {_USAGE}",
        switches={"json": "Print them as JSON."},
        with_subject=subject.for_eval,
    ),
    "generate": Command(
        "Print the replies of a model, an adapter or a checkpoint, or chat with it.",
        "[FOLDER] [--prompt TEXT | --dataset_name FILE] [--SETTING VALUE ...]",
        switches={"json": "Print a line for each reply, with output_ids, text and stop."},
        with_subject=subject.for_generate,
    ),
    "convert": Command(
        "Print an Axolotl or LlamaFactory YAML as a trimtab config.", "FILE", settings=()
    ),
    "data": Command(
        "Print length statistics, and rows as they will be trained.",
        switches={"json": "Print every kept row as a line with input_ids and labels."},
    ),
    "export": Command(
        "Write a checkpoint as a Transformers or PEFT folder, or any result as GGUF.",
        "CHECKPOINT --output_dir FOLDER [--merge | --format gguf]",
        switches={
            "merge": "Fold the adapter, of a checkpoint or a PEFT folder, into its base model."
        },
        with_subject=subject.for_export,
        settings=subject.EXPORT_SETTINGS,
    ),
    "report": Command(
        "Write report.html into a run's folder: memory, ranks, loss and throughput.",
        "OUTPUT_DIR",
        settings=(),
    ),
    "doctor": Command(
        "Check the install, and every kernel and collective on the devices present.",
        "[--device DEVICE] [--nproc_per_node RANKS]",
        settings=DOCTOR_SETTINGS,
    ),
}


def overview() -> str:
    parser = FlagParser(
        usage=f"trimtab COMMAND {_USAGE}",
        epilog="`trimtab COMMAND --help` lists the settings.",
        formatter_class=_LAYOUT,
    )
    listed = parser.add_argument_group("Commands")
    for name, command in COMMANDS.items():
        listed.add_argument(name, help=command.summary)
    return parser.format_help()
