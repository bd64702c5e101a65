"""How a fused call makes the model's result, and repeats its effects, from what a plan returns.

The objects that the model made are described by their structure. Each call builds them anew.
"""

from __future__ import annotations

import collections
import functools
import operator
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor

from fusewright import _native
from fusewright.capture.python import kinds
from fusewright.capture.python.effects import Effect
from fusewright.capture.python.kinds import MISSING
from fusewright.capture.python.state import State, cell_contents
from fusewright.core.errors import UncapturableError
from fusewright.core.symbols import SYMBOLIC

MAX_DEPTH = 64
# The kinds of value that a step takes, in the order in which a call lists them.
_CONSTANT, _LEAF, _BOUND, _MADE = range(4)
_Reference = tuple[int, int]


class Replay(NamedTuple):
    constants: tuple[Any, ...]
    # Places among the objects that the guards bind.
    bound: tuple[int, ...]
    # Each picks a function and its arguments from the values so far, to make one more.
    steps: tuple[Callable[[list[Any]], tuple[Any, ...]], ...]
    result: int
    has_effects: bool

    def __call__(self, leaves: Sequence[Any], bound: Sequence[Any]) -> Any:
        values = [*self.constants, *leaves, *[bound[number] for number in self.bound]]
        for step in self.steps:
            values.append(operator.call(*step(values)))
        return values[self.result]


def _tuple(kind: type, *items: Any) -> Any:
    is_struct = kinds.c_base(kind) is not tuple
    return kind(items) if is_struct else tuple.__new__(kind, items)


def _items(*items: Any) -> tuple[Any, ...]:
    return items


def _fill_dict(put: Any, container: Any, *pairs: Any) -> None:
    for position in range(0, len(pairs), 2):
        put(container, pairs[position], pairs[position + 1])


def _fill(extend: Any, container: Any, *items: Any) -> None:
    extend(container, items)


def _fill_attributes(instance: Any, names: tuple[str, ...], *values: Any) -> None:
    space: Any = _native.namespace(instance)
    space.update(zip(names, values, strict=True))


def _function(code: Any, space: Any, defaults: Any, named: Any, closure: Any) -> Any:
    function = types.FunctionType(code, space, None, defaults, closure)
    function.__kwdefaults__ = named
    return function


def _partial(function: Any, args: Any, keywords: Any) -> Any:
    return functools.partial(function, *args, **keywords)


