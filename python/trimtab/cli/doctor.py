"""trimtab doctor, as each rank runs it."""

import atexit
import functools
import platform
import socket
from collections.abc import Callable, Iterator
from importlib import metadata

from trimtab.engine import DEFAULT_THREADS, engine, torch
from trimtab.errors import CommunicationError, DoesNotFitError, Failure, TrimtabError
from trimtab.host import gpu, scratch
from trimtab.host.terminal import say, size_text
from trimtab.launch.team import Team
from trimtab.settings.config import SFTConfig

# What was checked, and what is wrong with it; nothing, if it is sound.
Check = tuple[str, Callable[[], list[str]]]

_LOSS_TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 2e-2}


def run(config: SFTConfig, _options: set[str], team: Team) -> None:
    for line in _versions():
        say(line)
    for rank, device in enumerate(team.gather(_device(config))):
        say(f"Rank {rank:<3}{device}")
    if config.device == "cpu":
        say(f"GPU     not checked: {gpu.obstacle() or 'device is cpu'}")
    say()

    failures = 0
    for name, check in (*_device_checks(config), *_collective_checks(config, team)):
        by_rank = team.gather(_problems(check))
        say(f"{'FAILED' if any(by_rank) else 'ok':<8}{name}")
        for problem in dict.fromkeys(problem for problems in by_rank for problem in problems):
            ranks = [str(rank) for rank, problems in enumerate(by_rank) if problem in problems]
            say(f"        rank {', '.join(ranks)}: {problem}")
        failures += any(by_rank)
    with team.unanimous():
        if failures:
            raise TrimtabError(
                f"{failures} of the checks failed. A job replaces a fused GPU kernel that fails; "
                "for anything else try --kernels aten, or another build of torch"
            )
    say("\nAll checks passed.")


def _versions() -> Iterator[str]:
    names = ("trimtab", "torch", "transformers")
    yield ", ".join(f"{name} {metadata.version(name)}" for name in names)
    parts = [f"Python {platform.python_version()}", f"CUDA {torch.version.cuda or 'absent'}"]
    if torch.distributed.is_nccl_available():
        parts.append(f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
    built = "built" if engine.has_cuda_kernels() else "not built"
    yield f"{', '.join(parts)}; the cuda kernels are {built}"


def _device(config: SFTConfig) -> str:
    if config.device == "cpu":
        return f"{socket.gethostname()}: cpu, {torch.backends.cpu.get_cpu_capability()}"
    own = gpu.taken()
    free = "" if own.free_bytes is None else f", {size_text(own.free_bytes)} free"
    return f"{socket.gethostname()}: {own}, {size_text(own.total_bytes)}{free}"


def _problems(check: Callable[[], list[str]]) -> list[str]:
    try:
        return check()
    except (CommunicationError, DoesNotFitError):
        raise
    except Exception as error:  # the remaining checks may tell why
        return [Failure.of(error).message.splitlines()[0]]


def _dtypes(config: SFTConfig) -> list[engine.DType]:
    has_bf16 = config.device == "cpu" or gpu.has_bf16()
    return [dtype for dtype in engine.DType if has_bf16 or dtype != engine.DType.bfloat16]


def _device_checks(config: SFTConfig) -> Iterator[Check]:
    threads = max(1, DEFAULT_THREADS // config.nproc_per_node)
    sets = [engine.Kernels.cpu] if config.device == "cpu" else [engine.Kernels.aten]
    if config.device == "cuda" and gpu.taken().has_bf16:
        if engine.has_cuda_kernels():
            sets.append(engine.Kernels.cuda)
        else:
            yield "the cuda set", lambda: [str(engine.NO_FUSED_KERNELS)]
    for kernels in sets:
        target = engine.Target(engine.Device[config.device], kernels, threads)
        for dtype in _dtypes(config):
            label = f"the {kernels.name} set in {dtype.name}"
            yield (
                f"each kernel of {label}",
                functools.partial(engine.kernel_problems, target, dtype),
            )
            yield f"a small job on {label}", functools.partial(_job, target, dtype)


@functools.cache
def _oracle_losses() -> list[float]:
    oracle = engine.Target(engine.Device.cpu, engine.Kernels.aten, 1)
    return engine.rehearse(oracle, engine.DType.float32, None)


def _job(target: engine.Target, dtype: engine.DType) -> list[str]:
    problems = []
    for offloaded in (False, True):
        with scratch.Folder() as folder:
            losses = engine.rehearse(target, dtype, str(folder) if offloaded else None)
        pairs = zip(losses, _oracle_losses(), strict=True)
        error = max(abs(actual / expected - 1) for actual, expected in pairs)
        if not error <= _LOSS_TOLERANCES[dtype.name]:
            problems.append(
                f"{'offloaded' if offloaded else 'resident'}: a loss is off by {error:.1e}"
            )
    return problems


def _collective_checks(config: SFTConfig, team: Team) -> Iterator[Check]:
    ranks = team.info.ranks
    communicator = team.communicator or _communicator_of_one(config)
    library = "Gloo" if config.device == "cpu" else "NCCL"
    for dtype in _dtypes(config):
        name = f"each collective in {dtype.name}, over {library} on {ranks} rank{'s' * (ranks > 1)}"
        yield name, functools.partial(communicator.check, dtype, max(64, 2**20 // ranks))


def _communicator_of_one(config: SFTConfig) -> engine.Communicator:
    """It moves nothing, but makes the calls that several ranks would."""
    dist = torch.distributed
    backend = "gloo" if config.device == "cpu" else "nccl"
    if not dist.is_initialized():
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(dist.destroy_process_group)
    device = engine.Device[config.device]
    return engine.Communicator(dist.group.WORLD.group_name, device, config.ddp_timeout, False)
