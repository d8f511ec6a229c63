"""Asks the engine for a job's plan, and holds it against the budgets."""

from dataclasses import dataclass
from typing import Any

from trimtab import machine
from trimtab.engine import default_threads, engine
from trimtab.errors import InputError
from trimtab.model import SourceModel
from trimtab.settings.config import SFTConfig

_MIB = 2**20
# What `plan` assumes for a CUDA context with its libraries' buffers.
_CUDA_RUNTIME = 1536 * _MIB


@dataclass(frozen=True)
class Budget:
    name: str
    limit: int
    needed: int


@dataclass(frozen=True)
class Plan:
    config: SFTConfig
    job: engine.Job
    longest_row: int
    runtime_bytes: int
    budgets: list[Budget]

    @property
    def fits(self) -> bool:
        return all(budget.needed <= budget.limit for budget in self.budgets)

    @property
    def peak_bytes(self) -> int:
        """What the promise is about: the process's peak on a CPU, the device's on a GPU."""
        host = self.job.host_bytes if self.config.device == "cpu" else 0
        return self.job.device_bytes + host + self.runtime_bytes

    def chosen_settings(self) -> dict[str, Any]:
        layers = self.job.recomputed_layers
        return {
            "micro_batch_tokens": self.job.micro_batch_tokens,
            "gradient_checkpointing": layers if 0 < layers < self.job.model.layers else layers > 0,
        }

    def to_json(self) -> dict[str, Any]:
        job = self.job
        settings = {
            "device": self.config.device,
            "bf16": self.config.bf16,
            "kernels": self.config.kernels,
            "zero_stage": 0,
            **self.chosen_settings(),
            "recomputed_layers": job.recomputed_layers,
        }
        rank = {
            "rank": 0,
            "device_bytes": job.device_bytes,
            "host_bytes": job.host_bytes,
            "shared_host_bytes": 0,
            "disk_bytes": job.disk_bytes,
            "runtime_bytes": self.runtime_bytes,
            "phases": {phase.name: job.phase_bytes(phase) for phase in engine.Phase},
            "purposes": {phase.name: job.purposes(phase) for phase in engine.Phase},
        }
        return {"fits": self.fits, "settings": settings, "ranks": [rank]}


def make_plan(config: SFTConfig, model: SourceModel, longest_row: int, launching: bool) -> Plan:
    """With `launching` the runtime's share is measured, and what is free is always respected."""
    threads = machine.within_cpu_quota(default_threads())
    settings = _job_settings(config, model, longest_row, threads)
    if launching:
        engine.warm_up(settings.target)
    resident = engine.resident_bytes()
    not_warmed = 0 if launching else (32 + 16 * threads) * _MIB
    runtime = resident + not_warmed + _allowance(threads)
    if config.device == "cuda":
        runtime = _CUDA_RUNTIME

    limits = _limits(config, launching)
    on_device = [
        limit for name, limit in limits.items() if config.device == "cpu" or name == "device_memory"
    ]
    job = engine.fit_job(settings, min(on_device) - runtime if on_device else None)
    if config.device == "cpu":
        # The program takes memory too. Compiling again reuses what the first attempt took.
        runtime += max(engine.resident_bytes() - resident, 0)
        if on_device and job.device_bytes + runtime > min(on_device):
            del job
            job = engine.fit_job(settings, min(on_device) - runtime)
    budgets = []
    for name, limit in limits.items():
        device = (
            job.device_bytes + runtime if config.device == "cpu" or name == "device_memory" else 0
        )
        budgets.append(
            Budget(name, limit, device + (0 if name == "device_memory" else job.host_bytes))
        )
    return Plan(config, job, longest_row, runtime, budgets)


def _allowance(threads: int) -> int:
    """What the process still gains after it is measured.

    That is library code that is paged in when first run, BLAS buffers for other shapes, and the
    progress bar. The cap keeps the whole within the 200 MiB that a plan may overstate.
    """
    return min(60 + 2 * threads, 96) * _MIB


def _limits(config: SFTConfig, launching: bool) -> dict[str, int]:
    given = {"device_memory": config.device_memory, "host_memory": config.host_memory}
    limits = {name: limit for name, limit in given.items() if limit is not None}
    for_this_machine = launching or (config.device == "cpu" and not limits)
    if for_this_machine and config.host_memory is None:
        limits["free memory"] = machine.free_memory() + engine.resident_bytes()
    return limits


def _job_settings(
    config: SFTConfig, model: SourceModel, longest_row: int, threads: int
) -> engine.JobSettings:
    tuned = config.kernels == "auto" and config.device == "cpu"
    rounds_frozen = config.dtype == "bfloat16"
    settings = engine.JobSettings()
    settings.model = model.settings
    settings.target = engine.Target(
        engine.Device[config.device], engine.Kernels.cpu if tuned else engine.Kernels.aten, threads
    )
    settings.adam = engine.AdamSettings(
        config.adam_beta1, config.adam_beta2, config.adam_epsilon, config.weight_decay
    )
    settings.compute_dtype = engine.DType.bfloat16 if config.bf16 else engine.DType.float32
    settings.source_dtype = engine.DType.bfloat16 if rounds_frozen else model.dtype
    settings.longest_row = longest_row
    settings.step_tokens = config.rows_per_step * (config.bin_tokens or longest_row)
    settings.micro_batch_tokens = config.micro_batch_tokens
    settings.recomputed_layers = _recomputed_layers(config, model.description.layers)
    return settings


def _recomputed_layers(config: SFTConfig, layers: int) -> int | None:
    wanted = config.gradient_checkpointing
    if isinstance(wanted, str):
        return None
    if wanted > layers:
        raise InputError(f"gradient_checkpointing is {wanted}, but the model has {layers} layers")
    return layers if wanted is True else int(wanted)
