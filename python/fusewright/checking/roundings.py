"""Disturbs a run as honest kernels would, to see its outputs move."""

from __future__ import annotations

import math
import re
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from fusewright.core.trees import map_leaves, tensors_in

# A serial float32 sum of n terms is off by about this much of their size, times the root of n.
_SERIAL_ERROR = 2.0**-24 / 3
# Past this many terms, that would come near to what TF32 does.
_MOST_TERMS = 1 << 19
_TF32_BITS, _BFLOAT16_BITS = 11, 8
_PRODUCTS = re.compile(r"(add|badd)?b?mm|(add)?mv|v?dot|convolution.*|.*attention.*|.*rnn.*")
_SUMS = re.compile(r"sum|mean|var|std|(var|std)_mean|.*vector_norm|.*avg_pool.d|prod|trace")
_SCANS = re.compile(r"cumsum|cumprod|logcumsumexp")
# These are taken apart, since an error in a sum that they share does not average out.
_COMPOSED = re.compile(
    r".*(layer|group|batch|rms)_norm.*|.*softmax.*|logsumexp|.*_loss.*|binary_cross.*"
)


def _cut(x: Any, bits: int, how: Any) -> Any:
    if not (isinstance(x, torch.Tensor) and x.dtype == torch.float64):
        return x
    fraction, exponent = torch.frexp(x)
    cut = torch.ldexp(how(fraction * 2**bits), (exponent - bits).double())
    return torch.empty_like(x).copy_(torch.where(x.isfinite(), cut, x))


def _terms_of_product(name: str, args: Any) -> int:
    if name == "convolution":
        return int(args[1].numel() // args[1].shape[bool(args[6])])
    if name == "convolution_backward":
        return int(args[0].numel() // args[0].shape[1])
    if name.endswith(("mm", "mv", "dot")):
        return int(args[-2].shape[-1])
    return max(max(x.shape, default=1) for x in tensors_in(args))


def _root_mean_square(x: torch.Tensor) -> torch.Tensor:
    return x.nan_to_num(0, 0, 0).square().mean().sqrt()


class Roundings(TorchDispatchMode):
    """For a float64 run. Every class may sum in any order. "tf32" also cuts the operands of
    products, as tensor cores do, and "half" rounds every operand and result to bfloat16."""

    def __init__(self, precision: str, seed: int) -> None:
        super().__init__()
        self._precision, self._seed = precision, seed

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        """The model's own generator is left alone."""
        self._seed += 1
        generator = torch.Generator(like.device).manual_seed(self._seed)
        noise = torch.randn(like.shape, generator=generator, device=like.device)
        # A lone sum must not seem exact by chance.
        return noise.sign() * (0.5 + noise.abs())

    def _reorder(self, name: str, args: Any, result: torch.Tensor) -> None:
        if _PRODUCTS.fullmatch(name):
            terms, spread = _terms_of_product(name, args), _root_mean_square(result)
        elif _SCANS.fullmatch(name):
            terms = args[0].shape[args[1]] if args[0].dim() else 1
            spread = _root_mean_square(result) * (name == "cumsum")
        elif _SUMS.fullmatch(name):
            terms = max(args[0].numel() // result.numel(), 1)
            power = 0.5 if name == "sum" else -0.5 if name == "mean" or "pool" in name else None
            spread = _root_mean_square(args[0].double()) * (terms**power if power else 0)
        else:
            return
        size = torch.hypot(result.nan_to_num(0, 0, 0), spread)
        result += _SERIAL_ERROR * math.sqrt(min(terms, _MOST_TERMS)) * size * self._noise(result)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if _COMPOSED.fullmatch(name) and func in decomposition_table and self._precision != "half":
            with self:
                result = decomposition_table[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if func.is_view or func._schema.is_mutable or name.startswith(("_unsafe_view", "empty")):
            return func(*args, **kwargs)
        if self._precision == "tf32" and _PRODUCTS.fullmatch(name):
            args = map_leaves(lambda x: _cut(x, _TF32_BITS, torch.trunc), args)
        if self._precision == "half" and "batch_norm" not in name:
            args = map_leaves(lambda x: _cut(x, _BFLOAT16_BITS, torch.round), args)
        result = func(*args, **kwargs)
        for x in tensors_in(result):
            if x.dtype == torch.float64 and x.numel():
                self._reorder(name, args, x)
        if self._precision == "half":
            return map_leaves(lambda x: _cut(x, _BFLOAT16_BITS, torch.round), result)
        return result


class Nudges(TorchDispatchMode):
    """For a run in the model's own precision. Moves half of each product's elements by one
    rounding, as another order of summation would. Nudged inputs alone are not enough, since a mean
    or TF32 rounds their change away."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed

    def nudged(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or not leaf.is_floating_point():
            return leaf
        self._seed += 1
        generator = torch.Generator(leaf.device).manual_seed(self._seed)
        stays = torch.empty_like(leaf, dtype=torch.bool).bernoulli_(generator=generator)
        return torch.where(stays, leaf, leaf.nextafter(2 * leaf))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_product = _PRODUCTS.fullmatch(func.overloadpacket.__name__)
        if is_product and isinstance(result, torch.Tensor):
            result.copy_(self.nudged(result))
        return result
