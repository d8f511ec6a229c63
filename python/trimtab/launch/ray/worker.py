"""Ray Train's side of a job: a worker on each node, which starts that node's ranks.

The ranks are processes of their own. So Ray's libraries are no part of their memory, they hear
signals, and they can end at once without Ray taking that for a lost worker.
"""

import contextlib
import json
import os
import socket
import tempfile
import time
from collections.abc import Sequence
from typing import IO, Any

import ray
import ray.train
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from trimtab.errors import Failure, TrimtabError
from trimtab.launch import spawn
from trimtab.launch.causes import Loss
from trimtab.launch.ray.job import Job
from trimtab.launch.ray.reports import Reports

_ROUND = 0.25  # seconds


def fit(job: Job, board: Any, max_failures: int, callbacks: Sequence[Any]) -> Any:
    """Not a TorchTrainer, as the workers need no process group: the ranks make their own."""
    return DataParallelTrainer(
        lambda: _work(job, board),
        scaling_config=ray.train.ScalingConfig(
            num_workers=job.nodes,
            resources_per_worker={"CPU": job.local_ranks * job.cpus_per_rank}
            | ({"GPU": job.gpus} if job.gpus else {}),
            use_gpu=job.gpus > 0,
            placement_strategy="STRICT_SPREAD",
        ),
        run_config=ray.train.RunConfig(
            # Ray takes a checkpoint where it lies only if that is in its run's folder.
            storage_path=str(job.output_dir.parent),
            name=job.output_dir.name,
            failure_config=ray.train.FailureConfig(max_failures=max_failures),
            callbacks=list(callbacks),
        ),
    ).fit()


class _Tail:
    """A file that the ranks append to, so that they never wait for Ray."""

    def __init__(self, file: IO[bytes]) -> None:
        self.descriptor = file.fileno()
        self._offset = 0

    def new_lines(self) -> str:
        size = os.fstat(self.descriptor).st_size
        added = os.pread(self.descriptor, size - self._offset, self._offset)
        whole = added[: added.rfind(b"\n") + 1]
        self._offset += len(whole)
        return whole.decode(errors="replace")


def _work(job: Job, board: Any) -> None:
    """Raises only if starting again may help, since Ray retries whatever is raised."""
    index = ray.train.get_context().get_world_rank()
    with contextlib.ExitStack() as opened:
        out, err, events = (
            _Tail(opened.enter_context(tempfile.TemporaryFile("a+b"))) for _ in range(3)
        )
        for_rank_0, start = {}, None
        if index == 0:
            listener = opened.enter_context(_listen(job))
            for_rank_0 = {spawn.LISTENER: listener.fileno(), spawn.EVENTS: events.descriptor}
            attempt = ray.get(board.begin.remote())
            start = attempt.number, job.command(*attempt), listener.getsockname()[:2]
        number, command, meeting = broadcast_from_rank_zero(start)

        node = spawn.Node(index, job.nodes, job.local_ranks, meeting)
        ranks = opened.enter_context(spawn.LocalRanks(node))
        ranks.start(
            command,
            for_rank_0,
            {"OMP_NUM_THREADS": str(job.cpus_per_rank)},  # Ray's own value is the whole node's
            cwd=job.working_folder if job.working_folder.is_dir() else None,
            stdout=out.descriptor,
            stderr=err.descriptor,
        )
        if index == 0:
            listener.close()

        reports = Reports()
        ended = signalled = over = False
        while not over:
            time.sleep(_ROUND)
            was_running = not ended
            if was_running:
                ended, failure = ranks.poll()
            orders = ray.get(board.check_in.remote(out.new_lines(), err.new_lines()))
            if was_running and ended:
                ray.get(board.ended.remote(number, index, failure))
            elif orders.failure:
                ranks.stop()
            elif orders.signal and not signalled:
                ranks.send_signal(orders.signal)
                signalled = True
            # All workers have to report equally often, so the first decides for all.
            news = [json.loads(line) for line in events.new_lines().splitlines()]
            if any(event["kind"] == "start" for event in news):
                ray.get(board.loaded.remote())
            due, over = broadcast_from_rank_zero((reports.of(news), orders.over))
            for metrics, checkpoint in due:
                _report(metrics, checkpoint if index == 0 else None)
    _retry_after(orders.failure if orders.signal is None else None)


def _listen(job: Job) -> socket.socket:
    host = ray.util.get_node_ip_address() if job.nodes > 1 else "127.0.0.1"
    return socket.create_server(
        (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
    )


def _report(metrics: dict[str, Any], checkpoint: str | None) -> None:
    ray.train.report(
        metrics,
        ray.train.Checkpoint.from_directory(checkpoint) if checkpoint else None,
        checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD,
    )


def _retry_after(failure: Failure | None) -> None:
    if isinstance(failure, Loss):
        raise TrimtabError(failure.message)
