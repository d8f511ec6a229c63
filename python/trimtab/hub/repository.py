"""A model or adapter in a folder or on the hub, and the names of its files."""

import glob
import re
import reprlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.errors import InputError
from trimtab.host import child
from trimtab.host.files import read_json_object
from trimtab.host.terminal import notice
from trimtab.hub import client, pickled

# Of a multimodal model. They travel with its tokenizer, which is one part of its processor.
PROCESSOR_CONFIG = "processor_config.json"
PROCESSOR_FILES = (PROCESSOR_CONFIG, "preprocessor_config.json", "video_preprocessor_config.json")
PROCESSOR_TEMPLATE = "chat_template.json"  # read, but saved as chat_template.jinja
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    PROCESSOR_TEMPLATE,
    *PROCESSOR_FILES,
)
MODEL_WEIGHTS = "model.safetensors"
MODEL_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
WEIGHT_ENTRIES = (MODEL_INDEX, MODEL_WEIGHTS, ADAPTER_WEIGHTS)  # what a loader looks for
PICKLED_WEIGHTS = "pytorch_model.bin"
PICKLED_INDEX = "pytorch_model.bin.index.json"
PICKLED_ADAPTER = "adapter_model.bin"
PICKLED_ENTRIES = (PICKLED_INDEX, PICKLED_WEIGHTS, PICKLED_ADAPTER)  # and what it looks for next
MANIFEST = "manifest.json"
GENERATION_CONFIG = "generation_config.json"
ORIGIN = "trimtab.json"  # beside a saved adapter: its base's checksums and quantisation
_LARGEST_JSON = 16 * 2**20  # bytes of an index or an adapter's config


def is_checkpoint(folder: Path) -> bool:
    """Also true of a damaged one, unless what is left is a whole model or adapter."""
    if any(folder.glob("state-*-of-*.safetensors")):
        return True
    whole = any((folder / name).exists() for name in (*WEIGHT_ENTRIES, *PICKLED_ENTRIES))
    return (folder / MANIFEST).is_file() and not whole


def tokenizer_files(folder: Path) -> list[Path]:
    return [path for pattern in TOKENIZER_FILES for path in sorted(folder.glob(pattern))]


def processor_template(folder: Path) -> str | None:
    """The chat template in the files that only a processor reads."""
    for path in (folder / PROCESSOR_CONFIG, folder / PROCESSOR_TEMPLATE):
        template = read_json_object(path).get("chat_template") if path.is_file() else None
        if not isinstance(template, str | None):
            raise InputError(f'"chat_template" in {path} must be text; download or copy it again')
        if template:
            return template
    return None


