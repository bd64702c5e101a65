"""Sees each call of PyTorch's C functions, and gives them fakes in place of real tensors.

The model's own code keeps the real arguments and weights, so that it finds their true classes and
attributes.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.graph import saved_tensors_hooks
from torch.backends import opt_einsum
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint

from fusewright import _native
from fusewright.capture.memory import Memory
from fusewright.capture.python.callees import Rule, refusal
from fusewright.capture.python.calls import PendingCall
from fusewright.capture.python.frames import module_of, transparent
from fusewright.capture.python.kinds import is_c_enum
from fusewright.capture.python.observer import Observer
from fusewright.capture.settings import Settings
from fusewright.capture.symbolic_calls import with_symbols
from fusewright.core import guards
from fusewright.core.errors import UncapturableError
from fusewright.core.symbols import hint_of, taking_symbols

_C: Any = torch._C
_this_thread = threading.local()

# A tensor's fields that its layout and its values settle.
_FORMS = "H T data device dtype imag itemsize layout mH mT names nbytes ndim real shape"
_KINDS = "cpu cuda ipu maia meta mkldnn mps mtia nested quantized sparse sparse_csr vulkan xla xpu"
_FIELDS = {*_FORMS.split(), *(f"is_{kind}" for kind in _KINDS.split())}
# What these say of a real tensor is guarded. A fake has no such history.
_HISTORY = {
    *("_base", "_is_view", "_version", "grad", "grad_fn", "is_inference", "is_leaf", "is_pinned"),
    *("is_shared", "output_nr", "requires_grad", "retains_grad", "storage_offset"),
}
# These go round the dispatcher, to a tensor's memory or its autograd state.
_ESCAPES = {
    *("__array__", "__deepcopy__", "__dlpack__", "__format__", "__reduce_ex__", "__repr__"),
    *("apply_", "as_subclass", "backward", "const_data_ptr", "data_ptr", "is_set_to", "map_"),
    *("map2_", "numpy", "record_stream", "register_hook", "requires_grad_", "retain_grad", "set_"),
    *("share_memory_", "storage", "tolist", "untyped_storage"),
}
# Functions that are no ATen ops, and that the mode sees.
_BESIDE_ATEN = {"as_tensor", "asarray", "from_numpy", "numel", "tensor", "_parse_to", "_is_view"}
_OP_MODULES = {f"torch._C._{name}" for name in ("nn", "linalg", "fft", "special")}
_MODE_TESTS = (
    _C._has_torch_function,
    _C._has_torch_function_unary,
    _C._has_torch_function_variadic,
)
# Each changes this thread's settings for the length of a `with` block.
_SCOPES = (_C._InferenceMode, _C._DisableAutocast, _C.DisableTorchFunctionSubclass)


def is_capturing() -> bool:
    return getattr(_this_thread, "mode", None) is not None


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """For our own code that hands a tensor to autograd: the fake, if a capture is running."""
    mode = getattr(_this_thread, "mode", None)
    return _native.unobserved(mode.memory.stand_in, tensor) if mode else tensor


def _is_op(name: str) -> bool:
    return name in _BESIDE_ATEN or hasattr(torch.ops.aten, name)


def _device_modes() -> list[Any]:
    return [mode for mode in _get_current_function_mode_stack() if isinstance(mode, DeviceContext)]


def _is_unusual(value: Any) -> bool:
    """What has_torch_function says in eager, where no mode is on."""
    kind = type(value)
    return kind not in (torch.Tensor, torch.nn.Parameter, FakeTensor) and hasattr(
        kind, "__torch_function__"
    )


def _needs_gradients_already(tensor: torch.Tensor, requires_grad: bool = True) -> bool:
    """Then `requires_grad_` changes nothing. Checkpointing models call it on their embeddings."""
    is_computed = type(tensor) is FakeTensor and tensor.grad_fn is not None
    return is_computed and requires_grad is True


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """As eager computes it. For fakes, PyTorch leaves out the check of each class."""
    if num_classes < 1 or tensor.dtype != torch.int64:
        return torch.nn.functional.one_hot(tensor, num_classes)
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter_(-1, tensor.unsqueeze(-1), 1)


def _max_pool1d(input: Any, kernel_size: Any, stride: Any = None, *rest: Any, **named: Any) -> Any:
    """Without gradients, a CPU has a kernel of its own, which fakes never reach."""
    if input.is_cpu and not input.is_floating_point():
        raise NotImplementedError(f"max_pool1d is not implemented for {input.dtype} on a CPU")
    pooled = torch.nn.functional.max_pool1d(input, kernel_size, stride, *rest, **named)
    return pooled.contiguous() if pooled.is_cpu and not pooled.requires_grad else pooled


# PyTorch takes another path for fakes in these.
_AS_IN_EAGER: dict[str, Any] = {"one_hot": _one_hot, "max_pool1d": _max_pool1d}


class Functions(TorchFunctionMode):
    def __init__(
        self, memory: Memory, settings: Settings, replaced: Mapping[str, Any], *, symbolic: bool
    ) -> None:
        super().__init__()
        self._replaced = {**_AS_IN_EAGER, **replaced}
        self.memory, self._settings, self._symbolic = memory, settings, symbolic
        self.observer = Observer(memory.state, self)
        # Runs `torch.utils.checkpoint.checkpoint` for the model.
        self.checkpoint: Callable[..., Any] | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        outer, _this_thread.mode = getattr(_this_thread, "mode", None), self
        try:
            with self:
                yield
        finally:
            _this_thread.mode = outer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _native.unobserved(self._call, func, args, kwargs or {})

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        name, reals = getattr(func, "__name__", ""), dict[int, torch.Tensor]()
        is_field = name == "__get__"
        if is_field:
            name = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
        try:
            if (
                name in _HISTORY
                and type(real := self._asked_about(name, args[0])) is not FakeTensor
            ):
                return self._history(real, name, func, is_field=is_field)
            if name == "requires_grad_" and _needs_gradients_already(*args, **kwargs):
                return args[0]
            self._check(name, args, is_field=is_field)
            self._settings.note_choice(name)
            args, kwargs = self.memory.stand_ins((args, kwargs), reals)
        except Exception as error:
            self.observer.fail(error, sys._getframe())
        func = self._replaced.get(name.removesuffix(".default"), func)
        if self._symbolic:
            func = with_symbols(name, args, kwargs) or func
        # The twins in Python take an `out=` of a dtype that eager refuses.
        takes_twins = self._symbolic and kwargs.get("out") is None
        with taking_symbols(name, args, kwargs) if takes_twins else contextlib.nullcontext():
            result = func(*args, **kwargs)
        return reals.get(id(result), result)

    def _asked_about(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """A view of an input needs gradients if the input does, even where they are off."""
        if name == "requires_grad" and (base := self.memory.input_under(tensor)) is not None:
            field: Any = torch.Tensor.requires_grad
            self._history(base, name, field.__get__, is_field=True)
        real: torch.Tensor = self.memory.real_of(tensor)
        return real

    def _history(self, real: torch.Tensor, name: str, func: Any, *, is_field: bool) -> Any:
        state = self.observer.state
        if name == "_version" and self.memory.is_written(real):
            raise UncapturableError("the model reads the version of a tensor that it changes")
        if state.source_of(real) is None:
            state.fix(real)
        with self.as_in_eager():
            source = state.source_of(real)
            assert source
            return state.field(source, func, (guards.ATTRIBUTE, name, is_field))

    def _check(self, name: str, args: Any, *, is_field: bool) -> None:
        if name in ("__set__", "__delete__"):
            raise UncapturableError("the model assigns to a tensor's field", "use `copy_`")
        is_plain = name == "requires_grad" or (
            name in ("grad_fn", "is_leaf") and not args[0].requires_grad
        )
        is_hidden = name in _HISTORY or (is_field and name not in _FIELDS)
        if name in _ESCAPES or (is_hidden and not is_plain):
            raise UncapturableError(f"the model uses Tensor.{name}")
        if self.observer.callees.locks_held:
            raise UncapturableError("the model holds a lock", "take it round the fused call")

    # What follows is asked by the observer, before a call is made.

    def real_of(self, value: Any) -> Any:
        return self.memory.real_of(value)

    @contextlib.contextmanager
    def as_in_eager(self) -> Iterator[None]:
        outer, _this_thread.mode = getattr(_this_thread, "mode", None), None
        try:
            with _disable_current_modes(), _C.DisableTorchFunction(), real_saving():
                yield
        finally:
            _this_thread.mode = outer

    def rules(self) -> dict[Any, Rule]:
        tracker = importlib.import_module("torch._dynamo.mutation_guard").GenerationTracker
        planner = opt_einsum.get_opt_einsum()
        return {
            **dict.fromkeys(_MODE_TESTS, self._test_for_modes),
            checkpoint: self._checkpoint,
            # The model finds the modes that it would in eager.
            _C._len_torch_function_stack: lambda call: call.answer(len(_device_modes())),
            _C._get_function_stack_at: lambda call: call.answer(_device_modes()[call.args[0]]),
            _C._len_torch_dispatch_stack: lambda call: call.answer(0),
            _C._get_dispatch_mode: lambda call: call.answer(None),
            _C._functorch.unwrap_if_dead: lambda _: None,
            _C._dynamo.eval_frame.set_eval_frame: self._set_eval_frame,
            # It moves the weights to where cuDNN wants them, and a loop reads them anywhere.
            torch.nn.RNNBase.flatten_parameters: lambda call: call.answer(None),
            # Once torch.compile has run, it notes every new module for its own use.
            tracker.tag.__func__: lambda call: call.answer(None),
            **({planner.contract_path: self._order_contractions} if planner else {}),
        }

    def _order_contractions(self, call: PendingCall) -> None:
        """For `torch.einsum`. The order that suits these sizes is right at any others."""
        if module_of(call.frame) == "torch.functional":
            equation, *operands = call.args
            self._read_arguments(call)
            shapes = [tuple(map(hint_of, self.memory.stand_in(x).shape)) for x in operands]
            call.answer(call.function(equation, *shapes, shapes=True, **call.kwargs))

    def _test_for_modes(self, call: PendingCall) -> None:
        """PyTorch takes other paths under a mode, and the capture must take eager's."""
        given = call.args[0] if call.function is _C._has_torch_function else call.args
        self.observer.state.iterate(given)
        call.answer(any(map(_is_unusual, given)))

    def _checkpoint(self, call: PendingCall) -> None:
        assert self.checkpoint
        self.observer.state.fix(checkpoint)
        call.redirect(self.checkpoint)

    @staticmethod
    def _set_eval_frame(call: PendingCall) -> None:
        if call.args[0]:
            raise UncapturableError("the model holds one from torch.compile", "fuse the original")

    def _read_arguments(self, call: PendingCall) -> bool:
        self.observer.state.read(*call.args, *call.kwargs.values())
        return True

    def _with_stand_ins(self, call: PendingCall, function: Callable[..., Any]) -> bool:
        """For C code that takes tensors, and that the mode does not see."""
        reals: dict[int, torch.Tensor] = {}

        @transparent
        def substitute(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = self.observer.unobserved(self.memory.stand_ins, (args, kwargs), reals)
            return function(*args, **kwargs)

        call.redirect(substitute)
        return True

    def check_function(self, call: PendingCall) -> bool:
        function = call.function
        if isinstance(function, torch.jit.ScriptFunction):
            graph = str(function.inlined_graph)
            is_pure = not any(op in graph for op in ("prim::Print", "prim::PythonOp", "aten::warn"))
            return is_pure and self._read_arguments(call) and self._with_stand_ins(call, function)
        name = getattr(function, "__name__", "")
        if getattr(_C._VariableFunctions, name, None) is function or (
            getattr(function, "__module__", None) in _OP_MODULES
        ):
            return _is_op(name) and self._read_arguments(call)
        if call.args and (isinstance(call.args[0], _SCOPES) or is_c_enum(type(call.args[0]))):
            return True
        return getattr(_C, name, None) is function and self._settings.check(call)

    def check_method(self, call: PendingCall) -> bool:
        name, receiver = call.function.__name__, call.args[0]
        if isinstance(receiver, type) and issubclass(receiver, torch.autograd.Function):
            apply = vars(_C._FunctionBase)["apply"]
            return name == "apply" and self._with_stand_ins(call, apply)
        if isinstance(receiver, _SCOPES) or (type(receiver) is torch.device and name[:2] == "__"):
            return True
        if isinstance(receiver, type) and issubclass(receiver, _SCOPES):
            return bool(name == "__new__")
        if not issubclass(type(receiver), torch.Tensor):
            return False
        is_private = name[0] == "_" and name[1] != "_" and not _is_op(name)
        # The mode decides on `requires_grad_`, which may change nothing.
        if is_private or (name in _ESCAPES and name != "requires_grad_"):
            raise UncapturableError(f"the model uses Tensor.{name}")
        return self._read_arguments(call)

    def check_class(self, call: PendingCall) -> bool:
        kind = call.function
        if issubclass(kind, _SCOPES):
            self._settings.note_change()
            return True
        if kind is torch.Tensor or type(kind) is type(torch.FloatTensor):
            return self._read_arguments(call) and self._with_stand_ins(call, kind)
        if issubclass(kind, torch.Tensor):
            raise refusal(kind)
        return is_c_enum(kind)


def real_saving() -> Any:
    """Keeps the caller's or the capture's hooks from what autograd saves meanwhile."""
    return saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
