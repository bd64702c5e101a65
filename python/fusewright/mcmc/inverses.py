"""Solves and determinants of a matrix that depends on the point, spelt with its inverse.

Autograd would take their gradients from an LU factorisation and its pivots, which a chain does not
keep.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

Tensor = torch.Tensor


def _solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    inverse: Tensor = torch.linalg.inv(A)
    if B.dim() == 1 or B.shape == A.shape[:-1]:
        return (inverse @ B[..., None])[..., 0]
    return inverse @ B if left else B @ inverse


def _slogdet(A: Tensor) -> Any:
    sign, size = torch.linalg.slogdet(A.detach())
    # Zero, with the gradient that is due.
    slope = ((A - A.detach()) * torch.linalg.inv(A.detach()).mT).sum((-2, -1))
    return torch.return_types.linalg_slogdet((sign, size + slope))  # type: ignore[attr-defined]


def _logdet(A: Tensor) -> Tensor:
    sign, size = _slogdet(A)
    return torch.where(sign < 0, math.nan, size)


def _det(A: Tensor) -> Any:
    sign, size = _slogdet(A)
    return sign * size.exp()


_SPELLINGS: dict[Any, Callable[..., Any]] = {
    torch.linalg.solve: _solve,
    torch.linalg.slogdet: _slogdet,
    torch.slogdet: _slogdet,
    Tensor.slogdet: _slogdet,
    torch.logdet: _logdet,
    Tensor.logdet: _logdet,
    torch.linalg.det: _det,
    torch.det: _det,
    Tensor.det: _det,
}


class ByInverses(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_spelt = func in _SPELLINGS and "out" not in kwargs
        depends = is_spelt and any(getattr(x, "requires_grad", False) for x in args)
        return (_SPELLINGS[func] if depends else func)(*args, **kwargs)
