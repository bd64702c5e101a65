"""What a capture assumed of its sizes, as arithmetic that C evaluates (src/api/formula.h)."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from fusewright.core.errors import FusionError

_SIZE, _NUMBER, _ADD, _MULTIPLY, _DIVIDE, _FLOOR, _MAXIMUM, _EQUAL, _LESS = range(9)

# A kind, two earlier terms, and a number.
Term = tuple[int, int, int, float]


class Formula:
    """Methods take and give the numbers of terms."""

    def __init__(self, sizes: dict[Any, int]) -> None:
        """`sizes` says which of the model's sizes each sympy symbol is."""
        self._sizes, self._numbers = sizes, dict[Term, int]()

    def _add(self, kind: int, left: int = 0, right: int = 0, number: float = 0) -> int:
        return self._numbers.setdefault((kind, left, right, number), len(self._numbers))

    def _number(self, value: float) -> int:
        return self._add(_NUMBER, number=value)

    def _negated(self, x: int) -> int:
        return self._add(_MULTIPLY, x, self._number(-1))

    def _not(self, x: int) -> int:
        return self._add(_EQUAL, x, self._number(0))

    def _floor(self, x: int) -> int:
        return self._add(_FLOOR, x)

    def _ceiling(self, x: int) -> int:
        return self._negated(self._floor(self._negated(x)))

    def _truncated(self, x: int) -> int:
        above, below = (self._add(_MAXIMUM, y, self._number(0)) for y in (x, self._negated(x)))
        return self._add(_ADD, self._floor(above), self._negated(self._floor(below)))

    def _quotient(self, x: int, y: int) -> int:
        return self._floor(self._add(_DIVIDE, x, y))

    def _remainder(self, x: int, y: int) -> int:
        return self._add(_ADD, x, self._negated(self._add(_MULTIPLY, y, self._quotient(x, y))))

    def _fold(self, kind: int, *terms: int) -> int:
        return functools.reduce(functools.partial(self._add, kind), terms)

    @functools.cached_property
    def _rules(self) -> dict[str, Callable[..., int]]:
        """By the names of sympy's and PyTorch's classes."""
        less, equal = (functools.partial(self._add, kind) for kind in (_LESS, _EQUAL))
        rules: dict[str, Callable[..., int]] = {
            "Add ToFloat": functools.partial(self._fold, _ADD),
            "Mul And": functools.partial(self._fold, _MULTIPLY),
            "Max Or": functools.partial(self._fold, _MAXIMUM),
            "Min": lambda *xs: self._negated(self._fold(_MAXIMUM, *map(self._negated, xs))),
            "IntTrueDiv FloatTrueDiv": functools.partial(self._add, _DIVIDE),
            "FloorDiv CleanDiv": self._quotient,
            "Mod PythonMod": self._remainder,
            "FloorToInt": self._floor,
            "CeilToInt": self._ceiling,
            "TruncToInt": self._truncated,
            "Not": self._not,
            "Equality": equal,
            "Unequality": lambda x, y: self._not(equal(x, y)),
            "StrictLessThan": less,
            "StrictGreaterThan": lambda x, y: less(y, x),
            "LessThan": lambda x, y: self._not(less(y, x)),
            "GreaterThan": lambda x, y: self._not(less(x, y)),
        }
        return {name: rule for names, rule in rules.items() for name in names.split()}

    def of(self, expression: Any) -> int:
        name, parts = type(expression).__name__, list(getattr(expression, "args", ()))
        if isinstance(expression, int) or expression.is_Number:
            return self._number(float(expression))
        if name in ("BooleanTrue", "BooleanFalse"):
            return self._number(bool(expression))
        if expression in self._sizes:
            return self._add(_SIZE, self._sizes[expression])
        if name in ("Pow", "PowByNatural") and parts[1].is_Integer and parts[1] > 0:
            return self._fold(_MULTIPLY, *[self.of(parts[0])] * int(parts[1]))
        if name not in self._rules:
            raise FusionError(f"cannot export a model whose run-time sizes go through {name}")
        return self._rules[name](*map(self.of, parts))

    def size_is(self, number: int, expression: Any) -> int:
        return self._add(_EQUAL, self._add(_SIZE, number), self.of(expression))

    def ending_in_all(self, conditions: Iterable[int]) -> list[Term]:
        """The terms, of which the last says whether every condition holds."""
        last = self._fold(_MULTIPLY, self._number(1), *conditions)
        return [*self._numbers, (_FLOOR, last, 0, 0)]
