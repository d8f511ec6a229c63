"""Gives a session the files behind its arenas that are shared or on disk.

None has a name: ranks reach them through /proc, and the kernel frees them when the last rank ends,
however it ends.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trimtab import kernel_checks, mesh
from trimtab.engine import engine
from trimtab.engine_settings import stream_order
from trimtab.errors import DamagedCheckpointError, InputError
from trimtab.launch.team import Team
from trimtab.settings.config import SFTConfig


def is_usable(folder: str) -> bool:
    return Path(folder).is_dir() and os.access(folder, os.W_OK | os.X_OK)


def disk_folder(config: SFTConfig) -> Path | None:
    """Where this node offloads to disk, if it does. The folder has to exist."""
    if "nvme" not in (config.offload_optimizer, config.offload_param):
        return None
    assert config.nvme_path is not None
    folder = Path(config.nvme_path)
    if not is_usable(config.nvme_path):
        raise InputError(
            f"nvme_path is {folder}, which is not a folder that can be written to; create it, or "
            "name another on a fast local disk"
        )
    return folder


def load_session(
    config: SFTConfig,
    job: engine.Job,
    team: Team,
    weights: engine.WeightSource,
    settings: engine.RunSettings,
    resumed: engine.Checkpoint | None = None,
) -> engine.Session:
    """Every rank calls this. The session keeps its arenas' files open."""
    settings.unfused = kernel_checks.unfused(config)
    with team.sharing_damage(), _arena_files(config, job, team) as files:
        seat = engine.Seat(mesh.communicators(config, job.model, team), files)
        if config.device == "cpu" and (seed := stream_order()) is not None:
            seat.shuffle_streams(seed)
        return engine.Session(job, weights, settings, seat, resumed)


@contextlib.contextmanager
def _arena_files(config: SFTConfig, job: engine.Job, team: Team) -> Iterator[engine.ArenaFiles]:
    """All ranks have to open the files within this context."""
    tensor_ranks = config.tensor_parallel_size  # the first group makes the shared ones
    with contextlib.ExitStack() as opened:

        def create(arena: engine.Arena) -> str:
            shared = arena != engine.Arena.disk
            if job.arena_bytes(arena) == 0 or (shared and team.info.local_rank >= tensor_ranks):
                return ""
            if arena == engine.Arena.shared_host:
                descriptor = os.memfd_create("trimtab-weights")
                opened.callback(os.close, descriptor)
            else:
                file = opened.enter_context(tempfile.TemporaryFile(dir=disk_folder(config)))
                descriptor = file.fileno()
            return f"/proc/{os.getpid()}/fd/{descriptor}"

        mine = [create(engine.Arena.shared_host), create(engine.Arena.shared_disk)]
        shared_host, shared_disk = team.on_node(mine)[team.info.local_rank % tensor_ranks]
        try:
            yield engine.ArenaFiles(shared_host, create(engine.Arena.disk), shared_disk)
        except DamagedCheckpointError:  # all ranks are past opening them
            raise
        except BaseException:
            if team.info.ranks > 1:  # or a slower rank would report that they are gone
                team.last_actions.append(opened.pop_all().close)
            raise
