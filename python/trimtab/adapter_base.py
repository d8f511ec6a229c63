"""Which model an adapter belongs to. On any other it gives numbers that nobody has trained."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType

from trimtab import hub, identity
from trimtab.checkpoint import Checkpoint
from trimtab.engine import engine
from trimtab.errors import InputError
from trimtab.facts import Facts, difference
from trimtab.launch.team import Team
from trimtab.model import SourceModel
from trimtab.run_folder import RunFolder
from trimtab.settings.config import SFTConfig

# These keys of config.json change no number that the checksums do not cover.
_FREE_KEYS = (
    *("dtype", "_token_id", "architectures", "quantization_config", "dropout", "pdrop"),
    *("head_dim", "pretraining_tp"),
)

Origin = Mapping[str, str | None]  # as a Handover has it


def require_its_base(
    model: SourceModel, facts: Facts, origin: Origin = MappingProxyType({})
) -> None:
    """`facts` are the model's identity. An adapter that records no base takes any."""
    if (folder := model.adapter_folder) is None:
        return
    bases, sampled, way_out = model.provenance.bases, False, f"remove its {hub.ORIGIN}"
    if not bases and (checkpoint := _checkpoint_of(folder)):
        bases, sampled = [checkpoint.job["model"]], checkpoint.is_of_first_release
        way_out = "copy it away from its checkpoints"
    if hub.is_checkpoint(folder):
        way_out = "export it" if sampled else f"export it and remove its {hub.ORIGIN}"

    def identity_of(source: SourceModel) -> Facts:
        if sampled:
            return identity.of_model_by_samples(source)
        return facts if source is model else identity.of_model(source, Team())

    differences = [_difference(identity_of(model), base) for base in bases]
    if not (differences and all(differences) and (found := differences[0])):
        return
    if source := origin_of(model, origin):
        as_stored = identity_of(source)
        if not all(_difference(as_stored, base) for base in bases):
            return
    name, ours, theirs = found
    raise InputError(
        f"{name} is {ours}, but {folder} was trained with {theirs}; give its own base model as "
        f"model_name_or_path, or to put it on another on purpose, {way_out}"
    )


def _checkpoint_of(folder: Path) -> Checkpoint | None:
    """The first release recorded an adapter's base only in the checkpoints of its run."""
    if hub.is_checkpoint(folder):
        return Checkpoint(folder)
    for path in reversed(RunFolder(folder).checkpoints().values()):
        with contextlib.suppress(InputError):
            found = Checkpoint(path)
            # Without a config it is of a script's copy, which loading may have changed.
            by_name = found.job["model"] != identity.without_config(found.job["model"])
            return found if found.is_of_first_release and by_name else None
    return None


def _difference(ours: Facts, theirs: Facts) -> tuple[str, str, str] | None:
    """Transformers respells a config as it saves it, so only the keys that both have count."""
    if theirs.get("random_weights"):
        return None
    shared = {name for name in ours.keys() & theirs.keys() if not name.endswith(_FREE_KEYS)}
    if any(side.get("config.json's use_sliding_window") is False for side in (ours, theirs)):
        shared.discard("config.json's sliding_window")  # which it then saves as null
    return difference(
        *(
            identity.without_config(side) | {name: side[name] for name in sorted(shared)}
            for side in (ours, theirs)
        )
    )


def origin_of(loaded: SourceModel, origin: Origin) -> SourceModel | None:
    """The model that a script's copy came from, if loading it has changed its numbers.

    An adapter of either belongs to both. A copy that differs for no such reason is another model.
    """
    if not (name := origin.get("model_name_or_path")):
        return None
    with contextlib.suppress(InputError):
        config = SFTConfig(model_name_or_path=name, model_revision=origin.get("model_revision"))
        source = SourceModel(config, frozen=True)
        source.weights(fetch=not source.repository.on_hub)  # which converts, but downloads nothing
        narrowed = loaded.dtype not in (source.dtype, engine.DType.float32)
        resized = loaded.config.get("vocab_size") != source.config.get("vocab_size")
        if narrowed or resized or loaded.quantised_in_files:
            return source
    return None
