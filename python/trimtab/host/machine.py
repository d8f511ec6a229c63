"""What this machine has free."""

import math
import re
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


def _field(text: str | None, name: str) -> int:
    match = re.search(rf"^{name}:?\s+(\d+)", text or "", re.MULTILINE)
    return int(match[1]) if match else 0


def free_memory(root: Path = Path("/")) -> int:
    """The bytes that this process could still take. File cache counts as free."""
    free = _field(_read(root / "proc/meminfo"), "MemAvailable") * 1024
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit = _read(group / limit_file) or ""
            if limit.isdigit():
                stat = _read(group / "memory.stat")
                cache = sum(_field(stat, f"{prefix}{kind}_file") for kind in ("active", "inactive"))
                free = min(free, int(limit) - int(_read(group / usage_file) or 0) + cache)
    return free


def processor() -> str:
    match = re.search(
        r"^(?:model name|CPU part)\s*: (.*)", _read(Path("/proc/cpuinfo")) or "", re.M
    )
    return match[1] if match else ""


def within_cpu_quota(threads: int, root: Path = Path("/")) -> int:
    """Caps a thread count by a container's quota: throttled threads stall the others."""
    for group in _cgroups(root, "cpu"):
        version_1 = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, period = (_read(group / "cpu.max") or version_1).split()
        if quota.isdigit():
            threads = min(threads, math.ceil(int(quota) / int(period)))
    return threads
