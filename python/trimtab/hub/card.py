"""The model card of a run's result. It names nothing that is local."""

import json
import re
import string
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from trimtab.errors import writing
from trimtab.host.files import read_text
from trimtab.host.terminal import notice
from trimtab.hub.provenance import run_settings
from trimtab.hub.repository import ADAPTER_CONFIG
from trimtab.safe_text import for_display

NAME = "README.md"
_MARK = "<!-- Written by trimtab. Remove this line to keep your changes. -->"
_METHODS = {"sft": "supervised tuning", "dpo": "DPO", "kto": "KTO", "reward": "reward modelling"}
_SETTINGS = (
    *("loss_type", "beta", "learning_rate", "lr_scheduler_type", "warmup_steps", "optim"),
    *("weight_decay", "num_train_epochs", "per_device_train_batch_size"),
    *("gradient_accumulation_steps", "total_train_batch_size", "max_length", "packing", "seed"),
    *("bf16", "fp16", "load_in_4bit", "bnb_4bit_quant_type", "neftune_noise_alpha"),
    *("lora_r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora"),
)
_CACHED = re.compile(r"/(?:models|datasets)--([\w.-]+?)--([\w.-]+)/snapshots/[0-9a-f]{40}/?$")


def hub_name(name: Any) -> str | None:
    """What the hub calls it, or None for what is only local."""
    if not isinstance(name, str):
        return None
    if cached := _CACHED.search(name):
        return "/".join(cached.groups())
    return (
        name if re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not Path(name).exists() else None
    )


def text(
    folder: Path,
    repository: str | None,
    model_name: str | None = None,
    datasets: Iterable[str] = (),
    tags: Iterable[str] = (),
) -> str:
    settings, is_adapter = run_settings(folder), (folder / ADAPTER_CONFIG).is_file()
    objective, base = settings.get("objective", "sft"), hub_name(settings.get("model_name_or_path"))
    parts = [part for part in settings.get("datasets") or () if not _has_local_files(part)]
    named = [*datasets, settings.get("dataset_name"), *(part["path"] for part in parts)]
    data = list(dict.fromkeys(filter(None, map(hub_name, named))))
    about = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if objective == "reward" else "text-generation",
        "base_model": base,
        "datasets": data,
        "tags": list(dict.fromkeys(["trimtab", objective, *map(for_display, map(str, tags))])),
    }
    title = model_name or (repository or folder.absolute().name).rpartition("/")[2]
    origin = f"[{base}](https://huggingface.co/{base})" if base else "a local model"
    links = ", ".join(f"[{name}](https://huggingface.co/datasets/{name})" for name in data)
    version = metadata.version("trimtab")
    lines = [
        f"---\n{yaml.safe_dump({key: value for key, value in about.items() if value})}---",
        _MARK,
        f"# {_as_text(title)}",
        f"{'A LoRA adapter for' if is_adapter else 'A tuned version of'} {origin}, trained by "
        f"{_METHODS[objective]}{links and ' on '}{links} with trimtab {version}.",
    ]
    if (name := hub_name(repository)) and (base or not is_adapter):
        lines += ["## Use", _example(name, objective, is_adapter)]
    if results := _last_metrics(folder):
        lines += ["## Results", _table("metric", results)]
    used = {name: settings[name] for name in _SETTINGS if settings.get(name)}
    return "\n\n".join([*lines, "## Settings", _table("setting", used)]) + "\n"


def save(folder: Path, card: str) -> None:
    path = folder / NAME
    if path.exists() and _MARK.encode() not in path.read_bytes():
        notice(f"{path} is not trimtab's, so it is neither replaced by the model card nor uploaded")
        return
    with writing(path):
        path.write_text(card, encoding="utf-8")


def _has_local_files(part: dict[str, Any]) -> bool:
    """As has one whose path is json or csv."""
    return "/" not in part["path"] and not part.keys().isdisjoint(("data_files", "data_dir"))


def _as_text(words: str) -> str:
    special = set(string.punctuation) - set("-.,/()")
    return "".join(f"\\{c}" if c in special else c for c in " ".join(for_display(words).split()))


def _example(name: str, objective: str, is_adapter: bool) -> str:
    task = "SequenceClassification" if objective == "reward" else "CausalLM"
    library, kind = ("peft", "AutoPeftModel") if is_adapter else ("transformers", "AutoModel")
    labels = ", num_labels=1" * (is_adapter and objective == "reward")
    return (
        f"```python\nfrom {library} import {kind}For{task}\n\n"
        f'model = {kind}For{task}.from_pretrained("{name}"{labels})\n```'
    )


def _last_metrics(folder: Path) -> dict[str, Any]:
    path = folder / "metrics.jsonl"
    found: dict[str, Any] = {}
    for line in read_text(path).splitlines() if path.is_file() else ():
        values = json.loads(line)
        found |= {k: v for k, v in values.items() if k in ("step", "loss") or k.startswith("eval_")}
    numbers = {name: value for name, value in found.items() if isinstance(value, int | float)}
    return {f"last {name}": round(value, 4) for name, value in numbers.items()}


def _table(heading: str, rows: dict[str, Any]) -> str:
    shown = {name: " ".join(v) if isinstance(v, list) else v for name, v in rows.items()}
    lines = (f"| `{name}` | {_as_text(str(value))} |" for name, value in shown.items())
    return "\n".join([f"| {heading} | value |", "|---|---|", *lines])
