"""Calls the Hugging Face hub's client, and says why a call failed. Runs in a child process."""

import contextlib
import errno
import glob
import os
from pathlib import Path
from typing import Any

from trimtab.errors import InputError, TrimtabError, reason_of


def download(name: str, revision: str | None, patterns: list[str]) -> dict[str, Any]:
    """Fetches the matching files into the hub's cache.

    Returns their `folder`, and the `listing` of the commit's files. Without the hub, the client
    gives whatever its cache has: then `doubt` says why, and `unknown` which files may be lacking.
    """
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    if not any(pattern.endswith((".safetensors", ".bin")) for pattern in patterns):
        disable_progress_bars()
    try:
        folder = Path(str(snapshot_download(name, revision=revision, allow_patterns=patterns)))
    except Exception as error:  # the client's errors have no common base across its versions
        raise failure(error, name, revision) from None
    try:
        return {"folder": str(folder), "listing": _listing(name, folder.name)}
    except Exception as error:
        files = [pattern for pattern in patterns if not glob.has_magic(pattern)]
        unknown = [f for f in files if not try_to_load_from_cache(name, f, revision=folder.name)]
        doubt = str(failure(error, name, revision))
        return {"folder": str(folder), "doubt": doubt, "unknown": unknown}


def _listing(name: str, commit: str) -> list[str]:
    import huggingface_hub

    with contextlib.suppress(Exception):  # only newer clients keep it
        return [file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=commit)]
    files = huggingface_hub.model_info(name, revision=commit).siblings
    assert files is not None
    return [file.rfilename for file in files]


def failure(error: BaseException, name: str, revision: str | None) -> TrimtabError:
    """The client wraps the reason in errors about its cache, so all causes are looked at."""
    from huggingface_hub import constants

    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    answers = [getattr(getattr(cause, "response", None), "status_code", None) for cause in causes]
    status = next(filter(None, answers), None)
    number = getattr(error, "errno", None)

    if "HFValidationError" in kinds:
        return InputError(f"{name} is neither a folder nor a hub repository's name; check the name")
    if "GatedRepoError" in kinds:
        login = "" if status == 403 else ", and run `hf auth login` or set HF_TOKEN"
        return InputError(f"{name} is gated; ask for access at {constants.ENDPOINT}/{name}{login}")
    if "RevisionNotFoundError" in kinds:
        return InputError(f"{name} has no revision {revision or 'main'}; check model_revision")
    if "RepositoryNotFoundError" in kinds:
        return InputError(
            f"{name} is not a folder, and the Hugging Face hub has no such repository, or it is "
            "private; check the name, or for a private one run `hf auth login`"
        )
    if status == 401:
        return InputError(
            f"the Hugging Face hub refuses the token for {name}; renew it with `hf auth login`, or "
            "correct HF_TOKEN"
        )
    if "OfflineModeIsEnabled" in kinds:
        variable = "HF_HUB_OFFLINE" if "HF_HUB_OFFLINE" in os.environ else "TRANSFORMERS_OFFLINE"
        return InputError(
            f"{name} is not a folder, nor whole in the hub's cache, and {variable} is set; unset "
            f"it, or first run `hf download {name}` where the hub can be reached"
        )
    if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS):
        return TrimtabError(
            f"{name} cannot be stored in {constants.HF_HUB_CACHE}: {os.strerror(number)}; "
            "HF_HUB_CACHE names another folder"
        )
    if status:
        later = "; try again later" if status == 429 or status >= 500 else ""
        answer = next(cause for cause, code in zip(causes, answers, strict=True) if code)
        return InputError(f"the Hugging Face hub refuses {name} ({reason(answer)}){later}")
    if kinds & {"TransportError", "ConnectionError", "Timeout"}:  # of httpx, and of requests
        return InputError(
            f"{name} is not a folder, nor whole in the hub's cache, and {constants.ENDPOINT} "
            f"cannot be reached ({reason(causes[-1])}); check the network"
        )
    return InputError(f"{name} could not be fetched from the Hugging Face hub: {reason(error)}")


def reason(error: BaseException) -> str:
    """Without the queries of addresses, which hold a download's signature."""
    words = reason_of(Exception(error) if str(error) else Exception(type(error).__name__)).split()
    return " ".join(word.partition("?")[0] if "://" in word else word for word in words)
