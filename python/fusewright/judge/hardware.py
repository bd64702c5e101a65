"""The device that results belong to, and the least time that it could take for a task."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from fusewright.checking import timing
from fusewright.judge.entries import digest

_ASSUMED_CACHE_BYTES = 32 << 20
_MOST_EVICTED_BYTES = 512 << 20


@dataclass(frozen=True)
class Hardware:
    # Results of one name are ranked together.
    name: str
    # The physical card or machine, which baselines are cached by.
    card: str

    @staticmethod
    def of(device: torch.device) -> Hardware:
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            return Hardware(card.name, str(card.uuid))
        found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text(errors="replace"))
        threads = torch.get_num_threads()
        name = f"{found[1] if found else platform.machine()}, {threads} thread{'s' * (threads > 1)}"
        return Hardware(name, digest(name, platform.node()))


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("fusewright", "triton"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    if torch.version.cuda:
        found["cuda"] = torch.version.cuda
    return found


def cache_bytes(device: torch.device) -> int:
    """The size of the last cache before memory."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).L2_cache_size)
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    listed = [re.match(r"(\d+)K", path.read_text()) for path in sizes]
    return max((int(size[1]) << 10 for size in listed if size), default=_ASSUMED_CACHE_BYTES)


def memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total)


def specifications(device: torch.device) -> dict[str, Any]:
    """What a kernel's author needs to know."""
    found = {"name": Hardware.of(device).name, "last_cache_bytes": cache_bytes(device)}
    if device.type != "cuda":
        return found | {"vectors": torch.backends.cpu.get_cpu_capability(), **versions()}
    card: Any = torch.cuda.get_device_properties(device)
    return found | {
        "architecture": f"sm_{card.major}{card.minor}",
        "multiprocessors": card.multi_processor_count,
        "threads_per_multiprocessor": card.max_threads_per_multi_processor,
        "registers_per_multiprocessor": card.regs_per_multiprocessor,
        "shared_bytes_per_block": card.shared_memory_per_block_optin,
        "memory_bytes": card.total_memory,
        "memory_bytes_per_second": card.memory_clock_rate * 2000 * card.memory_bus_width // 8,
        **versions(),
    }


def seconds_kept_waiting() -> float:
    """For how long this process's threads have been ready to run, and had no core."""
    total = 0
    for thread in os.listdir("/proc/self/task"):
        with (
            contextlib.suppress(OSError),
            open(f"/proc/self/task/{thread}/schedstat", "rb") as file,
        ):
            total += int(file.read().split()[1])
    return total / 1e9


def evictor(device: torch.device) -> timing.Runner:
    """Fills the caches by reading, so that the timed call has nothing of it to write back."""
    size = min((4 if device.type == "cuda" else 2) * cache_bytes(device), _MOST_EVICTED_BYTES)
    return torch.ones(size // 4, dtype=torch.float32, device=device).sum


def bandwidth(device: torch.device) -> float:
    """Bytes read and written a second, by a copy."""
    source = torch.ones((256 if device.type == "cuda" else 32) << 20, device=device)
    target = torch.empty_like(source)
    seconds = timing.call_times({"copy": lambda: target.copy_(source)}, device, rounds=3)["copy"]
    return 2 * source.nbytes / seconds


def arithmetic_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second in a large matrix product. A GPU's float32 is given the rate of TF32,
    which is half of float16's, since a kernel may build it from tensor-core products."""
    if device.type == "cuda" and dtype == torch.float32:
        return arithmetic_rate(device, torch.float16) / 2
    side = 8192 if device.type == "cuda" else 768
    if device.type != "cuda" and dtype != torch.float64:
        dtype = torch.float32
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return 2 * side**3 / timing.call_times({"": lambda: matrix @ matrix}, device, rounds=3)[""]
