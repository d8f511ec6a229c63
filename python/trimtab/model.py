"""The model that a job names: its config, its adapters and where its weights come from."""

import contextlib
import json
from pathlib import Path

from trimtab import hub, mesh
from trimtab.engine import engine
from trimtab.errors import InputError
from trimtab.files import read_json_object
from trimtab.lora import resolve_lora
from trimtab.settings.config import SFTConfig
from trimtab.terminal import notice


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
        self._random = config.random_weights
        self._given_tokenizer = tokenizer_folder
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
            self.description = engine.Model(self.settings)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

        mesh.check(config, self.description)

        self.lora = resolve_lora(config, self.description) if config.use_peft else None
        if self.lora:
            self.settings.lora = self.lora.targets
            self.settings.lora_dropout = float(self.lora.peft_config["lora_dropout"])

        # Files that are here know their dtype better than the config does. If they are missing or
        # damaged the config has to do: the error comes when the weights are needed.
        self._weights: engine.WeightSource | None = None
        with contextlib.suppress(InputError):
            self.weights(fetch=False)

    @property
    def has_weights(self) -> bool:
        return self._weights is not None

    @property
    def tokenizer_folder(self) -> Path:
        """Where the tokenizer is that the model, with its adapter, was trained with."""
        if self._given_tokenizer:
            return self._given_tokenizer
        adapter = self.lora.folder if self.lora else None
        if adapter and (adapter / "tokenizer_config.json").is_file():
            return adapter
        return self.repository.folder

    @property
    def dtype(self) -> engine.DType:
        return self._weights.matrix_dtype if self._weights else self.description.dtype

    def weights(self, fetch: bool = True) -> engine.WeightSource:
        """Opens the weights' files, and checks their headers against the config."""
        if self._weights is None:
            files = [] if self._random else self.repository.weight_files(fetch)
            adapter_files = self.lora.files if self.lora else []
            self._weights = engine.WeightSource(self.settings, files, adapter_files)
            self.settings.untie_head = self._weights.unties_head
            if self._weights.unties_head:
                notice("the config ties the head to the embedding, but they differ: both are kept")
            if unused := self._weights.unused:
                notice(
                    f"the config has no place for {len(unused)} stored tensors, such as {unused[0]}"
                )
        return self._weights
