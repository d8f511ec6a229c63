"""Loads a folder's tokenizer through Transformers, which only child processes should import."""

import os
from pathlib import Path
from typing import Any

from trimtab.errors import InputError, reason_of
from trimtab.hub.repository import processor_template


def exists(folder: Path) -> bool:
    names = ("tokenizer.json", "tokenizer.model", "vocab.json")
    return any((folder / name).is_file() for name in names)


def load(folder: Path, model_name: str | None) -> Any:
    if not exists(folder):
        raise InputError(
            f"{model_name} has no tokenizer files; add them, or give rows as input_ids"
        )
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer

    try:
        # Mistral's own format, which a tekken.json would select, has no template and no offsets.
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, mistral_format=False
        )
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise InputError(
            f"the tokenizer in {folder} cannot be loaded ({reason_of(error)}); "
            "download or copy its files again"
        ) from None
    tokenizer.chat_template = tokenizer.chat_template or processor_template(folder)
    return tokenizer
