"""Keeps .bin weights as safetensors, so that a node converts them once for all its ranks and runs.

An entry is a folder that is named after all that a write to its source changes. Its record is
written last. It is removed once its source has changed or gone, unless a process still uses it.
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import IO

from trimtab.errors import InputError, TrimtabError
from trimtab.host import child, scratch
from trimtab.host.cache_folder import folder_for
from trimtab.host.files import write_json
from trimtab.host.terminal import notice
from trimtab.hub import unpickle

_RECORD = "record.json"
_in_use: dict[Path, IO[bytes]] = {}  # each with a shared lock, until this process ends


def as_safetensors(path: Path, convert: bool = True) -> Path:
    """`path`, or for a .bin its conversion. Without `convert`, that has to exist already."""
    if path.suffix != ".bin":
        return path
    root = _root()
    with (root / "lock").open("ab") as lock:
        with contextlib.suppress(OSError):  # a file system without locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        _sweep(root)
        converted = root / _key(path) / f"{path.stem}.safetensors"
        if not _is_current(converted.parent):
            if not convert:
                raise InputError(f"{path} is not converted yet")
            _add(path, converted)
        _in_use[converted] = file = converted.open("rb")
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_SH)
    return converted


def _root() -> Path:
    if root := folder_for("weights"):
        with contextlib.suppress(OSError):
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(root, os.W_OK | os.X_OK):
            return root.absolute()
    return _own_folder().path


@functools.cache
def _own_folder() -> scratch.Folder:
    return scratch.Folder()


def _key(path: Path) -> str:
    status = path.stat()
    stamp = [str(path.absolute()), status.st_ino, status.st_size]
    stamp += [status.st_mtime_ns, status.st_ctime_ns]
    return hashlib.sha256(json.dumps(stamp).encode()).hexdigest()


def _is_current(entry: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((entry / _RECORD).read_bytes())
        (converted,) = entry.glob("*.safetensors")
        whole: bool = converted.stat().st_size == record["bytes"]
        return whole and _key(Path(record["source"])) == entry.name
    return False


def _add(path: Path, converted: Path) -> None:
    entry = converted.parent
    notice(f"converting {path} to safetensors, in {entry.parent}")
    shutil.rmtree(entry, ignore_errors=True)
    try:
        entry.mkdir()
        _convert(path, converted)
        if _key(path) != entry.name:
            raise InputError(f"{path} changed while it was read; start again")
        record = {"source": str(path.absolute()), "bytes": converted.stat().st_size}
        write_json(entry / _RECORD, record)
    except BaseException as error:
        shutil.rmtree(entry, ignore_errors=True)
        if isinstance(error, OSError):
            raise TrimtabError(
                f"{error.filename}: {error.strerror}; TRIMTAB_CACHE names another folder for the "
                f"conversion of {path.name}"
            ) from None
        raise


def _convert(path: Path, converted: Path) -> None:
    try:
        child.call(unpickle.convert, str(path), str(converted))
    except TrimtabError as error:
        if type(error) is InputError:  # the child's own, which names the file
            raise
        raise InputError(
            f"{path} takes more time or memory to read than tensors of its size do ({error}); "
            "download or copy it again"
        ) from None


def _sweep(root: Path) -> None:
    for entry in root.iterdir():
        if not re.fullmatch("[0-9a-f]{64}", entry.name) or _is_current(entry):
            continue
        with contextlib.suppress(OSError):
            for converted in entry.glob("*.safetensors"):
                with converted.open("ab") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(entry)
