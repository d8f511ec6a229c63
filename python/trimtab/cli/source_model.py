"""Finds and reads the files of the model that a job names, and gives them to the engine."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trimtab import hub
from trimtab.data.added_tokens import added_tokens
from trimtab.engine import engine
from trimtab.errors import intended
from trimtab.host.files import read_json_object
from trimtab.hub.module_names import first_matches
from trimtab.hub.provenance import Provenance, run_settings
from trimtab.settings import adapter_config
from trimtab.settings.config import LORA_SETTINGS, SFTConfig
from trimtab.settings.for_engine import console


class SourceModel:
    def __init__(
        self,
        config: SFTConfig,
        frozen: bool = False,
        tokenizer: bool = False,
        tokenizer_folder: Path | None = None,  # if not the model's or its adapter's
        origin: Mapping[str, str | None] | None = None,  # as a Handover has it
        merging: bool = False,
        generating: bool = False,
        words: int = 0,  # to which the vocabulary grows, if the settings add no tokens
    ) -> None:
        assert config.model_name_or_path is not None
        tokenizer |= any(
            (config.dataset_name, config.eval_dataset_name, config.additional_special_tokens)
        )
        model = hub.open_model(config.model_name_or_path, config.model_revision, tokenizer)
        files = _model_files(model)
        files.weights = lambda fetch: [] if config.random_weights else model.weight_files(fetch)
        name = config.adapter_name_or_path
        adapter = hub.open_adapter(name) if name is not None else None
        self.provenance = Provenance.of(adapter.folder) if adapter else Provenance()
        # The tokenizer that the model, with its adapter, was trained with.
        has_own = adapter and (adapter.folder / "tokenizer_config.json").is_file()
        self.folder, self.commit = model.folder, model.commit
        self.tokenizer_folder = (
            tokenizer_folder or (adapter if adapter and has_own else model).folder
        )
        adapter_files = _adapter_files(adapter, self.provenance, frozen) if adapter else None
        self.as_trained: dict[str, Any] = adapter_files.settings if adapter_files else {}
        method = _method(config, frozen, self.tokenizer_folder)
        method.tokens.size = method.tokens.size or words
        method.scores = None if merging else config.objective == "reward"
        if merging or generating or not frozen:  # evaluation has no use for these
            files.generation = _generation(model.folder)
            if adapter and adapter_files:
                adapter_files.generation = _generation(adapter.folder)
        self.pretrained = engine.Pretrained(
            files,
            adapter_files,
            method,
            _origin(origin or {}),
            console,
        )
        self.pretrained.require_divisible(config.tensor_parallel_size, config.nproc_per_node)
        self.vocabulary = self.pretrained.vocabulary


def _generation(folder: Path) -> dict[str, Any] | None:
    path = folder / hub.GENERATION_CONFIG
    return read_json_object(path) if path.is_file() else None


def _model_files(model: hub.Repository) -> engine.ModelFiles:
    files = engine.ModelFiles()
    files.name, files.commit, files.folder = model.name, model.commit, str(model.folder)
    files.config = read_json_object(model.folder / "config.json")
    return files


def _adapter_files(
    adapter: hub.Repository, provenance: Provenance, frozen: bool
) -> engine.AdapterFiles:
    files = engine.AdapterFiles()
    files.name, files.folder = adapter.name, str(adapter.folder)
    files.config, files.weights = adapter_config.read(adapter.folder), adapter.adapter_file()
    files.settings = provenance.settings or (run_settings(adapter.folder) if frozen else {})
    files.bases = provenance.bases
    return files


def _method(config: SFTConfig, frozen: bool, tokenizer_folder: Path) -> engine.Method:
    def if_given(name: str) -> bool | None:
        return bool(getattr(config, name)) if name in config.given else None

    method = engine.Method()
    method.frozen, method.use_peft, method.dtype = frozen, config.use_peft, config.dtype
    method.load_in_4bit = if_given("load_in_4bit")
    method.nested_quant = if_given("use_bnb_nested_quant")
    if "bnb_4bit_quant_type" in config.given:
        method.fp4 = config.bnb_4bit_quant_type == "fp4"
    method.noise = config.neftune_noise_alpha or 0
    method.balance, method.dropout = config.router_aux_loss_coef, not config.disable_dropout
    method.lora.settings = {name: getattr(config, name) for name in LORA_SETTINGS}
    method.lora.given = [name for name in LORA_SETTINGS if name in config.given]
    method.lora.rules.first_matches, method.lora.rules.intended = first_matches, intended
    if tokens := config.additional_special_tokens:
        if added := added_tokens(config, tokenizer_folder):
            method.tokens.ids, method.tokens.size = added.ids, added.size
        else:
            method.tokens.without_ids = len(tokens)
    return method


def _origin(origin: Mapping[str, str | None]) -> engine.Origin | None:
    if "model_name_or_path" not in origin:
        return None
    name, commit = origin["model_name_or_path"], origin.get("model_revision")

    def open_files() -> engine.ModelFiles:
        model = hub.open_model(str(name), commit, False)
        files = _model_files(model)
        files.weights = lambda _: model.weight_files(not model.on_hub)  # converts, but no download
        return files

    found = engine.Origin(name, commit)
    found.open = open_files
    return found
