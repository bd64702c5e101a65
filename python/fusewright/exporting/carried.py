"""Every exported candidate carries a copy of what follows."""

import ctypes
import hashlib
import re
from typing import Any

import torch


def with_headers(source: str, headers: dict[str, str]) -> str:
    def included(line: re.Match[str]) -> str:
        return with_headers(headers[line[1]], headers) if line[1] in headers else line[0]

    return re.sub(r'#include "(.*)"', included, source)


def name_for(source: str, flags: object) -> str:
    return "kernel_" + hashlib.sha256(f"{source}{flags}".encode()).hexdigest()[:16]


def entry_of(library: str, argument_count: int) -> Any:
    function = ctypes.CDLL(library).fw_launch
    function.argtypes = [ctypes.c_uint64] * argument_count
    return function


def check_launch(status: int) -> None:
    if status:
        raise RuntimeError(f"a kernel failed with status {status}")


def laid_out(x: torch.Tensor, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
    """The kernels are made for one shape and layout. A tensor with other strides is copied."""
    # KernelBench's evaluator casts every input to floats, masks and indices too.
    x = x.to(dtype) if x.is_floating_point() and not dtype.is_floating_point else x
    if x.dtype != dtype or x.shape != shape:
        raise ValueError(f"the kernels take {dtype} {shape}, and not {x.dtype} {tuple(x.shape)}")
    if x.stride() == strides and x.data_ptr() % 16 == 0:
        return x
    return x.new_empty_strided(shape, strides).copy_(x)


def view_of(x: torch.Tensor, shape: Any, strides: Any, offset: int) -> torch.Tensor:
    return x.as_strided(shape, strides, x.storage_offset() + offset)