class Describer:
    """Walks what the model returned and stored, down to tensors, constants and outside objects."""

    def __init__(self, state: State, real_of: Callable[[Any], Any]) -> None:
        self._state, self._real_of = state, real_of
        # The fakes and symbols that the plan must return.
        self.leaves: list[Any] = []
        self._constants: list[Any] = []
        self._bound: list[int] = []
        self._steps: list[list[_Reference]] = []
        self._seen: dict[int, tuple[_Reference, Any]] = {}
        self._depth = 0

    def _constant(self, value: Any) -> _Reference:
        self._constants.append(value)
        return _CONSTANT, len(self._constants) - 1

    def _step(self, function: Callable[..., Any], *args: Any, first: Any = ()) -> _Reference:
        references = [self._constant(function), *first, *map(self._describe, args)]
        self._steps.append(references)
        return _MADE, len(self._steps) - 1

    def _describe(self, value: Any) -> _Reference:
        value = self._real_of(value)
        if id(value) not in self._seen:
            self._depth += 1
            if self._depth > MAX_DEPTH:
                raise UncapturableError(
                    f"the model makes objects nested more than {MAX_DEPTH} deep"
                )
            self._seen[id(value)] = self._first_description(value), value
            self._depth -= 1
        return self._seen[id(value)][0]

    def _first_description(self, value: Any) -> _Reference:
        kind = type(value)
        if kinds.is_constant(value):
            return self._constant(value)
        if kind is FakeTensor or kind in SYMBOLIC:
            self.leaves.append(value)
            return _LEAF, len(self.leaves) - 1
        if self._state.source_of(value) or issubclass(kind, torch.Tensor):
            self._bound.append(self._state.bind(value))
            return _BOUND, len(self._bound) - 1
        if issubclass(kind, tuple):
            items = kinds.contents_of(value)
            made = self._step(_items, *items) if kind is tuple else self._step(_tuple, kind, *items)
        else:
            made = self._empty(value)
        # From here on the object may hold itself.
        self._seen[id(value)] = made, value
        self._fill(value, made)
        return made

    def _empty(self, value: Any) -> _Reference:
        """Makes the object, with all that it cannot be given later."""
        kind = type(value)
        base = kinds.c_base(kind)
        if base is collections.deque:
            made = self._step(collections.deque.__new__, kind)
            self._step(collections.deque.__init__, (), value.maxlen, first=[made])
            return made
        if base in (
            object,
            types.SimpleNamespace,
            collections.defaultdict,
            *kinds.MUTABLE_CONTAINERS,
        ):
            return self._step(base.__new__, kind)
        if kind is types.CellType:
            return self._step(operator.call, kind)
        if kind is types.FunctionType:
            parts = value.__code__, value.__globals__, value.__defaults__, value.__kwdefaults__
            return self._step(_function, *parts, value.__closure__)
        if kind is functools.partial:
            return self._step(_partial, value.func, value.args, value.keywords)
        if kind is types.MethodType:
            return self._step(kind, value.__func__, value.__self__)
        if kind is slice:
            return self._step(kind, value.start, value.stop, value.step)
        if kind is weakref.ref and value() is not None:
            return self._step(kind, value(), value.__callback__)
        if kind is np.ndarray and value.base is None and not value.dtype.hasobject:
            return self._step(np.copy, first=[self._constant(value)])
        raise UncapturableError(
            f"the model returns or stores a {kind.__name__}, which a fused call cannot make"
        )

    def _fill(self, value: Any, made: _Reference) -> None:
        kind = type(value)
        if issubclass(kind, kinds.MUTABLE_CONTAINERS):
            base, contents = kinds.container_base(value), kinds.contents_of(value)
            if isinstance(contents, dict):
                pairs = [part for pair in contents.items() for part in pair]
                self._step(_fill_dict, *pairs, first=[self._constant(base.__setitem__), made])
            else:
                extend = set.update if base is set else base.extend
                self._step(_fill, *contents, first=[self._constant(extend), made])
        if kind is types.CellType and (contents := cell_contents(value)) is not MISSING:
            self._step(setattr, "cell_contents", contents, first=[made])
        for base in kind.__mro__:
            has_slots = kinds.can_change(base) or base is collections.defaultdict
            for slot in vars(base).values() if has_slots and not issubclass(base, tuple) else ():
                if type(slot) is types.MemberDescriptorType and hasattr(value, slot.__name__):
                    self._step(slot.__set__, slot.__get__(value), first=[made])
        space = _native.namespace(value)
        if space is value or (space and self._state.source_of(space)):
            self._step(object.__setattr__, "__dict__", space, first=[made])
        elif space:
            self._step(_fill_attributes, tuple(space), *space.values(), first=[made])

    def replay(self, result: Any, effects: Sequence[Effect]) -> Replay | None:
        """None if the result is the only leaf, or a tuple of all the leaves."""
        reference = self._describe(result)
        for function, args in effects:
            self._step(function, *args)
        items = result if type(result) is tuple else (result,)
        if not effects and list(map(id, items)) == list(map(id, self.leaves)):
            return None
        counts = len(self._constants), len(self.leaves), len(self._bound)
        starts = [sum(counts[:kind]) for kind in range(_MADE + 1)]
        steps = [[starts[kind] + number for kind, number in step] for step in self._steps]
        return Replay(
            tuple(self._constants),
            tuple(self._bound),
            tuple(operator.itemgetter(*step) for step in steps),
            starts[reference[0]] + reference[1],
            bool(effects),
        )
