"""Functions of the point whose gradients a chain cannot take, spelt with those that it can.

Autograd would take a solve's or a determinant's from an LU factorisation and its pivots, which a
chain does not keep.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable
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


def _cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """A factor that is exactly zero gets no gradient, which can cost a chain one proposal."""
    x = x.to(dtype or x.dtype)
    is_zero = (x == 0).cumsum(dim) > 0
    sizes = x.abs().masked_fill(is_zero, 1).double().log().cumsum(dim).exp().to(x.dtype)
    signs = 1 - 2 * ((x < 0).cumsum(dim) % 2)
    # From a zero on, only a factor that is not finite matters.
    return torch.where(is_zero, (x.detach() * 0).cumsum(dim), sizes * signs)


def _prod(
    x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    if not x.dim() or not x.numel():
        return x.sum(dim, keepdim, dtype=dtype) + (not x.numel())
    if dim is None:
        x, dim = x.flatten(), 0
    last = _cumprod(x, dim, dtype=dtype).narrow(dim, -1, 1)
    return last if keepdim else last.squeeze(dim)


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Any:
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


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
    torch.cumprod: _cumprod,
    Tensor.cumprod: _cumprod,
    torch.prod: _prod,
    Tensor.prod: _prod,
    torch._C._VariableFunctions.cdist: _cdist,  # type: ignore[attr-defined]
}


def _takes(spelling: Callable[..., Any], keywords: Iterable[str]) -> bool:
    return all(name in inspect.signature(spelling).parameters for name in keywords)


class Respelling(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_spelt = func in _SPELLINGS and _takes(_SPELLINGS[func], kwargs)
        depends = is_spelt and any(getattr(x, "requires_grad", False) for x in args)
        return (_SPELLINGS[func] if depends else func)(*args, **kwargs)
