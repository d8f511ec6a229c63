"""Temporary folders that do not outlast the next run, however their process ends.

Each holds a mark, which its process keeps locked. The kernel releases a dead process's locks.
"""

import contextlib
import fcntl
import os
import shutil
import socket
import stat
import tempfile
import weakref
from pathlib import Path

from trimtab.errors import writing

_PREFIX = "trimtab-"
_MARK = ".trimtab-scratch"


class Folder:
    """In TMPDIR, for this user alone. It goes with the object, or at the end of `with`."""

    def __init__(self) -> None:
        sweep()
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        lock, unnamed = tempfile.mkstemp(dir=self.path)
        self._remove = weakref.finalize(self, _release, self.path, lock, os.getpid())
        with contextlib.suppress(OSError):  # without locks, no sweep takes it either
            fcntl.flock(lock, fcntl.LOCK_EX)
        with writing(self.path):
            os.write(lock, " ".join(_this_machine()).encode())
        Path(unnamed).rename(self.path / _MARK)  # only now, so that no sweep finds it unlocked

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_exception: object) -> None:
        self._remove()


def sweep() -> None:
    """Removes the folders of this user's dead processes."""
    with contextlib.suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError):
                _remove_if_abandoned(folder)


def _remove_if_abandoned(folder: Path) -> None:
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        return
    with (folder / _MARK).open("r+", errors="replace") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Where machines share TMPDIR, one may not see another's locks.
        if set(mark.read(1024).split()) & set(_this_machine()):
            _remove(folder)


def _this_machine() -> list[str]:
    """The name outlasts a restart, and the kernel's id is the same in all containers."""
    names = [socket.gethostname()]
    with contextlib.suppress(OSError):
        names.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    return names


def _release(folder: Path, lock: int, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        with contextlib.suppress(OSError):
            _remove(folder)
    os.close(lock)


def _remove(folder: Path) -> None:
    """The mark goes last, so that a removal that is cut short is taken up again."""
    for path in sorted(folder.iterdir(), key=lambda path: path.name == _MARK):
        if stat.S_ISDIR(path.lstat().st_mode):
            shutil.rmtree(path)
        else:
            path.unlink()
    folder.rmdir()
