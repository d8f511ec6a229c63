"""Brings a run's result into the script, as a Transformers or PEFT model."""

import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trimtab import hub
from trimtab.api.loaded_model import base_of, has_adapter
from trimtab.errors import InputError
from trimtab.host.files import read_json_object
from trimtab.settings.config import SFTConfig

_PIECE = 2**22  # elements that are rounded at once


def load(name: str, revision: str | None = None, dtype: str = "auto", **options: Any) -> Any:
    """A multimodal model comes with its towers, and so with the names that its adapters have."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, revision=revision)
    task = "ImageTextToText" if hasattr(config, "text_config") else "CausalLM"
    if "num_labels" in options or any(
        "Classification" in kind for kind in config.architectures or ()
    ):
        task = "SequenceClassification"
    kind = getattr(transformers, f"AutoModelFor{task}")
    return kind.from_pretrained(name, revision=revision, dtype=dtype, **options)


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def first_tokenizer(config: SFTConfig) -> Any:
    """The one that a run with these settings starts from, or None."""
    folders = [hub.open_model(str(config.model_name_or_path), config.model_revision, True).folder]
    if config.adapter_name_or_path:
        folders.insert(0, hub.open_adapter(config.adapter_name_or_path).folder)
    return next((load_tokenizer(own) for own in folders if hub.tokenizer_files(own)), None)


def load_base(
    name: str, revision: str | None, settings: dict[str, Any], whole: Iterable[str]
) -> Any:
    """As a run with these settings holds it. The modules `whole` are trained, so not quantised."""
    from transformers import AutoConfig, BitsAndBytesConfig

    dtype = settings["dtype"] if settings["dtype"] in ("bfloat16", "float16") else "auto"
    config = AutoConfig.from_pretrained(name, revision=revision)
    head: dict[str, Any] = {"num_labels": 1} if settings["objective"] == "reward" else {}
    if not settings["load_in_4bit"] or hasattr(config, "quantization_config"):
        return load(name, revision, dtype, **head)
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError(
            "the base is in 4 bits, which Transformers loads with bitsandbytes; "
            "run `pip install bitsandbytes`"
        )
    method = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=settings["bnb_4bit_quant_type"],
        bnb_4bit_use_double_quant=bool(settings["use_bnb_nested_quant"]),
        bnb_4bit_compute_dtype=(
            "float16" if settings["fp16"] else "bfloat16" if settings["bf16"] else "float32"
        ),
        # A list replaces the default, which is the head.
        llm_int8_skip_modules=[*whole, "lm_head", "embed_out", "score"],
    )
    return load(name, revision, dtype, quantization_config=method, **head)


def whole_modules(adapter: Path) -> list[str]:
    from safetensors import safe_open

    with safe_open(adapter / hub.ADAPTER_WEIGHTS, "pt") as file:
        stored = [key.removeprefix("base_model.model.") for key in list(file.keys())]
    return [key.removesuffix(".weight") for key in stored if ".lora_" not in key]


def with_trained_weights(model: Any, output: Path, added_tokens: bool) -> Any:
    """Changes `model` in place, as TRL does. A new adapter also wraps it."""
    if (output / hub.ADAPTER_CONFIG).is_file():
        model = _with_adapter(model, output, added_tokens)
    else:
        # Transformers knows which stored names are which parameters.
        saved = type(model).from_pretrained(output, dtype="auto")
        _grow(model, saved.config.get_text_config().vocab_size)
        trained = saved.state_dict()
        dtypes = {name: tensor.dtype for name, tensor in model.state_dict().items()}
        model.load_state_dict(_rounded(trained, dtypes))
    _take_special_tokens(model, output)
    return model


def _with_adapter(model: Any, output: Path, added_tokens: bool) -> Any:
    from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
    from safetensors.torch import load_file

    trained_tokens = hub.read_adapter_config(output).get("trainable_token_indices")
    if (added_tokens or trained_tokens) and hub.tokenizer_files(output):
        _grow(model, len(load_tokenizer(output)))
    if not has_adapter(model):
        training = model.training  # PEFT's new modules would apply dropout in any case
        model = PeftModel.from_pretrained(model, output, is_trainable=True).train(training)
    name, trained = model.active_adapter, load_file(output / hub.ADAPTER_WEIGHTS)
    held = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    dtypes = {key: tensor.dtype for key, tensor in held.items()}
    # Tokens' rows are held in fp32, but rounded to their table's dtype whenever they are used.
    table = model.get_input_embeddings().weight.dtype
    dtypes |= {key: table for key in trained if "trainable_tokens_delta" in key}
    set_peft_model_state_dict(model, _rounded(trained, dtypes), name)
    return model


def _rounded(tensors: dict[str, Any], dtypes: dict[str, Any]) -> dict[str, Any]:
    """Stochastically: to the nearest value, most updates of a short run would round to nothing."""
    import torch

    draws = torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        dtype = dtypes.get(name)
        if dtype == tensor.dtype or dtype not in (torch.bfloat16, torch.float16):
            continue
        tensors[name] = nearest = tensor.to(dtype).contiguous()
        pieces = zip(tensor.flatten().split(_PIECE), nearest.view(-1).split(_PIECE), strict=True)
        for exact, near in pieces:
            error = exact.float() - near.float()
            other = near.nextafter((error.sign() * torch.inf).to(dtype))
            chance = error / (other.float() - near.float())  # NaN where nothing is lost
            near.copy_(other.where(torch.rand(len(near), generator=draws) < chance, near))
    return tensors


def _take_special_tokens(model: Any, output: Path) -> None:
    """So that it stops generating where its replies end."""
    paths = (output / "config.json", output / hub.GENERATION_CONFIG)
    config, generation = (read_json_object(path) if path.is_file() else {} for path in paths)
    base = base_of(model)
    for saved, targets in (
        ((generation, config), [base.config, base.config.get_text_config()]),
        ((config, generation), [getattr(own, "generation_config", None) for own in (base, model)]),
    ):
        for key in ("eos_token_id", "pad_token_id"):
            for value in (document[key] for document in saved if document.get(key) is not None):
                for target in filter(None, targets):
                    setattr(target, key, value)


def _grow(model: Any, rows: int) -> None:
    if rows > base_of(model).config.get_text_config().vocab_size:
        base_of(model).resize_token_embeddings(rows)
