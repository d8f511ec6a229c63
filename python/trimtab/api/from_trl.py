"""The other names that scripts import along with a trainer."""

import importlib
import importlib.util
from typing import Any

from trimtab.api import ranks
from trimtab.errors import InputError
from trimtab.host import gpu

_START, _END = "<|im_start|>", "<|im_end|>"
_CHATML = (
    "{% for turn in messages %}{{ 'START' + turn.role + '\\n' + turn.content + 'END\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'STARTassistant\\n' }}{% endif %}"
)


def take(name: str) -> Any:
    if importlib.util.find_spec("trl") is None:
        raise ImportError(f"trimtab takes {name} from TRL; run `pip install trl`", name="trl")
    return getattr(importlib.import_module("trl"), name)


# TRL has dropped these two, which many recipes still import.


def get_kbit_device_map() -> dict[str, int] | None:
    return {"": ranks.own().local_rank} if gpu.best_device() == "cuda" else None


def setup_chat_format(
    model: Any, tokenizer: Any, format: str = "chatml", resize_to_multiple_of: int | None = None
) -> tuple[Any, Any]:
    """Gives both ChatML's tokens, and the tokenizer its template."""
    if format != "chatml":
        raise InputError(f"setup_chat_format has only chatml, not {format}; see chat_template")
    if tokenizer.chat_template is not None:
        raise InputError("the tokenizer has a chat template; to replace it, first set it to None")
    tokenizer.add_special_tokens({"bos_token": _START, "eos_token": _END, "pad_token": _END})
    tokenizer.chat_template = _CHATML.replace("START", _START).replace("END", _END)
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=resize_to_multiple_of)
    for config in filter(None, (model.config, getattr(model, "generation_config", None))):
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            setattr(config, name, getattr(tokenizer, name))
    return model, tokenizer
