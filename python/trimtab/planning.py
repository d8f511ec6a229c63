"""Asks the engine for a job's plan, and holds it against the budgets."""

import os
import shutil
from dataclasses import dataclass
from typing import Any

from trimtab import card, kernel_checks, machine, mesh, meter
from trimtab.engine import DEFAULT_THREADS, engine
from trimtab.engine_settings import job_settings
from trimtab.model import SourceModel
from trimtab.offload import disk_folder
from trimtab.plan_outline import outline
from trimtab.ranks.team import Team
from trimtab.settings.config import SFTConfig

_MIB = 2**20
# What `plan` assumes for a CUDA context with its libraries' buffers.
_CUDA_RUNTIME = 1536 * _MIB
# What a GPU still gains after it is measured: the code of kernels that is loaded when first run.
_CUDA_ALLOWANCE = 96 * _MIB
# A GPU keeps 8 bytes of page table for each pinned page of 4 KiB.
_PINNED_PER_TABLE_BYTE = 512

DEVICE_MEMORY = "device_memory"
FREE_DISK = "free space of nvme_path"


@dataclass(frozen=True)
class Budget:
    name: str
    limit: int
    needed: int


@dataclass(frozen=True)
class Plan:
    """It is the same for every rank."""

    config: SFTConfig
    job: engine.Job
    longest_row: int
    threads: int
    process_bytes: int  # what a rank holds of its node's memory outside the arenas
    card_bytes: int | None  # the same of its GPU's memory
    limits: dict[str, int]  # of one device, or else of a node

    def _bytes(self, *arenas: engine.Arena) -> int:
        return sum(map(self.job.arena_bytes, arenas))

    @property
    def host_bytes(self) -> int:
        return self._bytes(engine.Arena.host, engine.Arena.shared_host)

    @property
    def disk_bytes(self) -> int:
        return self._bytes(engine.Arena.disk, engine.Arena.shared_disk)

    @property
    def runtime_bytes(self) -> int:
        return self.card_bytes or self.process_bytes

    @property
    def peak_bytes(self) -> int:
        """What the promise is about: the process's peak on a CPU, the device's on a GPU."""
        host = self.host_bytes if self.config.device == "cpu" else 0
        return self.job.device_bytes + host + self.runtime_bytes

    @property
    def node_bytes(self) -> int:
        return self.job.node_bytes + self.config.nproc_per_node * self.process_bytes

    @property
    def node_disk_bytes(self) -> int:
        own = self.config.nproc_per_node * self._bytes(engine.Arena.disk)
        return own + self.config.tensor_parallel_size * self._bytes(engine.Arena.shared_disk)

    @property
    def budgets(self) -> list[Budget]:
        needs = {
            DEVICE_MEMORY: self.job.device_bytes + self.runtime_bytes,
            FREE_DISK: self.node_disk_bytes,
        }
        return [
            Budget(name, limit, needs.get(name, self.node_bytes))
            for name, limit in self.limits.items()
        ]

    @property
    def fits(self) -> bool:
        return all(budget.needed <= budget.limit for budget in self.budgets)

    def chosen_settings(self) -> dict[str, Any]:
        layers = self.job.recomputed_layers
        return {
            "micro_batch_tokens": self.job.micro_batch_tokens,
            "gradient_checkpointing": layers if 0 < layers < self.job.model.layers else layers > 0,
            "vocabulary_slices": self.job.vocabulary_slices,
        }

    def to_json(self) -> dict[str, Any]:
        job = self.job
        names = ["device", "bf16", "fp16", "kernels", "nnodes", "nproc_per_node", "zero_stage"]
        names += ["offload_optimizer", "offload_param", "activation_offloading"]
        names += ["tensor_parallel_size", "sequence_parallel"]
        settings = {name: getattr(self.config, name) for name in names} | self.chosen_settings()
        settings |= {"recomputed_layers": job.recomputed_layers, "threads": self.threads}
        each = {
            "device_bytes": job.device_bytes,
            "host_bytes": self.host_bytes,
            "shared_host_bytes": self._bytes(engine.Arena.shared_host),
            "disk_bytes": self.disk_bytes,
            "shared_disk_bytes": self._bytes(engine.Arena.shared_disk),
            "runtime_bytes": self.runtime_bytes,
            "sent_bytes": {"data": job.traffic.data, "tensor": job.traffic.tensor},
            "phases": {phase.name: job.phase_bytes(phase) for phase in engine.Phase},
            "purposes": {phase.name: job.purposes(phase) for phase in engine.Phase},
        }
        ranks = [{"rank": rank} | each for rank in range(self.config.ranks)]
        once = {
            "node": {"host_bytes": self.node_bytes, "disk_bytes": self.node_disk_bytes},
            "budgets": [dict(vars(budget)) for budget in self.budgets],
        } | outline(self.config, job, self.longest_row)
        return {"fits": self.fits, "settings": settings, "ranks": ranks} | once


