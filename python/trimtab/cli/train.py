"""trimtab train, as each rank runs it."""

import os
from collections.abc import Sequence
from pathlib import Path

from trimtab import trackers
from trimtab.handover import Handover
from trimtab.launch.spawn import EVENTS
from trimtab.launch.team import Team
from trimtab.preparation import Preparation
from trimtab.run_folder import RunFolder
from trimtab.settings.config import SFTConfig
from trimtab.trackers.listeners import EventWriter, Listener
from trimtab.training import Training


def run(
    config: SFTConfig, _options: set[str], team: Team, listeners: Sequence[Listener] = ()
) -> None:
    if EVENTS in os.environ:
        listeners = [*listeners, EventWriter(int(os.environ[EVENTS]))]
    with trackers.in_child(trackers.chosen(config) if team.leads else []) as reporting:
        train(config, team, [*listeners, *reporting] if team.leads else [], Handover())


def train(config: SFTConfig, team: Team, listeners: Sequence[Listener], handover: Handover) -> None:
    """The `listeners` are this rank's own."""
    folder = RunFolder(Path(config.output_dir))
    preparation: Preparation | None = None
    training: Training | None = None

    def tidy() -> None:
        if preparation and preparation.wrote_records:
            preparation.wrote_records = False
            if training and training.step > 0:
                training.close()
            else:
                folder.abandon()
        folder.release()

    team.last_actions.append(tidy)
    try:
        preparation = Preparation(config, team, folder, handover)
        training = Training(preparation.load(), team, folder, listeners)
        training.run()
    finally:
        tidy()
        team.last_actions.remove(tidy)
