"""Downloads the files of a dataset on the Hugging Face hub. Runs in a child process.

They are then read as a folder's are. Converted to Arrow, objects would lose their keys' order and
their nulls, and texts that look like numbers or dates would become those.
"""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trimtab.data import formats, split_names, splits
from trimtab.data.splits import Folder, Found, Options
from trimtab.errors import InputError, reason_of
from trimtab.host.terminal import notice

_LISTING = "trimtab-listing.json"  # in the hub's cache, for when the hub is out of reach


def download(name: str, config: str | None, wanted: list[str], options: Options) -> Found:
    """Only the splits `wanted` get their files."""
    import huggingface_hub as hub
    from huggingface_hub import constants
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    disable_progress_bars()
    kept = Path(constants.HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}", _LISTING)
    unreachable: Exception | None = None
    try:
        commit = hub.dataset_info(name, timeout=30).sha
        names = sorted(hub.list_repo_files(name, repo_type="dataset", revision=commit))
    except Exception as error:  # the client's errors have no common base across its versions
        if _status(error) in (401, 403, 404) or isinstance(error, ValueError):
            raise _refusal(name, error) from None
        try:
            commit, names = json.loads(kept.read_bytes())
        except (OSError, ValueError):
            return _downloaded_by_datasets(name, config, options, error)
        unreachable = error

    def fetch(file: str) -> Path:
        try:
            return Path(
                hub.hf_hub_download(
                    name,
                    file,
                    repo_type="dataset",
                    revision=commit,
                    local_files_only=unreachable is not None,
                )
            )
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                error.filename = error.filename or str(kept.parent)
                raise
            raise _refusal(name, unreachable or error) from None

    has_script = f"{name.rpartition('/')[2]}.py" in names
    if has_script or not any(map(formats.holds_rows, names)):
        return splits.convert(name, config, options)
    if (found := splits.choose(Folder(name, names, fetch), config, wanted, options)) is None:
        return splits.convert(name, config, options)
    files, skipped = {}, found.skipped
    for split, every in found.splits.items():
        own = split_names.of_one_format(every)
        skipped += sorted(set(every).difference(own))
        with ThreadPoolExecutor(8) as pool:
            needed = split in (*wanted, split_names.UNSPLIT)
            files[split] = list(map(str, pool.map(fetch, own if needed else [])))
    if unreachable:
        notice(f"the hub is out of reach, so {name} is read as it was last downloaded")
    else:
        with contextlib.suppress(OSError):  # a cache may be shared, and read-only
            kept.write_text(json.dumps([commit, names]))
    return Found(files, skipped)


def _downloaded_by_datasets(
    name: str, config: str | None, options: Options, error: Exception
) -> Found:
    split_names.import_datasets().config.HF_HUB_OFFLINE = True
    try:
        return splits.convert(name, config, options)
    except InputError:
        raise _refusal(name, error) from None


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _refusal(name: str, error: Exception) -> InputError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{name} is a gated dataset; ask for access on its page of the Hugging Face hub, and "
            "run `hf auth login`"
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return InputError(
            f"{name} is not a file or folder, and the Hugging Face hub has no such dataset; check "
            "the name, or for a private dataset run `hf auth login`"
        )
    advice = "check the network"
    if isinstance(error, errors.OfflineModeIsEnabled):
        advice = "run once without HF_HUB_OFFLINE, to download it"
    return InputError(
        f"{name} is not a file or folder, and could not be fetched from the Hugging Face hub "
        f"({reason_of(error)}); {advice}"
    )
