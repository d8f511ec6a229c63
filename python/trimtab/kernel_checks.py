"""Checks a GPU's kernels before a job relies on them."""

import functools
import re

from trimtab import engine_settings
from trimtab.engine import engine
from trimtab.errors import InputError, TrimtabError
from trimtab.host import gpu
from trimtab.host.terminal import warn
from trimtab.settings.config import SFTConfig

_WRONG_BUILD = re.compile("driver version is insufficient|no kernel image|unsupported toolchain")
NOT_BUILT = (
    "this install of trimtab lacks the fused GPU kernels, without which a job is several times "
    "slower; install it again without TRIMTAB_CUDA=OFF"
)


def verdict(check: engine.KernelCheck) -> str:
    return (
        check.problem or f"it is off by {check.error:.1e}, where {check.tolerance:.1e} is allowed"
    )


def unfused(config: SFTConfig) -> list[str]:
    """The fused kernels that disagree with float64, and so give way to their aten twins."""
    if config.device == "cpu":
        return []
    kernels = engine_settings.kernels(config)
    if kernels == engine.Kernels.cuda and not engine.has_cuda_kernels():
        raise InputError(f"{NOT_BUILT}, or give --kernels aten")
    return _unfused(kernels, engine_settings.compute_dtype(config))


@functools.cache
def _unfused(kernels: engine.Kernels, dtype: engine.DType) -> list[str]:
    def failures(of_set: engine.Kernels) -> dict[str, engine.KernelCheck]:
        checks = engine.check_kernels(engine.Target(engine.Device.cuda, of_set, 1), dtype, False)
        for check in checks:
            gpu.refuse_if_full(gpu.taken(), check.problem)
        return {check.name: check for check in checks if not check.passed}

    failed = failures(kernels)
    for check in failed.values():
        if kernels == engine.Kernels.cuda and _WRONG_BUILD.search(check.problem):
            raise InputError(
                f"the fused kernels of this install cannot run on the {gpu.taken()} "
                f"({check.problem}); install trimtab again with CUDACXX naming an nvcc that this "
                "driver supports and CUDAARCHS this card, or give the slower --kernels aten"
            )
    twins = failures(engine.Kernels.aten) if failed else {}
    for name, check in failed.items():
        if name in twins:
            raise TrimtabError(
                f"{name} fails its check on the {gpu.taken()}: {verdict(twins[name])}. "
                "`trimtab doctor` tells more; until that is mended, set device to cpu"
            )
        warn(
            "warning",
            f"the fused {name} fails its check on the {gpu.taken()}, so its slower aten twin "
            f"runs instead: {verdict(check)}",
        )
    return list(failed)