def make_plan(
    config: SFTConfig, model: SourceModel, longest_row: int, launching: Team | None
) -> Plan:
    """A team that is `launching` measures the runtime's share, and respects what is free. Its ranks
    plan with the least budget and the most runtime among them, and so come to the same plan."""
    team = launching or Team()
    threads = min(team.gather(_threads(config, launching)))
    settings = job_settings(config, model, longest_row, threads)
    if launching:
        kernel_checks.unfused(config)
        mesh.communicators(config, model.description, team)
        engine.warm_up(settings.target)
    on_card = _card_runtime(launching) if config.device == "cuda" else None
    resident = engine.resident_bytes()
    not_warmed = 0 if launching else (32 + 16 * threads + 16 * (config.ranks > 1)) * _MIB
    process = max(team.gather(resident)) + not_warmed + _allowance(threads)
    limits: dict[str, int] = {}
    for found in team.gather(_limits(config, launching is not None)):
        limits |= {name: min(limit, limits.get(name, limit)) for name, limit in found.items()}

    job = _fit(config, settings, limits, process, on_card)
    # The program takes memory too. Compiling again reuses what the first attempt took.
    process += max(0, *team.gather(engine.resident_bytes() - resident))
    if on_card is not None:
        pinned = job.arena_bytes(engine.Arena.host) + job.arena_bytes(engine.Arena.shared_host)
        on_card += pinned // _PINNED_PER_TABLE_BYTE
    if not Plan(config, job, longest_row, threads, process, on_card, limits).fits:
        del job
        job = _fit(config, settings, limits, process, on_card)
    return Plan(config, job, longest_row, threads, process, on_card, limits)


def plan_for_launch(config: SFTConfig, model: SourceModel, longest_row: int, team: Team) -> Plan:
    """Weights are fetched only once the job is known to fit. Their dtype may change the plan."""
    plan = make_plan(config, model, longest_row, launching=team)
    if all(team.gather(model.has_weights)) or not any(team.gather(plan.fits)):
        return plan
    del plan
    model.weights()
    return make_plan(config, model, longest_row, launching=team)


def _fit(
    config: SFTConfig,
    settings: engine.JobSettings,
    limits: dict[str, int],
    process: int,
    on_card: int | None,
) -> engine.Job:
    device = limits.get(DEVICE_MEMORY)
    node = [limit for name, limit in limits.items() if name not in (DEVICE_MEMORY, FREE_DISK)]
    return engine.fit_job(
        settings,
        None if device is None else device - (on_card or process),
        min(node) - config.nproc_per_node * process if node else None,
    )


def _card_runtime(launching: Team | None) -> int:
    if launching is None:
        return _CUDA_RUNTIME
    return max(launching.gather(meter.now("cuda"))) + _CUDA_ALLOWANCE


def _threads(config: SFTConfig, launching: Team | None) -> int:
    """A rank's share of the cores that it may use, unless OMP_NUM_THREADS gives its count."""
    local_ranks = config.nproc_per_node
    cores = sorted(os.sched_getaffinity(0))
    sharing = launching.on_node(cores).count(cores) if launching else local_ranks
    wanted = DEFAULT_THREADS
    if "OMP_NUM_THREADS" not in os.environ:
        wanted = min(wanted, len(cores)) // sharing
    return max(1, machine.within_cpu_quota(wanted * local_ranks) // local_ranks)


def _allowance(threads: int) -> int:
    """What the process still gains after it is measured.

    That is library code that is paged in when first run, BLAS buffers for other shapes, and the
    progress bar. The cap keeps the whole within the 200 MiB that a plan may overstate.
    """
    return min(60 + 2 * threads, 96) * _MIB


def _limits(config: SFTConfig, launching: bool) -> dict[str, int]:
    given = {DEVICE_MEMORY: config.device_memory, "host_memory": config.host_memory}
    limits = {name: limit for name, limit in given.items() if limit is not None}
    on_gpus = config.device == "cuda"
    lacks_gpus = on_gpus and card.count() < config.nproc_per_node
    if not launching and (lacks_gpus or config.nnodes > 1 or limits):
        return limits  # a plan for another machine
    if on_gpus and config.device_memory is None:
        limits[DEVICE_MEMORY] = (
            meter.card_capacity() if launching else card.least_free(config.ranks)
        )
    if config.host_memory is None:
        running = config.nproc_per_node if launching else 1
        limits["free memory"] = machine.free_memory() + running * engine.resident_bytes()
    if folder := disk_folder(config):
        limits[FREE_DISK] = shutil.disk_usage(folder).free
    return limits
