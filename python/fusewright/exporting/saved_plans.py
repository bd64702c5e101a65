"""`export`: writes a model as a saved plan, for C to run with no Python."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fusewright import _native
from fusewright.capture.records import Input
from fusewright.core.errors import FusionError
from fusewright.core.files import write_whole
from fusewright.core.graph import DTYPE_NAMES
from fusewright.core.sizes import Shape, example, terms_of
from fusewright.core.targets import TARGETS, Gpu, preload_nvrtc
from fusewright.core.trees import tensors_in
from fusewright.exporting.axes import BATCH, Axes
from fusewright.exporting.ports import input_names
from fusewright.exporting.variants import Variant, over_axes, over_batches
from fusewright.wrappers import check_options, fuser_of

# As in src/api/saved.h.
_WEIGHT, _CONSTANT_WEIGHT = -1, -2
_WEIGHT_ALIGNMENT = 64

_Bound = list[tuple[Input, torch.Tensor]]


def _spelt(shape: Shape) -> list[Any]:
    return [[(bytes(symbols), factor) for symbols, factor in terms_of(size)] for size in shape]


def _bound(variant: Variant) -> _Bound:
    tensors = variant.request.check(variant.found.checklist) or []
    return [(item, tensors[item.tensor_number]) for item in variant.found.inputs]


class _Contents:
    """What binding/saves.c takes."""

    def __init__(self, variants: list[Variant]) -> None:
        self.weights: list[bytes] = []
        self._offsets: dict[int, tuple[int, torch.Tensor]] = {}
        self._length = 0
        bound = list(map(_bound, variants))
        self._written = {id(x) for inputs in bound for item, x in inputs if item.written}
        self.variants = list(map(self._described, variants, bound))

    def _weight(self, tensor: torch.Tensor, elements: int) -> tuple[int, int]:
        if id(tensor) not in self._offsets:
            span = tensor.detach().as_strided((elements,), (1,)).cpu().view(torch.uint8)
            self._offsets[id(tensor)] = self._length, tensor
            self.weights.append(span.numpy().tobytes() + bytes(-len(span) % _WEIGHT_ALIGNMENT))
            self._length += len(self.weights[-1])
        kind = _WEIGHT if id(tensor) in self._written else _CONSTANT_WEIGHT
        return kind, self._offsets[id(tensor)][0]

    def _described(self, variant: Variant, bound: _Bound) -> tuple[Any, ...]:
        sources = [
            (item.tensor_number, 0)
            if item.tensor_number < len(variant.request.tensors)
            else self._weight(tensor, example(item.layout.extent))
            for item, tensor in bound
        ]
        formula = list(variant.terms), list(variant.symbols)
        shapes = [_spelt(port.shape) for port in variant.ports]
        return variant.batches, variant.found.text, sources, *formula, shapes


def _listed(sizes: Mapping[str, Iterable[int]]) -> dict[str, list[int]]:
    return {name: list(values) for name, values in sizes.items()}


def _target(name: str) -> Gpu:
    if name != "cpu" and name not in TARGETS:
        raise ValueError(f"a target is one of cpu, {', '.join(TARGETS)}, not {name!r}")
    return TARGETS.get(name, Gpu(0, 0, 0))


@torch.no_grad()
def export(
    model: Callable[..., Any],
    inputs: Sequence[Any] | torch.Tensor,
    path: str | os.PathLike[str],
    *,
    targets: Iterable[str] | None = None,
    batches: Iterable[int] = (),
    axes: Mapping[str, Mapping[int, str]] | None = None,
    sizes: Mapping[str, Iterable[int]] | None = None,
) -> None:
    """Writes one file with a model's graph, its weights and compiled kernels (docs/c.md).

    Args:
        model: A module or function, in the mode that it is to run in.
        inputs: The arguments of one call. Those that are not tensors are frozen.
        path: The file, which is replaced whole or not at all.
        targets: Any of "cpu", "sm_80", "sm_90", "sm_100" and "sm_120"; by default, the device of
            the tensors. Another target compiles the graph when it loads the file.
        batches: Batch sizes to compile for, besides that of the inputs.
        axes: For an input's name, the names of its axes that have run-time sizes, as in
            `{"ids": {1: "length"}}`. Without it, only the batch size varies.
        sizes: For such a name, values to compile for, besides that of the inputs.

    Raises:
        FusionError: The model has an op that C cannot run. The message names it.
    """
    check_options(model, "fast")
    model = fuser.target if (fuser := fuser_of(model)) else model
    arguments = (inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs)
    chosen = [_target(name) for name in ([targets] if isinstance(targets, str) else targets or ())]
    if targets is None:
        gpus = [Gpu.of(tensor.device) for tensor in tensors_in(arguments) if tensor.is_cuda]
        chosen = gpus[:1] or [_target("cpu")]
    if any(target.architecture for target in chosen):
        preload_nvrtc()
    names, further = input_names(model, arguments), _listed(sizes or {})
    further[BATCH] = [*batches, *further.get(BATCH, ())]
    if axes:
        named = Axes.named(axes, dict(zip(names, tensors_in(arguments), strict=True)))
        ports, variants = over_axes(model, arguments, names, named, named.combinations(further))
    else:
        ports, variants, batch = over_batches(model, arguments, names)
        named = Axes((BATCH,), (batch,), ())
    contents = _Contents(variants)
    try:
        file = _native.save(
            list(zip(named.names, named.exported, strict=True))[1:],
            [(ascii(x.name)[1:-1], DTYPE_NAMES[x.dtype], _spelt(x.shape)) for x in ports],
            len(names),
            contents.variants,
            b"".join(contents.weights),
            list(itertools.product(chosen, named.combinations(further))),
        )
    except ValueError as error:
        said = str(error).removeprefix("fusewright: ")
        if "a convolution is too large" in said:
            said = "aten.convolution: no kernel takes a transposed one of this shape"
        raise FusionError(f"cannot export {said}" if "aten" in said else said) from None
    write_whole(Path(path), file)
