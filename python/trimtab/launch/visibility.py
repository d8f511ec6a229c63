"""Makes sure, before any work, that all ranks see the folders that they have to share."""

import contextlib
import hashlib
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from trimtab import hub
from trimtab.errors import InputError
from trimtab.launch.team import Team

_PATIENCE = 10  # seconds; a network file system may take a moment


def require_shared_output(team: Team, folder: Path) -> None:
    """Rank 0 makes a folder with a new name, and every rank has to be able to write in it.

    That lies in output_dir, or else where output_dir will be made.
    """
    if team.info.ranks == 1:
        return
    with contextlib.ExitStack() as made:

        def make_probe() -> list[str]:
            existing = next(filter(Path.exists, (folder.absolute(), *folder.absolute().parents)))
            probe = tempfile.mkdtemp(prefix=".probe-", dir=existing)
            made.callback(shutil.rmtree, probe, ignore_errors=True)
            return [str(folder.absolute()), probe]

        team.last_actions.append(made.close)
        path, probe = team.from_leader(make_probe)
        _require_of_all(
            team,
            lambda: _problem_writing(Path(probe)),
            f"output_dir {path}",
            "every rank saves its own part, so put output_dir on a file system that all nodes "
            "share, at the same path",
        )
    team.last_actions.remove(made.close)


def require_shared_checkpoint(team: Team, checkpoint: Path) -> None:
    """It may be read-only, so it is known by its manifest and the sizes of its files."""
    if team.info.ranks == 1:
        return
    expected = team.from_leader(lambda: _fingerprint(checkpoint))

    def problem() -> str | None:
        if not os.path.isdir(checkpoint):  # noqa: PTH112  # Path.is_dir raises without access
            return "has no such folder"
        return None if _fingerprint(checkpoint) == expected else "sees other files there"

    _require_of_all(
        team,
        problem,
        f"the checkpoint {checkpoint}",
        "put it on a file system that all nodes share, at the same path",
    )


def _require_of_all(team: Team, find: Callable[[], str | None], what: str, advice: str) -> None:
    deadline = time.monotonic() + _PATIENCE
    while (problem := find()) and time.monotonic() < deadline:
        time.sleep(0.2)
    own = problem and f"rank {team.info.rank}, on {socket.gethostname()}, {problem}"
    if problems := list(filter(None, team.gather(own))):
        others = f" (and {len(problems) - 1} more ranks fail too)" if problems[1:] else ""
        with team.unanimous():
            raise InputError(f"not all nodes share {what}: {problems[0]}{others}; {advice}")


def _problem_writing(probe: Path) -> str | None:
    try:
        os.close(os.open(probe.parent, os.O_RDONLY))  # NFS then forgets that a name was absent
        os.close(tempfile.mkstemp(dir=probe)[0])
    except (FileNotFoundError, NotADirectoryError):
        return "does not see what rank 0 writes there"
    except OSError as error:
        return f"cannot write there ({error.strerror})"
    return None


def _fingerprint(checkpoint: Path) -> str:
    digest = hashlib.sha256()
    with contextlib.suppress(OSError):  # what all ranks lack is the reader's to name
        for path in sorted(checkpoint.glob("*.safetensors")):
            digest.update(repr((path.name, path.stat().st_size)).encode())
        with (checkpoint / hub.MANIFEST).open("rb") as manifest:
            digest.update(manifest.readline(200))  # the checksum of the rest, and so of every file
    return digest.hexdigest()
