"""Facts that tell one model, adapter or dataset from another, by names that people can read.

Checkpoints store them, so a name or a value that changes here needs a migration of the format.
"""

from trimtab.data.dataset import Dataset
from trimtab.engine import DEFAULT_THREADS, engine
from trimtab.facts import Facts
from trimtab.launch.team import Team
from trimtab.model import SourceModel

_INCIDENTAL = ("transformers_version", "_name_or_path", "use_cache")
_OF_AN_ADAPTER = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")


def of_model(model: SourceModel, team: Team) -> Facts:
    """It reads every weight. The ranks of a node that have the same files divide them."""
    base, info = model.weights().base, team.info
    folders = team.on_node(str(model.repository.folder.resolve()))
    share, shares = (info.local_rank, info.local_ranks) if len(set(folders)) == 1 else (0, 1)
    own = base.checksums(share, shares, max(1, DEFAULT_THREADS // info.local_ranks))
    found = team.on_node(own)
    sums = own if shares == 1 else {name: part[name] for part in found for name in part}
    return _of_model(model, dict(sorted(sums.items())))


def of_model_by_samples(model: SourceModel) -> Facts:
    return _of_model(model, model.weights().base.sampled_checksums())


def _of_model(model: SourceModel, sums: dict[str, str]) -> Facts:
    config = {key: value for key, value in model.config.items() if key not in _INCIDENTAL}
    return (
        {f"config.json's {key}": value for key, value in config.items()}
        | {"random_weights": not sums}
        | {f"the checksum of {name}": value for name, value in sums.items()}
    )


def without_config(facts: Facts) -> Facts:
    """For a model that a script has loaded: Transformers respells its config."""
    return {name: value for name, value in facts.items() if not name.startswith("config.json's ")}


def of_adapter(model: SourceModel) -> Facts:
    """What is at its default is left out, as it is in checkpoints from before it could be set."""
    size = {"the vocabulary's size": model.description.vocabulary} if model.resized else {}
    if model.lora is None:
        return {"use_peft": False} | size
    facts = {f"LoRA's {key}": model.lora.peft_config.get(key) or None for key in _OF_AN_ADAPTER}
    adapted = {f"whether {target.module} is adapted": True for target in model.lora.targets}
    extras = model.lora.extras
    facts |= {f"whether {module} is saved": True for module in extras.saved_modules}
    if extras.tokens:
        facts["the list of trained tokens"] = extras.tokens
    if model.settings.lora_bias != engine.LoraBias.none:
        facts["lora_bias"] = model.settings.lora_bias.name
    if model.settings.quantisation != engine.Quantisation.none:
        facts["the quantisation"] = model.settings.quantisation.name
    return {"use_peft": True} | facts | adapted | size


def of_rows(dataset: Dataset, split: str) -> Facts:
    if split not in dataset.splits:
        return {}
    summary, digest = dataset.splits[split], dataset.digest(split)[:16]
    return {f"the {split} data": f"{summary.rows} rows, {summary.tokens} tokens, hash {digest}"}
