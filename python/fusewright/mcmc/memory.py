"""Refuses a run that cannot fit, before it starts."""

from __future__ import annotations

import contextlib
import math
import re
from pathlib import Path

import torch

# Asking the system takes longer than a run this small.
_SURELY_FREE = 1 << 26
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = math.inf
    with contextlib.suppress(OSError):
        found = re.search(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text("ascii"))
        free = 1024 * int(found[1]) if found else free
    for limit in _LIMITS:
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path(limit).read_text("ascii")))
    return free


def require(needed: int, device: torch.device) -> None:
    if needed > _SURELY_FREE and needed > (free := _free_bytes(device)):
        raise MemoryError(
            f"the run needs {needed / 2**30:,.1f} GiB on {device}, where {free / 2**30:,.1f} GiB "
            "are free: take fewer chains or draws, raise thin, or pass moments_only=True"
        )
