"""Measures an output against its references, a slice at a time, in src/judge/compare.c."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusewright import _native
from fusewright.core.targets import preload_nvrtc

SLICE_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 24}
_PARTIAL_BYTES = 512 * 48

Index = tuple[int | slice, ...]


@dataclass
class Distances:
    """Euclidean over the finite elements. The others, and integers, must be as eager's are."""

    error: float = 0
    eager_error: float = 0
    size: float = 0
    largest_difference: float = 0
    mismatches: int = 0
    # Elements that KernelBench's allclose refuses.
    not_close: int = 0


def slices(shape: Sequence[int], most: int) -> Iterator[Index]:
    """Indexes that cover a tensor of any strides, each of at most `most` elements."""
    if math.prod(shape) <= most:
        yield ()
        return
    axis = next(n for n in range(len(shape)) if math.prod(shape[n + 1 :]) <= most)
    step = most // math.prod(shape[axis + 1 :])
    for leading in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (*leading, slice(start, start + step))


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def allclose_tolerance(dtype: torch.dtype) -> float:
    return 1e-2 if dtype in (torch.float16, torch.bfloat16) else 1e-4


def widened(piece: torch.Tensor) -> torch.Tensor:
    """As contiguous float64 or int64, a complex number being a pair."""
    piece = piece.detach().resolve_conj().resolve_neg()
    piece = torch.view_as_real(piece) if piece.is_complex() else piece
    return piece.to(torch.float64 if piece.is_floating_point() else torch.int64).contiguous()


def _scale(eager: torch.Tensor) -> float:
    """Only float64's squares can leave float64's range."""
    if eager.dtype not in (torch.float64, torch.complex128):
        return 1
    largest = widened(eager).nan_to_num(0, 0, 0).abs().max().item()
    return math.ldexp(1, min(1000, -math.frexp(largest)[1]))


def measure(
    output: Any, eager: torch.Tensor, exact: torch.Tensor, aside: torch.Tensor | None = None
) -> Distances:
    """`output` is a tensor, or anything that gives one's slices."""
    found, gpu, partials = Distances(), eager.get_device(), None
    if gpu >= 0:
        preload_nvrtc()
        partials = torch.empty(_PARTIAL_BYTES, dtype=torch.uint8, device=eager.device)
    for index in slices(eager.shape, SLICE_ELEMENTS[eager.device.type]) if eager.numel() else ():
        wide = widened(output[index]), widened(eager[index]), widened(exact[index])
        skipped = None if aside is None else aside[index].contiguous()
        if skipped is not None and eager.is_complex():
            skipped = skipped.reshape(-1).repeat_interleave(2)
        scale = _scale(eager[index])
        *squares, largest, mismatches, not_close = _native.compare(
            wide,
            skipped,
            partials,
            wide[0].numel(),
            not is_inexact(eager.dtype),
            scale,
            allclose_tolerance(eager.dtype),
            gpu,
        )
        found.error, found.eager_error, found.size = (
            math.hypot(norm, math.sqrt(square) / scale)
            for norm, square in zip(
                (found.error, found.eager_error, found.size), squares, strict=True
            )
        )
        largest = math.inf if mismatches and is_inexact(eager.dtype) else largest
        found.largest_difference = max(found.largest_difference, largest)
        found.mismatches += int(mismatches)
        found.not_close += int(not_close)
    return found


def norm(tensor: torch.Tensor) -> float:
    """Of the finite elements."""
    wide = tensor if is_inexact(tensor.dtype) else tensor.double()
    return measure(wide, wide, wide).size
