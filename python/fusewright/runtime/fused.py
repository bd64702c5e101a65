"""What happens when a call finds nothing prepared for it: capture, compile, or fall back."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from fusewright import _native
from fusewright.capture.functions import is_capturing
from fusewright.capture.head_start import HeadStart
from fusewright.capture.memory import alignment_of, is_plain
from fusewright.capture.records import Capture, Fallback, Refusal
from fusewright.capture.session import Request, Role, captures, compiling
from fusewright.capture.settings import MODES
from fusewright.capture.shapings import Shaping
from fusewright.core import guards
from fusewright.core.errors import FallbackWarning, FusionError, UncapturableError
from fusewright.core.guards import Checklist, Guard
from fusewright.core.sizes import Sizes
from fusewright.runtime import packed
from fusewright.runtime.autograd import Backwards
from fusewright.runtime.budget import ALLOWANCE, Budget
from fusewright.runtime.calls import Call
from fusewright.runtime.compiled import Compiled, with_counters, with_history
from fusewright.runtime.ledger import Ledger
from fusewright.runtime.parts import Parts
from fusewright.runtime.plans import Plan

# With `strict`: the captures for one set of tensor layouts, beyond which a call raises.
MAX_CAPTURES = 32
# Signatures remembered; the oldest is forgotten first.
MAX_SIGNATURES = 512
# Each call tries those that are prepared for its layouts in turn, so few are for counters' values.
_MOST_PINNED = 8

_native.configure(
    torch.Tensor.__dlpack_c_exchange_api__,
    torch.Tensor,
    torch.nn.Parameter,
    torch.device,
    torch.is_grad_enabled,
)
_native.configure_profiler(
    vars(torch.autograd.profiler), "_is_profiler_enabled", torch._C._profiler._RecordFunctionFast
)

Item = TypeVar("Item")


def obstacle() -> Refusal | None:
    """What rules out a capture before the model is looked at."""
    modes = _get_current_dispatch_mode_stack() + _get_current_function_mode_stack()
    if any(not isinstance(mode, DeviceContext) for mode in modes) or torch._C._is_tracing():
        reason = "a PyTorch mode or tracer is active, and must see every op"
    elif torch._C._are_functorch_transforms_active():
        reason = "a transform of torch.func is active"
    elif forward_ad._current_level >= 0:
        reason = "forward-mode differentiation is active"
    else:
        return None
    return Refusal(UncapturableError(reason, "call the original model there"))


def capture_and_plan(
    request: Request, plan: Callable[[Capture], Item], ledger: Ledger | None = None
) -> tuple[Capture, Item] | Refusal:
    with compiling:
        head_start = HeadStart(Plan.preference)
        try:
            return _planned(dataclasses.replace(request, head_start=head_start), plan)
        finally:
            head_start.finish()
            if ledger:
                ledger.note_built(head_start.compiled_count)


def _planned(request: Request, plan: Callable[[Capture], Item]) -> tuple[Capture, Item] | Refusal:
    """A graph that the library refuses is captured again, with fewer run-time sizes."""
    for outcome in captures(request):
        if isinstance(outcome, Refusal):
            return outcome
        try:
            return outcome, plan(outcome)
        except ValueError as error:
            refusal = Refusal(
                UncapturableError(str(error), "fuse smaller parts of it"),
                checklist=outcome.checklist,
            )
    return refusal


def _signature(request: Request) -> Hashable:
    """The key of a call, but for its sizes and strides."""
    grad_enabled = torch.is_grad_enabled()
    tensors = tuple(
        (
            x.dtype,
            x.device,
            x.dim(),
            alignment_of(x),
            grad_enabled and x.requires_grad,
        )
        if is_plain(x)
        else None
        for x in request.tensors
    )
    return tensors, grad_enabled, tuple(mode() for mode in MODES)


def _remember(table: dict[Hashable, tuple[Item, ...]], key: Hashable, item: Item) -> None:
    table[key] = (*table.get(key, ()), item)[-2 * MAX_CAPTURES :]
    if len(table) > MAX_SIGNATURES:
        del table[next(iter(table))]


@dataclass(frozen=True)
class Options:
    rng: str
    strict: bool
    ledger: Ledger = field(default_factory=Ledger)
    role: Role = "call"
    shaping: Shaping | None = None
    allowance: int = ALLOWANCE
    # Whether it serves one submodule of a model that could not be fused whole.
    is_part: bool = False


class Fuser:
    """The captures, plans and prepared calls of one fused callable."""

    def __init__(
        self,
        target: Callable[..., Any],
        options: Options,
        with_own_hooks: Callable[..., Any] | None = None,
    ) -> None:
        """For a module, `with_own_hooks` runs its hooks in Python, round its fused `forward`."""
        self.target, self.options, self._with_own_hooks = target, options, with_own_hooks
        self.compiled: dict[Hashable, tuple[Compiled, ...]] = {}
        self._calls: dict[Hashable, tuple[Call, ...]] = {}
        self._counted: dict[Hashable, tuple[Call, ...]] = {}
        self._budget = Budget(options.allowance)
        spent = Guard(guards.CALL, guards.SAME, self._budget.is_spent, None, True)
        self._while_spent = Checklist([spent])
        self._parts: Parts | None = None
        self._packed: Fused | None = None

    def dispatcher_parts(self) -> tuple[Any, ...]:
        return self._calls, torch.compiler.disable(self._miss), MODES, self._budget.hits

    def _miss(self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call that binding/dispatcher.c is to run, and the objects that it takes."""
        if is_capturing():
            raise UncapturableError("C code calls a fused model", "have it call the original")
        if self._with_own_hooks and hasattr(type(self.target), "_get_fsdp_state"):
            # FSDP2's hooks gather the weights and scatter their gradients.
            self._keep(key, call := Call.in_pytorch(Checklist(), self._with_own_hooks))
            return call, []
        options = self.options
        request = Request(
            self.target, args, kwargs, options.rng, options.role, given=options.shaping
        )
        with compiling:
            if refusal := obstacle():
                return self._fall_back(request, key, refusal, self.target)
            if packed.takes_packed(args[0] if options.is_part else self.target, args, kwargs):
                return Call.in_pytorch(Checklist(), self._run_packed), []
            return (
                self._find(request, key) or self._stop(request, key) or self._capture(request, key)
            )

    def _run_packed(self, *args: Any, **kwargs: Any) -> Any:
        def refuse(error: Exception) -> None:
            self._report(self._refused(Refusal(error), args))

        options = dataclasses.replace(self.options, is_part=False)
        self._packed = self._packed or Fused(Fuser(packed.layers, options))
        with packed.Packing(self._packed, refuse):
            return self.target(*args, **kwargs)

    def _prepared(
        self, request: Request, key: Hashable, compiled: Compiled, sizes: Sizes, bound: list[Any]
    ) -> Any:
        counts = compiled.capture.counts_in(bound)
        # binding/dispatcher.c cannot find such a call, since its guards admit any counts.
        counted_key = key, compiled, counts
        known = self._counted.get(counted_key)
        call = known[0] if known else compiled.call_at(sizes, self.target)
        if not _native.admits(call, bound):
            error = UncapturableError(
                "a tensor that the model changes in place shares memory with another", "clone it"
            )
            return self._fall_back(request, key, Refusal(error), self.target)
        if not counts:
            self._keep(key, call)
        elif not known:
            _remember(self._counted, counted_key, call)
        elif len(self._calls.get(key, ())) < _MOST_PINNED:
            pinned = call.guards.pinned(counts)
            self._keep(key, call._replace(checklist=pinned.native, guards=pinned))
        return call, bound

    def _keep(self, key: Hashable, call: Call) -> None:
        """The call that stands while the budget is spent must not hide one that is made later."""
        if self._was_stopped(key):
            self._calls[key] = self._calls[key][:-1]
        _remember(self._calls, key, call)

    def _find(self, request: Request, key: Hashable) -> Any:
        """An earlier capture may hold at these sizes too."""
        for compiled in self.compiled.get(_signature(request), ()):
            if match := compiled.match(request):
                # The library may refuse these sizes, and take the graph with constant ones.
                with contextlib.suppress(ValueError):
                    return self._prepared(request, key, compiled, *match)
        return None

    def _change(self, request: Request, key: Hashable) -> str | None:
        """The Python state that is not as the last call with these layouts found it."""
        calls = reversed(self._calls.get(key, ()))
        last = next((call.guards for call in calls if call.guards is not self._while_spent), None)
        return last and last.difference(request.args, request.kwargs, request.tensors)

    def _stop(self, request: Request, key: Hashable) -> Any:
        """Refuses a model that would be captured again and again."""
        if self.options.strict:
            is_spent = len(self._calls.get(key, ())) >= MAX_CAPTURES
        else:
            # Recomputing a checkpoint must take the path that its forward pass took.
            recomputes = self.options.role == "call" and torch._C._current_graph_task_id() >= 0
            is_spent = self._budget.is_spent() or (recomputes and self._was_stopped(key))
        if not is_spent:
            return None
        spent = self._while_spent
        if change := self._change(request, key):
            error = UncapturableError(
                f"it is captured again and again, since {change} keeps changing",
                "keep a changing number in a tensor, and a growing tensor at a fixed size",
            )
            return self._fall_back(
                request, key, Refusal(error, "", spent), self._by_parts(ALLOWANCE // 4)
            )
        error = UncapturableError(
            "it is captured again and again, since the shapes of its arguments keep changing",
            "pad them to a few sizes, or keep them out of Python's loops and branches",
        )
        return self._fall_back(request, key, Refusal(error, "", spent), self.target)

    def _was_stopped(self, key: Hashable) -> bool:
        return key in self._calls and self._calls[key][-1].guards is self._while_spent

    def _capture(self, request: Request, key: Hashable) -> Any:
        signature, is_new_state = _signature(request), key in self._calls
        earlier = self.compiled.get(signature, ())
        may_count = self.options.role == "call" and not self.options.is_part
        request = (may_count and with_counters(request, earlier)) or with_history(request, earlier)
        outcome = capture_and_plan(
            request, functools.partial(self._compile, request), self.options.ledger
        )
        if isinstance(outcome, Refusal):
            charge = functools.partial(self._budget.charge, may_recur=is_new_state)
            instead = self._by_parts(self.options.allowance)
            return self._fall_back(request, key, outcome, instead, charge)
        found, compiled = outcome
        # Once its counters are run-time sizes, a model's changing state seldom asks for more.
        is_counting = bool(found.counters or self._counted)
        self._budget.charge(may_recur=(is_new_state or found.has_effects) and not is_counting)
        self.options.ledger.captures += self.options.role != "backward"
        _remember(self.compiled, signature, compiled)
        bound = request.check(found.checklist)
        if bound is None:
            change = found.checklist.difference(request.args, request.kwargs, request.tensors)
            error = UncapturableError(
                f"{change} changed while it was being compiled", "call it again"
            )
            return self._fall_back(request, key, Refusal(error), self.target)
        return self._prepared(request, key, compiled, found.sizes, bound)

    def _compile(self, request: Request, found: Capture) -> Compiled:
        options = self.options
        backwards = found.recorded and Backwards(
            found.recorded, functools.partial(_backward, options)
        )
        is_setback = bool(request.history) and not found.conditions
        is_setback |= request.shapings[0].is_polynomial and not found.shaping.is_polynomial
        compiled = Compiled(
            found,
            request.forms_for(found.shaping),
            options.strict,
            options.ledger,
            backwards,
            is_setback and not request.counters,
            bool(request.counters) and not found.counters,
        )
        compiled.plan_for(found.sizes)
        return compiled

    def _by_parts(self, allowance: int) -> Callable[..., Any]:
        if self.options.role == "backward":
            return self.target
        options = dataclasses.replace(self.options, role="call", allowance=allowance, is_part=True)
        self._parts = self._parts or Parts(lambda target: Fused(Fuser(target, options)))
        return functools.partial(self._parts.run, self.target)

    def _refused(self, refusal: Refusal, args: tuple[Any, ...]) -> Fallback:
        """With `strict`, it raises."""
        fallback = refusal.fallback
        if self.options.is_part:
            fallback = dataclasses.replace(fallback, op=f"a part, {type(args[0]).__name__}")
        if self.options.strict and isinstance(refusal.error, UncapturableError):
            raise FusionError(f"cannot fuse {fallback}")
        if self.options.strict:
            raise refusal.error
        return fallback

    def _report(self, fallback: Fallback) -> None:
        ledger = self.options.ledger
        with compiling:
            ledger.note_fallback(fallback)
            warns = not (ledger.has_warned or self.options.is_part)
            ledger.has_warned |= warns
        if warns:
            warnings.warn(f"fusewright cannot fuse {fallback}", FallbackWarning, stacklevel=3)

    def _fall_back(
        self,
        request: Request,
        key: Hashable,
        refusal: Refusal,
        instead: Callable[..., Any],
        charge: Callable[[], None] = lambda: None,
    ) -> Any:
        fallback = self._refused(refusal, request.args)

        def run(*args: Any, **kwargs: Any) -> Any:
            # If the call itself is wrong, PyTorch says so here, and nothing is remembered.
            result = instead(*args, **kwargs)
            with compiling:
                charge()
                if refusal.checklist is not None:
                    self._keep(key, Call.in_pytorch(refusal.checklist, instead))
            self._report(fallback)
            return result

        return Call.in_pytorch(Checklist(), run), []


class Fused(_native.Dispatcher):
    def __new__(cls, fuser: Fuser) -> Any:
        return super().__new__(cls, *fuser.dispatcher_parts())

    def __init__(self, fuser: Fuser) -> None:
        self._fuser = fuser


def _backward(options: Options, target: Callable[..., Any], shaping: Shaping | None) -> Fused:
    return Fused(
        Fuser(target, dataclasses.replace(options, role="backward", shaping=shaping, is_part=False))
    )
