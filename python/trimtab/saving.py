"""What goes into a folder that Transformers or PEFT loads, besides the weights."""

import io
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from trimtab import hub
from trimtab.data.added_tokens import tokenizer_files
from trimtab.data.dataset import Dataset
from trimtab.engine import engine
from trimtab.errors import writing
from trimtab.host.files import read_json_object, sync, write_json
from trimtab.hub.provenance import OF_ROWS, Provenance
from trimtab.model import SourceModel
from trimtab.settings.chat_template import read_template
from trimtab.settings.config import SFTConfig
from trimtab.special_tokens import SpecialTokens, generation_from

_TEMPLATE = "chat_template.jinja"
_NAMING_TOKENS = ("tokenizer_config.json", "special_tokens_map.json")


def model_format(
    adapter: bool, dtype: engine.DType, shard_bytes: int, seed: int, base_dtype: str | None
) -> engine.ModelFormat:
    """PEFT reads an adapter from one file only."""
    stem, limit = ("adapter_model", 2**62) if adapter else ("model", shard_bytes)
    return engine.ModelFormat(
        stem, dtype, limit, seed, engine.DType[base_dtype] if base_dtype else None
    )


def bytes_of(dtype: engine.DType) -> int:
    return 4 if dtype == engine.DType.float32 else 2


def with_dtype(config: dict[str, Any], dtype: engine.DType) -> dict[str, Any]:
    keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["torch_dtype"]
    return config | dict.fromkeys(keys, dtype.name)


def copy_into(path: Path, source: IO[bytes]) -> None:
    path.parent.mkdir(exist_ok=True)
    source.seek(0)
    with writing(path), path.open("wb") as copy:
        shutil.copyfileobj(source, copy)
    sync(path)


class Saver:
    def __init__(self, config: SFTConfig, model: SourceModel, dataset: Dataset | None) -> None:
        """For a run on the dataset, or without one for a merge.

        Reads or opens all that a save needs now: the source may be gone by then.
        """
        self._model = model
        self._copied = tokenizer_files(config, model.tokenizer_folder)
        if config.chat_template_path:
            self._copied[_TEMPLATE] = io.BytesIO(read_template(config.chat_template_path).encode())
        self._copied_bytes = sum(file.seek(0, os.SEEK_END) for file in self._copied.values())

        self.adapter = model.lora is not None and dataset is not None
        default = engine.DType.float32 if self.adapter else model.dtype
        self.dtype = engine.DType[config.save_dtype] if config.save_dtype else default
        # Of what an adapter trains in place of its base's weights, if that is not `dtype`.
        self.base_dtype: str | None = None
        if self.adapter and config.save_dtype is None and model.frozen_dtype != self.dtype:
            self.base_dtype = model.frozen_dtype.name
        self.format = model_format(
            self.adapter, self.dtype, config.max_shard_size, config.seed, self.base_dtype
        )
        self.documents = self._adapter_documents() if self.adapter else self._model_documents()
        if config.use_cache is not None and not self.adapter:
            self.documents["config.json"]["use_cache"] = config.use_cache
        self.provenance = Provenance(settings=model.base_settings if self.adapter else {})
        self._set_tokens(
            SpecialTokens.of_run(config, dataset)
            if dataset
            else SpecialTokens.of_generation(self._generation(model.adapter_folder))
        )
        if dataset is None:  # a merge's rows are written as its adapter's were
            recorded = model.provenance.settings
            self.provenance.settings.update({n: recorded[n] for n in OF_ROWS if n in recorded})
        elif dataset.template_date:
            self.provenance.settings["template_date"] = dataset.template_date

    def bytes_for(self, parameters: int) -> int:
        return self._copied_bytes + parameters * bytes_of(self.dtype)

    def _adapter_documents(self) -> dict[str, dict[str, Any]]:
        assert self._model.lora is not None
        repository = self._model.repository
        origin = {
            "base_model_name_or_path": repository.name,
            "revision": repository.commit,
            "inference_mode": True,
        }
        return {hub.ADAPTER_CONFIG: self._model.lora.peft_config | origin}

    def _model_documents(self) -> dict[str, dict[str, Any]]:
        config = with_dtype(self._model.config, self.dtype)
        config.pop("quantization_config", None)  # a merge writes what was quantised in full
        if self._model.resized:
            config["vocab_size"] = self._model.description.vocabulary
        if self._model.settings.untie_head:
            config["tie_word_embeddings"] = False
        return {"config.json": config}

    @staticmethod
    def _generation(*folders: Path | None) -> dict[str, Any]:
        paths = (folder / hub.GENERATION_CONFIG for folder in folders if folder)
        return next((read_json_object(path) for path in paths if path.is_file()), {})

    def _set_tokens(self, tokens: SpecialTokens) -> None:
        model = self._model
        generation = self._generation(model.adapter_folder, model.repository.folder)
        generation = tokens.in_config(generation or generation_from(model.config))
        if generation:
            self.documents[hub.GENERATION_CONFIG] = generation
        if not self.adapter:
            self.documents["config.json"] = tokens.in_config(self.documents["config.json"])
        if tokens.eos or tokens.pad or tokens.reply_end:
            self._name_in_tokenizer(tokens)

    def _name_in_tokenizer(self, tokens: SpecialTokens) -> None:
        named = {name: json.loads(self._copied_text(name) or "{}") for name in _NAMING_TOKENS}
        own_end = next(filter(None, (keys.get("eos_token") for keys in named.values())), None)
        own_end = own_end.get("content") if isinstance(own_end, dict) else own_end
        template = self._copied_text(_TEMPLATE) or named[_NAMING_TOKENS[0]].get("chat_template")
        # An end token that only the tokenizer's class knows could not be put back for `eval`.
        tokens = tokens if own_end else replace(tokens, reply_end=None)
        if changes := tokens.in_tokenizer(own_end, str(template)):
            self.documents |= {name: keys | changes for name, keys in named.items()}
        if "eos_token" in changes and tokens.eos is None:
            self.provenance.settings["eos_token"] = own_end

    def _copied_text(self, name: str) -> str:
        if name not in self._copied:
            return ""
        self._copied[name].seek(0)
        return self._copied[name].read().decode("utf-8-sig")

    def write_documents(self, folder: Path, step: int | None = None) -> None:
        """Returns once they are on disk."""
        for relative, file in self._copied.items():
            copy_into(folder / relative, file)
        for name, document in self.documents.items():
            write_json(folder / name, document)
        write_json(folder / hub.ORIGIN, vars(replace(self.provenance, step=step)))
