"""Writes a graph in the text form that the C library reads (docs/graph.md)."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from fusewright.core.errors import NeedsConstantError, UnsupportedError
from fusewright.core.layouts import Layout
from fusewright.core.sizes import Shape, Size, Varying, linear_parts

MAX_RANK = 8
DTYPE_NAMES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
_COMPARISONS = {"eq", "ne", "lt", "le"}
_DIVISIONS = {"div", "floor_div", "fmod", "remainder"}

Number: TypeAlias = bool | int | float


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half precision is computed in float32."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def listed(sizes: Iterable[Size]) -> str:
    return f"[{','.join(map(str, sizes))}]"


@dataclass(frozen=True, eq=False)
class Node:
    """A dense row-major array. Operators add pointwise nodes; numbers take the node's dtype."""

    graph: Graph
    number: int
    dtype: torch.dtype
    shape: Shape

    def apply(self, op: str, *others: Term) -> Node:
        operands = [self, *(self.like(other) for other in others)]
        node = self.graph.pointwise(op, torch.bool if op in _COMPARISONS else self.dtype, operands)
        if op in _DIVISIONS and not self.dtype.is_floating_point and operands[1].shape:
            self.graph.checks.append(node)
        return node

    def like(self, term: Term) -> Node:
        return term if isinstance(term, Node) else self.graph.constant(term, self.dtype)

    def to(self, dtype: torch.dtype) -> Node:
        if dtype == self.dtype:
            return self
        cast = self.graph.pointwise("cast", dtype, [self])
        if pick := self.graph.pickers.get(self.number):
            self.graph.pickers[cast.number] = lambda columns: pick(columns).to(dtype)
        return cast

    def select(self, chosen: Term, otherwise: Term) -> Node:
        """Of a bool node: `chosen` where it holds. One of the two must be a node."""
        model = chosen if isinstance(chosen, Node) else otherwise
        assert isinstance(model, Node)
        operands = [self, model.like(chosen), model.like(otherwise)]
        return self.graph.pointwise("where", model.dtype, operands)

    def view(self, layout: Layout) -> Node:
        if layout.shape == self.shape and layout.is_row_major:
            return self
        self.graph.check_sizes(layout.strides)
        node = self.graph.add("view", self.dtype, layout.shape, [self], window(layout))
        self.graph.windows[node.number] = layout
        return node

    def strided(self, layout: Layout) -> Node:
        """A view that keeps every stride as it is, since a library chooses its kernel by them."""
        self.graph.check_sizes(layout.strides)
        attributes = f"strides={listed(layout.strides)} offset={layout.offset}"
        node = self.graph.add("view", self.dtype, layout.shape, [self], attributes)
        self.graph.windows[node.number] = layout
        return node

    def expand(self, shape: Shape) -> Node:
        """Of a node that has this shape already, or rank 0."""
        return self.view(Layout.dense(self.shape).broadcast(shape))

    def insert(self, piece: Node, starts: Sequence[Size], *, is_join: bool = False) -> Node:
        """A piece that is joined on hides nothing but a constant."""
        attributes = f"starts={listed(starts)}"
        node = self.graph.add("insert", self.dtype, self.shape, [self, piece], attributes)
        self.graph.read_whole[node.number] = (self, piece) if is_join else (piece,)
        return node

    def scatter(self, values: Node, positions: Node, combination: str = "") -> Node:
        """With each value stored at its flat position, or combined with what is there."""
        operands = [self, values, positions]
        node = self.graph.add("scatter", self.dtype, self.shape, operands, combination)
        self.graph.scatter_bases[node.number] = self
        return node

    def reduce(self, op: str, axes: Sequence[int]) -> Node:
        shape = tuple(size for axis, size in enumerate(self.shape) if axis not in axes)
        dtype = torch.int64 if op in ("argmax", "argmin") else self.dtype
        return self.graph.add(op, dtype, shape, [self], f"axes={listed(axes)}")

    def __add__(self, other: Term) -> Node:
        return self.apply("add", other)

    def __sub__(self, other: Term) -> Node:
        return self.apply("sub", other)

    def __rsub__(self, other: Term) -> Node:
        return self.like(other) - self

    def __mul__(self, other: Term) -> Node:
        return self.apply("mul", other)

    def __truediv__(self, other: Term) -> Node:
        return self.apply("div", other)

    def __rtruediv__(self, other: Term) -> Node:
        return self.like(other) / self

    def __neg__(self) -> Node:
        return self.apply("neg")

    def __abs__(self) -> Node:
        return self.apply("abs")

    def __and__(self, other: Term) -> Node:
        return self.apply("and", other)

    def __or__(self, other: Term) -> Node:
        return self.apply("or", other)

    def __lt__(self, other: Term) -> Node:
        return self.apply("lt", other)

    def __le__(self, other: Term) -> Node:
        return self.apply("le", other)

    def __gt__(self, other: Term) -> Node:
        return self.like(other) < self

    def __ge__(self, other: Term) -> Node:
        return self.like(other) <= self

    __radd__ = __add__
    __rmul__ = __mul__