@dataclass(frozen=True)
class Repository:
    """A model or adapter whose small files are on this machine."""

    name: str  # as Transformers and PEFT can load it from anywhere: a hub name or absolute path
    folder: Path
    on_hub: bool
    # The hub's cache may hold only some of a commit's files. As client.download gives them:
    listing: Collection[str] | None = None
    doubt: str | None = None
    unknown: Collection[str] = ()

    @property
    def commit(self) -> str | None:
        """The hub's client names a folder after the commit that it holds."""
        return self.folder.name if self.on_hub else None

    @staticmethod
    def open(name: str, revision: str | None, files: list[str]) -> "Repository":
        """`files` are fetched if `name` is on the hub. The first of them has to exist."""
        path = Path(name)
        if path.is_dir():
            if revision not in (None, "main"):
                raise InputError(f"model_revision is for hub models, but {name} is a folder")
            repository = Repository(str(path.absolute()), path.absolute(), on_hub=False)
        elif path.exists():
            raise InputError(f"{name} is a file; name the folder that holds {files[0]}")
        elif name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise InputError(f"there is no folder {name}; name a folder or a hub repository")
        else:
            found = child.call(client.download, name, revision, files)
            repository = Repository(name, Path(found.pop("folder")), on_hub=True, **found)
        repository._require_known(files[0])
        if not (repository.folder / files[0]).is_file():
            hint = "check the name"
            if repository._has(ADAPTER_CONFIG):
                hint = "it is an adapter: give it as adapter_name_or_path, beside its base model"
            raise InputError(f"{name} has no {files[0]}; {hint}")
        return repository

    def weight_files(self, fetch: bool) -> list[str]:
        """A model's safetensors files. With `fetch`, downloaded or converted if need be."""
        if not self.on_hub and is_checkpoint(self.folder):
            return [str(self.folder / MANIFEST)]
        # In the order in which Transformers looks for them.
        entries = (MODEL_WEIGHTS, MODEL_INDEX, PICKLED_WEIGHTS, PICKLED_INDEX)
        paths = self._files([next(filter(self._has, entries), MODEL_WEIGHTS)], fetch)
        if paths[0].suffix == ".json":
            paths = self._files(_shard_names(paths[0]), fetch)
        return [str(pickled.as_safetensors(path, fetch)) for path in paths]

    def adapter_file(self) -> str:
        """An adapter's safetensors file, downloaded or converted if need be."""
        name = next(filter(self._has, (ADAPTER_WEIGHTS, PICKLED_ADAPTER)), ADAPTER_WEIGHTS)
        return str(pickled.as_safetensors(self._files([name], fetch=True)[0]))

    def _has(self, name: str) -> bool:
        return (self.folder / name).is_file() if self.listing is None else name in self.listing

    def _files(self, names: list[str], fetch: bool) -> list[Path]:
        paths = [self.folder / name for name in names]
        if fetch and self.listing and all(map(self._has, names)) and _first_missing(paths):
            child.call(client.download, self.name, self.commit, list(map(glob.escape, names)))
        if missing := _first_missing(paths):
            if self.doubt:
                raise InputError(f"{missing.name} is needed, but {self.doubt}")
            absent = next((name for name in names if not self._has(name)), missing.name)
            hint = "check the name" if self.on_hub else "download or copy it again"
            raise InputError(f"{self.name} has no {absent}; {hint}")
        return paths

    def _require_known(self, name: str) -> None:
        if name in self.unknown:
            raise InputError(f"{name} is needed, but {self.doubt}")

    def _note_unknown(self, *names: str) -> None:
        """Many repositories have none of these, and old caches do not record that."""
        if unknown := [name for name in names if name in self.unknown]:
            notice(
                f"{self.name} is taken to have no {' or '.join(unknown)}: the hub's cache has "
                "none, and the hub cannot be asked"
            )


def open_model(name: str, revision: str | None, tokenizer: bool) -> Repository:
    files = ["config.json", GENERATION_CONFIG, MODEL_INDEX]
    model = Repository.open(name, revision, files + list(TOKENIZER_FILES if tokenizer else ()))
    model._require_known("tokenizer_config.json")
    model._note_unknown(GENERATION_CONFIG, "chat_template.jinja")
    return model


def open_adapter(name: str) -> Repository:
    files = [ADAPTER_CONFIG, ADAPTER_WEIGHTS, ORIGIN, GENERATION_CONFIG, *TOKENIZER_FILES]
    adapter = Repository.open(name, None, files)
    adapter._note_unknown(ORIGIN, GENERATION_CONFIG, "tokenizer_config.json")
    return adapter


def read_adapter_config(folder: Path) -> dict[str, Any]:
    return read_json_object(folder / ADAPTER_CONFIG, _LARGEST_JSON)


def _first_missing(paths: list[Path]) -> Path | None:
    return next((path for path in paths if not path.is_file()), None)


def _shard_names(index: Path) -> list[str]:
    shards = read_json_object(index, _LARGEST_JSON).get("weight_map")
    if not (isinstance(shards, dict) and shards):
        raise InputError(f'{index} has no "weight_map"; download or copy it again')
    suffix = Path(index.name.removesuffix(".index.json")).suffix
    for name in shards.values():
        if not (isinstance(name, str) and re.fullmatch(rf"[^/\0]{{1,200}}\{suffix}", name)):
            raise InputError(
                f"{index} names {reprlib.repr(name)}, which is not a {suffix} file beside it"
            )
    return sorted(set(shards.values()))
