"""Takes the weights of a model in the script's memory to the ranks."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trimtab import hub
from trimtab.errors import InputError, TrimtabError, reason_of
from trimtab.host.files import copy_matching

_OF_AN_ADAPTER = re.compile(r"\.(lora_\w+|modules_to_save|trainable_tokens_\w+)\.")
_WRAPPED = ("base_layer", "original_module", "token_adapter")  # where PEFT's layers keep a module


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
    if (has_adapter(model) or not gets_adapter) and any(p.is_meta for p in model.parameters()):
        raise InputError(
            "the model's device_map offloads weights, which could not be given their trained "
            "values; give the model by name"
        )
    if has_adapter(model):
        _check_adapter(model)
    elif not gets_adapter:
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                raise InputError(
                    f"the model's {name} is frozen, but without LoRA all weights are trained; "
                    "unfreeze it, or give peft_config"
                )


def _check_adapter(model: Any) -> None:
    if not hasattr(model, "get_base_model") or len(model.peft_config) > 1:
        raise InputError(
            "the model has several adapters, or one from add_adapter; wrap it once with "
            "get_peft_model, or give peft_config"
        )
    if any(vars(module).get("merged_adapters") for module in model.modules()):
        raise InputError("the model's adapter is merged into its weights; call unmerge_adapter")
    (lora,) = model.peft_config.values()
    trains = any(parameter.requires_grad for parameter in model.parameters())
    for name, parameter in model.named_parameters():
        of_adapter = _OF_AN_ADAPTER.search(name)
        of_lora = of_adapter or (name.endswith("bias") and lora.bias != "none")
        if parameter.requires_grad and not of_lora:
            raise InputError(
                f"the model's {name} is unfrozen, but is no part of its adapter; name it in "
                "modules_to_save"
            )
        if trains and of_adapter and not parameter.requires_grad:
            raise InputError(
                f"the model's {name} is frozen, but all of an adapter is trained; unfreeze it"
            )


def describe(model: Any, folder: Path) -> dict[str, str]:
    """Writes the config, and any adapter. Returns the settings that name the copies."""
    _unpack(model)
    with _copying(folder):
        base_of(model).config.save_pretrained(folder / "model")
    written = {"model_name_or_path": str(folder / "model")}
    if not has_adapter(model):
        return written
    with _copying(folder):
        model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    adapter = next((folder / "adapter").rglob(hub.ADAPTER_CONFIG)).parent  # a named one is nested
    return written | {"adapter_name_or_path": str(adapter)}


def write(model: Any, folder: Path) -> None:
    """Brings the copies up to date, with the weights."""
    describe(model, folder)
    for earlier in (folder / "model").glob("model*.safetensors*"):
        earlier.unlink()
    with _copying(folder), _unwrapped(base_of(model)) as base:
        base.save_pretrained(folder / "model")


def _unpack(model: Any) -> None:
    """bitsandbytes repacks 4-bit weights to generate on some CPUs, and undoes that wrongly."""
    for module in model.modules():
        state = getattr(module._parameters.get("weight"), "quant_state", None)
        if getattr(state, "packing_format_for_cpu", False):
            module.state_dict()
        if state is not None and state.absmax.ndim == 2:  # which it leaves transposed, in bf16
            state.absmax = state.absmax.T.flatten().float()


@contextlib.contextmanager
def _copying(folder: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, SafetensorError) as error:
        raise TrimtabError(
            f"the loaded model cannot be copied to {folder} ({reason_of(error)}); give it by name, "
            "or set TMPDIR to a folder with room"
        ) from None


@contextlib.contextmanager
def _unwrapped(base: Any) -> Iterator[Any]:
    """Without PEFT's layers, for a moment: a quantised model saves no state_dict but its own."""
    wrapped = [
        (parent, name, module)
        for parent in base.modules()
        for name, module in parent.named_children()
        if _inside(module) is not module
    ]
    try:
        for parent, name, module in wrapped:
            parent._modules[name] = _inside(module)
        yield base
    finally:
        for parent, name, module in wrapped:
            parent._modules[name] = module


def _inside(module: Any) -> Any:
    inner = next(filter(None, map(module._modules.get, _WRAPPED)), None)
    return module if inner is None else _inside(inner)


def commit_of(model: Any) -> str | None:
    """The hub's commit that it was loaded from, if that can be told."""
    name = name_of(model)
    if name is None or Path(name).is_absolute():
        return None
    if commit := getattr(base_of(model).config, "_commit_hash", None):
        return str(commit)
    # Transformers 5 keeps no record, so the weights are looked for in the hub's cache.
    from huggingface_hub import constants, try_to_load_from_cache

    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    with _unwrapped(base_of(model)) as base:
        weights = dict(base.named_parameters())
    found = [folder.name for folder in snapshots.glob("*") if _holds(folder, weights)]
    if len(found) < 2:
        return next(iter(found), None)
    newest = Path(str(try_to_load_from_cache(name, "config.json"))).parent.name
    return newest if newest in found else None


def _holds(folder: Path, weights: dict[str, Any]) -> bool:
    """Whether each tensor that is not quantised or offloaded starts as it does in the folder."""
    from safetensors import SafetensorError, safe_open

    same = []
    with contextlib.suppress(OSError, SafetensorError):
        for path in folder.glob("model*.safetensors"):
            with safe_open(path, "pt") as file:
                for name in weights.keys() & set(file.keys()):
                    own, stored = weights[name].data, file.get_slice(name)
                    if list(own.shape) == stored.get_shape() and not own.is_meta:
                        same.append(_are_alike(own[:16].cpu(), stored[:16]))
    return bool(same) and all(same)


def _are_alike(own: Any, stored: Any) -> bool:
    """It may have been loaded in a narrower dtype, and widened since."""
    import torch

    dtypes = (own.dtype, torch.bfloat16, torch.float16)
    return any(own.equal(stored.to(dtype).to(own.dtype)) for dtype in dtypes)


def copy_tokenizer(name: str, revision: str | None, folder: Path) -> None:
    try:
        source = hub.open_model(name, revision, tokenizer=True).folder
    except InputError as error:
        raise InputError(f"give processing_class, as {error}") from None
    copy_matching(source, hub.TOKENIZER_FILES, folder)
