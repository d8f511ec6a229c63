"""How many threads a container lets this process run."""

import math
from collections.abc import Iterator
from pathlib import Path


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders whose limits apply to this process, of cgroup versions 1 and 2."""
    for line in (_read(root / "proc/self/cgroup") or "").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controllers
            relative = Path(group.lstrip("/"))
            yield from (mount / part for part in (relative, *relative.parents))


def _read(path: Path) -> str | None:
    try:
        return path.read_text().strip()
    except OSError:
        return None


def within_cpu_quota(threads: int, root: Path = Path("/")) -> int:
    """Caps a thread count by a container's quota: throttled threads stall the others."""
    for group in _cgroups(root, "cpu"):
        version_1 = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, period = (_read(group / "cpu.max") or version_1).split()
        if quota.isdigit():
            threads = min(threads, math.ceil(int(quota) / int(period)))
    return threads
