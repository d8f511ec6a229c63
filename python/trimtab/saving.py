"""What goes into a folder that Transformers or PEFT loads, besides the weights."""

import json
import os
import shutil
from pathlib import Path
from typing import IO, Any

from trimtab import hub
from trimtab.data.added_tokens import tokenizer_files
from trimtab.engine import engine
from trimtab.files import read_json_object, sync, write_json
from trimtab.model import SourceModel
from trimtab.settings.chat_template import read_template
from trimtab.settings.config import SFTConfig

_GENERATION = "generation_config.json"


def model_format(adapter: bool, dtype: engine.DType, shard_bytes: int) -> engine.ModelFormat:
    """PEFT reads an adapter from one file only."""
    stem, limit = ("adapter_model", 2**62) if adapter else ("model", shard_bytes)
    return engine.ModelFormat(stem, dtype, limit)


def bytes_of(dtype: engine.DType) -> int:
    return 4 if dtype == engine.DType.float32 else 2


def with_dtype(config: dict[str, Any], dtype: engine.DType) -> dict[str, Any]:
    keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["torch_dtype"]
    return config | dict.fromkeys(keys, dtype.name)


def copy_into(path: Path, source: IO[bytes]) -> None:
    path.parent.mkdir(exist_ok=True)
    source.seek(0)
    with path.open("wb") as copy:
        shutil.copyfileobj(source, copy)
    sync(path)


class Saver:
    def __init__(
        self,
        config: SFTConfig,
        model: SourceModel,
        eos_token_id: int | None,
        merged: bool = False,
    ) -> None:
        """Reads or opens all that a save needs now: the source may be gone by then."""
        self._model = model
        self._source = model.tokenizer_folder
        self._copied = tokenizer_files(config, self._source)
        self._copied_bytes = sum(file.seek(0, os.SEEK_END) for file in self._copied.values())
        self._template = (
            read_template(config.chat_template_path) if config.chat_template_path else None
        )
        self.adapter = model.lora is not None and not merged
        default = engine.DType.float32 if self.adapter else model.dtype
        self.dtype = engine.DType[config.save_dtype] if config.save_dtype else default
        self.format = model_format(self.adapter, self.dtype, config.max_shard_size)
        self.documents = (
            self._adapter_documents(config) if self.adapter else self._model_documents()
        )
        if config.eos_token is not None:
            self._set_end_token(config.eos_token, eos_token_id)

    def bytes_for(self, parameters: int) -> int:
        return self._copied_bytes + parameters * bytes_of(self.dtype)

    def _source_document(self, name: str) -> dict[str, Any]:
        for folder in (self._source, self._model.repository.folder):
            if (folder / name).is_file():
                return read_json_object(folder / name)
        return {}

    def _adapter_documents(self, config: SFTConfig) -> dict[str, dict[str, Any]]:
        assert self._model.lora is not None
        repository = self._model.repository
        origin = {
            "base_model_name_or_path": repository.name,
            "revision": config.model_revision if repository.on_hub else None,
            "inference_mode": True,
        }
        documents = {hub.ADAPTER_CONFIG: self._model.lora.peft_config | origin}
        inherited = self._source != repository.folder and (self._source / _GENERATION).is_file()
        if config.eos_token is not None or inherited:  # for a merge to find
            documents[_GENERATION] = self._source_document(_GENERATION)
        return documents

    def _model_documents(self) -> dict[str, dict[str, Any]]:
        config = with_dtype(self._model.config, self.dtype)
        config.pop("quantization_config", None)  # a merge writes what was quantised in full
        if self._model.resized:
            config["vocab_size"] = self._model.description.vocabulary
        if self._model.settings.untie_head:
            config["tie_word_embeddings"] = False
        documents = {"config.json": config}
        if generation := self._source_document(_GENERATION):
            documents[_GENERATION] = generation
        return documents

    def _set_end_token(self, token: str, token_id: int | None) -> None:
        """The tokenizer names the new token, and generation stops at it as well as the old ones."""
        for name in {"config.json", _GENERATION} & self.documents.keys():
            old = self.documents[name].get("eos_token_id")
            others = [
                i for i in (old if isinstance(old, list) else [old]) if i not in (None, token_id)
            ]
            self.documents[name]["eos_token_id"] = [token_id, *others] if others else token_id
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            self.documents[name] = self._tokenizer_document(name) | {"eos_token": token}

    def _tokenizer_document(self, name: str) -> dict[str, Any]:
        if name not in self._copied:
            return {}
        self._copied[name].seek(0)
        return dict(json.load(self._copied[name]))

    def write_documents(self, folder: Path) -> None:
        """Returns once they are on disk."""
        for relative, file in self._copied.items():
            copy_into(folder / relative, file)
        for name, document in self.documents.items():
            write_json(folder / name, document)
        if self._template is not None:
            (folder / "chat_template.jinja").write_text(self._template, encoding="utf-8")
            sync(folder / "chat_template.jinja")