Term: TypeAlias = Node | Number


def window(layout: Layout) -> str:
    strides = (
        0 if size == 1 else stride
        for size, stride in zip(layout.shape, layout.strides, strict=True)
    )
    return f"strides={listed(strides)} offset={layout.offset}"


class Graph:
    def __init__(self, examples: Sequence[int] = (), *, is_polynomial: bool = False) -> None:
        """`examples` are the symbols' values in this call. Unless the graph `is_polynomial`, each
        extent and stride is a constant or a multiple of the batch size, as some skeletons need."""
        self.examples, self.is_polynomial = examples, is_polynomial
        self.origin: int | None = None
        self._lines: list[str] = []
        self._reads_first: list[bool] = []
        self._outputs: list[int] = []
        self.output_dtypes: list[torch.dtype] = []
        # For each node, the operands of which it needs every element; but a view needs its window.
        self.read_whole: list[Sequence[Node]] = []
        self.windows: dict[int, Layout] = {}
        self.scatter_bases: dict[int, Node] = {}
        # For the log-softmax of a matrix's rows: what computes it at one column of each row alone.
        self.pickers: dict[int, Callable[[Node], Node]] = {}
        self._steps: list[int] = []
        # The nodes that fail a run on a bad value.
        self.checks: list[Node] = []

    def check_sizes(self, sizes: Iterable[Size]) -> None:
        for size in () if self.is_polynomial else sizes:
            if isinstance(size, Varying) and [symbols for symbols, _ in size.terms] != [(0,)]:
                raise NeedsConstantError

    def add(
        self,
        op: str,
        dtype: torch.dtype,
        shape: Shape,
        operands: Sequence[Node] = (),
        attributes: str = "",
        *,
        opaque: bool = False,
    ) -> Node:
        if len(shape) > MAX_RANK:
            raise UnsupportedError(f"its rank exceeds {MAX_RANK}")
        self.check_sizes(shape)
        if not self.is_polynomial and sum(isinstance(size, Varying) for size in shape) > 1:
            raise NeedsConstantError
        number = len(self._lines)
        words = [f"%{number} =", op, ("opaque" if opaque else DTYPE_NAMES[dtype]) + listed(shape)]
        words += [f"%{operand.number}" for operand in operands]
        words += [attributes, "" if self.origin is None else f"@{self.origin}"]
        self._lines.append(" ".join(filter(None, words)))
        is_first = op == "input" and not any(self._reads_first)
        self._reads_first.append(is_first or any(map(self.reads_first_input, operands)))
        self.read_whole.append(operands[1:] if op == "gather" else operands)
        if op in ("external", "write"):
            self._steps.append(number)
        return Node(self, number, dtype, shape)

    def reads_first_input(self, node: Node) -> bool:
        """In a log density, that is the point."""
        return self._reads_first[node.number]

    def pointwise(self, op: str, dtype: torch.dtype, operands: Sequence[Node]) -> Node:
        return self.add(op, dtype, max((operand.shape for operand in operands), key=len), operands)

    def constant(self, value: Number, dtype: torch.dtype) -> Node:
        if not isinstance(value, bool | int | float):
            raise UnsupportedError(f"it takes a {type(value).__name__}")
        if dtype.is_floating_point:
            text = repr(float(value))
        elif dtype == torch.bool:
            text = str(int(bool(value)))
        elif -(2**63) <= value < 2**63:
            text = str(int(value))
        else:
            raise UnsupportedError(f"{value} does not fit an integer")
        return self.add("constant", dtype, (), attributes=f"value={text}")

    def size(self, size: Size, dtype: torch.dtype) -> Node:
        if isinstance(size, int):
            return self.constant(size, dtype)
        if not (self.is_polynomial or linear_parts(size)):
            raise NeedsConstantError
        return self.add("size", torch.int64, (), attributes=f"value={size}").to(dtype)

    def output(self, node: Node) -> int:
        self._outputs.append(node.number)
        self.output_dtypes.append(node.dtype)
        return len(self._outputs) - 1

    def keep_checks(self) -> None:
        """Eager checks every value. A check that the results need in part becomes an output."""
        if not self.checks:
            return
        needed = {*self._outputs, *self._steps}
        for number in reversed(range(self.checks[0].number, len(self._lines))):
            for operand in self.read_whole[number] if number in needed else ():
                if number not in self.windows or self.windows[number].covers(operand.shape):
                    needed.add(operand.number)
        for check in self.checks:
            if check.number not in needed and 0 not in check.shape:
                self.output(check.reduce("amax", range(len(check.shape))))

    def text(self, also: Sequence[Node] = ()) -> str:
        """`also` are further outputs."""
        outputs = [f"output %{n}" for n in (*self._outputs, *(node.number for node in also))]
        return "\n".join(["fusewright-graph 2", *self._lines, *outputs, ""])
