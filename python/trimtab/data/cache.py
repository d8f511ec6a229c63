"""Keeps what was tokenised, so that a node does it once for all its ranks and runs.

An entry is a folder of files and a record of their checksums, written last. One that does not match
its record, after a kill or a crash, is built again. The kernel releases a dead builder's lock.
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from io import BufferedIOBase
from pathlib import Path
from typing import IO, Any, cast

from trimtab.errors import InputError, writing
from trimtab.host.cache_folder import folder_for
from trimtab.host.terminal import notice
from trimtab.settings import values

Files = dict[str, IO[bytes]]
Build = Callable[[Files], Any]  # fills the files, and returns what JSON can hold

LARGEST_HASHED = 256 * 2**20
_PIECES, _PIECE = 256, 2**16
_LIBRARIES = (
    *("transformers", "tokenizers", "jinja2"),
    *("chardet", "pyarrow", "python-calamine"),
)
_DEFAULT_SIZE = "20GiB"
_RECORD = "record.json"
_DESCRIPTORS = "/proc/self/fd/"


@dataclass(frozen=True)
class Entry:
    """Its files are open, so they outlive their removal from the cache."""

    result: Any
    files: Files
    digests: dict[str, str]

    def close(self) -> None:
        for file in self.files.values():
            file.close()


def path_of(file: IO[bytes]) -> str:
    """Valid in a child too, if that inherits the descriptor."""
    return f"{_DESCRIPTORS}{file.fileno()}"


def fingerprint(path: Path) -> str:
    """A file's content, or for a large one with a name, what any write to it changes.

    Some mounts of object stores keep no times, so pieces of a large file's content count too.
    """
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size <= LARGEST_HASHED or status.st_nlink == 0:
                return _digest(file)
            pieces = hashlib.sha256()
            for index in range(_PIECES):
                offset = (status.st_size - _PIECE) * index // (_PIECES - 1)
                pieces.update(os.pread(file.fileno(), _PIECE, offset))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    times = f"{status.st_mtime_ns} {status.st_ctime_ns}"
    return f"{path.resolve()} {status.st_size} {times} {pieces.hexdigest()}"


def fetch(inputs: Callable[[], Any], names: Sequence[str], build: Build) -> Entry:
    """The entry with the files `names`. `inputs` gives all that decides their content, as JSON."""
    before = inputs()
    parts = [_software(), os.getuid(), names, before]  # an entry is for its owner alone
    key = hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def build_unchanged(files: Files) -> Any:
        result = build(files)
        if inputs() != before:
            raise InputError("the data or the tokenizer changed while it was read; start again")
        return result

    if root := folder_for("tokens"):
        limit = _size_limit()
        try:
            return _open(root / key, names) or _add(root / key, names, build_unchanged, limit)
        except OSError as error:
            notice(
                f"tokenised data is not kept, as {error.filename or root} cannot be written "
                f"({error.strerror}); TRIMTAB_CACHE names another folder"
            )
    place = f"a temporary file of tokens in {tempfile.gettempdir()}"
    return _build(names, lambda _: tempfile.TemporaryFile(), build_unchanged, place)


def built_at(digest: str) -> float | None:
    """When the first kept entry was built that has a file whose digest starts so."""
    root, times = folder_for("tokens"), []
    for record in root.glob(f"*/{_RECORD}") if root else ():
        with contextlib.suppress(OSError):
            if f'"{digest}'.encode() in record.read_bytes():
                times.append(record.stat().st_mtime)
    return min(times, default=None)


def _size_limit() -> int:
    size = os.environ.get("TRIMTAB_CACHE_SIZE") or _DEFAULT_SIZE
    try:
        return values.size(size)
    except ValueError as error:
        raise InputError(f"TRIMTAB_CACHE_SIZE is {size}: {error}") from None


@functools.cache
def _software() -> list[str]:
    here = Path(__file__).parent
    code = [
        fingerprint(path)
        for path in (*sorted(here.glob("*.py")), here.parent / "host" / "files.py")
    ]
    return code + [metadata.version(name) for name in _LIBRARIES]


def _digest(file: IO[bytes]) -> str:
    file.seek(0)
    return hashlib.file_digest(cast(BufferedIOBase, file), "sha256").hexdigest()


def _open(folder: Path, names: Sequence[str]) -> Entry | None:
    with contextlib.suppress(OSError, ValueError, TypeError), contextlib.ExitStack() as opened:
        files: Files = {name: opened.enter_context((folder / name).open("rb")) for name in names}
        entry = Entry(files=files, **json.loads((folder / _RECORD).read_bytes()))
        if entry.digests == {name: _digest(file) for name, file in files.items()}:
            with contextlib.suppress(OSError):
                os.utime(folder)  # it was used just now
            opened.pop_all()
            return entry
    return None


def _build(
    names: Sequence[str], create: Callable[[str], IO[bytes]], build: Build, place: object
) -> Entry:
    """`place` is named if a write fails: a child knows the files only by their descriptors."""
    try:
        with writing(place), contextlib.ExitStack() as opened:
            files = {name: opened.enter_context(create(name)) for name in names}
            result = build(files)
            entry = Entry(result, files, {name: _digest(file) for name, file in files.items()})
            opened.pop_all()
            return entry
    except OSError as error:
        if str(error.filename).startswith(_DESCRIPTORS):
            error.filename = str(place)
        raise


def _add(folder: Path, names: Sequence[str], build: Build, limit: int) -> Entry:
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _locked(folder, fcntl.LOCK_EX):
        if entry := _open(folder, names):  # by whoever held the lock
            return entry
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(mode=0o700)  # tokens are as private as the rows, wherever the cache is
        try:
            entry = _build(names, lambda name: (folder / name).open("w+b"), build, folder)
            record = {"result": entry.result, "digests": entry.digests}
            with writing(folder / _RECORD):
                (folder / _RECORD).write_text(json.dumps(record))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    with contextlib.suppress(OSError):  # another process is trimming too
        _trim(folder, limit)
    return entry


@contextlib.contextmanager
def _locked(folder: Path, operation: int) -> Iterator[None]:
    """Entries share 256 lock files, since removing one could not be done safely."""
    with folder.with_name(f"{folder.name[:2]}.lock").open("ab") as lock:
        fcntl.flock(lock, operation)
        yield


def _trim(newest: Path, limit: int) -> None:
    """Removes what killed builders left, and the entries used longest ago that pass the limit."""
    folders = [path for path in newest.parent.iterdir() if re.fullmatch("[0-9a-f]{64}", path.name)]
    kept = 0
    for folder in sorted(folders, key=lambda path: (path != newest, -path.stat().st_mtime)):
        if not os.access(folder, os.R_OK):  # another user's
            continue
        size = sum(file.stat().st_size for file in folder.iterdir())
        if folder == newest or (kept + size <= limit and (folder / _RECORD).exists()):
            kept += size
            continue
        with contextlib.suppress(BlockingIOError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(folder, ignore_errors=True)
