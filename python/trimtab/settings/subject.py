"""The model, adapter or checkpoint that `eval` and `export` are about, as settings."""

from pathlib import Path

from trimtab import hub
from trimtab.errors import InputError
from trimtab.files import read_json_object

Flags = list[tuple[str, list[str]]]

EXPORT_SETTINGS = (
    "output_dir",
    "save_dtype",
    "max_shard_size",
    "model_name_or_path",
    "model_revision",
)


def _is_adapter(name: str) -> bool:
    return Path(name, hub.ADAPTER_CONFIG).is_file()


def _names(flags: Flags) -> list[str]:
    return [key.replace("-", "_") for key, _ in flags]


def for_eval(subject: str | None, flags: Flags) -> Flags:
    """An adapter may also be named as the model."""
    if subject is None:
        return [
            ("adapter_name_or_path", words)
            if name == "model_name_or_path" and len(words) == 1 and _is_adapter(words[0])
            else (key, words)
            for name, (key, words) in zip(_names(flags), flags, strict=True)
        ]
    name = "adapter_name_or_path" if _is_adapter(subject) else "model_name_or_path"
    if name in _names(flags):
        raise InputError(f"{subject} and --{name} both say what to use; keep one")
    return [*flags, (name, [subject])]


def for_export(subject: str | None, flags: Flags) -> Flags:
    usage = "trimtab export CHECKPOINT --output_dir FOLDER [--merge]"
    if subject is None or "output_dir" not in _names(flags):
        raise InputError(f"export needs a checkpoint and a folder: {usage}")
    if others := [name for name in _names(flags) if name not in EXPORT_SETTINGS]:
        raise InputError(
            f"export has no use for --{others[0]}; it takes {', '.join(EXPORT_SETTINGS)}"
        )
    return for_eval(subject, flags)


def base_of(adapter: str) -> tuple[str | None, str | None]:
    """The name and revision of the model that an adapter in a folder says it belongs to."""
    config = read_json_object(Path(adapter, hub.ADAPTER_CONFIG)) if _is_adapter(adapter) else {}
    name, revision = (config.get(key) for key in ("base_model_name_or_path", "revision"))
    return name if name and isinstance(name, str) else None, revision if isinstance(
        revision, str
    ) else None
