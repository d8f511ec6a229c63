"""Takes the weights of a model in the script's memory to the ranks, and the trained ones back."""

import re
from pathlib import Path
from typing import Any

from trimtab import hub
from trimtab.errors import InputError
from trimtab.files import copy_matching, read_json_object

_OF_AN_ADAPTER = re.compile(r"\.(lora_\w+|modules_to_save|trainable_tokens_\w+)\.")
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


def has_adapter(model: Any) -> bool:
    return hasattr(model, "peft_config")


def base_of(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def name_of(model: Any) -> str | None:
    """Where it was loaded from, if anywhere."""
    name = base_of(model).name_or_path
    return str(Path(name).absolute()) if name and Path(name).is_dir() else name or None


def check(model: Any, gets_adapter: bool) -> None:
    if not (hasattr(model, "save_pretrained") and hasattr(model, "named_parameters")):
        raise InputError(
            f"model is a {type(model).__name__}; give a hub name, a folder, or a loaded "
            "Transformers or PEFT model"
        )
    if has_adapter(model):
        if not hasattr(model, "get_base_model") or len(model.peft_config) > 1:
            raise InputError(
                "the model has several adapters, or one from add_adapter; wrap it once with "
                "get_peft_model, or give peft_config"
            )
        (lora,) = model.peft_config.values()
        for name, parameter in model.named_parameters():
            of_lora = _OF_AN_ADAPTER.search(name) or (name.endswith("bias") and lora.bias != "none")
            if parameter.requires_grad and not of_lora:
                raise InputError(
                    f"the model's {name} is unfrozen, but is no part of its adapter; name it in "
                    "modules_to_save"
                )
    elif not gets_adapter:
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                raise InputError(
                    f"the model's {name} is frozen, but without LoRA all weights are trained; "
                    "unfreeze it, or give peft_config"
                )


def write(model: Any, folder: Path) -> dict[str, str]:
    """Returns the settings that name what was written."""
    written = {"model_name_or_path": str(folder / "model")}
    if not has_adapter(model):
        model.save_pretrained(folder / "model")
        return written
    base = base_of(model)
    own = {
        _WRAPPERS.sub("", name): tensor
        for name, tensor in base.state_dict().items()
        if not _OF_AN_ADAPTER.search(name)
    }
    base.save_pretrained(folder / "model", state_dict=own)
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    adapter = next((folder / "adapter").rglob(hub.ADAPTER_CONFIG)).parent  # a named one is nested
    return written | {"adapter_name_or_path": str(adapter)}


def copy_tokenizer(name: str, folder: Path) -> None:
    try:
        source = hub.open_model(name, None, tokenizer=True).folder
    except InputError as error:
        raise InputError(f"give processing_class, as {error}") from None
    copy_matching(source, hub.TOKENIZER_FILES, folder)


def load(name: str, revision: str | None) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, revision=revision)


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def with_trained_weights(model: Any, output: Path, added_tokens: bool) -> Any:
    """Changes `model` in place, as TRL does. A new adapter also wraps it."""
    from safetensors.torch import load_file

    if not (output / hub.ADAPTER_CONFIG).is_file():
        _grow(model, read_json_object(output / "config.json")["vocab_size"])
        # Transformers knows which stored names are which parameters.
        model.load_state_dict(type(model).from_pretrained(output).state_dict())
        return model

    from peft import PeftModel, set_peft_model_state_dict

    trained_tokens = read_json_object(output / hub.ADAPTER_CONFIG).get("trainable_token_indices")
    if (added_tokens or trained_tokens) and hub.tokenizer_files(output):
        _grow(model, len(load_tokenizer(output)))
    if not has_adapter(model):
        return PeftModel.from_pretrained(model, output, is_trainable=True)
    set_peft_model_state_dict(model, load_file(output / hub.ADAPTER_WEIGHTS), model.active_adapter)
    return model


def _grow(model: Any, rows: int) -> None:
    if rows > base_of(model).config.vocab_size:
        base_of(model).resize_token_embeddings(rows)
