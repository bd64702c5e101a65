"""One capture: set the stage, run the model, and undo whatever it did."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from fusewright import _native, ops
from fusewright.capture.checkpoints import Checkpoints
from fusewright.capture.functions import Functions, real_saving
from fusewright.capture.gradients import Recorder, rehearse
from fusewright.capture.head_start import HeadStart
from fusewright.capture.memory import Memory, OtherDeviceError, is_plain
from fusewright.capture.python.state import State
from fusewright.capture.records import Capture, Refusal
from fusewright.capture.replay import Describer
from fusewright.capture.settings import Settings
from fusewright.capture.tracer import Tracer
from fusewright.core.errors import NeedsGradientError, NotLinearError, UncapturableError
from fusewright.core.guards import Checklist
from fusewright.core.layouts import Layout
from fusewright.core.symbols import BatchSymbol, plain_template
from fusewright.core.targets import Gpu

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
    # The tensors among the arguments, if they are wanted in another order than a call finds them.
    listed: list[torch.Tensor] | None = field(default=None, repr=False)
    head_start: HeadStart | None = None

    @functools.cached_property
    def tensors(self) -> list[torch.Tensor]:
        return self.listed or _native.argument_tensors(self.args, self.kwargs)

    def check(self, checklist: Checklist) -> list[Any] | None:
        return checklist.check(self.args, self.kwargs, self.tensors)

    @functools.cached_property
    def _data(self) -> dict[int, torch.Tensor]:
        """The tensors that may have a batch, by their ids."""
        plain = (x for x in self.tensors if type(x) is torch.Tensor and is_plain(x))
        return {id(tensor): tensor for tensor in plain if tensor.dim()}

    @functools.cached_property
    def batch(self) -> int:
        """The leading extent of the first argument that is no parameter."""
        return next((tensor.shape[0] for tensor in self._data.values()), 1)

    def is_batched(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor's leading axis is the batch, and outermost, so that it can vary."""
        if id(tensor) not in self._data or tensor.shape[0] != self.batch or self.batch < 2:
            return False
        inner = zip(tensor.shape[1:], tensor.stride()[1:], strict=True)
        return tensor.stride(0) > sum((size - 1) * stride for size, stride in inner)

    @property
    def may_be_symbolic(self) -> bool:
        takes_it = self.role in ("call", "export") or (self.role == "step" and self.varies)
        return bool(self.layouts) or (takes_it and any(map(self.is_batched, self.tensors)))

    @functools.cached_property
    def _layouts(self) -> dict[int, Layout]:
        return dict(zip(map(id, self.args), self.layouts, strict=False))

    def sizes(self, tensor: torch.Tensor, batch: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """An argument's shape and strides at another batch size."""
        if self.layouts:
            return self._layouts[id(tensor)].at(batch)[:2]
        shape = (batch, *tensor.shape[1:]) if self.is_batched(tensor) else tuple(tensor.shape)
        return shape, tensor.stride()


@contextlib.contextmanager
def _quiet_stage() -> Iterator[None]:
    """Autocast must not cache fake copies of real weights, nor a failed fake op log its error. What
    the garbage collector calls would be taken for the model's doing."""
    caching, collecting = torch.is_autocast_cache_enabled(), gc.isenabled()
    torch.set_autocast_cache_enabled(False)
    gc.disable()
    logs, thread = list(map(logging.getLogger, _CHATTY_MODULES)), threading.get_ident()

    def is_from_another_thread(_: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    for log in logs:
        log.addFilter(is_from_another_thread)
    try:
        yield
    finally:
        for log in logs:
            log.removeFilter(is_from_another_thread)
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(caching)
        if collecting:
            gc.enable()


class _Trace:
    def __init__(self, request: Request, device: torch.device, symbolic: bool, records: bool):
        self.request = request
        self.symbol = symbol = BatchSymbol(request.batch) if symbolic else None
        self.state = State(request.args, request.kwargs, request.tensors)
        self.settings = Settings(self.state, device)
        self.fake_mode = FakeTensorMode(shape_env=symbol.environment if symbol else None)
        self.memory = memory = Memory(
            device,
            self.state,
            self.settings,
            self.fake_mode,
            is_moved=bool(request.pretend) or request.role == "export",
        )
        self.functions = Functions(memory, self.settings, symbolic=symbolic)
        self.observer = observer = self.functions.observer
        self.recorder = Recorder(memory, observer, symbol) if records else None
        self.functions.checkpoint = (
            self.recorder.checkpoints if self.recorder else Checkpoints(observer, None)
        )
        gpu = request.pretend or (Gpu.of(device) if device.type == "cuda" else None)
        draws, rules = (
            ops.Draws(memory.graph, request.rng, gpu),
            _RULES.get(request.role, ops.FOR_PLANS),
        )
        self.tracer = Tracer(memory, observer, draws, rules, records)
        # With gradients, the tensors that are saved would make every kernel another.
        self.tracer.head_start = None if records else request.head_start

    def _call_model(self) -> Any:
        request, symbol = self.request, self.symbol
        for tensor in request.tensors:
            if request.role != "call" or is_plain(tensor):
                self.memory.add_input(tensor, symbol and request.sizes(tensor, symbol.value))
        # The caller's hooks for saved tensors must see no fake.
        saving = self.recorder.recording() if self.recorder else real_saving()
        with self.fake_mode, saving, self.tracer, self.functions.running():
            return self.observer.run(request.target, request.args, request.kwargs)

    def _template(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return plain_template(leaf)
        if leaf.grad_fn and not self.recorder:
            raise NeedsGradientError
        if leaf.requires_grad and not (leaf.grad_fn or leaf._is_view()):
            raise UncapturableError(
                "the model makes a tensor that needs gradients", "make it a parameter"
            )
        return self.memory.output(leaf)

    def run(self) -> Capture:
        memory, tracer, recorded = self.memory, self.tracer, None
        with _quiet_stage():
            try:
                returned = self._call_model()
            finally:
                self.settings.restore()
            describer = Describer(self.state, memory.real_of)
            replay = describer.replay(returned, self.observer.journal.effects())
            memory.graph.origin = None
            outputs = list(map(self._template, describer.leaves))
            if self.recorder and self.request.role == "call":
                saved, recorded = self.recorder.finish(describer.leaves, outputs)
                outputs += saved
            if recorded and self.symbol:
                rehearse(recorded)
        inputs = memory.write_back()
        if self.request.role not in ("export", "density"):
            memory.graph.keep_checks()
        if self.symbol and self.symbol.is_pinned:
            raise NotLinearError
        if tracer.tried_line is not None and (tracer.draws_any or any(x.written for x in inputs)):
            self.observer.line = tracer.tried_line
            raise UncapturableError(
                "the model would catch an op's error, and it also draws or writes in place",
                "catch the error outside the fused code",
            )
        return Capture(
            memory.graph.text(),
            memory.device,
            self.state.checklist(),
            self.symbol.conditions() if self.symbol else None,
            inputs,
            tracer.externals,
            outputs,
            replay,
            replay is None and type(returned) is not tuple,
            memory.graph.output_dtypes,
            tracer.origins,
            recorded,
            tracer.tried_line is not None,
        )

    def close(self) -> None:
        """Undoes the model's writes, and lets go of the arguments without a garbage collection."""
        self.observer.journal.undo()
        for part in (self.state, self.memory, self.observer, self):
            vars(part).clear()


def _attempt(
    request: Request, device: torch.device, *, symbolic: bool, records: bool
) -> Capture | Refusal:
    trace = _Trace(request, device, symbolic, records)
    try:
        return trace.run()
    except OtherDeviceError as error:
        device = error.device
    except NeedsGradientError:
        symbolic, records = symbolic and request.varies, True
    except Exception as error:
        return Refusal(error, trace.observer.line, trace.state.checklist())
    finally:
        trace.close()
    return _attempt(request, device, symbolic=symbolic, records=records)


def _capture(request: Request, *, symbolic: bool) -> Capture | Refusal:
    devices = [tensor.device for tensor in request.tensors if tensor.is_cuda]
    device = devices[0] if devices else torch.device("cpu")
    records = request.role in ("step", "density")
    if symbolic and request.may_be_symbolic:
        outcome = _attempt(request, device, symbolic=True, records=records)
        if isinstance(outcome, Capture) or isinstance(outcome.error, UncapturableError):
            return outcome
    return _attempt(request, device, symbolic=False, records=records)


def capture(request: Request, *, symbolic: bool = True) -> Capture | Refusal:
    """The batch size is a run-time value if the model allows that."""
    outcome = _capture(request, symbolic=symbolic)
    if outcome.checklist and request.check(outcome.checklist) is None:
        # A first import, or a first look at an op, can change what the model had read.
        outcome = _capture(request, symbolic=symbolic)
    return outcome
