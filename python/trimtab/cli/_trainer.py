"""A call of a trainer's, as each rank runs it. It is no command for people."""

import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from trimtab.api.request import EVENTS, REPLIES, RESULT, Request
from trimtab.cli import generate
from trimtab.cli.eval import evaluate
from trimtab.cli.handover import Handover
from trimtab.cli.plan import plan_of
from trimtab.cli.train import train
from trimtab.data.memory_rows import SpooledRows
from trimtab.errors import DoesNotFitError, InputError, writing
from trimtab.host.terminal import notice
from trimtab.hub.provenance import Reference
from trimtab.launch.team import Team
from trimtab.report.plan_text import print_plan
from trimtab.settings.config import SFTConfig
from trimtab.settings.rules import evaluates
from trimtab.trackers.relay import Line, Relay


def plan(config: SFTConfig) -> None:
    found = plan_of(config, _handover(Request.read(), evaluates(config)))
    print_plan(found.record, found.plan, config)
    try:
        found.plan.require_fit()
    except DoesNotFitError as advice:
        notice(str(advice))
    _answer(found.record)


def run(config: SFTConfig, _options: set[str], team: Team) -> None:
    request = Request.read()
    with team.unanimous():
        if len(actions := set(team.gather(request.action))) > 1:
            raise InputError(
                f"the ranks' scripts call {' and '.join(sorted(actions))} at the same time; make "
                "the same calls on every rank"
            )
    config = _with_leaders_copies(config, request, team)
    answers = team.info.local_rank == request.local_rank
    if request.action == "evaluate":
        metrics = evaluate(config, team, _handover(request, True), shown=True)
        if answers:
            _answer(metrics)
        return
    if request.action == "generate":
        texts = generate.texts(config, team, _handover(request, True))
        if answers:
            _answer({"replies": texts})
        return
    listeners = []
    if answers:
        replies = os.open(Request.folder() / REPLIES, os.O_RDONLY)
        line = Line(replies, os.open(Request.folder() / EVENTS, os.O_WRONLY))
        listeners.append(Relay(line, "a callback", request.steers))
    train(config, team, listeners, _handover(request, evaluates(config)))


def _answer(result: dict[str, Any]) -> None:
    with writing(path := Request.folder() / RESULT):
        path.write_text(json.dumps(result))


def _handover(request: Request, evaluating: bool) -> Handover:
    rows = {
        split: SpooledRows(Path(path).open("rb"), f"{split}_dataset")  # noqa: SIM115
        for split, path in request.rows.items()
    }
    return Handover(
        rows.get("train"),
        rows.get("eval") if evaluating else None,
        Path(request.tokenizer) if request.tokenizer else None,
        request.origin,
        Reference(*request.reference) if request.reference else None,
    )


def _with_leaders_copies(config: SFTConfig, request: Request, team: Team) -> SFTConfig:
    """Each script draws its own new weights, such as LoRA's. As under DDP, rank 0's count."""
    own = {name: getattr(config, name) for name in request.origin if name != "model_revision"}
    leaders: dict[str, Any] = team.from_leader(lambda: own)
    if all(team.gather(all(Path(folder).is_dir() for folder in leaders.values()))):
        return replace(config, **leaders)
    digests = []
    for folder in own.values():
        for path in sorted(Path(folder).glob("*.safetensors")):
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    with team.unanimous():
        if any(other != digests for other in team.gather(digests)):
            raise InputError(
                "the loaded models differ between the nodes; call transformers.set_seed before "
                "get_peft_model or resize_token_embeddings, or give the model by name"
            )
    return config
