"""`export`: writes a model as a saved plan, for C to run with no Python."""

from __future__ import annotations

import inspect
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from fusewright import _native
from fusewright.capture.records import Capture, Refusal, Viewed
from fusewright.capture.session import Request, capture, compiling
from fusewright.core.errors import FusionError
from fusewright.core.files import write_whole
from fusewright.core.graph import DTYPE_NAMES
from fusewright.core.sizes import Shape, example, linear_parts
from fusewright.core.symbols import Conditions
from fusewright.core.targets import TARGETS, Gpu, preload_nvrtc
from fusewright.core.trees import leaves, map_leaves, tensors_in
from fusewright.runtime.fused import obstacle
from fusewright.wrappers import check_options, fuser_of

_WEIGHT = -1
_WEIGHT_ALIGNMENT = 64
# A model's assumptions about its batch size are tried at each of these, and at their landmarks.
_EVERY_BATCH_UP_TO = 512
_MOST_BATCH = 2**31 - 1

# A name, a dtype's name, and each extent's multiple of the batch size and its fixed part.
Port = tuple[str, str, list[tuple[int, int]]]


def _dense(leaf: Any) -> Any:
    is_tensor = isinstance(leaf, torch.Tensor)
    return leaf.detach().clone(memory_format=torch.contiguous_format) if is_tensor else leaf


def _with_dense_outputs(model: Callable[..., Any]) -> Callable[..., Any]:
    def call(*inputs: Any) -> Any:
        return map_leaves(_dense, model(*inputs))

    return call


def _names(tree: Any, name: str) -> list[str]:
    """One for each tensor, from the keys and the places that lead to it."""
    if isinstance(tree, dict | list | tuple):
        keys = tree if isinstance(tree, dict) else getattr(tree, "_fields", range(len(tree)))
        pairs = zip(keys, tree.values() if isinstance(tree, dict) else tree, strict=True)
        return [n for key, x in pairs for n in _names(x, f"{name}.{key}" if name else str(key))]
    count = sum(isinstance(leaf, torch.Tensor | Viewed) for leaf in leaves(tree))
    return [name] if count == 1 else [f"{name}.{number}" for number in range(count)]


def _input_names(model: Callable[..., Any], inputs: tuple[Any, ...]) -> list[str]:
    try:
        named = dict(inspect.signature(getattr(model, "forward", model)).bind(*inputs).arguments)
    except (TypeError, ValueError):
        named = {"input": inputs[0] if len(inputs) == 1 else inputs}
    return _names(named, "")


def _port(name: str, dtype: torch.dtype, shape: Shape) -> Port:
    return ascii(name)[1:-1], DTYPE_NAMES[dtype], [linear_parts(size) or (0, -1) for size in shape]


def _obstacles(found: Capture) -> str:
    """Each op that C cannot run, with its operands' shapes and the modules that call it."""
    modules: dict[str, list[str]] = {}
    for step in found.externals:
        operands = [x for x in leaves((step.args, step.kwargs)) if isinstance(x, Viewed)]
        shapes = ", ".join(str(tuple(map(example, x.layout.shape))) for x in operands)
        modules.setdefault(f"{step.fallback}{shapes and '. Shapes: '}{shapes}", []).append(
            step.origin.module
        )
    lines = [
        f"{what}. In {', '.join(dict.fromkeys(filter(None, names)))}" if any(names) else what
        for what, names in modules.items()
    ]
    return "cannot export" + "".join(f"\n  {line}" for line in lines)


def _captured(model: Callable[..., Any], inputs: tuple[Any, ...]) -> tuple[Request, Capture]:
    args = map_leaves(_dense, inputs)
    request = Request(
        _with_dense_outputs(model), args, {}, "fast", "export", listed=tensors_in(args)
    )
    with compiling:
        found = obstacle() or capture(request)
    if isinstance(found, Refusal):
        raise FusionError(f"cannot export {found.fallback}") from found.error
    if found.has_effects:
        raise FusionError(
            "cannot export a model that changes Python objects, which C does not have"
        )
    if found.externals:
        raise FusionError(_obstacles(found))
    if " opaque[" in "".join(line for line in found.text.splitlines() if "= input" in line) or (
        " by_value" in found.text
    ):
        raise FusionError("cannot export a model whose tensors lie on two devices, or are complex")
    return request, found


def _resized(request: Request, batch: int) -> tuple[Any, ...]:
    """The inputs at another batch size. Only their forms matter."""

    def resize(leaf: Any) -> Any:
        has_batch = isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (request.batch,)
        return leaf.new_zeros((batch, *leaf.shape[1:])) if has_batch else leaf

    return tuple(map_leaves(resize, request.args))


