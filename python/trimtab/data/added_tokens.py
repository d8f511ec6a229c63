"""The tokens of additional_special_tokens: their ids, and a tokenizer that has them."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from trimtab import hub
from trimtab.data import cache
from trimtab.data.tokenizer import Tokenizer
from trimtab.errors import writing
from trimtab.host import child, scratch
from trimtab.settings.config import SFTConfig

_ARCHIVE = "tokenizer.zip"


@dataclass(frozen=True)
class AddedTokens:
    ids: list[int]  # in the setting's order; a token that the tokenizer had keeps its id
    size: int  # the tokenizer's highest id with them, plus one


def added_tokens(config: SFTConfig, tokenizer_folder: Path) -> AddedTokens | None:
    """None if the folder has no tokenizer files. Reads no data, and is cached."""
    if (entry := _fetch(config, tokenizer_folder)) is None:
        return None
    entry.close()
    return AddedTokens(**entry.result)


def tokenizer_files(config: SFTConfig, tokenizer_folder: Path) -> dict[str, IO[bytes]]:
    """The files of the tokenizer with the tokens added, open and by name."""
    if not config.additional_special_tokens or (entry := _fetch(config, tokenizer_folder)) is None:
        paths = hub.tokenizer_files(tokenizer_folder)
        return {str(path.relative_to(tokenizer_folder)): path.open("rb") for path in paths}
    archive = zipfile.ZipFile(cache.path_of(entry.files[_ARCHIVE]))
    entry.close()
    with archive:  # its file stays open for as long as a member is
        return {name: archive.open(name) for name in archive.namelist()}


def _fetch(config: SFTConfig, folder: Path) -> cache.Entry | None:
    tokens = config.additional_special_tokens
    tokenizer = Tokenizer(folder, SFTConfig(additional_special_tokens=tokens))
    if not tokenizer.exists:
        return None

    def build(files: cache.Files) -> Any:
        file = files[_ARCHIVE]
        arguments = (str(folder), tokens or [], cache.path_of(file))
        return child.call(add_tokens, *arguments, descriptors=[file.fileno()])

    return cache.fetch(tokenizer.fingerprint, [_ARCHIVE], build)


def add_tokens(folder: str, tokens: list[str], output: str) -> dict[str, Any]:
    """Writes the tokenizer's new files to the archive `output`. Runs in a child process."""
    backend = Tokenizer(Path(folder), SFTConfig(additional_special_tokens=tokens)).backend
    with (
        writing(f"the tokenizer with added tokens, in {Path(output).resolve().parent}"),
        scratch.Folder() as saved,
        zipfile.ZipFile(output, "w") as archive,
    ):
        backend.save_pretrained(saved)
        for path in hub.tokenizer_files(Path(saved)):
            archive.write(path, path.relative_to(saved))
    vocabulary = backend.get_vocab()
    return vars(AddedTokens([vocabulary[token] for token in tokens], max(vocabulary.values()) + 1))
