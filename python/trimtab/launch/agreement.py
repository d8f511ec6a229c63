"""Makes sure, before training, that all ranks were given the same job."""

from importlib import metadata

from trimtab.launch.team import Team
from trimtab.settings.config import SETTINGS, SFTConfig, settings_with
from trimtab.settings.sources import INPUT_PATHS
from trimtab.settings.traits import Trait

# Nodes may differ in these. Of an input, what counts is whether it is given, and what it holds.
_OF_A_NODE = settings_with(Trait.PER_NODE)


def same_settings(team: Team, config: SFTConfig) -> None:
    settings = {name: getattr(config, name) for name in SETTINGS if name not in _OF_A_NODE}
    settings |= {name: "given" for name in INPUT_PATHS if settings.get(name) is not None}
    settings["the DeepSpeed JSON's recipe"] = repr(config.recipe)
    settings |= {f"the version of {name}": metadata.version(name) for name in ("trimtab", "torch")}
    team.for_engine().require_same(settings, "start every rank with the same settings")
