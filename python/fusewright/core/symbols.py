"""Run-time sizes: from PyTorch's SymInts to polynomials and graph nodes."""

from __future__ import annotations

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter

from fusewright.core.errors import NeedsConstantError
from fusewright.core.graph import Graph, Node
from fusewright.core.layouts import Layout
from fusewright.core.sizes import MAX_SYMBOLS, Size, Sizes, product, symbol

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Python's integers have no bound, and a plan's sizes have.
_TOO_LARGE = 1 << 62
_FOLDS: dict[str, Callable[[Node, Node], Node]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "FloatPow": lambda base, exponent: base.apply("pow", exponent),
    "ToFloat": operator.add,  # of one argument, so nothing is added
}
# The operand at whose zero Python may raise, where a kernel would give an infinity.
_DIVISORS = {"IntTrueDiv": 1, "FloatTrueDiv": 1, "FloatPow": 0}
# PyTorch's C++ code for these functions needs sizes as numbers, and their twins in Python do not.
_HAVE_TWINS = {"matmul", "__matmul__", "linear"}


def _attends_by_matmul(args: Any, kwargs: Any) -> bool:
    """Grouped queries have a fused kernel on a GPU only in half precision."""
    given = (
        dict(zip(("query", "key", "value", "attn_mask", "dropout_p"), args, strict=False)) | kwargs
    )
    is_wide = getattr(given.get("query"), "dtype", None) in (torch.float32, torch.float64)
    return is_wide and bool(given.get("enable_gqa")) and not given.get("dropout_p")


def taking_symbols(name: str, args: Any, kwargs: Any) -> contextlib.AbstractContextManager[Any]:
    """Other functions keep to what eager runs, since some twins differ, as dropout's does."""
    is_attention = name == "scaled_dot_product_attention"
    has_twin = _attends_by_matmul(args, kwargs) if is_attention else name in _HAVE_TWINS
    return enable_python_dispatcher() if has_twin else contextlib.nullcontext()


def on_symbolic_fakes(op: Any, args: Any, kwargs: Any, *, is_polynomial: bool) -> Any:
    """An op's fake results. Where only the batch size varies, few ops need their twins."""
    with contextlib.ExitStack() as stack:
        if is_polynomial or re.search("constant_pad|upsample|baddbmm", op.name()):
            stack.enter_context(enable_python_dispatcher())
        if "_pool" in op.name():
            # PyTorch 2.11's own asks for the remainder, which would cost a capture for each answer.
            metas = torch._meta_registrations
            stack.enter_context(mock.patch.object(metas, "div_rtn", operator.floordiv, create=True))
        return op(*args, **kwargs)


