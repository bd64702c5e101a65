"""Runs a model in float64 on the random draws of an eager run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fusewright.checking.twins import twin
from fusewright.core.trees import leaves, map_leaves, tensors_in

_ORDERINGS = {"lt", "le", "gt", "ge"}
_PRODUCTS = {"mm", "bmm"}
_COPIES = {"_unsafe_view", "clone"}


class ReplayError(Exception):
    """The float64 model does not draw where the model does, so it has no reference."""


def _is_draw(func: Any) -> bool:
    # Attention and recurrent kernels are tagged for their optional dropout, and differ by dtype.
    name = func.overloadpacket.__name__
    return torch.Tag.nondeterministic_seeded in func.tags and not (
        "attention" in name or "rnn" in name
    )


def _gap(func: Any, args: Any) -> torch.Tensor | None:
    """The difference of an ordering's operands, if rounding could change its sign."""
    compares = func.overloadpacket.__name__ in _ORDERINGS and args[0].is_floating_point()
    return args[0].double() - args[1] if compares else None


class Recorder(TorchDispatchMode):
    def __init__(self, *, gaps: bool = False) -> None:
        super().__init__()
        self.draws: list[Any] = []
        self.gaps: list[torch.Tensor] | None = [] if gaps else None
        self._arithmetic: list[str] = []

    @property
    def is_one_product(self) -> bool:
        return len(self._arithmetic) == 1 and self._arithmetic[0] in _PRODUCTS

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and func.overloadpacket.__name__ not in _COPIES:
            self._arithmetic.append(func.overloadpacket.__name__)
        if self.gaps is not None and (gap := _gap(func, args)) is not None:
            self.gaps.append(gap)
        result = func(*args, **(kwargs or {}))
        if _is_draw(func):
            self.draws.append(map_leaves(torch.clone, result))
        return result


class _Replayer(TorchDispatchMode):
    def __init__(self, recording: Recorder, tie_goes: bool | None) -> None:
        super().__init__()
        self._draws, self._gaps = iter(recording.draws), iter(recording.gaps or ())
        self._tie_goes = tie_goes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._tie_goes is not None and (gap := _gap(func, args)) is not None:
            rounded = next(self._gaps, gap)
            if rounded.shape == gap.shape and gap.numel():
                rounding = (rounded - gap).nan_to_num(0, 0, 0).abs().max()
                return result.masked_fill(gap.abs() < 4 * rounding, self._tie_goes)
        if not _is_draw(func):
            return result
        drawn: Any = next(self._draws, None)
        shapes = [[x.shape for x in tensors_in(tree)] for tree in (drawn, result)]
        if shapes[0] != shapes[1]:
            raise ReplayError
        if func is torch.ops.aten.native_dropout.default:
            return args[0] * drawn[1] / (1 - args[1]), drawn[1]
        for made, recorded in zip(tensors_in(result), tensors_in(drawn), strict=True):
            made.copy_(recorded)
        return result


@contextlib.contextmanager
def _default_float64() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def copied(inputs: Any) -> Any:
    """The inputs with their strides and alignment, for a model that may change them."""

    def clone(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return leaf.new_empty(0).set_(
            leaf.untyped_storage().clone(), leaf.storage_offset(), leaf.shape, leaf.stride()
        )

    return map_leaves(clone, inputs)


def reference(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    recording: Recorder,
    roundings: TorchDispatchMode | None = None,
    *,
    tie_goes: bool | None = None,
    jitter: float = 0,
    jitters_parameters: bool = False,
) -> list[Any]:
    """The outputs in float64. Comparisons within rounding of a tie can be sent one way, and the
    inputs, or the parameters too, moved at random by a relative `jitter`."""

    def widen(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        wide = leaf.to(torch.float64 if leaf.is_floating_point() else leaf.dtype, copy=True)
        if jitter and wide.is_floating_point():
            wide *= torch.randn_like(wide).mul_(jitter).add_(1)
        return wide

    wide_model = twin(model).double() if isinstance(model, torch.nn.Module) else model
    if jitters_parameters and isinstance(wide_model, torch.nn.Module):
        for parameter in wide_model.parameters():
            parameter.data = widen(parameter.data)
    wide_inputs = map_leaves(widen, tuple(inputs))
    with _default_float64(), roundings or contextlib.nullcontext(), _Replayer(recording, tie_goes):
        return leaves(wide_model(*wide_inputs))
