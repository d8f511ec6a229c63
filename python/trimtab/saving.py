"""Writes a trained model or adapter as a folder that Transformers or PEFT loads."""

import os
import shutil
from pathlib import Path
from typing import Any

from trimtab import hub
from trimtab.engine import engine
from trimtab.files import read_json_object, read_text, write_json
from trimtab.model import SourceModel
from trimtab.settings.config import SFTConfig


class Saver:
    def __init__(self, config: SFTConfig, model: SourceModel, eos_token_id: int | None) -> None:
        """Reads all that a save needs now, so that a bad file cannot end a finished run."""
        self._model = model
        source = model.repository.folder
        self._copied = [path for pattern in hub.TOKENIZER_FILES for path in source.glob(pattern)]
        self._template = (
            read_text(Path(config.chat_template_path)) if config.chat_template_path else None
        )
        default = engine.DType.float32 if model.lora else model.dtype
        self.dtype = engine.DType[config.save_dtype] if config.save_dtype else default
        self._weights_name = hub.ADAPTER_WEIGHTS if model.lora else hub.MODEL_WEIGHTS
        self._documents = self._adapter_documents(config) if model.lora else self._model_documents()
        if config.eos_token is not None:
            self._set_end_token(config.eos_token, eos_token_id)

    def _source_document(self, name: str) -> dict[str, Any]:
        path = self._model.repository.folder / name
        return read_json_object(path) if path.is_file() else {}

    def _adapter_documents(self, config: SFTConfig) -> dict[str, dict[str, Any]]:
        assert self._model.lora is not None
        repository = self._model.repository
        origin = {
            "base_model_name_or_path": repository.name,
            "revision": config.model_revision if repository.on_hub else None,
            "inference_mode": True,
        }
        return {hub.ADAPTER_CONFIG: self._model.lora.peft_config | origin}

    def _model_documents(self) -> dict[str, dict[str, Any]]:
        config = dict(self._model.config)
        for key in [key for key in ("dtype", "torch_dtype") if key in config] or ["torch_dtype"]:
            config[key] = self.dtype.name
        if self._model.settings.untie_head:
            config["tie_word_embeddings"] = False
        documents = {"config.json": config}
        if generation := self._source_document("generation_config.json"):
            documents["generation_config.json"] = generation
        return documents

    def _set_end_token(self, token: str, token_id: int | None) -> None:
        """The tokenizer names the new token, and generation stops at it as well as the old ones."""
        for name in ("config.json", "generation_config.json"):
            if document := self._documents.get(name):
                old = document.get("eos_token_id")
                others = [
                    i
                    for i in (old if isinstance(old, list) else [old])
                    if i not in (None, token_id)
                ]
                document["eos_token_id"] = [token_id, *others] if others else token_id
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            self._documents[name] = self._source_document(name) | {"eos_token": token}

    def write_weights(self, session: engine.Session, folder: Path) -> None:
        """All ranks call this, and each writes its own part of one file."""
        session.save(str(folder / self._weights_name), self.dtype)

    def write_documents(self, folder: Path) -> None:
        """Completes the folder, and returns once all of it is on disk."""
        for path in self._copied:
            copy = folder / path.relative_to(self._model.repository.folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
        for name, document in self._documents.items():
            write_json(folder / name, document)
        if self._template is not None:
            (folder / "chat_template.jinja").write_text(self._template, encoding="utf-8")
        for path in folder.rglob("*.*"):
            with path.open("rb") as file:
                os.fsync(file.fileno())
