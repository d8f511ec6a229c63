"""A script's wait for its other copies, as each rank runs it. It is no command for people."""

from trimtab.errors import InputError
from trimtab.launch.team import Team
from trimtab.settings.config import SFTConfig

_CALL = "wait_for_everyone"


def run(_config: SFTConfig, _options: set[str], team: Team) -> None:
    with team.unanimous():
        if others := set(team.gather(_CALL)) - {_CALL}:
            raise InputError(
                f"the ranks' scripts call {min(others)} and {_CALL} at the same time; make the "
                "same calls on every rank"
            )
