"""The rates by which a step's time is estimated: a GPU's preset, or this machine's own."""

import contextlib
import hashlib
import json
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from trimtab import engine_settings
from trimtab.engine import engine
from trimtab.errors import TrimtabError
from trimtab.host import gpu, machine
from trimtab.host.cache_folder import folder_for
from trimtab.launch.team import Team
from trimtab.settings.config import SFTConfig
from trimtab.settings.presets import GPUS, Gpu

_UNNAMED_GPU = "a100-80gb"
# The shares of the nominal figures that a training step is taken to reach.
_OF_ARITHMETIC, _OF_MEMORY, _OF_A_LINK = 0.65, 0.8, 0.7
_MEASURED = (
    *("flops", "matmul_bytes", "memory_bytes"),
    *("copy_bytes", "host_bytes", "launch_seconds"),
)

Rates = dict[str, float]  # by the fields of engine.Hardware


@dataclass(frozen=True)
class Hardware:
    name: str
    rates: engine.Hardware


def of(config: SFTConfig, model: engine.Model, threads: int, launching: Team | None) -> Hardware:
    """All ranks take rank 0's, so that they choose alike."""
    team = launching or Team()
    name, rates = team.from_leader(lambda: _find(config, threads, owns_gpu=launching is not None))
    cached = launching is not None and all(team.gather(_caches_disk(config, model)))
    if cached and "disk_bytes" not in rates:
        rates["disk_bytes"] = config.nproc_per_node * rates["copy_bytes"] / 2
    return Hardware(name, _for_engine(rates))


def _caches_disk(config: SFTConfig, model: engine.Model) -> bool:
    """Whether the memory beyond the job's budget can cache all that might be offloaded."""
    state = 4 * model.parameters + 14 * model.trainable_parameters
    needed = config.nproc_per_node * state
    return config.host_memory is not None and machine.free_memory() - config.host_memory > needed


def preset_of(card_name: str) -> str | None:
    """The presets of cards that also come with PCIe are of the faster SXM form."""
    words = set(re.split(r"[\s-]+", card_name.lower()))
    if words & {"pcie", "nvl", "laptop", "mig"}:
        return None
    return next((name for name in GPUS if set(name.split("-")) <= words), None)


def _find(config: SFTConfig, threads: int, owns_gpu: bool) -> tuple[str, Rates]:
    links = {"network_bytes": config.network_speed, "disk_bytes": config.disk_speed}
    given: Rates = {name: speed for name, speed in links.items() if speed is not None}
    if config.device == "cpu":
        kept = _path_for(config, threads, machine.processor())
        return "this CPU, as measured", (_read(kept) or _measure(config, threads, {}, kept)) | given
    local = gpu.describe(0).name if gpu.count() else None
    preset = config.hardware or (local and preset_of(local))
    rates = _nominal(GPUS[preset or _UNNAMED_GPU], config.bf16 or config.fp16)
    if preset:
        return f"the {preset} preset", rates | given
    if local:
        kept = _path_for(config, threads, local)
        # `plan` leaves a GPU alone, since another job may have filled it.
        with contextlib.suppress(TrimtabError):
            if own := _read(kept) or (owns_gpu and _measure(config, threads, rates, kept)):
                pcie = {"peer_bytes": own["copy_bytes"]}
                return f"this {local}, as measured", rates | own | pcie | given
    return f"the {_UNNAMED_GPU} preset, as no hardware is named", rates | given


def _nominal(preset: Gpu, half: bool) -> Rates:
    memory = _OF_MEMORY * preset.memory_speed * 1e9
    return {
        "flops": _OF_ARITHMETIC
        * (preset.half_teraflops if half else preset.single_teraflops)
        * 1e12,
        "matmul_bytes": memory,
        "memory_bytes": memory,
        "copy_bytes": _OF_A_LINK * preset.host_link * 1e9,
        "peer_bytes": _OF_A_LINK * preset.peer_link * 1e9,
        "network_bytes": 50e9,
        "launch_seconds": 5e-6,
        "hop_seconds": 5e-6,
    }


def _for_engine(rates: Rates) -> engine.Hardware:
    hardware = engine.Hardware()
    for name, rate in rates.items():
        setattr(hardware, name, rate)
    return hardware


def _path_for(config: SFTConfig, threads: int, device_name: str) -> Path | None:
    """Rates are kept for the next time: with others, the same command might choose otherwise."""
    kernels, dtype = engine_settings.kernels(config), engine_settings.compute_dtype(config)
    build = Path(engine.__file__).stat().st_mtime_ns
    key = json.dumps([device_name, threads, kernels.name, dtype.name, build])
    folder = folder_for("rates")
    return folder / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json" if folder else None


def _measure(config: SFTConfig, threads: int, assumed: Rates, path: Path | None) -> Rates:
    kernels, dtype = engine_settings.kernels(config), engine_settings.compute_dtype(config)
    target = engine.Target(engine.Device[config.device], kernels, threads)
    found = engine.measure_rates(target, dtype, _for_engine(assumed))
    rates = {name: getattr(found, name) for name in _MEASURED}
    if path:
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            own = path.with_suffix(f".{os.getpid()}")
            own.write_text(json.dumps(rates))
            own.replace(path)
    return rates


def _read(path: Path | None) -> Rates | None:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        kept = json.loads(path.read_bytes()) if path else {}
        rates = {name: float(kept[name]) for name in _MEASURED}
        if all(0 < rate < math.inf for rate in rates.values()):
            return rates
    return None