def _range_of(conditions: Conditions, batch: int) -> tuple[int, int]:
    """The run of batch sizes round one in which the model takes the same path."""
    sizes = {*range(_EVERY_BATCH_UP_TO), *conditions.landmarks(), batch, batch + 1, _MOST_BATCH}
    tried = sorted(size for size in sizes if 1 < size <= max(batch, _MOST_BATCH))
    place = tried.index(batch)

    def holds_at(size: int) -> bool:
        return conditions.sizes_at((size,)) is not None

    *_, low = itertools.takewhile(holds_at, tried[place::-1])
    *_, high = itertools.takewhile(holds_at, tried[place:])
    return low, high


class _Contents:
    """What binding/saves.c takes."""

    def __init__(self) -> None:
        self.variants: list[tuple[int, int, str, list[tuple[int, int]]]] = []
        self.weights: list[bytes] = []
        self._offsets: dict[int, tuple[int, torch.Tensor]] = {}
        self._length = 0

    def _weight(self, tensor: torch.Tensor, elements: int) -> int:
        if id(tensor) not in self._offsets:
            span = tensor.detach().as_strided((elements,), (1,)).cpu().view(torch.uint8)
            self._offsets[id(tensor)] = self._length, tensor
            self.weights.append(span.numpy().tobytes() + bytes(-len(span) % _WEIGHT_ALIGNMENT))
            self._length += len(self.weights[-1])
        return self._offsets[id(tensor)][0]

    def add(self, request: Request, found: Capture, low: int, high: int) -> None:
        tensors = request.check(found.checklist) or []
        sources = [
            (number, 0)
            if number < len(request.tensors)
            else (_WEIGHT, self._weight(tensors[number], example(layout.extent)))
            for number, layout, *_ in found.inputs
        ]
        self.variants.append((low, high, found.text, sources))


def _ports(model: Callable[..., Any], request: Request, found: Capture) -> list[Port]:
    shapes = {item.tensor_number: item.layout.shape for item in found.inputs}
    given = enumerate(zip(_input_names(model, request.args), request.tensors, strict=True))
    ports = [_port(name, tensor.dtype, shapes[number]) for number, (name, tensor) in given]
    result = found.result(request.check(found.checklist) or [])
    outputs = [leaf for leaf in leaves(result) if isinstance(leaf, Viewed | torch.Tensor)]
    dtypes = found.output_dtypes
    if not outputs or [getattr(x, "number", None) for x in outputs] != list(range(len(dtypes))):
        raise FusionError("cannot export a model that does not return tensors of its device")
    names = _names(result, "" if isinstance(result, dict) else "output")
    described = zip(names, dtypes, outputs, strict=True)
    return ports + [_port(name, dtype, x.layout.shape) for name, dtype, x in described]  # type: ignore[union-attr]


def _at_one(ports: list[Port]) -> list[Any]:
    return [(name, dtype, list(map(sum, extents))) for name, dtype, extents in ports]


def _gather(
    model: Callable[..., Any], inputs: tuple[Any, ...]
) -> tuple[list[Port], _Contents, int]:
    """PyTorch treats a batch of 1 apart, so that has a graph of its own."""
    contents, given = _Contents(), _captured(model, inputs)
    batch, tries = given[0].batch, [given]
    try:
        tries.append(_captured(model, _resized(given[0], 2 if batch == 1 else 1)))
    except FusionError:
        tries.append(given)
    many, one = reversed(tries) if batch == 1 else tries
    ports, conditions = _ports(model, *many), many[1].conditions
    agrees = _at_one(ports) == _at_one(_ports(model, *one)) and one[0].batch == 1
    if conditions is None or (batch == 1 and not agrees):
        contents.add(*given, batch or 1, batch or 1)
        return _ports(model, *given), contents, batch or 1
    contents.add(*many, *_range_of(conditions, many[0].batch))
    if agrees:
        contents.add(*one, 1, 1)
    return ports, contents, batch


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
) -> None:
    """Writes one file with a model's graph, its weights and compiled kernels (docs/c.md).

    Args:
        model: A module or function, in the mode that it is to run in.
        inputs: The arguments of one call. Those that are not tensors are frozen.
        path: The file, which is replaced whole or not at all.
        targets: Any of "cpu", "sm_80", "sm_90", "sm_100" and "sm_120"; by default, the device of
            the tensors. Another target compiles the graph when it loads the file.
        batches: Batch sizes to compile for, besides that of the inputs.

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
    ports, contents, batch = _gather(model, arguments)
    builds = list(itertools.product(chosen, [batch, *batches]))
    try:
        file = _native.save(
            ports, len(tensors_in(arguments)), contents.variants, b"".join(contents.weights), builds
        )
    except ValueError as error:
        said = str(error).removeprefix("fusewright: ")
        if "a convolution is too large" in said:
            said = "aten.convolution: no kernel takes a transposed one of this shape"
        raise FusionError(f"cannot export {said}" if "aten" in said else said) from None
    write_whole(Path(path), file)
