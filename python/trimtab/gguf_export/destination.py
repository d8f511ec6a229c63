"""The folder of an export, in which a file has its name only once it is whole."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trimtab.errors import InputError
from trimtab.host.files import sync

MODEL, MODELFILE = "model.gguf", "Modelfile"
_PARTIAL = ".partial-"  # as a run names its own, so that either removes what a killed one left


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder. Its two files move into `folder` at the end, and all else is removed."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as undo:
        lock = os.open(folder, os.O_RDONLY)
        undo.callback(os.close, lock)
        _claim(folder, lock)
        undo.callback(_remove_if_empty, made)
        for name in (MODEL, MODELFILE):
            if os.path.lexists(folder / name):
                raise InputError(
                    f"{folder} holds another model ({name}); choose another output_dir, or move "
                    "that one away"
                )
        for left in folder.glob(f"{_PARTIAL}*"):
            shutil.rmtree(left, ignore_errors=True)
        partial = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=folder))
        undo.callback(shutil.rmtree, partial, ignore_errors=True)
        yield partial
        for name in (MODEL, MODELFILE):
            sync(partial / name)
        for name in (MODEL, MODELFILE):
            (partial / name).rename(folder / name)
        sync(folder)


def _claim(folder: Path, lock: int) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(
            f"another run is writing to {folder}; wait, or choose another output_dir"
        ) from None
    except OSError:  # some file systems have no locks
        pass


def _remove_if_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()
