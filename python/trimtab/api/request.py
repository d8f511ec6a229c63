"""One call of a trainer's, as it reaches the child process that carries it out."""

import importlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.host import terminal
from trimtab.host.child import end_with_parent
from trimtab.launch import spawn, start
from trimtab.settings.config import SFTConfig
from trimtab.settings.sources import Entry, config_of, load_doctors_config

COMMAND, MEET = "_trainer", "_meeting"
FOLDER = "TRIMTAB_REQUEST"  # the variable that names a private folder with these files:
REQUEST, RESULT, EVENTS, REPLIES = "request.json", "result.json", "events", "replies"


@dataclass(frozen=True)
class Request:
    action: str  # plan, train, evaluate, generate or MEET
    settings: list[tuple[str, Any, str | None]]  # key, value and origin
    rows: dict[str, str]  # by split, a path to the spooled rows
    tokenizer: str | None
    origin: dict[str, str | None]  # as in Handover
    local_rank: int  # of the rank that answers to this script
    speaks: bool
    steers: bool
    reference: tuple[str | None, str | None, str | None] | None = None  # as in Handover

    @staticmethod
    def folder() -> Path:
        return Path(os.environ[FOLDER])

    @staticmethod
    def read() -> "Request":
        return Request(**json.loads((Request.folder() / REQUEST).read_text()))

    def config(self) -> SFTConfig:
        entries = (Entry(key, value, origin=origin) for key, value, origin in self.settings)
        return config_of(entries, self.rows)


def serve() -> None:
    request = Request.read()
    if request.action == MEET:  # which has no job either
        flags = [(key, [str(value)]) for key, value, _ in request.settings]
        start.run(MEET, [], lambda _: (load_doctors_config(flags), set()))
        return
    if request.action != "plan":
        start.run(COMMAND, [], lambda _: (request.config(), set()))
        return
    end_with_parent(int(os.environ[spawn.PARENT]))
    terminal.mute(True)  # the script has given the settings' notices
    config = request.config()
    terminal.mute(not request.speaks)
    importlib.import_module(f"trimtab.cli.{COMMAND}").plan(config)
