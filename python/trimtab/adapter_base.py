"""Which model an adapter belongs to. On any other it gives numbers that nobody has trained."""

import contextlib

from trimtab import hub, identity
from trimtab.checkpoint import Checkpoint
from trimtab.engine import engine
from trimtab.errors import InputError
from trimtab.facts import Facts, difference
from trimtab.model import SourceModel
from trimtab.ranks.team import Team
from trimtab.settings.config import SFTConfig

_ADVICE = "give its own base model as model_name_or_path"
# These keys of config.json change no number that the checksums do not cover.
_FREE_KEYS = ("dtype", "_token_id", "architectures", "quantization_config", "dropout", "pdrop")


def require_its_base(model: SourceModel, facts: Facts) -> None:
    """`facts` are the model's identity. An adapter that records no base takes any."""
    if (folder := model.adapter_folder) is None:
        return
    differences = [_difference(facts, base) for base in model.provenance.bases]
    if not differences and hub.is_checkpoint(folder):
        Checkpoint(folder).require_same_model(model, facts, _ADVICE)
    if differences and all(differences) and (found := differences[0]):
        name, ours, theirs = found
        on_purpose = f"remove its {hub.ORIGIN}"
        if hub.is_checkpoint(folder):
            on_purpose = f"export it and {on_purpose}"
        raise InputError(
            f"{name} is {ours}, but {folder} was trained with {theirs}; {_ADVICE}, or to put it "
            f"on another on purpose, {on_purpose}"
        )


def _difference(ours: Facts, theirs: Facts) -> tuple[str, str, str] | None:
    """Transformers respells a config as it saves it, so only the keys that both have count."""
    if theirs.get("random_weights"):
        return None
    shared = {name for name in ours.keys() & theirs.keys() if not name.endswith(_FREE_KEYS)}
    return difference(
        *(
            identity.without_config(side) | {name: side[name] for name in sorted(shared)}
            for side in (ours, theirs)
        )
    )


def of_origin(loaded: SourceModel, name: str, revision: str | None) -> list[Facts]:
    """The model that a script's copy came from, if loading it has changed its numbers.

    The adapter will be put on that one. A copy that differs for no such reason is another model.
    """
    with contextlib.suppress(InputError):
        config = SFTConfig(model_name_or_path=name, model_revision=revision)
        origin = SourceModel(config, frozen=True)
        origin.weights(fetch=not origin.repository.on_hub)  # which converts, but downloads nothing
        narrowed = loaded.dtype not in (origin.dtype, engine.DType.float32)
        resized = loaded.config.get("vocab_size") != origin.config.get("vocab_size")
        if narrowed or resized or loaded.quantised_in_files:
            return [identity.of_model(origin, Team())]
    return []
