"""The model that a job names: its config, its adapters and where its weights come from."""

import contextlib
import copy
import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from trimtab import hub, mesh, vocabulary
from trimtab.engine import engine
from trimtab.errors import InputError
from trimtab.host.files import read_json_object
from trimtab.host.terminal import notice
from trimtab.hub.provenance import Provenance, run_settings
from trimtab.lora import Lora, resolve_lora
from trimtab.settings.config import SFTConfig


class SourceModel:
    def __init__(
        self,
        config: SFTConfig,
        frozen: bool = False,
        tokenizer: bool = False,
        tokenizer_folder: Path | None = None,  # if not the model's or its adapter's
    ) -> None:
        """Reads config.json and local weights' headers; of tensors, only a doubly stored head."""
        assert config.model_name_or_path is not None
        self._job = config
        tokenizer |= any(
            (config.dataset_name, config.eval_dataset_name, config.additional_special_tokens)
        )
        self.repository = hub.open_model(
            config.model_name_or_path, config.model_revision, tokenizer
        )
        path = self.repository.folder / "config.json"
        self.config = read_json_object(path)
        self.settings = engine.ModelSettings()
        self.settings.config = json.dumps(self.config)
        self.settings.frozen = frozen
        try:
            self._stored = engine.Model(self.settings)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

        mesh.check(config, self._stored)

        name = config.adapter_name_or_path
        self._adapter = hub.open_adapter(name) if name is not None else None
        self.adapter_folder = self._adapter.folder if self._adapter else None
        self.provenance = Provenance.of(self._adapter.folder) if self._adapter else Provenance()
        self._job = config = self._quantised_as_trained(config, frozen)
        self.tokenizer_folder = tokenizer_folder or self._own_tokenizer_folder()
        self._tokens = vocabulary.new_tokens(config, self.tokenizer_folder, self._stored.vocabulary)
        self.lora: Lora | None = None
        self._resolve_method()
        self.settings.quantisation = _quantisation(config, self._stored, frozen)
        self.description = engine.Model(self.settings)

        # Files that are here know their dtype better than the config does. If they are missing or
        # damaged the config has to do: the error comes when the weights are needed.
        self._weights: engine.WeightSource | None = None
        with contextlib.suppress(InputError):
            self.weights(fetch=False)

    def _quantised_as_trained(self, config: SFTConfig, frozen: bool) -> SFTConfig:
        """An adapter has learned on its base's quantisation, and partly to make up for it."""
        recorded = self.provenance.settings
        if frozen and self.adapter_folder and not recorded:
            recorded = run_settings(self.adapter_folder)
        names = {"load_in_4bit", "use_bnb_nested_quant"} - config.given
        found: dict[str, Any] = {name: True for name in names if recorded.get(name) is True}
        return replace(config, **found)

    def _own_tokenizer_folder(self) -> Path:
        """Where the tokenizer is that the model, with its adapter, was trained with."""
        if self._adapter and (self._adapter.folder / "tokenizer_config.json").is_file():
            return self._adapter.folder
        return self.repository.folder

    def _resolve_method(self) -> None:
        """Decides what trains, and for how many words."""
        settings = self.settings
        settings.vocabulary = self._tokens.size
        if not self._job.use_peft:
            return
        tied = self._stored.tied_head and not settings.untie_head
        to_train = [] if settings.frozen else self._tokens.ids
        self.lora = lora = resolve_lora(self._job, self._stored, self._adapter, to_train, tied)
        settings.lora = lora.targets
        settings.lora_dropout = float(lora.peft_config["lora_dropout"])
        settings.lora_bias = engine.LoraBias[lora.peft_config["bias"]]
        settings.saved_modules = lora.extras.saved_modules
        settings.trained_tokens = lora.extras.tokens
        settings.token_modules = lora.extras.token_modules
        settings.vocabulary = vocabulary.size_with(lora, self._stored, self._tokens)
        if lora.folder and not settings.frozen:
            vocabulary.require_kept(lora, self._stored, settings.vocabulary, tied)

    def with_method(self, config: SFTConfig) -> Self:
        """The same model with LoRA or quantisation turned on, for planning only."""
        other = copy.copy(self)
        other._job, other.settings = config, engine.ModelSettings(self.settings)
        other._resolve_method()
        other.settings.quantisation = _quantisation(config, self._stored, self.settings.frozen)
        other.description = engine.Model(other.settings)
        return other

    def require_fits_origin(self, name: str) -> None:
        """A loaded model's adapter will be put on the model that it was loaded from."""
        if self.lora is None:
            return
        try:
            config = read_json_object(hub.open_model(name, None, False).folder / "config.json")
        except InputError:
            return
        size, rows = self.description.vocabulary, config.get("vocab_size")
        if not isinstance(rows, int) or self._stored.vocabulary <= rows:
            return
        tied = self._stored.tied_head and not self.settings.untie_head
        if not vocabulary.is_kept(self.lora, self._stored, rows, size, tied):
            raise InputError(
                f"the model was resized from {rows} to {size} words, whose new rows its adapter "
                "would neither train nor save; drop resize_token_embeddings and give "
                "additional_special_tokens, or name the embedding and the head in modules_to_save"
            )

    @property
    def has_weights(self) -> bool:
        return self._weights is not None

    @property
    def dtype(self) -> engine.DType:
        return self._weights.base.matrix_dtype if self._weights else self.description.dtype

    @property
    def resized(self) -> bool:
        return self.description.vocabulary != self._stored.vocabulary

    @property
    def stored_tied(self) -> bool:
        """Whether config.json ties the head to the embedding."""
        return self._stored.tied_head

    @property
    def frozen_dtype(self) -> engine.DType:
        """That to which the job rounds frozen weights."""
        wanted = self._job.dtype
        return engine.DType[wanted] if wanted in ("bfloat16", "float16") else self.dtype

    @property
    def base_settings(self) -> dict[str, Any]:
        """The settings that give the frozen weights as this job has them."""
        kinds, kind = engine.Quantisation, self.settings.quantisation
        return {
            "dtype": self._job.dtype,
            "load_in_4bit": kind != kinds.none,
            "use_bnb_nested_quant": kind == kinds.nested_nf4,
        }

    @property
    def quantised_in_files(self) -> bool:
        return self._stored.quantisation != engine.Quantisation.none

    def weights(self, fetch: bool = True) -> engine.WeightSource:
        """Opens the weights' files, and checks their headers against the config."""
        if self._weights is None:
            files = [] if self._job.random_weights else self.repository.weight_files(fetch)
            adapter_files = self.lora.files if self.lora else []
            weights = engine.WeightSource(self.settings, files, adapter_files)
            if weights.base.unties_head:
                notice("the config ties the head to the embedding, but they differ: both are kept")
                self.settings.untie_head = True
                self._resolve_method()
                self.description = engine.Model(self.settings)
                weights = engine.WeightSource(self.settings, files, adapter_files)
            if unused := weights.base.unused:
                notice(
                    f"the config has no place for {len(unused)} stored tensors, such as {unused[0]}"
                )
            self._weights = weights
        return self._weights


def _quantisation(config: SFTConfig, stored: engine.Model, frozen: bool) -> engine.Quantisation:
    kinds = engine.Quantisation
    wanted = kinds.nested_nf4 if config.use_bnb_nested_quant else kinds.nf4
    in_files = stored.quantisation != kinds.none
    if not (in_files or config.load_in_4bit):
        return kinds.none
    if not (config.use_peft or frozen):
        cause = f"{config.model_name_or_path} is quantised" if in_files else "load_in_4bit is true"
        other = "use the original weights" if in_files else "drop load_in_4bit"
        raise InputError(
            f"{cause}, and 4-bit weights cannot be trained; add --use_peft, or {other}"
        )
    if not in_files:
        return wanted
    if (
        config.load_in_4bit
        and "use_bnb_nested_quant" in config.given
        and wanted != stored.quantisation
    ):
        notice("use_bnb_nested_quant has no effect, as the model's files are quantised already")
    return stored.quantisation
