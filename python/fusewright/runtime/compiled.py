"""A capture with its plans: which calls it serves, and what it tells the next capture."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusewright import _native
from fusewright.capture.counters import Precedent, counters_in, forms_of, history_of
from fusewright.capture.records import Capture
from fusewright.capture.session import Request
from fusewright.capture.shapings import Forms
from fusewright.core.errors import FusionError
from fusewright.core.sizes import Sizes
from fusewright.runtime.autograd import Backwards
from fusewright.runtime.calls import Call, Preparation
from fusewright.runtime.ledger import Ledger
from fusewright.runtime.plans import Plan

# After so many captures in which changing sizes had to be constants, no more time goes on trying.
_MOST_SETBACKS = 2
# The same for counters. A few values in a row may each lie between two branches.
_MOST_FIXED_COUNTS = 4


@dataclass(eq=False)
class Compiled:
    capture: Capture
    # Of the call that was captured: its tensors', and then its counters'.
    forms: Forms
    strict: bool
    ledger: Ledger
    backwards: Backwards | None
    # Whether the sizes that had changed could not be made run-time values.
    is_setback: bool
    # The same, of the integers that had changed.
    fixes_counters: bool
    plans: list[Plan] = field(default_factory=list)
    preparations: dict[Plan, Preparation] = field(default_factory=dict)

    def _sizes_in(self, forms: Forms) -> Sizes | None:
        """None if the capture does not hold for tensors of these forms."""
        found = self.capture
        if forms == self.forms:
            return found.sizes
        if not (found.conditions and found.shaping.fits(forms)):
            return None
        return found.conditions.sizes_at(found.shaping.sizes_in(forms))

    def match(self, request: Request) -> tuple[Sizes, list[Any]] | None:
        """If the capture holds for the call: its sizes, and the objects that the guards bind."""
        found, sizes = self.capture, None
        if not found.counters and (sizes := self._sizes_in(request.forms)) is None:
            return None
        if (bound := request.check(found.checklist)) is None:
            return None
        if found.counters:
            sizes = self._sizes_in(request.forms + forms_of(found.counts_in(bound)))
        return None if sizes is None else (sizes, bound)

    def plan_for(self, sizes: Sizes) -> Plan:
        if not any(plan.serves(sizes) for plan in self.plans):
            plan = Plan(self.capture, sizes)
            for external in plan.untranslated:
                if self.strict and not external.is_supplied_draw:
                    # A kernel may yet take it with constant sizes.
                    error = ValueError if self.capture.conditions else FusionError
                    raise error(
                        f"cannot fuse {external.fallback}. Without strict=True, PyTorch runs it "
                        "between kernels."
                    )
            self.ledger.note_plan(plan)
            self.plans.append(plan)
        return next(plan for plan in self.plans if plan.serves(sizes))

    def call_at(self, sizes: Sizes, target: Callable[..., Any]) -> Call:
        plan, found = self.plan_for(sizes), self.capture
        if plan.externals and not (plan.kernels or plan.calls_from_c):
            # PyTorch does it all, and is quicker about it when called as the model calls it.
            return Call.in_pytorch(found.checklist, target)
        if plan not in self.preparations:
            self.preparations[plan] = Preparation(found, plan)
        call = self.preparations[plan].call_at(sizes)
        through = (
            functools.partial(_run, call, self.backwards, found)
            if self.backwards or found.replay
            else None
        )
        if found.awaits_error:
            return call._replace(through=through, instead=target)
        return call._replace(through=through, diagnose=None if call.written else target)


def _run(call: Call, backwards: Backwards | None, found: Capture, bound: list[Any]) -> Any:
    results = backwards.run(call, bound) if backwards else _native.run(call, bound)
    if found.replay:
        return found.replay(results, bound)
    return results[0] if found.returns_one else tuple(results)


def with_history(request: Request, earlier: Sequence[Compiled]) -> Request:
    """Only a call with the same Python state says anything of which sizes can vary."""
    alike = [x for x in earlier if request.check(x.capture.checklist) is not None]
    history = (x.forms[: len(request.forms)] for x in alike)
    return dataclasses.replace(
        request,
        history=tuple(forms for forms in history if forms != request.forms),
        may_be_polynomial=sum(x.is_setback for x in alike) < _MOST_SETBACKS,
    )


def with_counters(request: Request, earlier: Sequence[Compiled]) -> Request | None:
    """None unless some integers keep changing, and the model may take them as sizes."""
    precedents, setbacks, has_worked = list[Precedent](), 0, False
    for compiled in earlier:
        found, forms = compiled.capture, compiled.forms[: len(request.forms)]
        integers = found.checklist.integers(request.args, request.kwargs, request.tensors)
        if integers and not found.recorded:
            precedents.append(Precedent(forms, integers, found.has_effects))
            setbacks += compiled.fixes_counters
            has_worked |= found.counters > 0
    if not precedents or (setbacks >= _MOST_FIXED_COUNTS and not has_worked):
        return None
    counters = tuple(counters_in(precedents))
    history = history_of(precedents, counters) if counters else ()
    return dataclasses.replace(request, history=history, counters=counters) if history else None
