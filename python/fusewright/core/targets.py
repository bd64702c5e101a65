"""The GPUs that kernels are planned for, and where NVRTC is."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import os
from pathlib import Path
from typing import NamedTuple

import torch

from fusewright import _native


class Gpu(NamedTuple):
    architecture: int
    multiprocessors: int
    threads_per_multiprocessor: int

    @staticmethod
    def of(device: torch.device) -> Gpu:
        card = torch.cuda.get_device_properties(device)
        own = 10 * card.major + card.minor
        return Gpu(
            min(own, int(os.environ.get("FUSEWRIGHT_ARCHITECTURE") or own)),
            card.multi_processor_count,
            card.max_threads_per_multi_processor,
        )


# The typical card of each architecture in src/target/target.c, from Ampere on.
TARGETS = {f"sm_{card[0]}": Gpu(*card) for card in _native.gpus() if card[0] >= 80}


@functools.cache
def preload_nvrtc() -> None:
    """Loads the NVRTC of NVIDIA's wheel, unless the library finds one by itself."""
    with contextlib.suppress(RuntimeError):
        _native.locate("nvrtc")
        return
    package = importlib.util.find_spec("nvidia")
    for folder in (package and package.submodule_search_locations) or ():
        for pattern in ("*/lib/libnvrtc-builtins.so.*", "*/lib/libnvrtc.so.*"):
            for path in sorted(Path(folder).glob(pattern)):
                with contextlib.suppress(OSError):
                    ctypes.CDLL(str(path))
