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
from fusewright.capture.counters import forms_of, standing_in
from fusewright.capture.functions import Functions, real_saving
from fusewright.capture.gradients import Recorder, rehearse
from fusewright.capture.head_start import HeadStart
from fusewright.capture.memory import Memory, OtherDeviceError, is_plain
from fusewright.capture.python.state import State
from fusewright.capture.records import Capture, Refusal
from fusewright.capture.replay import Describer
from fusewright.capture.scores import Scores
from fusewright.capture.settings import Settings
from fusewright.capture.shapings import Forms, Shaping, with_batch, with_changes
from fusewright.capture.tracer import Tracer
from fusewright.capture.unrolled import Unrolled
from fusewright.core.errors import NeedsConstantError, NeedsGradientError, UncapturableError
from fusewright.core.graph import Graph
from fusewright.core.guards import Checklist, Integer
from fusewright.core.layouts import Layout
from fusewright.core.sizes import Varying, at
from fusewright.core.symbols import Symbols, plain_template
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
_NO_FORM = Layout((), ())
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
    # How each tensor depends on run-time sizes, if more is known than its own sizes tell.
    given: Shaping | None = None
    # The forms of earlier calls. Until there are some, gradients take every size as a constant.
    history: tuple[Forms, ...] = ()
    may_be_polynomial: bool = True
    # If there are any, their forms follow the tensors' in the history.
    counters: tuple[Integer, ...] = ()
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

    def _is_batched(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor's leading axis is the batch, and outermost, so that it can vary."""
        if id(tensor) not in self._data or tensor.shape[0] != self.batch or self.batch < 2:
            return False
        inner = zip(tensor.shape[1:], tensor.stride()[1:], strict=True)
        return tensor.stride(0) > sum((size - 1) * stride for size, stride in inner)

    @functools.cached_property
    def forms(self) -> Forms:
        return tuple(
            Layout(tuple(x.shape), x.stride()) if is_plain(x) else _NO_FORM for x in self.tensors
        )

    @functools.cached_property
    def _forms_with_counters(self) -> Forms:
        return self.forms + forms_of(x.value for x in self.counters)

    def forms_for(self, shaping: Shaping) -> Forms:
        """The tensors' forms, and the counters' if the shaping covers those."""
        return self._forms_with_counters[: len(shaping.layouts)]

    def _symbolic_shapings(self) -> list[Shaping]:
        if self.given:
            layouts = dict(zip(map(id, self.listed or self.args), self.given.layouts, strict=True))
            own = Shaping(tuple(layouts[id(x)] for x in self.tensors), self.given.is_polynomial)
            return [own.tied(self.forms)]
        if self.role not in ("call", "export") and not (self.role == "step" and self.history):
            return []
        batched = list(map(self._is_batched, self.tensors))
        linear = with_batch(self.forms, batched)
        if not (self.history and self.may_be_polynomial):
            return [linear]
        batched += [False] * len(self.counters)
        general = with_changes((self._forms_with_counters, *self.history), batched)
        if self.counters:
            return [general, linear]
        return [linear, general] if all(map(linear.fits, self.history)) else [general, linear]

    @functools.cached_property
    def shapings(self) -> list[Shaping]:
        """To be tried in turn. In the last, every size is a constant."""
        return [*(x for x in self._symbolic_shapings() if not x.is_constant), Shaping(self.forms)]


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
    def __init__(self, request: Request, device: torch.device, shaping: Shaping, records: bool):
        self.request, self.shaping, symbolic = request, shaping, not shaping.is_constant
        given, is_polynomial = shaping.sizes_in(request.forms_for(shaping)), shaping.is_polynomial
        self.counters = request.counters[: len(shaping.layouts) - len(request.tensors)]
        self.symbols = symbols = Symbols(given, is_polynomial=is_polynomial) if symbolic else None
        self.state = State(request.args, request.kwargs, request.tensors, self.counters)
        self.settings = Settings(self.state, device)
        self.fake_mode = FakeTensorMode(shape_env=symbols.environment if symbols else None)
        self.memory = memory = Memory(
            Graph(symbols.examples if symbols else (), is_polynomial=is_polynomial),
            device,
            self.state,
            self.settings,
            self.fake_mode,
            is_moved=bool(request.pretend) or request.role == "export",
        )
        rules = _RULES.get(request.role, ops.FOR_PLANS)
        gpu = request.pretend or (Gpu.of(device) if device.type == "cuda" else None)
        self.functions = Functions(memory, self.settings, rules.functions(gpu), symbolic=symbolic)
        self.observer = observer = self.functions.observer
        saves = records and request.role == "call"
        scores = Scores.for_device(memory, gpu) if saves else None
        unrolled = Unrolled(memory, gpu) if saves else None
        self.recorder = Recorder(memory, observer, symbols, scores, unrolled) if records else None
        self.functions.checkpoint = (
            self.recorder.checkpoints if self.recorder else Checkpoints(observer, None)
        )
        draws = ops.Draws(memory.graph, request.rng, gpu)
        self.tracer = Tracer(memory, observer, draws, rules, records)
        self.tracer.listeners = [each.notice for each in (scores, unrolled) if each]
        # With gradients, the tensors that are saved would make every kernel another.
        self.tracer.head_start = None if records else request.head_start

    def _call_model(self, args: list[Any]) -> Any:
        request, values = self.request, self.symbols.values if self.symbols else []
        for tensor, layout in zip(request.tensors, self.shaping.layouts, strict=False):
            if request.role != "call" or is_plain(tensor):
                self.memory.add_input(tensor, layout.at(values)[:2])
        # The caller's hooks for saved tensors must see no fake.
        saving = self.recorder.recording() if self.recorder else real_saving()
        with self.fake_mode, saving, self.tracer, self.functions.running():
            return self.observer.run(request.target, args, request.kwargs)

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
        values = self.symbols.values if self.symbols else []
        counts = [at(x.shape[0], values) for x in self.shaping.layouts[len(self.request.tensors) :]]
        with standing_in(self.request.args, self.counters, counts) as args:
            try:
                return self._trace(args)
            finally:
                self.observer.journal.undo()

    def _trace(self, args: list[Any]) -> Capture:
        memory, tracer, recorded = self.memory, self.tracer, None
        with _quiet_stage():
            try:
                returned = self._call_model(args)
            finally:
                self.settings.restore()
            describer = Describer(self.state, memory.real_of)
            replay = describer.replay(returned, self.observer.journal.effects())
            memory.graph.origin = None
            outputs = list(map(self._template, describer.leaves))
            if self.recorder and self.request.role == "call":
                saved, recorded = self.recorder.finish(describer.leaves, outputs)
                outputs += saved
            if recorded and self.symbols:
                rehearse(recorded)
        inputs = memory.write_back()
        if self.request.role not in ("export", "density"):
            memory.graph.keep_checks()
        if self.symbols and self.symbols.equations():
            raise NeedsConstantError
        if tracer.tried_line is not None and (tracer.draws_any or any(x.written for x in inputs)):
            self.observer.line = tracer.tried_line
            raise UncapturableError(
                "the model would catch an op's error, and it also draws or writes in place",
                "catch the error outside the fused code",
            )
        self.state.bind_counters()
        return Capture(
            memory.graph.text(),
            memory.device,
            self.state.checklist(),
            self.shaping,
            self.symbols.conditions() if self.symbols else None,
            tuple(memory.graph.examples),
            inputs,
            tracer.externals,
            outputs,
            replay,
            replay is None and type(returned) is not tuple,
            memory.graph.output_dtypes,
            tracer.origins,
            recorded,
            tracer.tried_line is not None,
            len(self.counters),
        )

    def close(self) -> None:
        """Lets go of the arguments without a garbage collection."""
        for part in (self.state, self.memory, self.observer, self):
            vars(part).clear()


def _attempt(
    request: Request, device: torch.device, shaping: Shaping, *, records: bool
) -> Capture | Refusal:
    # Counters that have all become constants are guarded as any other integer is.
    tensors = len(request.tensors)
    if not any(isinstance(layout.shape[0], Varying) for layout in shaping.layouts[tensors:]):
        shaping = Shaping(shaping.layouts[:tensors], shaping.is_polynomial)
    trace = _Trace(request, device, shaping, records)
    try:
        return trace.run()
    except OtherDeviceError as error:
        device = error.device
    except NeedsGradientError:
        may_vary = request.history and not trace.counters
        shaping, records = shaping if may_vary else request.shapings[-1], True
    except Exception as error:
        equations = trace.symbols.equations() if trace.symbols and shaping.is_polynomial else []
        if not equations:
            return Refusal(error, trace.observer.line, trace.state.checklist())
        # The sizes that the model has left free may still vary.
        shaping = shaping.tied(request.forms_for(shaping), equations)
    finally:
        trace.close()
    return _attempt(request, device, shaping, records=records)


def _capture(request: Request, shaping: Shaping) -> Capture | Refusal:
    devices = [tensor.device for tensor in request.tensors if tensor.is_cuda]
    device = devices[0] if devices else torch.device("cpu")
    attempt = functools.partial(
        _attempt, request, device, shaping, records=request.role in ("step", "density")
    )
    outcome = attempt()
    if outcome.checklist and request.check(outcome.checklist) is None:
        # A first import, or a first look at an op, can change what the model had read.
        outcome = attempt()
    return outcome


def captures(request: Request) -> Iterator[Capture | Refusal]:
    """Each has fewer run-time sizes than the one before. The last is a refusal, or has none."""
    for shaping in request.shapings:
        outcome = _capture(request, shaping)
        if isinstance(outcome, Capture):
            yield outcome
            if not outcome.conditions:
                return
        elif shaping.is_constant or (
            isinstance(outcome.error, UncapturableError) and not shaping.is_polynomial
        ):
            yield outcome
            return


def capture(request: Request) -> Capture | Refusal:
    return next(captures(request))
