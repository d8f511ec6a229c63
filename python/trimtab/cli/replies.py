"""What `generate` and eval_samples share: the tokenizer in a child, and a reply's record."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.data import prompts
from trimtab.data.prepare import SETTINGS_USED
from trimtab.data.prompts import Sample
from trimtab.engine import engine
from trimtab.host import child
from trimtab.hub.provenance import PROMPT_FORM, Provenance
from trimtab.settings.config import SFTConfig

# Prompts are never cut, and these say nothing of how they are written.
_FOR_TRAINING = ("max_length", "objective", "assistant_only_loss", "first_reading")


def setup_of(config: SFTConfig, tokenizer_folder: Path) -> str:
    """What the functions of data/prompts.py take first."""
    settings = {name: getattr(config, name) for name in SETTINGS_USED if name not in _FOR_TRAINING}
    settings |= {"max_length": None, "model_name_or_path": config.model_name_or_path}
    form = Provenance.of(tokenizer_folder).settings.get(PROMPT_FORM)
    return json.dumps([settings, str(tokenizer_folder), form])


def generation_of(config: SFTConfig, ids: list[list[int]], first_row: int = 0) -> engine.Generation:
    sampling = engine.Sampling(
        config.max_new_tokens, config.temperature, config.top_k, config.top_p
    )
    return engine.Generation(ids, sampling, first_row)


def cache_for(config: SFTConfig, lengths: list[int]) -> engine.CacheSize:
    slots = min(len(lengths), config.per_device_eval_batch_size)
    return engine.CacheSize(slots, max(lengths, default=0) + config.max_new_tokens)


def said(reply: dict[str, Any]) -> list[int]:
    """Its tokens, without the one that ends it."""
    return list(reply["output_ids"][: -1 if reply["stop"] == "eos" else None])


class Samples(NamedTuple):
    """The rows that a run replies to at each evaluation."""

    rows: list[Sample]
    setup: str

    def with_texts(self, replies: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The lines of samples.jsonl."""
        if self.rows[0]["prompt"] is None:  # there is no tokenizer
            return replies
        texts = child.call(prompts.texts, self.setup, list(map(said, replies)))
        return [
            reply | {"prompt": row["prompt"], "text": text, "expected": row["expected"]}
            for reply, row, text in zip(replies, self.rows, texts, strict=True)
        ]
