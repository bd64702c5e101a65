"""What happens when a call finds nothing prepared for it: capture, compile, or fall back."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from fusewright import _native, guards
from fusewright.autograd import Backwards
from fusewright.calls import Call, prepare
from fusewright.capture.memory import alignment_of
from fusewright.capture.records import Capture, Refusal
from fusewright.capture.session import Request, Role, capture, compiling
from fusewright.capture.tracer import Tracer
from fusewright.errors import FallbackWarning, FusionError, UncapturableError
from fusewright.layouts import Batched, Layout
from fusewright.plans import Plan
from fusewright.trees import MAX_DEPTH, flatten

# Captures for one set of tensor layouts, beyond which the model is taken to change at every call.
MAX_CAPTURES = 32
# Signatures remembered; the oldest is forgotten first.
MAX_SIGNATURES = 512

# PyTorch's settings that belong to every call's key, with whether gradients are on.
MODES = (
    torch._C._is_any_autocast_enabled,
    torch.get_default_dtype,
    torch.is_inference_mode_enabled,
    torch._C._len_torch_function_stack,
    torch._C._len_torch_dispatch_stack,
    torch._C._is_tracing,
)

_native.configure(
    torch.Tensor.__dlpack_c_exchange_api__, torch.Tensor, torch.nn.Parameter, torch.is_grad_enabled
)

Item = TypeVar("Item")


@dataclass
class Compiled:
    capture: Capture
    batch: int
    strict: bool
    backwards: Backwards | None
    plans: list[Plan] = field(default_factory=list)

    def holds_at(self, batch: int) -> bool:
        return batch == self.batch or bool(self.capture.holds_at and self.capture.holds_at(batch))

    def plan_for(self, batch: int) -> Plan:
        batch = batch if self.capture.holds_at else 1
        if not any(plan.serves(batch) for plan in self.plans):
            plan = Plan(self.capture, batch)
            for external, _, _ in plan.externals.values():
                if self.strict and not external.is_supplied_draw:
                    # A kernel may yet take it with a constant batch size.
                    error = ValueError if self.capture.holds_at else FusionError
                    raise error(f"cannot fuse {external.fallback}")
            self.plans.append(plan)
        return next(plan for plan in self.plans if plan.serves(batch))

    def call_at(self, batch: int) -> Call:
        call = prepare(self.capture, self.plan_for(batch), batch)
        return self.backwards.differentiable(call) if self.backwards and call.plan else call


def obstacle(request: Request) -> Refusal | None:
    """What rules out a capture before the model is looked at."""
    modes = _get_current_dispatch_mode_stack() + _get_current_function_mode_stack()
    if flatten(request.args, request.kwargs)[0] is None:
        reason = f"the arguments are nested more than {MAX_DEPTH} deep"
    elif any(not isinstance(mode, DeviceContext) for mode in modes) or torch._C._is_tracing():
        reason = "a PyTorch mode or tracer is active, and must see every op"
    elif torch._C._are_functorch_transforms_active() and torch.is_grad_enabled():
        reason = "a transform of torch.func is active"
    elif forward_ad._current_level >= 0:
        reason = "forward-mode differentiation is active"
    elif not all(_native.fingerprint(x) and (x.is_cpu or x.is_cuda) for x in request.tensors):
        reason = "an argument is not a plain strided CPU or CUDA tensor of rank 8 or less"
    else:
        return None
    return Refusal(UncapturableError(reason))


def capture_and_plan(
    request: Request, plan: Callable[[Capture], Item]
) -> tuple[Capture, Item] | Refusal:
    """A graph that the library refuses is captured again, with a constant batch size."""
    with compiling:
        outcome = capture(request)
        while isinstance(outcome, Capture):
            try:
                return outcome, plan(outcome)
            except ValueError as error:
                if outcome.holds_at is None:
                    return Refusal(UncapturableError(str(error)), guards=outcome.guards)
            outcome = capture(request, symbolic=False)
        return outcome


def _signature(request: Request) -> Hashable:
    """The key of a call, but for its batch size."""
    numbers = {id(tensor): number for number, tensor in enumerate(request.tensors)}
    grad_enabled = torch.is_grad_enabled()
    tensors = tuple(
        (
            numbers[id(x)],
            x.dtype,
            x.device,
            request.sizes(number, Batched(1)),
            alignment_of(x),
            grad_enabled and x.requires_grad,
        )
        for number, x in enumerate(request.tensors)
    )
    modes = tuple(mode() for mode in MODES)
    return flatten(request.args, request.kwargs)[0], tensors, grad_enabled, modes


def _remember(table: dict[Hashable, tuple[Item, ...]], key: Hashable, item: Item) -> None:
    table[key] = (*table.get(key, ()), item)[-2 * MAX_CAPTURES :]
    if len(table) > MAX_SIGNATURES:
        del table[next(iter(table))]


class Fuser:
    """The captures, plans and prepared calls of one fused callable."""

    def __init__(
        self,
        target: Callable[..., Any],
        rng: str,
        *,
        strict: bool,
        role: Role = "call",
        layouts: tuple[Layout, ...] = (),
    ) -> None:
        self.target, self.rng, self.strict, self._layouts = target, rng, strict, layouts
        self.role: Role = role
        self.compiled: dict[Hashable, tuple[Compiled, ...]] = {}
        self._calls: dict[Hashable, tuple[Call, ...]] = {}
        self._capture_counts: Counter[Hashable] = Counter()
        self._has_warned = False

    def dispatcher_parts(self) -> tuple[Any, ...]:
        return self._calls, self.target, torch.compiler.disable(self._miss), flatten, MODES

    def _miss(self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        request = Request(
            self.target, args, kwargs or {}, self.rng, self.role, layouts=self._layouts
        )
        if any(isinstance(mode, Tracer) for mode in _get_current_dispatch_mode_stack()):
            return self.target(*args, **request.kwargs)
        with compiling:
            found = obstacle(request) or self._find(request, key)
        if isinstance(found, Refusal):
            return self._fall_back(request, key, found)
        call, tensors = found
        if not _native.admits(call, tensors):
            reason = "a tensor that the model changes in place shares memory with another"
            return self._fall_back(request, key, Refusal(UncapturableError(reason)))
        with compiling:
            _remember(self._calls, key, call)
        if call.through:
            return call.through(tensors)
        return _native.run(call, tensors) if call.plan else self.target(*args, **request.kwargs)

    def _find(self, request: Request, key: Any) -> tuple[Call, list[torch.Tensor]] | Refusal:
        signature, batch = _signature(request), request.batch
        earlier = self.compiled.get(signature, ())
        for compiled in earlier:
            bound = guards.check(compiled.capture.guards)
            if bound is not None and compiled.holds_at(batch):
                # The library may refuse this batch size, and take the graph with a constant one.
                with contextlib.suppress(ValueError):
                    return compiled.call_at(batch), request.tensors + bound
        layouts = key[0] if isinstance(key, tuple) else key
        if self._capture_counts[layouts] >= MAX_CAPTURES:
            reason = f"its Python state or arguments took more than {MAX_CAPTURES} values"
            return Refusal(UncapturableError(reason), guards=())
        request = dataclasses.replace(request, varies=bool(earlier) and earlier[0].batch != batch)
        outcome = capture_and_plan(request, lambda found: self._compile(found, batch))
        if len(self._capture_counts) > MAX_SIGNATURES:
            self._capture_counts.clear()
        self._capture_counts[layouts] += not (self.strict and isinstance(outcome, Refusal))
        if isinstance(outcome, Refusal):
            return outcome
        found, compiled = outcome
        _remember(self.compiled, signature, compiled)
        bound = guards.check(found.guards)
        if bound is None:
            return Refusal(UncapturableError("the model changed while it was being compiled"))
        return compiled.call_at(batch), request.tensors + bound

    def _compile(self, found: Capture, batch: int) -> Compiled:
        fuse_backward = functools.partial(_backward, rng=self.rng, strict=self.strict)
        backwards = Backwards(found.recorded, fuse_backward) if found.recorded else None
        compiled = Compiled(found, batch, self.strict, backwards)
        compiled.plan_for(batch)
        return compiled

    def _fall_back(self, request: Request, key: Hashable, refusal: Refusal) -> Any:
        if self.strict and isinstance(refusal.error, UncapturableError):
            raise FusionError(f"cannot fuse {refusal.fallback}")
        if self.strict:
            raise refusal.error
        # If the call itself is wrong, PyTorch says so here, and nothing is remembered.
        result = self.target(*request.args, **request.kwargs)
        if refusal.guards is not None:
            with compiling:
                _remember(self._calls, key, Call(_native.checklist(refusal.guards)))
        if not self._has_warned:
            self._has_warned = True
            message = f"fusewright runs in PyTorch {refusal.fallback}"
            warnings.warn(message, FallbackWarning, stacklevel=4)
        return result


class Fused(_native.Dispatcher):
    def __new__(cls, fuser: Fuser) -> Any:
        return super().__new__(cls, *fuser.dispatcher_parts())

    def __init__(self, fuser: Fuser) -> None:
        self._fuser = fuser


def _backward(target: Callable[..., Any], layouts: Any, rng: str, strict: bool) -> Fused:
    return Fused(Fuser(target, rng, strict=strict, role="backward", layouts=layouts))
