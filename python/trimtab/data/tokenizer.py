"""A model's tokenizer and chat template, through Transformers."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from trimtab.data.jsonl import RowError
from trimtab.errors import InputError
from trimtab.files import read_text
from trimtab.settings.config import SFTConfig

_MARGIN_TOKENS = 512


class Tokenizer:
    """Loads when first used, so that rows of token ids need no tokenizer files."""

    def __init__(self, folder: Path, config: SFTConfig) -> None:
        self._folder = folder
        self._config = config

    @property
    def exists(self) -> bool:
        names = ("tokenizer.json", "tokenizer.model", "vocab.json")
        return any((self._folder / name).is_file() for name in names)

    @cached_property
    def backend(self) -> Any:
        if not self.exists:
            raise InputError(
                f"{self._config.model_name_or_path} has no tokenizer files; add them, or give "
                "rows as input_ids"
            )
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        from transformers import AutoTokenizer

        try:
            backend = AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exceptions
            reason = " ".join(str(error).split())[:300]
            raise InputError(
                f"the tokenizer in {self._folder} cannot be loaded ({reason}); "
                "download or copy its files again"
            ) from None
        if token := self._config.eos_token:
            if token not in backend.get_vocab():
                raise InputError(f"eos_token is {token!r}, which is not a token of the vocabulary")
            backend.eos_token = token
        if path := self._config.chat_template_path:
            backend.chat_template = read_text(Path(path))
        return backend

    @property
    def has_chat_template(self) -> bool:
        return bool(self.backend.chat_template)

    @property
    def end_token(self) -> str:
        if self.backend.eos_token is None:
            raise InputError("the tokenizer has no end token; name one with eos_token")
        return str(self.backend.eos_token)

    def ended(self, text: str) -> str:
        return text if text.endswith(self.end_token) else text + self.end_token

    def encode(self, text: str, from_template: bool = False) -> Any:
        """Ids and their characters' offsets. A chat template writes any begin token itself."""
        try:
            text.encode()
        except UnicodeError as error:
            raise RowError(f"the text has half of a \\u surrogate pair ({error})") from None
        # Tokenizing takes over 100 bytes a character, so of a long text only a start is read: one
        # that reaches far enough past max_length for the cut not to change the tokens kept.
        limit = self._config.max_length
        enough = len(text) if limit is None else limit + _MARGIN_TOKENS
        characters = 8 * enough
        while True:
            encoded = self.backend(
                text[:characters], add_special_tokens=not from_template, return_offsets_mapping=True
            )
            if characters >= len(text) or len(encoded.input_ids) > enough:
                return encoded
            characters *= 2

    def render(self, messages: list[dict[str, Any]], for_reply: bool, **variables: Any) -> str:
        if not self.has_chat_template:
            raise InputError("the tokenizer has no chat template; give one as chat_template_path")
        try:
            return str(
                self.backend.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=for_reply, **variables
                )
            )
        except Exception as error:  # a template can raise anything
            raise RowError(f"the chat template fails on this row: {error}") from None
