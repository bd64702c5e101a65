"""Stops a trace just before the model does something that a plan could not repeat."""

from __future__ import annotations

import contextlib
import dis
import io
import itertools
import random
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from fusewright.capture.frames import is_library, module_of, source_line
from fusewright.capture.state import StateWatcher
from fusewright.capture.symbols import products_of_symbols
from fusewright.errors import NotLinearError, TransientError, UncapturableError
from fusewright.trees import map_leaves

_IMPURE_MODULES = {
    "_io",
    "_socket",
    "datetime",
    "importlib",
    "io",
    "os",
    "pathlib",
    "posix",
    "queue",
    "random",
    "secrets",
    "socket",
    "subprocess",
    "tempfile",
    "time",
    "uuid",
}
_SEEDING_MODULES = {"torch.cuda.random", "torch.random"}
_PARALLEL_MODULES = ("torch.nn.parallel.", "torch.distributed.fsdp")
_SYMBOLIC_MODULES = ("torch.fx.experimental", "sympy")
_IMPURE_BUILTINS = {"breakpoint", "eval", "exec", "globals", "input", "now", "print", "today"}
_IMPURE_OWNERS = (io.IOBase, random.Random, torch.Generator)
# These reach attributes by names that the code does not spell out.
_REFLECTION = {"__dict__", "attrgetter", "delattr", "getattr", "setattr", "vars"}
# By these a model could tell a symbolic batch size from a number.
_NUMBER_TYPES = {"int", "float", "Integral", "Number", "Real"}
_SYMBOLS_AS_TEXT = {"SymInt.__repr__", "SymFloat.__repr__", "SymFloat.__format__"}
# Library code that reads a model's attributes.
_MODEL_LIBRARIES = ("torch.nn.", "torch.distributions.", "torch.ao.", "functools", "contextlib")
# These go round the dispatcher, to a tensor's memory or its autograd state.
_TENSOR_ESCAPES = {
    "__array__",
    "__deepcopy__",
    "__dlpack__",
    "__format__",
    "__reduce_ex__",
    "__repr__",
    "__set__",
    "apply_",
    "backward",
    "data_ptr",
    "is_set_to",
    "map_",
    "numpy",
    "record_stream",
    "register_hook",
    "requires_grad_",
    "retain_grad",
    "share_memory_",
    "storage",
    "storage_offset",
    "tolist",
    "untyped_storage",
}


def _set_profiler(profiler: Any) -> None:
    # cProfile is installed from C, and sys.setprofile cannot call it.
    if callable(profiler) or profiler is None:
        sys.setprofile(profiler)
    else:
        profiler.enable()


