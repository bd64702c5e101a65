"""Sizes that are polynomials in symbols, which are numbered and get their values at run time."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from fusewright.core.trees import Leaf

# As in src/graph/polynomial.h.
MAX_SYMBOLS = 16

# The symbols that a term multiplies, the last first, and its coefficient.
_Term: TypeAlias = tuple[tuple[int, ...], int]


@dataclass(frozen=True)
class Varying(Leaf):
    """A size that is no constant. The terms are in descending order, and none is zero."""

    terms: tuple[_Term, ...]
    # Its value in the call that is being captured.
    example: int = field(default=0, compare=False)

    def __add__(self, other: Size) -> Size:
        return polynomial(self.terms + terms_of(other), self.example + example(other))

    def __mul__(self, other: Size) -> Size:
        terms = [(a + b, c * d) for a, c in self.terms for b, d in terms_of(other)]
        return polynomial(terms, self.example * example(other))

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __str__(self) -> str:
        """As in a graph's text."""
        letters = ["".join(chr(ord("b") + n) for n in symbols[::-1]) for symbols, _ in self.terms]
        spelt = (f"{term[1]:+}{each}" for term, each in zip(self.terms, letters, strict=True))
        return "".join(spelt).removeprefix("+")

    __radd__ = __add__
    __rmul__ = __mul__


Size: TypeAlias = int | Varying
Shape: TypeAlias = tuple[Size, ...]
# A value for each symbol.
Sizes: TypeAlias = tuple[int, ...]


def polynomial(terms: Iterable[tuple[Iterable[int], int]], value: int = 0) -> Size:
    """`value` is its example."""
    sums: dict[tuple[int, ...], int] = {}
    for symbols, coefficient in terms:
        key = tuple(sorted(symbols, reverse=True))
        sums[key] = sums.get(key, 0) + coefficient
    kept = sorted((term for term in sums.items() if term[1]), reverse=True)
    return Varying(tuple(kept), value) if kept and kept[0][0] else sums.get((), 0)


def symbol(number: int, value: int) -> Varying:
    return Varying((((number,), 1),), value)


def terms_of(size: Size) -> tuple[_Term, ...]:
    return size.terms if isinstance(size, Varying) else (((), size),)


def symbols_in(size: Size) -> list[int]:
    return [number for symbols, _ in terms_of(size) for number in symbols]


def example(size: Size) -> int:
    """For a choice that is either harmless if wrong at other sizes, or checked by the library."""
    return size.example if isinstance(size, Varying) else size


def at(size: Size, sizes: Sequence[Any]) -> Any:
    """`sizes` may be numbers, SymInts or other sizes."""
    if not isinstance(size, Varying):
        return size
    total = 0
    for symbols, coefficient in size.terms:
        value = coefficient
        for number in symbols:
            value *= sizes[number]
        total += value
    return total


def is_never_negative(size: Size) -> bool:
    """It may miss that."""
    terms = terms_of(size)
    return sum(c for _, c in terms) >= 0 and all(c > 0 for symbols, c in terms if symbols)


def linear_parts(size: Size) -> tuple[int, int] | None:
    """The coefficient of symbol 0 and the constant, if there is nothing else."""
    terms = dict(terms_of(size))
    parts = terms.pop((0,), 0), terms.pop((), 0)
    return None if terms else parts


def product(sizes: Iterable[Size]) -> Size:
    factors: list[Any] = list(sizes)
    return 0 if 0 in factors else math.prod(factors)


def divide(size: Size, divisor: Size, sizes: Sequence[int]) -> tuple[Size, Size]:
    """A quotient and a remainder as polynomials. `sizes` are the symbols' examples."""
    lead, factor = terms_of(divisor)[0]
    needed, quotient, passed = collections.Counter(lead), 0, 0
    rest: Any = size
    while rest != 0:
        symbols, coefficient = terms_of(rest)[0]
        left = collections.Counter(symbols)
        if left >= needed:
            part = _with_example(
                [(tuple((left - needed).elements()), coefficient // factor)], sizes
            )
            quotient, rest, coefficient = (
                quotient + part,
                rest - part * divisor,
                coefficient % factor,
            )
        kept = _with_example([(symbols, coefficient)], sizes)
        passed, rest = passed + kept, rest - kept
    return quotient, passed


def _with_example(terms: list[_Term], sizes: Sequence[int]) -> Any:
    return polynomial(terms, at(polynomial(terms), sizes))
