"""Counters: Python integers that keep changing between calls, such as a position in a cache.

A capture takes each as a run-time size. Its form follows the tensors', as if it were the length of
one more, so that it shares a symbol with the extents that move with it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fusewright.capture.shapings import Forms
from fusewright.core.guards import Integer, Slot
from fusewright.core.layouts import Layout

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
    """Of the integers that the last one read. A model with effects may be the one that counts."""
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


class StandIns:
    """Puts symbols in the counters' places, for as long as a trace lasts."""

    def __init__(self, args: Any, counters: Sequence[Integer], symbols: Sequence[Any]) -> None:
        self.args, self._placed = list(args), list[tuple[Integer, Any]]()
        for counter, symbol in zip(counters, symbols, strict=True):
            if counter.owner is args:
                self.args[counter.key] = symbol
            else:
                counter.owner[counter.key] = symbol
                self._placed.append((counter, symbol))

    def remove(self) -> None:
        """Another thread may have written since, and then its value stays."""
        for counter, symbol in self._placed:
            if counter.owner.get(counter.key) is symbol:
                counter.owner[counter.key] = counter.value
