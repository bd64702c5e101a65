"""The table from ATen op names to translations."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch._ops import OpOverload
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from fusewright.core.errors import UnsupportedError
from fusewright.core.graph import Graph, Node, working_dtype
from fusewright.core.layouts import Layout
from fusewright.core.storage import Array, Storage
from fusewright.core.symbols import SYMBOLIC, layout_of, node_of
from fusewright.core.targets import Gpu
from fusewright.ops.frame import Frame
from fusewright.ops.rng import Draws

Translation = Callable[..., Array | Sequence[Array]]

_translations: dict[str, Translation] = {}
# The fake result already shows what these asked for.
_PLACEMENT = {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}


class Memory(Protocol):
    """What a translation may ask of the trace. capture/memory.py provides it."""

    graph: Graph
    device: torch.device

    def storage(self, tensor: torch.Tensor) -> Storage: ...
    def array(self, tensor: torch.Tensor) -> Array: ...
    def assign(self, tensor: torch.Tensor, value: Array) -> None: ...
    @property
    def depend_on(self) -> Callable[[Callable[[], Any]], Any]:
        """Reads one of PyTorch's settings, and guards the capture on it."""


@dataclass(frozen=True)
class Call:
    """One ATen call. A translation takes it, then the op's arguments, tensors as fakes."""

    func: OpOverload
    memory: Memory
    draws: Draws
    outputs: list[torch.Tensor]
    has_pytorch: bool
    # The ids of the scalars on the CPU that eager rounds to half precision for this op.
    rounded: set[int]

    @property
    def graph(self) -> Graph:
        return self.memory.graph

    @property
    def dtype(self) -> torch.dtype:
        return self.outputs[0].dtype

    @property
    def layout(self) -> Layout:
        return layout_of(self.outputs[0])

    @property
    def frame(self) -> Frame:
        return Frame.of(self.layout)

    def read(self, frame: Frame, operand: Any, dtype: torch.dtype) -> Node:
        """An operand, promoted to `dtype`, in the dtype in which that is computed."""
        working = working_dtype(dtype)
        if isinstance(operand, SYMBOLIC):
            return node_of(self.graph, operand).to(working)
        if not isinstance(operand, torch.Tensor):
            return self.graph.constant(operand, working)
        node = frame.read(self.memory.array(operand))
        stays_wide = operand.is_cpu and not operand.dim() and id(operand) not in self.rounded
        return (node if stays_wide else node.to(dtype)).to(working)

    @staticmethod
    def widen(node: Node) -> Node:
        return node.to(working_dtype(node.dtype))

    def zeros(self, position: int) -> Array:
        """For an output that is uninitialised, or that only a backward pass reads."""
        output = self.outputs[position]
        return Array.of(self.graph.constant(0, output.dtype)).broadcast(layout_of(output).shape)


def translates(*names: str) -> Callable[[Translation], Translation]:
    """Registers a translation for all the overloads of these ops, in place or not."""

    def register(translation: Translation) -> Translation:
        _translations.update(dict.fromkeys(names, translation))
        return translation

    return register


def precision_of(op: str) -> Callable[[], str]:
    """A getter, with no Python frame, of a float32 op's setting on CUDA, such as "tf32"."""
    return functools.partial(torch._C._get_fp32_precision_getter, "cuda", op)


def promoted(*operands: Any) -> torch.dtype:
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    return elementwise_dtypes(*operands, type_promotion_kind=kind)[1]


def pointwise(
    *names: str, operands: int = 1, tests: bool = False
) -> Callable[[Callable[..., Node]], Callable[..., Node]]:
    """Registers a formula. Its first `operands` arguments arrive promoted, as nodes.

    An op that `tests` its operands promotes them among themselves alone.
    """

    def register(formula: Callable[..., Node]) -> Callable[..., Node]:
        def translate(call: Call, *args: Any, **kwargs: Any) -> Array:
            _check_signature(formula, args, kwargs)
            frame, dtype = call.frame, promoted(*args[:operands])
            dtype = dtype if tests else torch.promote_types(dtype, call.dtype)

            def prepare(argument: Any, *, is_operand: bool) -> Any:
                if argument is None or not (is_operand or isinstance(argument, SYMBOLIC)):
                    return argument
                node = call.read(frame, argument, dtype)
                return node.to(dtype).to(node.dtype) if tests else node

            nodes = [prepare(value, is_operand=i < operands) for i, value in enumerate(args)]
            settings = {key: prepare(value, is_operand=False) for key, value in kwargs.items()}
            return frame.array(formula(*nodes, **settings))

        translates(*names)(translate)
        return formula

    return register


def _check_signature(function: Callable[..., Any], args: Any, kwargs: Any) -> None:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        raise UnsupportedError("this overload has no translation") from None


def _translate(translation: Translation, call: Call, args: Any, kwargs: Any) -> Sequence[Array]:
    schema = call.func._schema.arguments
    if kwargs.get("pin_memory"):
        raise UnsupportedError("it allocates pinned memory")
    # The dispatcher leaves out trailing arguments that have their default values.
    args = [*args, *(spec.default_value for spec in schema[len(args) :] if not spec.kwarg_only)]
    dropped = _PLACEMENT | {spec.name for spec in schema if spec.is_out}
    kwargs = {key: value for key, value in kwargs.items() if key not in dropped}
    _check_signature(translation, [call, *args], kwargs)
    values = translation(call, *args, **kwargs)
    return [values] if isinstance(values, Array) else values


Translator = Callable[[Call, Any, Any], Sequence[Array]]


class Rules(NamedTuple):
    """An op is traced as other ops if it has a formula, and is translated otherwise."""

    formula_for: Callable[[OpOverload], Callable[..., Any] | None]
    find: Callable[[OpOverload], Translator]
    # Whether the plan will run where PyTorch can do an op.
    has_pytorch: bool = True
    # By name, what to call in place of a function whose ops differ from device to device.
    functions: Callable[[Gpu | None], Mapping[str, Callable[..., Any]]] = lambda _: {}

    def translates(self, func: OpOverload) -> bool:
        try:
            self.find(func)
        except UnsupportedError:
            return False
        return True


def translator(translation: Translation) -> Translator:
    return functools.partial(_translate, translation)


def find(func: OpOverload, table: Mapping[str, Translation] = _translations) -> Translator:
    name = func.overloadpacket.__name__
    name = name if name.endswith("__") else name.removesuffix("_")
    if func.namespace in ("aten", "fusewright") and name in table:
        return translator(table[name])
    raise UnsupportedError("no skeleton takes this op")
