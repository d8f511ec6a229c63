"""The copies of a script that a launcher has started, as one of them sees them."""

import builtins
from types import SimpleNamespace
from typing import Any

from trimtab.api import driver
from trimtab.api.request import MEET, Request
from trimtab.host import gpu
from trimtab.settings.launcher import RankInfo, launched


def own() -> RankInfo:
    return launched() or RankInfo(0, 1, 0, 1)


def device_of(args: Any) -> str:
    return f"cuda:{own().local_rank}" if (args.device or gpu.best_device()) == "cuda" else "cpu"


def meet(timeout: float) -> None:
    """Returns once every copy has called it."""
    if own().ranks > 1:
        settings = [("device", "cpu", None), ("ddp_timeout", timeout, None)]
        driver.run(Request(MEET, [*settings], {}, None, {}, own().local_rank, False, False))


class Accelerator:
    """What scripts ask of Accelerate's. Steps do not run in the script, so nothing is wrapped."""

    def __init__(self, args: Any) -> None:
        info, self._args = own(), args
        self.process_index, self.local_process_index = info.rank, info.local_rank
        self.is_main_process, self.is_local_main_process = info.rank == 0, info.local_rank == 0
        self.num_processes = info.ranks
        self.state = SimpleNamespace(fsdp_plugin=None, deepspeed_plugin=None)

    @property
    def device(self) -> Any:
        import torch

        return torch.device(device_of(self._args))

    def print(self, *values: Any, **options: Any) -> None:
        if self.is_local_main_process:
            builtins.print(*values, **options)

    def wait_for_everyone(self) -> None:
        meet(self._args.ddp_timeout)

    def main_process_first(self) -> Any:
        return self._args.main_process_first(local=False)

    def unwrap_model(self, model: Any, *_options: Any, **_named: Any) -> Any:
        return model
