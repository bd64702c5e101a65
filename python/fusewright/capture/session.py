"""One capture: set the stage, run the model, and undo whatever it did."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad

from fusewright import ops
from fusewright.capture.effects import EffectMonitor
from fusewright.capture.gradients import Recorder, rehearse
from fusewright.capture.memory import Memory, OtherDeviceError
from fusewright.capture.records import Capture, Refusal
from fusewright.capture.state import StateWatcher
from fusewright.capture.symbols import SYMBOLIC, BatchSymbol, plain_template
from fusewright.capture.tracer import Tracer
from fusewright.errors import NeedsGradientError, NotLinearError, TransientError, UncapturableError
from fusewright.guards import CALL, ITEM, SAME, Guard
from fusewright.layouts import Layout
from fusewright.targets import Gpu
from fusewright.trees import ATOMS, flatten, leaves, map_leaves, tensors_in

_CHATTY_MODULES = (
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.recording",
    "torch.fx.experimental.sym_node",
    "torch.fx.experimental.symbolic_shapes",
)

# Tracing uses process-wide parts of PyTorch.
compiling = threading.RLock()
os.register_at_fork(
    before=compiling.acquire,
    after_in_parent=compiling.release,
    after_in_child=compiling._at_fork_reinit,  # type: ignore[attr-defined]
)

# A "step" and a "density" differentiate by themselves.
Role = Literal["call", "export", "backward", "step", "density"]
_RULES = {"density": ops.FOR_DENSITIES, "export": ops.FOR_EXPORT}


@dataclass(frozen=True)
class Request:
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    rng: str
    role: Role = "call"
    # Plan for this GPU, though the tensors are on the CPU.
    pretend: Gpu | None = None
    # How each tensor depends on the batch size, if more is known than its sizes tell.
    layouts: tuple[Layout, ...] = ()
    # Whether the batch size has been seen to change. Until then, gradients take it as a constant.
    varies: bool = False

    @functools.cached_property
    def tensors(self) -> list[torch.Tensor]:
        return tensors_in((self.args, self.kwargs))

    @functools.cached_property
    def batch(self) -> int:
        """The first argument's leading extent."""
        return next((tensor.shape[0] for tensor in self.tensors if tensor.dim()), 1)

    def is_batched(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor's leading axis is the batch, and outermost, so that it can vary."""
        if not tensor.dim() or tensor.shape[0] != self.batch or self.batch < 2:
            return False
        inner = zip(tensor.shape[1:], tensor.stride()[1:], strict=True)
        return tensor.stride(0) > sum((size - 1) * stride for size, stride in inner)

    @property
    def may_be_symbolic(self) -> bool:
        takes_it = self.role in ("call", "export") or (self.role == "step" and self.varies)
        return bool(self.layouts) or (takes_it and any(map(self.is_batched, self.tensors)))

    def sizes(self, number: int, batch: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """A tensor's shape and strides at another batch size."""
        if self.layouts:
            return self.layouts[number].at(batch)[:2]
        tensor = self.tensors[number]
        shape = (batch, *tensor.shape[1:]) if self.is_batched(tensor) else tuple(tensor.shape)
        return shape, tensor.stride()


@contextlib.contextmanager
def _quiet_stage() -> Iterator[None]:
    """Autocast must not cache fake copies of real weights, nor a failed fake op log its error. What
    the garbage collector calls would be taken for the model's doing."""
    caching, collecting = torch.is_autocast_cache_enabled(), gc.isenabled()
    torch.set_autocast_cache_enabled(False)
    gc.disable()
    logs, silence = list(map(logging.getLogger, _CHATTY_MODULES)), logging.Filter("nothing")
    for log in logs:
        log.addFilter(silence)
    try:
        yield
    finally:
        for log in logs:
            log.removeFilter(silence)
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(caching)
        if collecting:
            gc.enable()


def _default_device() -> str:
    return str(torch.get_default_device())


def _settings(device: torch.device) -> list[Guard]:
    """Guards on PyTorch's own settings, beyond those that every call's key holds."""
    getters: list[Callable[[], object]] = []
    if torch._C._is_any_autocast_enabled():
        for getter in (torch.is_autocast_enabled, torch.get_autocast_dtype):
            getters += [functools.partial(getter, kind) for kind in ("cpu", "cuda")]
    if torch._C._len_torch_function_stack():
        getters.append(_default_device)
    if device.type == "cuda" and torch.cuda.device_count() > 1:
        getters.append(torch._C._cuda_getDevice)
    no_tangents = Guard(ITEM, SAME, vars(forward_ad), "_current_level", -1)
    return [no_tangents, *(Guard(CALL, SAME, getter, None, getter()) for getter in getters)]


def _output_template(memory: Memory, recorder: Recorder | None, leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        if leaf.requires_grad and leaf.grad_fn and not recorder:
            raise NeedsGradientError
        return memory.output(leaf)
    if not isinstance(leaf, ATOMS + SYMBOLIC):
        raise UncapturableError(f"the model returns a {type(leaf).__name__}")
    return plain_template(leaf)


def _fake_arguments(request: Request, memory: Memory, symbol: BatchSymbol | None) -> Any:
    numbers = iter(range(len(request.tensors)))

    def fake(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        number = next(numbers)
        stand_in = memory.add_input(leaf, number, symbol and request.sizes(number, symbol.value))
        return stand_in.requires_grad_() if leaf.requires_grad else stand_in

    return map_leaves(fake, (request.args, request.kwargs))


def _trace(
    request: Request,
    device: torch.device,
    symbol: BatchSymbol | None,
    monitor: EffectMonitor,
    watcher: StateWatcher,
    records: bool,
) -> Capture:
    memory = Memory(device, watcher, len(request.tensors))
    gpu = request.pretend or (Gpu.of(device) if device.type == "cuda" else None)
    rules = _RULES.get(request.role, ops.FOR_PLANS)
    tracer = Tracer(memory, monitor, ops.Draws(memory.graph, request.rng, gpu), rules)
    recorder = Recorder(memory, symbol) if records else None
    settings, recorded = _settings(device), None
    if recorder:
        monitor.stand_in = recorder.stand_in
        settings.append(Guard(CALL, SAME, torch._C._are_functorch_transforms_active, None, False))
    for value in [request.target, *leaves((request.args, request.kwargs))]:
        watcher.watch(value)
    with _quiet_stage(), FakeTensorMode(shape_env=symbol.environment if symbol else None):
        args, kwargs = _fake_arguments(request, memory, symbol)
        structure, fakes = flatten(args, kwargs)
        with (
            recorder.recording() if recorder else contextlib.nullcontext(),
            tracer,
            monitor.running(),
        ):
            returned = request.target(*args, **kwargs)
        if monitor.failure:
            raise monitor.failure
        structure_after, fakes_after = flatten(args, kwargs)
        if structure_after != structure or list(map(id, fakes_after)) != list(map(id, fakes)):
            raise UncapturableError("the model changes a container among its arguments")
        memory.graph.origin = None
        outputs = map_leaves(functools.partial(_output_template, memory, recorder), returned)
        if recorder and request.role == "call":
            outputs, recorded = recorder.finish(returned, outputs)
        if recorded and symbol:
            rehearse(recorded)
    inputs = memory.write_back()
    if symbol and symbol.is_pinned:
        raise NotLinearError
    return Capture(
        memory.graph.text(),
        device,
        (*settings, *watcher.guards),
        symbol.conditions() if symbol else None,
        inputs,
        tracer.externals,
        outputs,
        memory.graph.output_dtypes,
        tracer.op_names,
        recorded,
    )


def _attempt(
    request: Request, device: torch.device, *, symbolic: bool, records: bool
) -> Capture | Refusal:
    watcher = StateWatcher()
    monitor = EffectMonitor(watcher, symbolic=symbolic)
    outcome: Capture | Exception
    try:
        symbol = BatchSymbol(request.batch) if symbolic else None
        outcome = _trace(request, device, symbol, monitor, watcher, records)
    except Exception as error:
        outcome = monitor.failure or error
    finally:
        changed = watcher.undo_changes()
    if isinstance(outcome, OtherDeviceError):
        return _attempt(request, outcome.device, symbolic=symbolic, records=records)
    if isinstance(outcome, NeedsGradientError):
        return _attempt(request, device, symbolic=symbolic and request.varies, records=True)
    if changed and isinstance(outcome, Capture):
        outcome = UncapturableError(f"the model has a Python side effect: it changes {changed}")
    if isinstance(outcome, Capture):
        return outcome
    guards = None if isinstance(outcome, TransientError) else tuple(watcher.guards)
    return Refusal(outcome, monitor.line, guards)


def capture(request: Request, *, symbolic: bool = True) -> Capture | Refusal:
    """The batch size is a run-time value if the model allows that."""
    devices = [tensor.device for tensor in request.tensors if tensor.is_cuda]
    device = devices[0] if devices else torch.device("cpu")
    records = request.role in ("step", "density")
    if symbolic and request.may_be_symbolic:
        outcome = _attempt(request, device, symbolic=True, records=records)
        if isinstance(outcome, Capture) or isinstance(outcome.error, UncapturableError):
            return outcome
    return _attempt(request, device, symbolic=False, records=records)
