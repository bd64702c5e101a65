"""`fusewright doctor`: what was found, what is missing, and how to get it."""

from __future__ import annotations

import os
import platform
import shutil
from collections.abc import Callable

import torch

from fusewright import __version__, _native
from fusewright.core.targets import preload_nvrtc
from fusewright.wrappers import fuse


def _nvrtc() -> str:
    preload_nvrtc()
    return _native.locate("nvrtc")


def _gpu() -> str:
    if torch.cuda.is_available():
        return ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    if torch.version.cuda is None:
        raise RuntimeError("this PyTorch has no CUDA: install a CUDA build from pytorch.org")
    if shutil.which("nvidia-smi") is None:
        raise RuntimeError("no NVIDIA driver is installed; with a GPU, get one from nvidia.com")
    raise RuntimeError(f"PyTorch sees none: the driver must support CUDA {torch.version.cuda}")


def _cache() -> str:
    try:
        folder = _native.locate("cache")
    except RuntimeError as error:
        raise RuntimeError(f"{error}; set FUSEWRIGHT_CACHE to a private folder") from None
    if not os.access(folder, os.W_OK):
        raise RuntimeError(f"{folder} is read-only; set FUSEWRIGHT_CACHE to a private folder")
    return folder


def _toolkit_program(name: str, use: str) -> str:
    if path := shutil.which(name):
        return path
    raise RuntimeError(f"the judge needs it {use}: install the CUDA toolkit")


def _trial(device: str) -> str:
    x = torch.linspace(-3, 3, 96, device=device).view(3, 32)
    if not torch.allclose(fuse(lambda x: x.softmax(1), strict=True)(x), x.softmax(1)):
        raise RuntimeError("a trial kernel gave a wrong result; please report this")
    return "a trial kernel compiled and ran correctly"


def _sandbox() -> str:
    _native.confine(None, False)
    return "Landlock and seccomp, for the judge's candidates"


def diagnose() -> bool:
    """Prints a line for each requirement, and returns whether all the devices present work."""
    has_gpu = torch.cuda.is_available()
    checks: list[tuple[str, Callable[[], str], bool]] = [
        ("Fusewright", lambda: __version__, False),
        ("Python", platform.python_version, True),
        ("PyTorch", lambda: str(torch.__version__), True),
        ("kernel cache", _cache, False),
        ("C compiler", lambda: _native.locate("cc"), True),
        ("CPU kernels", lambda: _trial("cpu"), True),
        ("NVRTC", _nvrtc, has_gpu),
        ("nvcc", lambda: _toolkit_program("nvcc", "for CUDA candidates"), False),
        ("Nsight Compute", lambda: _toolkit_program("ncu", "for a full profile"), False),
        ("sandbox", _sandbox, False),
        ("GPU", _gpu, False),
    ]
    if has_gpu:
        checks.append(("GPU kernels", lambda: _trial("cuda"), True))
    healthy = True
    for name, find, required in checks:
        try:
            print(f"found    {name}: {find()}")
        except RuntimeError as error:
            print(f"missing  {name}: {str(error).removeprefix('fusewright: ')}")
            healthy &= not required
    return healthy
