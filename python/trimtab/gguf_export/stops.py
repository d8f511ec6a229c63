"""The tokens at which llama.cpp ends a reply."""

from pathlib import Path
from typing import Any

from trimtab import hub
from trimtab.errors import InputError
from trimtab.gguf_export.source import Source
from trimtab.gguf_export.vocabulary import Vocabulary
from trimtab.host.files import read_json_object

# llama.cpp stops at these by their text, and at three more by their ids.
_KNOWN = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<end_of_turn>", "<|return|>", "<|call|>"),
)
_SLOTS = ("eos", "eot", "eom")


def find(source: Source, folder: Path, vocabulary: Vocabulary) -> list[int]:
    """The tokenizer's own is first, as llama.cpp hands that one to the chat template."""
    path = folder / hub.GENERATION_CONFIG
    named = read_json_object(path).get("eos_token_id") if path.is_file() else None
    if named is None:
        named = source.outer.get("eos_token_id", source.get("eos_token_id"))
    ids = [vocabulary.tokenizer.backend.eos_token_id, *(named if type(named) is list else [named])]
    stops = [token for token in ids if token is not None]
    for token in stops:
        if type(token) is not int or token not in vocabulary.texts or token >= source["vocab_size"]:
            raise InputError(
                f"the eos_token_id of {source.name} has {token!r}, which is not one of its tokens; "
                f"correct it in {hub.GENERATION_CONFIG}"
            )
    if not stops:
        raise InputError(
            f"{source.name} has no token to stop at; give eos_token_id in {hub.GENERATION_CONFIG}"
        )
    return list(dict.fromkeys(stops))


def keys(stops: list[int], vocabulary: Vocabulary, owner: str) -> dict[str, Any]:
    first, *others = stops
    unknown = [token for token in others if vocabulary.texts[token] not in _KNOWN]
    if len(unknown) >= len(_SLOTS):
        raise InputError(
            f"{owner} stops at {len(stops)} tokens, and llama.cpp would pass over "
            f"{vocabulary.texts[unknown[-1]]!r}; shorten eos_token_id in {hub.GENERATION_CONFIG}"
        )
    ordered = dict.fromkeys([first, *unknown, *others])
    found = {f"tokenizer.ggml.{slot}_token_id": i for slot, i in zip(_SLOTS, ordered, strict=False)}
    return {**found, "tokenizer.ggml.eos_token_ids": stops}  # the list is Ollama's
