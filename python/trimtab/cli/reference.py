"""The model that dpo and kto hold a policy against, if it is not the job's own at its start."""

from dataclasses import replace
from pathlib import Path

from trimtab import hub
from trimtab.cli.handover import Handover
from trimtab.cli.source_model import SourceModel
from trimtab.engine import engine
from trimtab.errors import InputError
from trimtab.hub.provenance import Provenance, Reference
from trimtab.settings.config import LORA_SETTINGS, SFTConfig
from trimtab.settings.subject import base_of

_QUANTISING = ("load_in_4bit", "use_bnb_nested_quant", "bnb_4bit_quant_type")


def _named(config: SFTConfig) -> Reference | None:
    name = config.ref_model_name_or_path
    if name is None or not config.has_reference:
        return None
    if not Path(name, hub.ADAPTER_CONFIG).is_file():
        return Reference(name, config.model_revision if name == config.model_name_or_path else None)
    return Reference(*base_of(name), adapter=name)


def of_training(config: SFTConfig, model: SourceModel) -> engine.Pretrained | None:
    named = _named(config)
    return _opened(named, config, model) if named else None


def of_evaluation(
    config: SFTConfig, model: SourceModel, handover: Handover
) -> engine.Pretrained | None:
    """By default that of the run that trained the model, or else an adapter's base."""
    if not config.has_reference:
        return None
    has_adapter = config.adapter_name_or_path is not None
    provenance = model.provenance if has_adapter else Provenance.of(model.folder)
    recorded = provenance.reference
    found = _named(config) or handover.reference or recorded
    if found is None and has_adapter and "reference" not in provenance.settings:
        found = Reference()
    if found is None:
        raise InputError(
            f"{config.objective} needs the model that this one was trained from, which its folder "
            "does not name; give that model or adapter as ref_model_name_or_path"
        )
    try:
        return _opened(replace(found, grows=bool(recorded and recorded.grows)), config, model)
    except InputError as error:
        raise InputError(f"the reference: {error}; ref_model_name_or_path names another") from None


def record(config: SFTConfig, model: SourceModel, handover: Handover) -> Reference | None:
    """For a later evaluation. None for what only a script has held."""

    def lasting(setting: str) -> str | None:
        name = handover.origin.get(setting, getattr(config, setting))
        return str(Path(name).absolute()) if name and Path(name).exists() else name

    grows = bool(config.additional_special_tokens)
    if config.ref_model_name_or_path is not None:
        named = _named(replace(config, ref_model_name_or_path=lasting("ref_model_name_or_path")))
        return named and replace(named, grows=grows)
    name, adapter = lasting("model_name_or_path"), lasting("adapter_name_or_path")
    if config.use_peft:
        is_lost = config.adapter_name_or_path and not adapter
        return None if is_lost else Reference(adapter=adapter, grows=grows)
    commit = handover.origin.get("model_revision", model.commit)
    return Reference(name, commit, grows=grows) if name else None


def _opened(reference: Reference, config: SFTConfig, model: SourceModel) -> engine.Pretrained:
    """It is quantised as the model is."""
    unset = (name for name in _QUANTISING if name not in config.given)
    inherited = {name: value for name in unset if (value := model.as_trained.get(name))}
    own = replace(
        config,
        model_name_or_path=reference.model or config.model_name_or_path,
        model_revision=reference.revision if reference.model else config.model_revision,
        adapter_name_or_path=reference.adapter,
        use_peft=reference.adapter is not None,
        router_aux_loss_coef=None,
        dataset_name=None,
        eval_dataset_name=None,
        **inherited,
        given=config.given.difference(LORA_SETTINGS).union(inherited),
    )
    words = model.vocabulary if reference.grows else 0
    return SourceModel(own, True, tokenizer_folder=model.tokenizer_folder, words=words).pretrained