class EffectMonitor(TorchFunctionMode):
    """Sees each call that the model makes, and tells the watcher what its code mentions."""

    def __init__(self, watcher: StateWatcher, *, symbolic: bool) -> None:
        super().__init__()
        # Kept, since the model may catch what is raised.
        self.failure: Exception | None = None
        self.line = ""
        self._watcher, self._symbolic = watcher, symbolic
        self._is_users: dict[CodeType, bool] = {}
        self._paused = False
        # While autograd records: the fake for a real tensor.
        self.stand_in: Callable[[Any], Any] | None = None
        # A call of PyTorch's own business, which may reach import hooks and generated code.
        self._skipped: FrameType | None = None

    def fail(self, error: Exception, frame: FrameType | None) -> NoReturn:
        if self.failure is None:
            self.failure, self.line = error, source_line(frame)
        raise error

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        outer = sys.getprofile()
        numpy_random = sys.modules.get("numpy.random")
        before = numpy_random.get_state(legacy=False) if numpy_random else None
        try:
            with self:
                sys.setprofile(self._on_event)
                yield
        finally:
            _set_profiler(outer)
            if numpy_random and not _is_same_state(before, numpy_random.get_state(legacy=False)):
                numpy_random.set_state(before)
                self.failure = self.failure or UncapturableError("the model draws from NumPy")

    def unobserved(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs the tracer's own work, at full speed."""
        profiler, was_paused = sys.getprofile(), self._paused
        sys.setprofile(None)
        self._paused = True
        try:
            return function(*args)
        except Exception as error:
            self.fail(error, sys._getframe())
        finally:
            self._paused = was_paused
            sys.setprofile(profiler)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        hidden = ("grad", "grad_fn") if self.stand_in else ("grad",)
        if name == "__get__" and getattr(func.__self__, "__name__", "") in hidden:
            name = func.__self__.__name__
        if not self._paused and (name in _TENSOR_ESCAPES or name in hidden):
            what = "assigns to a tensor's attribute" if name == "__set__" else f"uses Tensor.{name}"
            self.fail(UncapturableError(f"the model {what}"), sys._getframe())
        if self.stand_in and not self._paused:
            args, kwargs = self.unobserved(map_leaves, self.stand_in, (args, kwargs))
        with (
            products_of_symbols(name, args, kwargs) if self._symbolic else contextlib.nullcontext()
        ):
            return func(*args, **(kwargs or {}))

    def _on_event(self, frame: FrameType, event: str, callee: Any) -> None:
        if self._skipped:
            if event == "return" and frame is self._skipped:
                self._skipped = None
            return
        try:
            if event == "call":
                self._enter(frame)
            elif event == "c_call" and self._is_users.get(frame.f_code):
                self._check_builtin(callee)
        except (UncapturableError, NotLinearError) as error:
            self.fail(error, frame if event == "c_call" else frame.f_back)

    def _enter(self, frame: FrameType) -> None:
        code = frame.f_code
        if code not in self._is_users:
            self._is_users[code] = not is_library(module_of(frame))
            self.unobserved(self._read_code, frame)
        if code in self._watcher.memoised:
            raise TransientError(f"the model fills the cache of {code.co_name}")
        if self._is_users[code]:
            return
        if code.co_qualname in _SYMBOLS_AS_TEXT:
            raise NotLinearError
        module, caller = module_of(frame), frame.f_back
        # Only a message that gets past its level reaches _log.
        logs = module == "logging" and code.co_name == "_log"
        while logs and caller and module_of(caller) == "logging":
            caller = caller.f_back
        imports = module.endswith(("_bootstrap", "_importlib")) and code.co_name == "_find_and_load"
        by_user = caller and self._is_users.get(caller.f_code)
        if module.startswith(_SYMBOLIC_MODULES) or (imports and not by_user):
            self._skipped = frame
        elif imports:
            raise TransientError("the model imports a module")
        elif module.startswith(_PARALLEL_MODULES):
            raise UncapturableError("it is a parallel wrapper: fuse the module inside it")
        elif module in _SEEDING_MODULES or (by_user and (logs or module in _IMPURE_MODULES)):
            raise UncapturableError(f"the model calls {module}.{code.co_name.lstrip('_')}")

    def _read_code(self, frame: FrameType) -> None:
        code, is_users = frame.f_code, self._is_users[frame.f_code]
        if not is_users and not module_of(frame).startswith(_MODEL_LIBRARIES):
            return
        names = {code.co_name, *code.co_names, *(c for c in code.co_consts if isinstance(c, str))}
        self._watcher.mention(names, every_name=is_users and not names.isdisjoint(_REFLECTION))
        space = frame.f_globals
        if not is_users:
            hooks = [name for name in code.co_names if name.startswith("_global_")]
            self._watcher.watch_globals(space, hooks)
            return
        if self._symbolic and names & {"isinstance", "type"} and names & _NUMBER_TYPES:
            raise NotLinearError
        for step, following in itertools.pairwise(dis.get_instructions(code)):
            name = step.argval
            if name in ("Tensor", "Parameter") and following.opname in ("IS_OP", "COMPARE_OP"):
                raise UncapturableError("the model tests a tensor's exact type")
            if step.opname.endswith("_GLOBAL") and (name in space or step.opname != "LOAD_GLOBAL"):
                self._watcher.watch_globals(space, [name])
            elif step.opname == "IMPORT_NAME":
                self._watcher.watch(sys.modules.get(name))

    @staticmethod
    def _check_builtin(function: Any) -> None:
        name, owner = function.__name__, function.__self__
        module = function.__module__ or ""
        foreign = bool(module) and not is_library(module)
        if (
            foreign
            or module in _IMPURE_MODULES
            or name in _IMPURE_BUILTINS
            or isinstance(owner, _IMPURE_OWNERS)
        ):
            raise UncapturableError(f"the model calls {name}")


def _is_same_state(before: Any, after: Any) -> bool:
    if isinstance(before, dict):
        return all(_is_same_state(before[key], after[key]) for key in before)
    return bool(
        before.tobytes() == after.tobytes() if hasattr(before, "tobytes") else before == after
    )
