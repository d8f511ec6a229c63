"""Finds out what the machine has and the runtime takes, and plans a job for that."""

import os
import shutil
from dataclasses import replace

from trimtab import choices, hardware, kernel_checks, mesh, meter, offload, remedies
from trimtab.engine import DEFAULT_THREADS, engine
from trimtab.engine_settings import target
from trimtab.errors import InputError
from trimtab.fitting import fit
from trimtab.host import gpu, machine
from trimtab.host.terminal import notice, size_text
from trimtab.launch.team import Team
from trimtab.model import SourceModel
from trimtab.plan import (
    COMMUNICATOR_BYTES,
    DEVICE_MEMORY,
    FREE_DISK,
    FREE_MEMORY,
    Lengths,
    Plan,
    Site,
)
from trimtab.settings.config import SFTConfig
from trimtab.settings.presets import GPUS
from trimtab.settings.rules import gpus_have_bf16

_MIB = 2**20
# What `plan` assumes for a CUDA context with its libraries' buffers, without NCCL's.
_CUDA_RUNTIME = 1024 * _MIB
# What a GPU still gains after it is measured: the code of kernels that is loaded when first run.
_CUDA_ALLOWANCE = 96 * _MIB


def make_plan(
    config: SFTConfig,
    model: SourceModel,
    lengths: Lengths,
    launching: Team | None,
    advising: bool = True,
) -> Plan:
    """A team that is `launching` measures the runtime's share, and respects what is free. Its ranks
    plan with the least budget and the most runtime among them, and so come to the same plan."""
    team = launching or Team()
    if launching is None:
        _check_gpu_to_plan_for(config)
    here = launching is not None or not _is_for_another_machine(config)
    config = _as_all_ranks_have_it(config, team) if here else config
    site = _survey(config, model, launching, here)
    while True:
        resident = engine.resident_bytes()
        plan = fit(config, model, lengths, site)
        if not team.gather(plan.fits)[0]:
            break
        # The program takes memory too, as do a chosen mesh's connections. If that leaves too
        # little, the next search reuses what this one took.
        if launching:
            tensor = team.gather(plan.config.tensor_parallel_size)[0]
            mesh.communicators(replace(config, tensor_parallel_size=tensor), plan.job.model, team)
        grown = max(0, *team.gather(engine.resident_bytes() - resident))
        site = replace(
            site,
            process_bytes=site.process_bytes + grown,
            card_bytes=_card_runtime(config, launching),
        )
        plan = replace(plan, site=site)
        if team.gather(plan.fits)[0]:
            break
        del plan
    if plan.fits or not advising:
        return plan
    return replace(plan, remedies=remedies.find(config, model, plan))


def plan_for_launch(
    config: SFTConfig, model: SourceModel, lengths: Lengths, team: Team, advising: bool = True
) -> Plan:
    """Weights are fetched only once the job is known to fit. Their dtype may change the plan."""
    plan = make_plan(config, model, lengths, team, advising)
    if all(team.gather(model.has_weights)) or not any(team.gather(plan.fits)):
        return plan
    del plan
    model.weights()
    return make_plan(config, model, lengths, team, advising)


def _describes_a_machine(config: SFTConfig) -> bool:
    named = (config.device_memory, config.host_memory, config.hardware)
    return config.nnodes > 1 or any(value is not None for value in named)


def _is_for_another_machine(config: SFTConfig) -> bool:
    lacks_gpus = config.device == "cuda" and gpu.count() < config.nproc_per_node
    return lacks_gpus or _describes_a_machine(config)


def _check_gpu_to_plan_for(config: SFTConfig) -> None:
    if (
        config.device == "cuda"
        and "device" not in config.given
        and not _describes_a_machine(config)
    ):
        gpu.require(bf16=False)
    if config.hardware and not GPUS[config.hardware].in_cuda_13:
        notice(f"torch's usual build has no code for a {config.hardware}; {gpu.older_torch()} has")


def _as_all_ranks_have_it(config: SFTConfig, team: Team) -> SFTConfig:
    """What any rank was given is not open, and a disk is a choice only if every node has one."""
    given = team.gather([name for name in choices.CHOOSABLE if name in config.given])
    config = replace(config, given=config.given.union(*given))
    required = offload.disk_folder(config) is not None
    usable = all(team.gather(config.nvme_path is not None and offload.is_usable(config.nvme_path)))
    if required or usable or config.nvme_path is None:
        return config
    if {"offload_optimizer", "offload_param"} - config.given:
        notice(f"nvme_path {config.nvme_path} cannot be written to, so nothing is offloaded to it")
    return replace(config, nvme_path=None)


def _survey(config: SFTConfig, model: SourceModel, launching: Team | None, here: bool) -> Site:
    team = launching or Team()
    threads = min(team.gather(_threads(config, launching)))
    if launching:
        kernel_checks.unfused(config)
        mesh.communicators(config, model.description, team)
        if config.hardware and gpu.has_bf16() and not gpus_have_bf16(config):
            raise InputError(
                f"hardware is {config.hardware}, which has no bf16, but this is a {gpu.taken()}; "
                "leave hardware out"
            )
    rates = hardware.of(config, model.description, threads, launching)
    if launching:
        engine.warm_up(target(config, threads))
    on_card = _card_runtime(config, launching)
    of_a_thread = 16 if config.device == "cpu" and config.kernels == "aten" else 1  # BLAS's buffers
    not_warmed = 0 if launching else (32 + of_a_thread * threads + 16 * (config.ranks > 1)) * _MIB
    process = max(team.gather(engine.resident_bytes())) + not_warmed + _allowance(threads)
    limits: dict[str, int] = {}
    for found in team.gather(_limits(config, launching is not None, here)):
        limits |= {name: min(limit, limits.get(name, limit)) for name, limit in found.items()}
    _note_lowered_budget(config, limits)
    unmeasured = COMMUNICATOR_BYTES if on_card and not launching else 0
    return Site(rates, threads, process, on_card, limits, unmeasured)


def _note_lowered_budget(config: SFTConfig, limits: dict[str, int]) -> None:
    if config.device_memory is not None and limits[DEVICE_MEMORY] < config.device_memory:
        notice(
            f"device_memory is {size_text(config.device_memory)}, but a GPU has room for "
            f"{size_text(limits[DEVICE_MEMORY])}, so the plan is for that"
        )


def _card_runtime(config: SFTConfig, launching: Team | None) -> int | None:
    if config.device != "cuda":
        return None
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


def _less_margin(free: int) -> int:
    """Auto-fit fills a budget, so a card's leaves room for what the driver may still take."""
    return max(0, free - max(512 * _MIB, free // 50))


def _limits(config: SFTConfig, launching: bool, here: bool) -> dict[str, int]:
    given = {DEVICE_MEMORY: config.device_memory, "host_memory": config.host_memory}
    limits = {name: limit for name, limit in given.items() if limit is not None}
    if not here:
        if config.hardware:
            offered = int(GPUS[config.hardware].gibibytes * 1024) * _MIB
            limits.setdefault(DEVICE_MEMORY, _less_margin(offered))
        return limits
    if config.device == "cuda":
        free = meter.card_capacity() if launching else gpu.least_free(config.ranks)
        if config.device_memory is None or config.device_memory > free:
            limits[DEVICE_MEMORY] = _less_margin(free)
    if config.host_memory is None:
        running = config.nproc_per_node if launching else 1
        limits[FREE_MEMORY] = machine.free_memory() + running * engine.resident_bytes()
    if config.nvme_path is not None:
        limits[FREE_DISK] = shutil.disk_usage(config.nvme_path).free
    return limits
