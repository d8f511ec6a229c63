"""The tokenizer that is saved with a result, and the tokens at which that stops and pads."""

import contextlib
import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from trimtab import hub
from trimtab.data.added_tokens import tokenizer_files
from trimtab.data.cache import path_of
from trimtab.data.dataset import Dataset
from trimtab.engine import engine
from trimtab.errors import writing
from trimtab.host.files import read_json_object
from trimtab.hub.provenance import PROMPT_FORM
from trimtab.settings.chat_template import given_template
from trimtab.settings.config import SFTConfig

_TEMPLATE = "chat_template.jinja"
_NAMING_TOKENS = ("tokenizer_config.json", "special_tokens_map.json")

Files = dict[str, IO[bytes] | bytes]


def add_tokenizer(
    save: engine.SaveSettings,
    config: SFTConfig,
    folder: Path,
    dataset: Dataset | None,
    opened: contextlib.ExitStack,
    model_folder: Path | None = None,
) -> None:
    """For a run on the dataset, or without one for a merge. `opened` keeps the files in reach.

    The processor is that of `model_folder` if the tokenizer's `folder` has none.
    """
    originals = tokenizer_files(config, folder)
    files: Files = {name: opened.enter_context(file) for name, file in originals.items()}
    if (template := given_template(config)) is not None:
        files[_TEMPLATE] = template.encode()
    _add_processor(files, folder, model_folder or folder)
    if dataset:
        named = [dataset.eos_token_id] if config.eos_token is not None else []
        stops = (*named, *dataset.stop_token_ids)
        save.stop_ids = list(dict.fromkeys(token for token in stops if token is not None))
        save.pad_id = dataset.pad_token_id
        of_rows = {
            "eos_token": _name_tokens(
                files, replace(config, pad_token=dataset.pad_token), dataset.stop_token
            ),
            "template_date": dataset.template_date,
            PROMPT_FORM: dataset.prompt_form,
            "batch_rows": config.estimates_kl and config.rows_per_batch,
        }
        save.of_rows = {name: value for name, value in of_rows.items() if value}
    save.tokenizer = {name: path_of(_as_file(name, files[name], opened)) for name in files}


def _add_processor(files: Files, folder: Path, model_folder: Path) -> None:
    """Leaves the template only where a processor and a tokenizer both take it from."""
    source = folder if any((folder / n).is_file() for n in hub.PROCESSOR_FILES) else model_folder
    paths = [source / name for name in hub.PROCESSOR_FILES if (source / name).is_file()]
    if not (files.pop(hub.PROCESSOR_TEMPLATE, None) or paths):
        return
    for path in paths:
        keys = {k: v for k, v in read_json_object(path).items() if k != "chat_template"}
        files[path.name] = _as_json(keys)
    if _TEMPLATE not in files:
        config = folder / _NAMING_TOKENS[0]
        own = config.is_file() and read_json_object(config).get("chat_template")
        if isinstance(template := own or hub.processor_template(folder), str):
            files[_TEMPLATE] = template.encode()


def _as_json(keys: dict[str, Any]) -> bytes:
    return (json.dumps(keys, indent=2) + "\n").encode()


def _name_tokens(files: Files, config: SFTConfig, reply_end: str | None) -> str | None:
    """Returns the tokenizer's own end token, if the rows' has taken its place.

    Scripts and converters stop at the tokenizer's end token alone, so that becomes the end of a
    reply, unless the template writes it and would then render other text.
    """
    if not (config.eos_token or config.pad_token or reply_end):
        return None
    named = {name: json.loads(_text_of(files, name) or "{}") for name in _NAMING_TOKENS}
    own_end = next(filter(None, (keys.get("eos_token") for keys in named.values())), None)
    own_end = own_end.get("content") if isinstance(own_end, dict) else own_end
    template = _text_of(files, _TEMPLATE) or named[_NAMING_TOKENS[0]].get("chat_template")
    end = config.eos_token
    # An end token that only the tokenizer's class knows could not be put back for `eval`.
    if end is None and own_end and reply_end != own_end and "eos_token" not in str(template):
        end = reply_end
    tokens = {"eos_token": end, "pad_token": config.pad_token}
    if changes := {key: token for key, token in tokens.items() if token}:
        for name, keys in named.items():
            files[name] = _as_json(keys | changes)
    return own_end if end and config.eos_token is None else None


def _text_of(files: Files, name: str) -> str:
    content = files.get(name, b"")
    if not isinstance(content, bytes):
        content.seek(0)
        content = content.read()
    return content.decode("utf-8-sig")


def _as_file(name: str, content: IO[bytes] | bytes, opened: contextlib.ExitStack) -> IO[bytes]:
    if not isinstance(content, bytes):
        with contextlib.suppress(OSError):  # a member of an archive has none
            content.fileno()
            return content
    file = opened.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    with writing(f"a copy of {name} in {tempfile.gettempdir()}"):
        if isinstance(content, bytes):
            file.write(content)
        else:
            content.seek(0)
            shutil.copyfileobj(content, file)
        file.flush()
    return file
