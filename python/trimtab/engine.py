"""The C++ extension, loaded only once torch is, and only if it is the torch it was built for."""

import os
from importlib import resources

from trimtab.errors import TrimtabError

# OpenMP reads this when torch loads it. By default its threads spin for milliseconds at each
# barrier, which makes a step many times slower as soon as another program wants a core.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")

import torch


def _check_torch() -> None:
    built_for = resources.files("trimtab").joinpath("torch_version.txt").read_text()
    if not torch.__version__.startswith(built_for):
        raise TrimtabError(
            f"trimtab was built for torch {built_for}, but {torch.__version__} is installed; "
            f"run `pip install torch=={built_for}`, or build trimtab again for this torch with "
            "`pip install --no-build-isolation --no-deps .`"
        )


_check_torch()

from trimtab import _engine as engine  # noqa: E402

__all__ = ["DEFAULT_THREADS", "engine", "torch"]

# Torch's choice, before the engine changes it: OMP_NUM_THREADS, or else the physical cores.
DEFAULT_THREADS = int(torch.get_num_threads())
