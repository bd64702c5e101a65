"""The symbolic batch size: from PyTorch's SymInts to linear sizes and graph nodes."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from fusewright.core.errors import NotLinearError
from fusewright.core.graph import Graph, Node
from fusewright.core.layouts import Layout, Size, linear

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_FOLDS: dict[str, Callable[[Node, Node], Node]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "FloatPow": lambda base, exponent: base.apply("pow", exponent),
    "ToFloat": operator.add,  # of one argument, so nothing is added
}
_MULTIPLY = {"matmul", "__matmul__", "linear", "gru_cell", "lstm_cell"}


def products_of_symbols(name: str) -> contextlib.AbstractContextManager[Any]:
    """PyTorch's matmul needs sizes as numbers, and its twin in Python does not. Other ops keep to
    what eager runs, since some twins differ from it, as that of dropout does."""
    return enable_python_dispatcher() if name in _MULTIPLY else contextlib.nullcontext()


class _Environment(ShapeEnv):
    def _get_user_frame(self) -> None:
        """ShapeEnv would import most of Inductor, for a second or more, to say where a guard is."""


class Conditions(NamedTuple):
    """What a model assumed of its batch size. A call says whether it takes the same path at one."""

    symbol: Any
    bounds: Any
    facts: list[Any]

    def __call__(self, batch: int) -> bool:
        value = {self.symbol: sympy.Integer(batch)}
        return bool(self.bounds.lower <= batch <= self.bounds.upper) and all(
            fact.xreplace(value) == sympy.true for fact in self.facts
        )

    def landmarks(self) -> set[int]:
        """The batch sizes at which the answer may change: near the facts' numbers and quotients."""
        ends = [end for end in (self.bounds.lower, self.bounds.upper) if end.is_Integer]
        numbers = {abs(int(n)) for fact in (*self.facts, *ends) for n in fact.atoms(sympy.Integer)}
        return {a // b + near for a in numbers for b in numbers - {0} | {1} for near in (-1, 0, 1)}


class BatchSymbol:
    """A leading extent that the model sees as a symbol, and what it came to assume of it."""

    def __init__(self, hint: int) -> None:
        self.environment = _Environment(
            allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        self._symbol = self.environment.create_symbol(
            hint, ConstantSource("batch"), DimDynamic.DYNAMIC
        )
        self.value: Any = self.environment.create_symintnode(self._symbol, hint=hint)

    @property
    def is_pinned(self) -> bool:
        return bool(self.environment.replace(self._symbol) != self._symbol)

    def conditions(self) -> Conditions:
        facts = [guard.expr for guard in self.environment.guards]
        for checks in self.environment.deferred_runtime_asserts.values():
            facts += [check.expr for check in checks]
        return Conditions(self._symbol, self.environment.var_to_range[self._symbol], facts)


def size_of(size: int | torch.SymInt) -> Size:
    if isinstance(size, int):
        return size
    fixed, rest = size.node.expr.as_coeff_Add()
    per_batch, symbol = rest.as_coeff_Mul()
    if not (rest == 0 or (symbol.is_Symbol and per_batch.is_Integer)):
        raise NotLinearError
    return linear(int(per_batch), int(fixed))


def hint_of(number: Any) -> Any:
    """Its value in this call, without making the capture depend on that."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def plain_template(leaf: Any) -> Any:
    """What stands for a value other than a tensor, once the trace is over."""
    if isinstance(leaf, torch.SymFloat | torch.SymBool):
        raise NotLinearError
    return size_of(leaf) if isinstance(leaf, torch.SymInt) else leaf


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(
        tuple(map(size_of, tensor.shape)),
        tuple(map(size_of, tensor.stride())),
        size_of(tensor.storage_offset()),
    )


def _real(graph: Graph, expression: Any) -> Node:
    if expression.is_Number:
        return graph.constant(float(expression), torch.float64)
    if expression.is_Symbol:
        return graph.size(linear(1, 0), torch.float64)
    fold = _FOLDS.get(type(expression).__name__)
    if fold is None:
        raise NotLinearError
    return functools.reduce(fold, [_real(graph, argument) for argument in expression.args])


def node_of(graph: Graph, number: Any) -> Node:
    """A symbolic number as a value that arrives at run time."""
    if isinstance(number, torch.SymInt):
        return graph.size(size_of(number), torch.int64)
    return _real(graph, number.node.expr)
