"""Runs the model's Python code an instruction at a time, and stops it at what cannot be guarded."""

from __future__ import annotations

import contextvars
import functools
import sys
from collections.abc import Callable, Iterator
from types import CellType, FrameType
from typing import Any, NoReturn, Protocol

import torch

from fusewright import _native
from fusewright.capture.python import frames, substitutes
from fusewright.capture.python.attributes import Attributes
from fusewright.capture.python.bytecode import Analysis, analyse
from fusewright.capture.python.callees import Callees, Rule
from fusewright.capture.python.calls import PendingCall
from fusewright.capture.python.containers import Containers
from fusewright.capture.python.effects import Journal
from fusewright.capture.python.events import with_events
from fusewright.capture.python.frames import Treatment
from fusewright.capture.python.instructions import Instructions
from fusewright.capture.python.kinds import MISSING
from fusewright.capture.python.state import State
from fusewright.core import guards
from fusewright.core.errors import NeedsConstantError, UncapturableError

_SYMBOLS_AS_TEXT = {"SymInt.__repr__", "SymFloat.__repr__", "SymFloat.__format__"}
_BAD_VALUES = (torch.linalg.LinAlgError, torch.AcceleratorError, IndexError, ValueError)  # type: ignore[attr-defined]
_CALLS_MODULE = torch.nn.Module._call_impl.__code__


class Stopped(BaseException):
    """Unwinds the model. Its `except Exception` must not take this for a fault of its own."""


class PyTorch(Protocol):
    """What the observer asks about PyTorch's C code. Each check says whether it knew the callee."""

    def rules(self) -> dict[Any, Rule]: ...
    def check_function(self, call: PendingCall) -> bool: ...
    def check_method(self, call: PendingCall) -> bool: ...
    def check_class(self, call: PendingCall) -> bool: ...
    def real_of(self, value: Any) -> Any: ...
    def as_in_eager(self) -> Any: ...


def observed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """How our own code calls the user's, which a capture must watch."""
    return substitutes.call(function, args, kwargs)


def _catches_bad_values(frame: FrameType, name: str | None) -> bool:
    kind = name and frame.f_globals.get(name, frame.f_builtins.get(name))
    return not isinstance(kind, type) or any(issubclass(error, kind) for error in _BAD_VALUES)


class Observer:
    def __init__(self, state: State, pytorch: PyTorch) -> None:
        self.state, self.journal = state, Journal(state)
        self.attributes = Attributes(state, self.journal)
        self.containers = Containers(state, self.journal)
        self.instructions = Instructions(self)
        self.pytorch = pytorch
        self.callees = Callees(self)
        # The first reason to stop, which is kept since the model may catch what is raised.
        self.failure: Exception | None = None
        self.line = ""
        self._context = contextvars.copy_context()
        # By the id of a code object, which the entry keeps alive.
        self._treatments: dict[int, tuple[Treatment, Any]] = {}
        self._analyses: dict[int, Analysis] = {}
        self._read_variables: set[contextvars.ContextVar[Any]] = set()

    def fail(self, error: Exception, frame: FrameType | None) -> NoReturn:
        if self.failure is None:
            self.failure, self.line = error, frames.source_line(frame)
        raise Stopped

    def unobserved(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs the tracer's own work, at full speed. An error in it ends the capture."""
        try:
            return _native.unobserved(function, *args)
        except Exception as error:
            self.fail(error, sys._getframe())

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Raises what stopped the capture, if anything did."""
        self.state.fix(function)
        context, result = self._context.copy(), None
        call = functools.partial(substitutes.call, function, args, kwargs)
        # The caller may itself be a tracing function, or the work of another capture.
        start = functools.partial(sys.call_tracing, context.run, (call,))
        try:
            result = with_events(self._on_start, self._on_instruction, start)
        except Stopped:
            pass
        except Exception as error:
            self.line = self.line if self.failure else frames.line_of_error(error)
            self.failure = self.failure or error
        self._check_arrays()
        if self.failure:
            raise self.failure
        for variable in self.callees.set_variables:
            if (value := context.get(variable, MISSING)) is not self._context.get(
                variable, MISSING
            ):
                self.journal.repeat(contextvars.ContextVar.set, variable, value)
        return result

    def read_variable(self, variable: contextvars.ContextVar[Any]) -> None:
        """Guards what a context variable holds when the call starts, if the call reads that."""
        before = self._context.get(variable, MISSING)
        if variable.get(MISSING) is before and variable not in self._read_variables:
            self._read_variables.add(variable)
            try:
                value = self._context.run(variable.get)
            except LookupError:
                value = MISSING
            self.state.follow(guards.CALL, variable.get, None, value)

    def _observed_frames(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe()
        while frame:
            if frame.f_trace_opcodes and id(frame.f_code) in self._analyses:
                yield frame
            frame = frame.f_back

    def running_module(self) -> str:
        """The path to the innermost module that is being called, if any."""
        for frame in self._observed_frames():
            if frame.f_code is _CALLS_MODULE:
                [module] = _native.slots(frame, 0, 1)
                return self.state.path_to(
                    module.cell_contents if type(module) is CellType else module
                )
        return ""

    def awaits_error(self) -> bool:
        """Whether the model would catch what an op raises on a bad value."""
        return any(
            frame.f_lasti in tried.offsets and _catches_bad_values(frame, name)
            for frame in self._observed_frames()
            if not frames.is_library(frame)
            for tried in self._analyses[id(frame.f_code)].tried
            for name in tried.classes
        )

    def _on_start(self, frame: FrameType) -> bool:
        code = frame.f_code
        if id(code) not in self._treatments:
            self._treatments[id(code)] = frames.treatment_of(frame), code
        treatment = self._treatments[id(code)][0]
        if treatment is not Treatment.ENTRY and not frames.is_called_by_observed(frame):
            return False
        try:
            return self._start(frame, treatment)
        except Exception as error:
            self.fail(error, frame)

    def _start(self, frame: FrameType, treatment: Treatment) -> bool:
        code, state = frame.f_code, self.state
        if code.co_qualname in _SYMBOLS_AS_TEXT:
            raise NeedsConstantError
        if treatment is Treatment.OPERATOR:
            state.read(*frame.f_locals.values())
        if treatment in (Treatment.OPERATOR, Treatment.UNOBSERVED):
            return False
        if id(code) not in self._analyses:
            if effect := frames.side_effect_of(frame):
                raise UncapturableError(f"the model {effect}")
            self._analyses[id(code)] = analyse(code)
        function = _native.observe_frame(frame)
        if frame.f_globals is vars(substitutes):
            return True
        if treatment is Treatment.ENTRY:
            # A custom backward pass starts. Its context was filled by an earlier capture.
            for value in vars(_native.slots(frame, 0, 1)[0]).values():
                state.fix(value)
        if state.source_of(function) is None and id(code) not in self.instructions.made:
            state.fix(function)
        if source := state.source_of(function):
            state.enter(source)
        state.namespace(frame.f_globals)
        return True

    def _on_instruction(self, frame: FrameType, offset: int) -> None:
        analysis = self._analyses.get(id(frame.f_code))
        site = analysis.sites.get(offset) if analysis else None
        if site is None:
            return
        try:
            self._check_arrays()
            operands = _native.slots(frame, site.start, site.stop)
            getattr(self.instructions, site.handler)(frame, site, *operands)
        except Exception as error:
            self.fail(error, frame)

    def _check_arrays(self) -> None:
        if self.state.arrays_are_exposed and self.state.undo_array_writes():
            raise UncapturableError("the model changes a NumPy array", "keep such data in a tensor")
