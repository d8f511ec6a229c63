"""Makes sure, before training, that all ranks were given the same job."""

from importlib import metadata

from trimtab.errors import InputError
from trimtab.facts import Facts, difference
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
    _require_same(team, settings, "start every rank with the same settings")


def same_rows(team: Team, facts: Facts) -> None:
    _require_same(team, facts, "give every rank all the rows, and the same tokenizer")


def same_model(team: Team, facts: Facts) -> None:
    _require_same(team, facts, "give every rank the same model")


def _require_same(team: Team, facts: Facts, advice: str) -> None:
    found = difference(team.from_leader(lambda: facts), facts)
    with team.unanimous():
        for rank, differs in enumerate(team.gather(found)):
            if differs:
                name, first, other = differs
                raise InputError(
                    f"the ranks differ: {name} is {first} on rank 0, but {other} on rank {rank}; "
                    f"{advice}"
                )
