"""Tells the engine of the job, and of the cores and GPUs that this machine has for it."""

import os

from trimtab.engine import DEFAULT_THREADS, engine
from trimtab.errors import InputError
from trimtab.host import gpu, threads
from trimtab.host.cache_folder import folder_for
from trimtab.host.terminal import notice
from trimtab.launch.team import Team
from trimtab.settings import for_engine
from trimtab.settings.config import SFTConfig
from trimtab.settings.presets import GPUS, preset_of
from trimtab.settings.rules import gpus_have_bf16


def request_of(config: SFTConfig, launching: Team | None) -> engine.JobRequest:
    count = min((launching or Team()).gather(_threads(config, launching)))
    request = for_engine.request(config, count)
    machine = request.machine
    machine.network_speed, machine.disk_speed = config.network_speed, config.disk_speed
    machine.cache = str(folder) if (folder := folder_for("")) else None
    if config.device == "cuda":
        _check_gpu(config, launching is not None)
        _describe_gpu(machine, config, launching is not None)
    return request


def _threads(config: SFTConfig, launching: Team | None) -> int:
    """A rank's share of the cores that it may use, unless OMP_NUM_THREADS gives its count."""
    local_ranks = config.nproc_per_node
    cores = sorted(os.sched_getaffinity(0))
    sharing = launching.on_node(cores).count(cores) if launching else local_ranks
    wanted = DEFAULT_THREADS
    if "OMP_NUM_THREADS" not in os.environ:
        wanted = min(wanted, len(cores)) // sharing
    return max(1, threads.within_cpu_quota(wanted * local_ranks) // local_ranks)


def _check_gpu(config: SFTConfig, launching: bool) -> None:
    if launching:
        if config.hardware and gpu.has_bf16() and not gpus_have_bf16(config):
            raise InputError(
                f"hardware is {config.hardware}, which has no bf16, but this is a {gpu.taken()}; "
                "leave hardware out"
            )
        return
    named = (config.device_memory, config.host_memory, config.hardware)
    if "device" not in config.given and config.nnodes == 1 and named == (None, None, None):
        gpu.require(bf16=False)
    if config.hardware and not GPUS[config.hardware].in_cuda_13:
        notice(f"torch's usual build has no code for a {config.hardware}; {gpu.older_torch()} has")


def _describe_gpu(machine: engine.Machine, config: SFTConfig, launching: bool) -> None:
    machine.gpus, machine.gpus_have_bf16 = gpu.count(), gpus_have_bf16(config)
    if launching:
        machine.gpu_name, machine.gpu_free_bytes = gpu.taken().name, gpu.taken().free_bytes or None
    elif machine.gpus:
        machine.gpu_name = gpu.describe(0).name
        machine.gpu_free_bytes = gpu.least_free(min(config.ranks, machine.gpus))
    if name := config.hardware or preset_of(machine.gpu_name):
        machine.preset = engine.GpuPreset(name, *GPUS[name][:6])
    machine.preset_is_named = config.hardware is not None
