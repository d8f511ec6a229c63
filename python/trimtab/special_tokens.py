"""The tokens at which a saved model stops generating, and the one with which it pads."""

from dataclasses import dataclass
from typing import Any, Self

from trimtab.data.dataset import Dataset
from trimtab.settings.config import SFTConfig

_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def _listed(ids: Any) -> list[Any]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


@dataclass(frozen=True)
class SpecialTokens:
    stop_ids: list[int]
    pad_id: int | None = None
    eos: str | None = None  # that the settings name
    pad: str | None = None
    reply_end: str | None = None  # the commonest of `stop_ids` in the rows

    @classmethod
    def of_run(cls, config: SFTConfig, dataset: Dataset) -> Self:
        named = _listed(dataset.eos_token_id) if config.eos_token is not None else []
        stop_ids = list(dict.fromkeys([*named, *dataset.stop_token_ids]))
        return cls(
            stop_ids, dataset.pad_token_id, config.eos_token, config.pad_token, dataset.stop_token
        )

    @classmethod
    def of_generation(cls, generation: dict[str, Any]) -> Self:
        """Those that an adapter's run has found, for a merge."""
        return cls(_listed(generation.get("eos_token_id")), generation.get("pad_token_id"))

    def in_config(self, document: dict[str, Any]) -> dict[str, Any]:
        """A config.json or generation config that stops at these as well as at its old ones."""
        old = _listed(document.get("eos_token_id"))
        if any(token not in old for token in self.stop_ids):
            ids = [*self.stop_ids, *(token for token in old if token not in self.stop_ids)]
            document = document | {"eos_token_id": ids if len(ids) > 1 else ids[0]}
        return document | ({} if self.pad_id is None else {"pad_token_id": self.pad_id})

    def in_tokenizer(self, own_end: str | None, template: str) -> dict[str, str]:
        """The keys of the tokenizer's files that change.

        Scripts and converters stop at the tokenizer's end token alone, so that becomes the end of a
        reply, unless the template writes it and would then render other text.
        """
        end = self.eos
        if end is None and self.reply_end != own_end and "eos_token" not in template:
            end = self.reply_end
        return {key: token for key, token in (("eos_token", end), ("pad_token", self.pad)) if token}


def generation_from(config: dict[str, Any]) -> dict[str, Any]:
    """Without a generation config, Transformers takes the tokens of config.json."""
    return {key: config[key] for key in _IDS if config.get(key) is not None}
