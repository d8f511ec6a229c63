"""How many rows the embedding and the head need, and which of them are new."""

import contextlib
from pathlib import Path

from trimtab.data.added_tokens import AddedTokens, added_tokens
from trimtab.engine import engine
from trimtab.errors import InputError
from trimtab.host.terminal import notice
from trimtab.lora import Lora
from trimtab.lora_extras import MOST_WORDS, word_tables
from trimtab.settings.config import SFTConfig

_WRAPPERS = ("", ".base_layer", ".token_adapter.base_layer")  # PEFT's, around a module


def new_tokens(config: SFTConfig, tokenizer_folder: Path, rows: int) -> AddedTokens:
    """The ids whose rows have to train, and the size that they need; 0 if `rows` have room."""
    tokens = config.additional_special_tokens
    if not tokens:
        return AddedTokens([], 0)
    added = added_tokens(config, tokenizer_folder)
    if added is None:
        added = AddedTokens([], rows + len(tokens))
        notice(
            "the model has no tokenizer files, so additional_special_tokens count as new words, "
            f"with the ids from {rows}, and their text is not saved"
        )
    # Every new row trains, since whoever loads an adapter starts those rows at random.
    ids = sorted({*added.ids, *range(rows, added.size)})
    return AddedTokens(ids, added.size if added.size > rows else 0)


def size_with(lora: Lora, model: engine.Model, tokens: AddedTokens) -> int:
    """An adapter that holds a whole table decides the size, which may be below the model's."""
    if lora.weights and (stored := _stored_rows([lora.weights], model)):
        if max(tokens.ids, default=0) >= stored:
            raise InputError(
                f"additional_special_tokens need {max(tokens.ids) + 1} words, but the adapter in "
                f"{lora.folder} holds {stored}; merge it with `trimtab export --merge`, and start "
                "a new one"
            )
        return stored
    return max(model.vocabulary, tokens.size, max(lora.extras.tokens, default=0) + 1)


def is_kept(lora: Lora, model: engine.Model, rows: int, size: int, tied: bool) -> bool:
    """A run saves only what it trains, so that has to say all about tables resized from `rows`."""
    extras, added = lora.extras, set(range(rows, size))
    whole = set(word_tables(model)) & set(extras.saved_modules)
    tables = word_tables(model)[: 1 if tied and not whole else 2]
    covered = whole | (set(extras.token_modules) if added <= set(extras.tokens) else set())
    return covered >= set(tables) if added else size == rows or bool(whole)


def require_kept(lora: Lora, model: engine.Model, size: int, tied: bool) -> None:
    if not is_kept(lora, model, model.vocabulary, size, tied):
        raise InputError(
            f"the adapter in {lora.folder} resizes the vocabulary from {model.vocabulary} to "
            f"{size} with rows that it does not train; merge it with `trimtab export --merge`, and "
            "start a new one"
        )


def _stored_rows(files: list[str], model: engine.Model) -> int | None:
    with contextlib.suppress(InputError):  # damage is reported when the weights are read
        for module in word_tables(model):
            for wrapper in _WRAPPERS:
                if shape := engine.stored_shape(
                    files, f"base_model.model.{module}{wrapper}.weight"
                ):
                    return shape[0] if 0 < shape[0] <= MOST_WORDS else None
    return None
