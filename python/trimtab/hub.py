"""Finds the files of a model or adapter, in a folder or on the Hugging Face hub."""

from dataclasses import dataclass
from pathlib import Path

from trimtab import child
from trimtab.errors import InputError
from trimtab.files import read_json_object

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
)
MODEL_WEIGHTS = "model.safetensors"
MODEL_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
WEIGHT_ENTRIES = (MODEL_INDEX, MODEL_WEIGHTS, ADAPTER_WEIGHTS)  # what a loader looks for
MANIFEST = "manifest.json"
GENERATION_CONFIG = "generation_config.json"
ORIGIN = "trimtab.json"  # beside a saved adapter: its base's checksums and quantisation


def is_checkpoint(folder: Path) -> bool:
    """Also true of a damaged one, unless what is left is a whole model or adapter."""
    if any(folder.glob("state-*-of-*.safetensors")):
        return True
    return (folder / MANIFEST).is_file() and not any((folder / n).exists() for n in WEIGHT_ENTRIES)


def tokenizer_files(folder: Path) -> list[Path]:
    return [path for pattern in TOKENIZER_FILES for path in sorted(folder.glob(pattern))]


def download(name: str, revision: str | None, patterns: list[str]) -> str:
    """Fetches the matching files into the hub's cache, and returns their folder."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    if not any(pattern.endswith(".safetensors") for pattern in patterns):
        disable_progress_bars()
    try:
        return str(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the client's errors have no common base across its versions
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"{name} is not a folder, and could not be fetched from the Hugging Face hub "
            f"({reason}); check the name and the network, or for a gated model run `hf auth login`"
        ) from None


@dataclass(frozen=True)
class Repository:
    """A model or adapter whose small files are on this machine."""

    name: str  # as Transformers and PEFT can load it from anywhere: a hub name or absolute path
    folder: Path
    on_hub: bool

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
            folder = Path(child.call(download, name, revision, files))
            repository = Repository(name, folder, on_hub=True)
        if not (repository.folder / files[0]).is_file():
            hint = "check the name"
            if (repository.folder / ADAPTER_CONFIG).is_file():
                hint = "it is an adapter: give it as adapter_name_or_path, beside its base model"
            raise InputError(f"{name} has no {files[0]}; {hint}")
        return repository

    def weight_files(self, fetch: bool) -> list[str]:
        """A model's safetensors files. With `fetch`, those missing are downloaded."""
        if is_checkpoint(self.folder):
            return [str(self.folder / MANIFEST)]
        names = [MODEL_WEIGHTS]
        index = self.folder / MODEL_INDEX
        if index.is_file() and not (self.folder / MODEL_WEIGHTS).exists():
            names = _shard_names(index)
        paths = [self.folder / name for name in names]
        if fetch and self.on_hub and not all(path.is_file() for path in paths):
            child.call(download, self.name, self.commit, names)
        for path in paths:
            if not path.is_file():
                hint = "download or copy it again"
                if any(self.folder.glob("pytorch_model*.bin")):
                    hint = "pickled .bin weights are not read: convert them with save_pretrained"
                raise InputError(f"{self.name} has no {path.name}; {hint}")
        return [str(path) for path in paths]


def open_model(name: str, revision: str | None, tokenizer: bool) -> Repository:
    files = ["config.json", GENERATION_CONFIG, MODEL_INDEX]
    return Repository.open(name, revision, files + list(TOKENIZER_FILES if tokenizer else ()))


def open_adapter(name: str) -> Repository:
    files = [ADAPTER_CONFIG, ADAPTER_WEIGHTS, ORIGIN, GENERATION_CONFIG, *TOKENIZER_FILES]
    return Repository.open(name, None, files)


def _shard_names(index: Path) -> list[str]:
    shards = read_json_object(index).get("weight_map")
    if not (isinstance(shards, dict) and shards):
        raise InputError(f'{index} has no "weight_map"; download or copy it again')
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise InputError(f"{index} names {name!r}, which is not a file beside it")
    return sorted(set(shards.values()))
