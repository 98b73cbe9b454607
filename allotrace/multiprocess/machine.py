"""The memory and cores that this process may use. psutil sees the whole host, so a container's limits are read here."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

OWN_CGROUPS: Final = Path("/proc/self/cgroup")
CGROUP_ROOT: Final = Path("/sys/fs/cgroup")

# The limit, the use, and the page cache within that use that can be dropped: in cgroups v2, and then v1.
_MEMORY_FILES: Final = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
_QUOTA_FILES: Final = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def available_memory() -> int:
    import psutil

    room = [int(psutil.virtual_memory().available)]
    for group in _cgroups("memory"):
        for limit, usage, cache in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # no such controller, or a limit of `max`
                free = int((group / limit).read_text()) - int((group / usage).read_text())
                statistics = _words(group / "memory.stat")
                room.append(free + int(dict(zip(statistics[::2], statistics[1::2], strict=False)).get(cache, 0)))
    return max(min(room), 0)


def usable_cores() -> int:
    import psutil

    process = psutil.Process()
    cores = [len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1]
    for group in _cgroups("cpu"):
        for names in _QUOTA_FILES:
            with suppress(ValueError):  # no such controller, or a quota of `max`
                quota, period = (int(word) for name in names for word in _words(group / name))
                if quota > 0:
                    cores.append(math.ceil(quota / period))
    return min(cores)


def _words(path: Path) -> list[str]:
    with suppress(OSError):
        return path.read_text().split()
    return []


def _cgroups(controller: str) -> Iterator[Path]:
    """Our group's folder and those above it, whose limits also bind. In a container, only the top one may exist."""
    with suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                yield from (CGROUP_ROOT / controllers / each for each in (group, *group.parents))
