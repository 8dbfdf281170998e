"""How much memory the host has, within any container's limit."""

import os
import re
from pathlib import Path

_MEMINFO = Path("/proc/meminfo")
_CGROUP = Path("/sys/fs/cgroup")
RESERVE_BYTES = 2**30  # for this process's growth, and for the files that it has yet to read


def total_host_bytes() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(memory, _container_limit() or memory)


def available_host_bytes(reserve: int = RESERVE_BYTES) -> int:
    """What can be pinned without swapping or meeting the OOM killer. The page cache counts as available."""
    available = _figure(_MEMINFO, "MemAvailable") * 1024
    if limit := _container_limit():
        cached = sum(_figure(_CGROUP / "memory.stat", name) for name in ("active_file", "inactive_file"))
        available = min(available, limit - int((_CGROUP / "memory.current").read_text()) + cached)
    return max(available - reserve, 0)


def _container_limit() -> int | None:
    try:
        return int((_CGROUP / "memory.max").read_text())
    except (OSError, ValueError):  # there is no container, or its limit is "max"
        return None


def _figure(file: Path, name: str) -> int:
    return int(re.findall(rf"^{name}:? +(\d+)", file.read_text(), re.MULTILINE)[0])
