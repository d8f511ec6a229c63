"""A job's ranks as data-parallel groups of tensor-parallel ones."""

from trimtab.engine import engine
from trimtab.errors import InputError
from trimtab.launch.team import Team
from trimtab.settings.config import SFTConfig


def check(config: SFTConfig, model: engine.Model) -> None:
    size, local = config.tensor_parallel_size, config.nproc_per_node
    if local % size == 0 and model.divides_among(size):
        return
    possible = [count for count in range(1, model.heads + 1) if model.divides_among(count)]
    here = [count for count in possible if local % count == 0]
    advice = f"here it can be {_either(here)}"
    if size in possible:
        problem = f"a tensor group stays within a node, which has {local} rank{'s' * (local > 1)}"
        advice += f", or start a multiple of {size} ranks on each node with nproc_per_node"
    else:
        problem = (
            f"the model's {model.heads} heads and {model.kv_heads} key-value heads cannot be "
            "divided among that many ranks"
        )
        if here != possible:
            advice += f"; with another nproc_per_node, {_either(possible[1:])}"
    raise InputError(f"tensor_parallel_size is {size}, but {problem}; {advice}")


def _either(counts: list[int]) -> str:
    *others, last = map(str, counts)
    return f"{', '.join(others)} or {last}" if others else last


def communicators(
    config: SFTConfig, model: engine.Model, team: Team
) -> list[engine.Communicator | None]:
    """In the order of the engine's axes. Every rank calls this; the first call connects them."""
    tensor = config.tensor_parallel_size
    return [
        team.subgroup(config.data_ranks, stride=tensor),
        team.subgroup(tensor),
        team.subgroup(model.kv_copies(tensor)),
        team.subgroup(config.ranks),
    ]
