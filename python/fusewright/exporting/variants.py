"""Captures a model once for each path that it takes over a saved plan's sizes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusewright.capture.records import Capture, Refusal, Viewed
from fusewright.capture.session import Request, capture, compiling
from fusewright.capture.shapings import Shaping
from fusewright.core.errors import FusionError
from fusewright.core.sizes import MAX_SYMBOLS, Size, Sizes, at, example, symbol, symbols_in
from fusewright.core.symbols import Conditions
from fusewright.core.trees import leaves, map_leaves, tensors_in
from fusewright.exporting.axes import Axes
from fusewright.exporting.formulas import Formula, Term
from fusewright.exporting.ports import Port, ports_of
from fusewright.runtime.fused import obstacle

# A model's assumptions about its batch size are tried at each of these, and at their landmarks.
_EVERY_BATCH_UP_TO = 512
_MOST_BATCH = 2**31 - 1


@dataclass(frozen=True)
class Variant:
    """As in src/api/saved.h."""

    request: Request
    found: Capture
    ports: list[Port]
    batches: tuple[int, int]
    terms: Sequence[Term] = ()
    symbols: Sequence[int] = ()


def _dense(leaf: Any) -> Any:
    is_tensor = isinstance(leaf, torch.Tensor)
    return leaf.detach().clone(memory_format=torch.contiguous_format) if is_tensor else leaf


def _plain(tree: Any) -> Any:
    """Keeps the keys that name its tensors. Copying an object may change its class."""
    if isinstance(tree, dict):
        return {key: _plain(value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", list)([_plain(item) for item in tree])
    found = [_dense(leaf) for leaf in leaves(tree)]
    return found[0] if len(found) == 1 else found


def _with_dense_outputs(model: Callable[..., Any]) -> Callable[..., Any]:
    def call(*inputs: Any) -> Any:
        return _plain(model(*inputs))

    return call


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


def _captured(
    model: Callable[..., Any], inputs: tuple[Any, ...], shaping: Shaping | None = None
) -> tuple[Request, Capture]:
    args = map_leaves(_dense, inputs)
    request = Request(
        _with_dense_outputs(model),
        args,
        {},
        "fast",
        "export",
        given=shaping,
        listed=tensors_in(args),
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


def _range_of(conditions: Conditions, batch: int, others: Sizes = ()) -> tuple[int, int]:
    """The run of batch sizes round one in which the model takes the same path."""
    sizes = {*range(_EVERY_BATCH_UP_TO), *conditions.landmarks(), batch, batch + 1, _MOST_BATCH}
    tried = sorted(size for size in sizes if 1 < size <= max(batch, _MOST_BATCH))
    place = tried.index(batch)

    def holds_at(size: int) -> bool:
        return conditions.sizes_at((size, *others)) is not None

    *_, low = itertools.takewhile(holds_at, tried[place::-1])
    *_, high = itertools.takewhile(holds_at, tried[place:])
    return low, high


def _at_one(ports: list[Port]) -> list[Port]:
    return [port._replace(shape=tuple(at(n, (1,)) for n in port.shape)) for port in ports]


def over_batches(
    model: Callable[..., Any], inputs: tuple[Any, ...], names: list[str]
) -> tuple[list[Port], list[Variant], int]:
    """Also gives the inputs' batch size. PyTorch treats a batch of 1 apart, so that has a graph of
    its own."""
    given = _captured(model, inputs)
    batch, tries = given[0].batch, [given]
    try:
        tries.append(_captured(model, _resized(given[0], 2 if batch == 1 else 1)))
    except FusionError:
        tries.append(given)
    many, one = reversed(tries) if batch == 1 else tries
    ports, conditions = ports_of(names, *many), many[1].conditions
    agrees = _at_one(ports) == _at_one(ports_of(names, *one)) and one[0].batch == 1
    if conditions is None or (batch == 1 and not agrees):
        ports, batch = ports_of(names, *given), batch or 1
        return ports, [Variant(*given, ports, (batch, batch))], batch
    variants = [Variant(*many, ports, _range_of(conditions, many[0].batch))]
    return ports, variants + [Variant(*one, ports, (1, 1))] * agrees, batch


class _Path:
    """A capture at some values of the named sizes, and the others that it serves."""

    def __init__(self, model: Callable[..., Any], inputs: Any, axes: Axes, sizes: Sizes) -> None:
        shapes = iter(axes.shapes)

        def resize(leaf: Any) -> Any:
            is_tensor = isinstance(leaf, torch.Tensor)
            return leaf.new_zeros([at(n, sizes) for n in next(shapes)]) if is_tensor else leaf

        args = inputs if sizes == axes.exported else tuple(map_leaves(resize, inputs))
        self.request, self.found = _captured(model, args, axes.shaping(sizes))
        self.conditions = self.found.conditions
        # Each of the model's sizes in the capture's symbols, and the reverse for its given ones.
        self.extents = list[Size](sizes)
        for shape, layout in zip(axes.shapes, self.found.shaping.layouts, strict=True):
            for declared, extent in zip(shape, layout.shape, strict=True):
                for number in symbols_in(declared):
                    self.extents[number] = extent
        count = len(self.conditions.given) if self.conditions else 0
        self.given = [self.extents.index(symbol(number, 0)) for number in range(count)]

    def serves(self, sizes: Sizes) -> bool:
        given = [sizes[number] for number in self.given]
        holds = not self.conditions or self.conditions.sizes_at(given) is not None
        return holds and tuple(at(extent, given) for extent in self.extents) == sizes

    def variant(self, names: list[str], batches: tuple[int, int]) -> Variant:
        conditions = self.conditions or Conditions((), (), ())
        formula = Formula(dict(zip(conditions.given, self.given, strict=True)))
        symbols = list(map(formula.of, (*conditions.given, *conditions.derived)))
        ties = [formula.size_is(n, at(x, conditions.given)) for n, x in enumerate(self.extents)]
        terms = formula.ending_in_all([*ties, *map(formula.of, conditions.facts)])
        ports = ports_of(names, self.request, self.found)
        return Variant(self.request, self.found, ports, batches, terms, symbols)

    def batches(self) -> tuple[int, int]:
        """At its own values of the other sizes."""
        batch, *others = (example(self.extents[number]) for number in self.given or [0])
        varies = self.conditions and self.given[0] == 0
        only = example(self.extents[0])
        return _range_of(self.conditions, batch, tuple(others)) if varies else (only, only)  # type: ignore[arg-type]


def over_axes(
    model: Callable[..., Any],
    inputs: tuple[Any, ...],
    names: list[str],
    axes: Axes,
    wanted: list[Sizes],
) -> tuple[list[Port], list[Variant]]:
    """The model must take the `wanted` sizes, and may refuse sizes of 1."""
    paths, (general, *corners) = list[_Path](), axes.corners()

    def cover(points: list[Sizes]) -> None:
        for sizes in points:
            if not any(path.serves(sizes) for path in paths):
                with contextlib.suppress(*[FusionError] * (sizes not in wanted)):
                    paths.append(_Path(model, inputs, axes, sizes))

    cover([general, *wanted])
    for number, name in enumerate(axes.names[1:], 1):
        if not any(number in path.given for path in paths):
            raise FusionError(
                f"cannot export with {name} as a run-time size: the model fixes it, or ties it to "
                "another. A Python loop over an axis does that, and so do `int` and `len`"
            )
    cover(corners)
    lows, highs = zip(*(path.batches() for path in paths), strict=True)
    variants = [path.variant(names, (min(lows), max(highs))) for path in paths]
    shown = [symbol(number, 0) for number in paths[0].given]
    shown += [symbol(len(axes.names), 0)] * MAX_SYMBOLS
    ports = [x._replace(shape=tuple(at(n, shown) for n in x.shape)) for x in variants[0].ports]
    for number, shape in enumerate(axes.shapes):
        ports[number] = ports[number]._replace(shape=shape)
    kinds = [[(port.name, port.dtype) for port in each.ports] for each in variants]
    if any(each != kinds[0] for each in kinds):
        raise FusionError("cannot export a model that returns other things at other sizes")
    return ports, variants