@dataclass(frozen=True)
class Conditions:
    """What a model assumed of the sizes that its arguments give, and what it derived from them."""

    given: tuple[Any, ...]
    derived: tuple[Any, ...]
    facts: tuple[Any, ...]

    @functools.cached_property
    def _function(self) -> Any:
        """sympy takes milliseconds to substitute numbers, and a growing cache asks at each call."""
        spelt = PythonPrinter().doprint
        given, derived = ("".join(f"{spelt(x)}, " for x in xs) for xs in (self.given, self.derived))
        holds = " and ".join(f"({spelt(fact)})" for fact in self.facts)
        return eval(f"lambda {given}: ({given}{derived}) if {holds} else None", dict(SYMPY_INTERP))

    def sizes_at(self, given: Sequence[int]) -> Sizes | None:
        """The values of all the symbols, or None if the model takes another path."""
        sizes: Sizes | None = self._function(*given[: len(self.given)])
        return sizes if sizes and max(sizes) < _TOO_LARGE else None

    def landmarks(self) -> set[int]:
        """The sizes at which the answer may change: near the facts' numbers and quotients."""
        numbers = {abs(int(n)) for fact in self.facts for n in fact.atoms(sympy.Integer)}
        return {a // b + near for a in numbers for b in numbers - {0} | {1} for near in (-1, 0, 1)}


class _Environment(ShapeEnv):
    symbols: Symbols

    def _get_user_frame(self) -> None:
        """ShapeEnv would import most of Inductor, for a second or more, to say where a guard is."""


class Symbols:
    """The sizes that a model sees as symbols, and what it came to assume of them.

    The arguments give the first ones. Any part of a size that is no polynomial in those, such as a
    strided convolution's quotient, becomes a further symbol.
    """

    def __init__(self, given: Sequence[int], *, is_polynomial: bool) -> None:
        self.is_polynomial, self.examples = is_polynomial, list(given)
        self.environment = environment = _Environment(
            allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        environment.symbols = self
        self._given = {
            environment.create_symbol(value, ConstantSource(f"size{n}"), DimDynamic.DYNAMIC): value
            for n, value in enumerate(given)
        }
        self._derived: list[Any] = []
        self._facts: list[Any] = []
        self._sizes: dict[Any, Size] = {x: symbol(n, given[n]) for n, x in enumerate(self._given)}

    def _example(self, expression: Any) -> int:
        return int(expression.xreplace({x: sympy.Integer(n) for x, n in self._given.items()}))

    @property
    def values(self) -> list[Any]:
        """A SymInt for each symbol."""
        pairs = zip((*self._given, *self._derived), self.examples, strict=True)
        return [self.environment.create_symintnode(x, hint=value) for x, value in pairs]

    def _derive(self, atom: Any, offset: int) -> Size:
        """The symbol is the atom plus the offset, which is how the model first used it."""
        value = self._example(atom) + offset
        if not self.is_polynomial or len(self.examples) == MAX_SYMBOLS or value >= _TOO_LARGE:
            raise NeedsConstantError
        if value < 2:
            self._facts.append(sympy.Eq(atom, value - offset))
            return value - offset
        self._derived.append(atom + offset)
        self.examples.append(value)
        self._facts.append(atom + offset >= 1)
        return symbol(len(self.examples) - 1, value) - offset

    def _converted(self, expression: Any, offset: int) -> Size:
        parts = expression.args
        if expression.is_Integer:
            return int(expression)
        if expression.is_Add and all(part.is_integer for part in parts):
            constant, rest = expression.as_coeff_Add()
            return sum(self.size_of(part, int(constant) * (part == rest)) for part in parts)
        if expression.is_Mul and all(part.is_integer for part in parts):
            if expression.could_extract_minus_sign():
                return product(map(self._without_remainder, parts))
            return product(map(self.size_of, parts))
        if expression.is_Pow and parts[1].is_Integer and parts[1] > 0:
            return product([self.size_of(parts[0])] * int(parts[1]))
        if type(expression).__name__ in ("Max", "Min") and self.is_polynomial:
            chosen = next(x for x in parts if self._example(x) == self._example(expression))
            self._facts.append(sympy.Eq(expression, chosen))
            return self.size_of(chosen)
        return self._derive(expression, offset)

    def _without_remainder(self, expression: Any) -> Size:
        """A size that is rounded up takes a remainder off, and must still grow with its symbols."""
        if not (type(expression).__name__.endswith("Mod") and expression.args[1].is_Integer):
            return self.size_of(expression)
        whole, divisor = expression.args
        return self.size_of(whole) - int(divisor) * self.size_of(FloorDiv(whole, divisor), 1)

    def size_of(self, expression: Any, offset: int = 0) -> Size:
        if expression not in self._sizes:
            self._sizes[expression] = self._converted(expression, offset)
        return self._sizes[expression]

    def assume(self, fact: Any) -> None:
        self._facts.append(fact)

    def equations(self) -> list[Size]:
        """Polynomials that must be zero, since the model has tied or fixed some given symbols."""
        found = []
        for name, value in self._given.items():
            if (other := self.environment.replace(name)) != name:
                is_plain = other.is_polynomial() and not other.atoms(sympy.Rational) - other.atoms(
                    sympy.Integer
                )
                found.append(self._sizes[name] - (self.size_of(other) if is_plain else value))
        return found

    def conditions(self) -> Conditions:
        environment, facts = self.environment, []
        for name in self._given:
            bounds = environment.var_to_range[name]
            facts += [name >= bounds.lower] + [name <= bounds.upper] * bool(bounds.upper.is_Integer)
        facts += [guard.expr for guard in environment.guards]
        for checks in environment.deferred_runtime_asserts.values():
            facts += [check.expr for check in checks]
        kept = tuple(dict.fromkeys([*facts, *self._facts]))
        return Conditions(tuple(self._given), tuple(self._derived), kept)


def _symbols_of(number: Any) -> Symbols:
    environment: _Environment = number.node.shape_env
    return environment.symbols


def size_of(size: int | torch.SymInt) -> Size:
    if isinstance(size, int):
        return size
    # PyTorch broadcasts a size that is 1 in this call, and ours must then be a constant too.
    if size.node.hint in (0, 1):
        return int(size)
    return _symbols_of(size).size_of(size.node.expr)


def hint_of(number: Any) -> Any:
    """Its value in this call, without making the capture depend on that."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def plain_template(leaf: Any) -> Any:
    """What stands for a value other than a tensor, once the trace is over."""
    if isinstance(leaf, torch.SymFloat | torch.SymBool):
        raise NeedsConstantError
    return size_of(leaf) if isinstance(leaf, torch.SymInt) else leaf


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(
        tuple(map(size_of, tensor.shape)),
        tuple(map(size_of, tensor.stride())),
        size_of(tensor.storage_offset()),
    )


def _real(graph: Graph, symbols: Symbols, expression: Any) -> Node:
    if expression.is_Number:
        return graph.constant(float(expression), torch.float64)
    name = type(expression).__name__
    if name in _DIVISORS and not (divisor := expression.args[_DIVISORS[name]]).is_nonzero:
        symbols.assume(sympy.Ne(divisor, 0))
    if fold := _FOLDS.get(name):
        return functools.reduce(fold, [_real(graph, symbols, part) for part in expression.args])
    if not expression.is_integer:
        raise NeedsConstantError
    return graph.size(symbols.size_of(expression), torch.float64)


def node_of(graph: Graph, number: Any) -> Node:
    """A symbolic number as a value that arrives at run time."""
    if isinstance(number, torch.SymInt):
        return graph.size(size_of(number), torch.int64)
    return _real(graph, _symbols_of(number), number.node.expr)
