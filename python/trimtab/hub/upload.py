"""Uploads a run's result to the hub. The command line runs this in a child process."""

import contextlib
import fnmatch
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trimtab.errors import InputError, TrimtabError
from trimtab.host.files import read_json_object
from trimtab.host.terminal import notice
from trimtab.hub import card, client
from trimtab.hub.repository import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    GENERATION_CONFIG,
    MODEL_INDEX,
    MODEL_WEIGHTS,
    ORIGIN,
    PROCESSOR_FILES,
    TOKENIZER_FILES,
)

_WEIGHTS = (MODEL_WEIGHTS, "model-*-of-*.safetensors", MODEL_INDEX)
_CONFIGS = ("config.json", GENERATION_CONFIG, ADAPTER_CONFIG, ORIGIN, "tokenizer_config.json")
_NAMES_A_PLACE = re.compile(r"(name_or_path|_file|cache_dir)$")


def name_for(given: str | None, output_dir: str) -> str:
    """As in Transformers, by default that of the folder."""
    return given or Path(output_dir).absolute().name


def prepare(name: str, private: bool | None, token: str | None = None) -> str:
    """Creates the repository, and makes sure that it may be written. Returns its full name."""
    from huggingface_hub import CommitOperationAdd, HfApi

    api = HfApi(token=token)
    with _failing(name):
        name = api.create_repo(name, private=private, exist_ok=True).repo_id
        api.preupload_lfs_files(name, [CommitOperationAdd(card.NAME, b"")])  # which commits nothing
        is_exposed = private and api.model_info(name).private is False
    if is_exposed:
        raise InputError(
            f"hub_private_repo is true, but {name} exists and is public; make it private on the "
            "hub, or give another hub_model_id"
        )
    return name


def send(folder: str, name: str, card_text: str, message: str, token: str | None = None) -> str:
    """In one commit, whose address it returns."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api, files = HfApi(token=token), _files(Path(folder)) | {card.NAME: card_text.encode()}
    with _failing(name):
        changes: list[Any] = [CommitOperationAdd(path, content) for path, content in files.items()]
        if ADAPTER_WEIGHTS not in files:  # an earlier model's would be loaded in place of these
            held = {file.rfilename for file in api.model_info(name).siblings or ()}
            stale = {path for own in _WEIGHTS for path in fnmatch.filter(held - files.keys(), own)}
            changes += map(CommitOperationDelete, sorted(stale))
        return str(api.create_commit(name, changes, commit_message=message).commit_url)


def _files(folder: Path) -> dict[str, Path | bytes]:
    """Only what a loader reads: no checkpoint, record or file of the user's."""
    is_adapter = (folder / ADAPTER_CONFIG).is_file()
    patterns = (*([ADAPTER_WEIGHTS] if is_adapter else _WEIGHTS), *_CONFIGS, *TOKENIZER_FILES)
    paths = {str(path.relative_to(folder)): path for own in patterns for path in folder.glob(own)}
    if is_adapter:
        paths.pop("config.json", None)  # with which the folder would pass for a whole model
    files: dict[str, Path | bytes] = dict(paths)
    for name in paths.keys() & {*_CONFIGS, *PROCESSOR_FILES}:
        content = read_json_object(paths[name])
        public = _without_paths(content)
        if name == ORIGIN and (reference := public.get("settings", {}).get("reference")):
            names = {
                k: card.hub_name(reference[k]) for k in ("model", "adapter") if reference.get(k)
            }
            public["settings"]["reference"] = reference | names if all(names.values()) else None
        if name == ADAPTER_CONFIG and not public.get("base_model_name_or_path"):
            notice("the uploaded adapter names no base, as that is not a model of the hub")
        if public != content:
            files[name] = (json.dumps(public, indent=2) + "\n").encode()
    return files


def _without_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _without_paths(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item, key) for item in value]
    return card.hub_name(value) if isinstance(value, str) and _NAMES_A_PLACE.search(key) else value


@contextlib.contextmanager
def _failing(name: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
    except errors.HFValidationError:
        raise InputError(
            f"{name} cannot be a repository's name; give hub_model_id one such as user/model"
        ) from None
    except errors.OfflineModeIsEnabled:
        raise InputError(
            f"nothing can be uploaded to {name} with HF_HUB_OFFLINE; unset it"
        ) from None
    except Exception as error:  # the client's errors have no common base across its versions
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403) or isinstance(error, errors.LocalTokenNotFoundError):
            raise InputError(
                f"the Hugging Face hub does not let you write to {name}; check hub_model_id, and "
                "run `hf auth login` or set HF_TOKEN, with a token that may write"
            ) from None
        raise TrimtabError(
            f"{name} cannot be written at {constants.ENDPOINT} ({client.reason(error)})"
        ) from None
