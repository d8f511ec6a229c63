"""Starts a job on a Ray cluster, shows its output, and ends as it does."""

import contextlib
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trimtab.engine import engine
from trimtab.errors import InputError, TrimtabError
from trimtab.host import signals
from trimtab.host.terminal import notice
from trimtab.launch.ray import cluster
from trimtab.launch.ray.board import Board, News
from trimtab.launch.ray.job import Job
from trimtab.launch.start import check_training
from trimtab.safe_text import plain
from trimtab.settings import values
from trimtab.settings.config import SFTConfig
from trimtab.settings.flags import parse_flags
from trimtab.settings.given import parsed
from trimtab.settings.launcher import launched
from trimtab.settings.sources import load_config

if TYPE_CHECKING:
    from ray.train import Result, UserCallback

_MARKER, _SNAPSHOT = ".validate_storage_marker", "checkpoint_manager_snapshot.json"  # Ray's
_ABSENCE = 30  # seconds of silence, after which a request to stop has no ranks to wait for


def train(
    arguments: Sequence[str],
    *,
    address: str | None = None,
    max_failures: int = 3,
    cpus_per_rank: int | None = None,
    callbacks: Sequence["UserCallback"] = (),
) -> "Result":
    """Runs `trimtab train` with these `arguments` on `nnodes` nodes of a Ray cluster.

    After a lost worker it resumes, up to `max_failures` times, or always for -1. Any other failure
    is raised at once, as a TrimtabError whose `exit_status` is the command's.
    """
    if isinstance(arguments, str):
        raise InputError('arguments is one string; give a list, such as ["--config", "job.yaml"]')
    max_failures = parsed(values.integer(-1), max_failures, f"max_failures is {max_failures}")
    if cpus_per_rank is not None:
        statement = f"cpus_per_rank is {cpus_per_rank}"
        cpus_per_rank = parsed(values.integer(1), cpus_per_rank, statement)
    if launched():
        raise InputError("Ray starts the ranks itself; run this once, not under srun or torchrun")
    config = load_config(parse_flags(arguments), check=check_training)
    folder = Path(config.output_dir).resolve()
    resumed = config.resume_from_checkpoint
    # Now, or an attempt after a loss could take another run's checkpoints for its own.
    named = Path(resumed).absolute() if isinstance(resumed, str) else None
    engine.OutputFolder(folder).check_for_run(bool(resumed), named)

    with cluster.joined(address, config.ddp_timeout):
        nodes, local_ranks = config.nnodes, config.nproc_per_node
        gpus = local_ranks * _on_gpus(config, waits=cpus_per_rank is None)
        job = Job(
            tuple(arguments),
            Path.cwd(),
            folder,
            isinstance(resumed, str),
            nodes,
            local_ranks,
            cpus_per_rank or cluster.even_share(nodes, local_ranks, gpus, config.ddp_timeout),
            gpus,
        )
        with _lent_to_ray(folder):
            return _run(job, config, max_failures, callbacks)


def _on_gpus(config: SFTConfig, waits: bool) -> bool:
    """The driver's own node may have no GPU, and the nodes that have may still be joining."""
    if "device" in config.given or config.device == "cuda":
        return config.device == "cuda"
    if waits and not cluster.has_gpus():
        cluster.even_share(config.nnodes, config.nproc_per_node, 0, config.ddp_timeout)
    if cluster.has_gpus():
        return True
    notice("the device is cpu, as no node of Ray's has a GPU; --device cuda waits for some")
    return False


@contextlib.contextmanager
def _lent_to_ray(folder: Path) -> Iterator[None]:
    """Ray makes the folder before the job is known to be sound; if it was not, nothing stays."""
    absent = [path for path in (folder, *folder.parents) if not path.exists()]
    # Ray refuses to start if its list names a checkpoint that save_total_limit has removed.
    (folder / _SNAPSHOT).unlink(missing_ok=True)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            (folder / _MARKER).unlink(missing_ok=True)
            for path in absent:
                path.rmdir()


def _fit(*arguments: Any) -> Any:
    from trimtab.launch.ray.worker import (
        fit,  # here, so that the driver need not load Ray Train for it
    )

    return fit(*arguments)


def _run(
    job: Job, config: SFTConfig, max_failures: int, callbacks: Sequence["UserCallback"]
) -> "Result":
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    board = ray.remote(num_cpus=0, max_concurrency=2, scheduling_strategy=here)(Board).remote(
        job.nodes
    )
    heard: list[signal.Signals] = []
    try:
        with signals.listening(heard.append):
            result = board.run.remote(_fit, job, board, max_failures, callbacks)
            done = False
            while not done:
                done = bool(ray.wait([result], timeout=0.25)[0])
                news: News = ray.get(board.news.remote(heard[0] if heard else None))
                try:
                    _show(news)
                except OSError:  # no one is reading; as in any run, that saves and stops
                    heard.append(signal.SIGTERM)
                idle = news.attempts == 0 or news.silence > _ABSENCE
                if heard and not done and (idle or signal.SIGINT in heard[1:]):
                    raise KeyboardInterrupt
                if news.silence > config.ddp_timeout and not done:
                    cpus = job.local_ranks * job.cpus_per_rank
                    raise cluster.shortage(job.nodes, cpus, job.gpus, config.ddp_timeout)
        if news.failure:
            raise news.failure.as_error()
        return ray.get(result)
    except ray.exceptions.RayError as error:
        raise _explained(getattr(error, "cause", None) or error, max_failures) from error
    finally:
        ray.kill(board)


def _show(news: News) -> None:
    for text, stream in ((news.err, sys.stderr), (news.out, sys.stdout)):
        stream.write(plain(text))
        stream.flush()


def _explained(error: BaseException, max_failures: int) -> TrimtabError:
    if failures := getattr(error, "worker_failures", None):
        node, cause = next(iter(failures.items()))
        return TrimtabError(
            f"Ray lost the worker of node {node} ({_first_line(cause)}), and max_failures is "
            f"{max_failures}; --resume_from_checkpoint true goes on from the newest checkpoint"
        )
    return TrimtabError(f"Ray failed: {_first_line(getattr(error, 'controller_failure', error))}")


def _first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0]
