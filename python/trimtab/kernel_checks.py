"""Checks a GPU's kernels before a job relies on them."""

import functools

from trimtab import card, engine_settings
from trimtab.engine import engine
from trimtab.errors import TrimtabError
from trimtab.settings.config import SFTConfig
from trimtab.terminal import warn


def verdict(check: engine.KernelCheck) -> str:
    return (
        check.problem or f"it is off by {check.error:.1e}, where {check.tolerance:.0e} is allowed"
    )


def unfused(config: SFTConfig) -> list[str]:
    """The fused kernels that disagree with the oracle, and so give way to their aten twins."""
    if config.device == "cpu":
        return []
    return _unfused(engine_settings.kernels(config), engine_settings.compute_dtype(config))


@functools.cache
def _unfused(kernels: engine.Kernels, dtype: engine.DType) -> list[str]:
    def failures(of_set: engine.Kernels) -> dict[str, engine.KernelCheck]:
        checks = engine.check_kernels(engine.Target(engine.Device.cuda, of_set, 1), dtype, False)
        return {check.name: check for check in checks if not check.passed}

    failed = failures(kernels)
    twins = failures(engine.Kernels.aten) if failed else {}
    for name, check in failed.items():
        if name in twins:
            raise TrimtabError(
                f"{name} fails its check on the {card.taken()}: {verdict(twins[name])}. "
                "`trimtab doctor` tells more; until that is mended, set device to cpu"
            )
        warn(
            "warning",
            f"the fused {name} fails its check on the {card.taken()}, so its slower aten twin "
            f"runs instead: {verdict(check)}",
        )
    return list(failed)
