"""The text model that is exported: its config as Transformers completes it, and its weights."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from trimtab.errors import InputError, reason_of
from trimtab.gguf_export.tensors import Stored, is_readable, read_headers

# Files spell one model in several ways.
_WRAPPERS = re.compile(r"^((model|language_model|transformer|gpt_neox)\.)+")
_SPELLINGS = (
    ("embed_out.", "lm_head."),
    (".block_sparse_moe.", ".mlp."),
    (".mlp.input_linear.weight", ".mlp.experts.gate_up_proj"),
    (".mlp.output_linear.weight", ".mlp.experts.down_proj"),
    (".router.layer.", ".router."),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
)


def _plain(name: str) -> str:
    for spelling, usual in _SPELLINGS:
        name = name.replace(spelling, usual)
    return _WRAPPERS.sub("", name)


class Source:
    """Without `weight_files`, each tensor is taken to exist, so that the config can be checked."""

    def __init__(self, name: str, folder: Path, weight_files: Sequence[str] | None) -> None:
        self.name = name
        whole = _read_config(name, folder)
        self.config: dict[str, Any] = whole.get_text_config().to_dict()
        self.outer: dict[str, Any] = whole.to_dict()
        self._stored = None
        if weight_files is not None:
            self._stored = {_plain(key): one for key, one in read_headers(weight_files).items()}

    def __getitem__(self, key: str) -> Any:
        return self.config[key]

    def get(self, key: str) -> Any:
        return self.config.get(key)

    def refuse(self, key: str, why: str, value: Any = None) -> NoReturn:
        value = self.get(key) if value is None else value
        shown = {None: "null", True: "true", False: "false"}[value] if _is_word(value) else value
        raise InputError(
            f"{self.name} cannot be exported as GGUF: {key} is {shown}, but llama.cpp {why}; "
            "use the model as safetensors"
        )

    def has(self, name: str) -> bool:
        return self._stored is not None and name in self._stored

    def stored(self, name: str, *shape: int) -> Stored:
        if self._stored is None:
            return Stored("", 0, "F32", shape)
        found = self._stored.get(name)
        if found is None:
            problem = "is missing"
        elif found.shape != shape:
            problem = f"has the shape {list(found.shape)}, where the config implies {list(shape)}"
        elif not is_readable(found):
            problem = f"is of the type {found.dtype}"
        else:
            return found
        raise InputError(f"the tensor {name} of {self.name} {problem}; download or copy it again")


def _is_word(value: Any) -> bool:
    return value is None or isinstance(value, bool)


def _read_config(name: str, folder: Path) -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    import transformers

    if int(transformers.__version__.partition(".")[0]) < 5:
        raise InputError("GGUF export needs Transformers 5; pip install --upgrade transformers")
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # its validators raise many kinds
        raise InputError(
            f"Transformers cannot read the config.json of {name} ({reason_of(error)})"
        ) from None
