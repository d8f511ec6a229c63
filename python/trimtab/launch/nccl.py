"""What NCCL needs of a rank before its first collective."""

import os

from trimtab.errors import InputError
from trimtab.host import gpu


def configure() -> None:
    """Sets the variables that the user has not."""
    # NCCL takes an algorithm's buffers at its first use. With rings alone that is before the plan
    # is made. With the user's algorithms, all have to be connected at once, at a higher cost.
    if os.environ.setdefault("NCCL_ALGO", "Ring").lower() != "ring":
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    # Two communicators can deadlock unless all GPUs start their kernels in the program's order.
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")


def require_peers(uuids: list[str]) -> None:
    """Of the GPUs of a node's ranks: each rank has its own, and can reach the others'."""
    if (found := len(set(uuids))) < len(uuids):
        raise InputError(
            f"a node has {len(uuids)} ranks, but they see only {found} GPU{'s' * (found > 1)}; "
            "each needs its own, so lower nproc_per_node"
        )
    bound = "SLURM_STEP_ID" in os.environ and gpu.count() < len(uuids)
    direct = os.environ.get("NCCL_P2P_DISABLE") != "1"
    if bound and direct and not all(map(gpu.is_reachable, uuids)):
        raise InputError(
            "Slurm hides the GPUs of a node's other ranks from each, but NCCL has to reach them; "
            "ask with --gpus-per-node instead of --gpus-per-task, and give no --gpu-bind"
        )
