"""Counters: Python integers that keep changing between calls, such as a position in a cache.

A capture takes each as a run-time size. It is treated as the length of one more argument, a vector,
so that it shares a symbol with the extents that move with it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fusewright.capture.shapings import Forms
from fusewright.core.errors import NeedsConstantError
from fusewright.core.guards import Integer, Slot
from fusewright.core.layouts import Layout
from fusewright.core.symbols import SYMBOLIC, hint_of

# A flag has two values, and each is better off as a constant.
_FEWEST_VALUES = 3


def forms_of(values: Iterable[int]) -> Forms:
    return tuple(Layout((value,), (1,)) for value in values)


class Precedent(NamedTuple):
    """An earlier capture, whose Python state differs from this call's in integers alone."""

    forms: Forms
    integers: dict[Slot, Integer]
    has_effects: bool


def counters_in(precedents: Sequence[Precedent]) -> list[Integer]:
    """The integers that keep changing, of those that the last precedent read."""
    # A model with effects probably advances the integer itself, so one change is enough.
    fewest = _FEWEST_VALUES - precedents[-1].has_effects

    def keeps_changing(slot: Slot, last: Integer) -> bool:
        earlier = {x.integers[slot].captured for x in precedents if slot in x.integers}
        return last.is_counter or len({last.value, *earlier}) >= fewest

    return [last for slot, last in precedents[-1].integers.items() if keeps_changing(slot, last)]


def history_of(precedents: Sequence[Precedent], counters: Sequence[Integer]) -> tuple[Forms, ...]:
    """The forms of those that differ from this call in nothing but sizes and these counters."""
    slots = dict.fromkeys(counter.slot for counter in counters)
    return tuple(
        forms + forms_of(integers[slot].captured for slot in slots)
        for forms, integers, _ in precedents
        if slots.keys() <= integers.keys()
        and all(x.value == x.captured or slot in slots for slot, x in integers.items())
    )


@contextlib.contextmanager
def standing_in(
    args: tuple[Any, ...], counters: Sequence[Integer], symbols: Sequence[Any]
) -> Iterator[list[Any]]:
    """Puts the symbols in the counters' places, and gives the arguments for the trace.

    If another thread writes to such a place, its value stays, and the trace fails: the model may
    have read that value, which no guard holds.
    """
    given, placed = list(args), list[tuple[Integer, Any]]()
    try:
        for counter, symbol in zip(counters, symbols, strict=True):
            if counter.owner is args:
                given[counter.key] = symbol
            elif counter.owner.get(counter.key) == counter.value:
                counter.owner[counter.key] = symbol
                placed.append((counter, symbol))
            else:
                raise NeedsConstantError
        yield given
    finally:
        is_intact = all(x.owner.get(x.key) is symbol for x, symbol in placed)
        for counter, _ in placed:
            if isinstance(held := counter.owner.get(counter.key), SYMBOLIC):
                counter.owner[counter.key] = hint_of(held)
    if not is_intact:
        raise NeedsConstantError
