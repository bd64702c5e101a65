"""PyTorch's own settings: which a capture reads, and which the model may change for a while."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack

from fusewright.capture.python.calls import PendingCall
from fusewright.capture.python.kinds import is_constant
from fusewright.capture.python.state import State
from fusewright.core.errors import UncapturableError
from fusewright.ops.registry import precision_of

_C: Any = torch._C

# These belong to every call's key, with whether gradients are on. Each answer is a singleton.
MODES = (
    _C._is_any_autocast_enabled,
    torch.get_default_dtype,
    torch.is_inference_mode_enabled,
    _C._len_torch_function_stack,
    _C._len_torch_dispatch_stack,
    _C._is_tracing,
    _C._are_functorch_transforms_active,
)
# What these answer follows from the key and from what the model has done, or changes no result.
_IMPLIED = {
    *map(id, (*MODES, torch.is_grad_enabled, _C._get_tracing_state, _C._is_fwd_grad_enabled)),
    *map(id, (torch.is_autocast_cache_enabled, _C._is_autocast_available, _C._log_api_usage_once)),
    *map(id, (torch.autocast_increment_nesting, torch.autocast_decrement_nesting)),
    *map(id, (torch.clear_autocast_cache, _C._get_privateuse1_backend_name)),
}
_GETTER = re.compile(
    r"_?(cuda_|xpu_|accelerator_)?(is|get|has|are)(_|[A-Z])|.*_(enabled|available)$"
)
_ATTENTION = {
    getattr(_C, f"_set_sdp_use_{name}"): getattr(_C, f"_get_{name}_sdp_enabled")
    for name in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
}
# Their effect is in the graph once it is traced. Each takes its getter's arguments, and a value.
_SETTERS = {
    _C._set_grad_enabled: torch.is_grad_enabled,
    torch.set_autocast_enabled: torch.is_autocast_enabled,
    torch.set_autocast_dtype: torch.get_autocast_dtype,
    torch.set_autocast_cache_enabled: torch.is_autocast_cache_enabled,
    _C._set_sdp_priority_order: _C._get_sdp_priority_order,
    **_ATTENTION,
}
_LIBRARIES = (_C._get_cudnn_enabled, _C._get_mkldnn_enabled)
# What PyTorch reads to choose among ATen ops, by the name of the function that chooses.
_CHOICES: dict[str, tuple[Callable[[], Any], ...]] = {
    "scaled_dot_product_attention": (
        *_ATTENTION.values(),
        _C._get_sdp_priority_order,
        _C._get_math_sdp_allow_fp16_bf16_reduction,
        _C._get_deterministic_algorithms,
    ),
    **dict.fromkeys(("batch_norm", "instance_norm", "ctc_loss", "grid_sampler"), _LIBRARIES),
    **dict.fromkeys(
        ("lstm", "gru", "rnn_tanh", "rnn_relu"),
        (*_LIBRARIES, precision_of("rnn"), precision_of("matmul")),
    ),
}


def _function_modes() -> tuple[Any, ...]:
    modes = _get_current_function_mode_stack()
    return tuple((type(mode), getattr(mode, "device", None)) for mode in modes)


class Settings:
    def __init__(self, state: State, device: torch.device) -> None:
        self._state = state
        # For each setter that the model called, with its leading arguments: the value before.
        self._before: dict[tuple[Any, ...], Any] = {}
        # Once the model has changed a setting, the guards are made when it has changed it back.
        self._deferred: list[tuple[Any, ...]] | None = None
        state.item(state.namespace(vars(forward_ad)), "_current_level")
        if _C._is_any_autocast_enabled():
            for getter in (torch.is_autocast_enabled, torch.get_autocast_dtype):
                self.read(getter, "cpu"), self.read(getter, "cuda")
        if _C._len_torch_function_stack():
            self.read(_function_modes)
        if device.type == "cuda" and torch.cuda.device_count() > 1:
            self.read(_C._cuda_getDevice)

    def read(self, getter: Callable[..., Any], *args: Any) -> Any:
        """Makes the capture hold only while a setting is as the call found it."""
        if self._deferred is not None:
            self._deferred.append((getter, *args))
            return getter(*args)
        value = self._state.query(getter, *args)
        self._state.iterate(value if isinstance(value, list) else None)
        return value

    def note_choice(self, function_name: str) -> None:
        for getter in _CHOICES.get(function_name, ()):
            self.read(getter)

    def note_change(self) -> None:
        self._deferred = self._deferred or []

    def check(self, call: PendingCall) -> bool:
        """Whether a function of torch._C reads or sets a setting in a way that is known."""
        function, args = call.function, call.args
        if id(function) in _IMPLIED:
            return True
        if getter := _SETTERS.get(function):
            self._before.setdefault((function, *args[:-1]), getter(*args[:-1]))
            if getter is not torch.is_grad_enabled:
                self.note_change()
            return True
        if call.kwargs or not (_GETTER.match(function.__name__) and is_constant(args)):
            return False
        try:
            function(*args)
        except RuntimeError:
            # There is no such device, and there will be none.
            return True
        call.answer(self.read(function, *args))
        return True

    def restore(self) -> None:
        """Raises if the model left a setting changed."""
        changed = [
            key for key, value in self._before.items() if _SETTERS[key[0]](*key[1:]) != value
        ]
        for setter, *args in changed:
            setter(*args, self._before[setter, *args])
        deferred, self._deferred = self._deferred or [], None
        for query in deferred:
            self.read(*query)
        if changed:
            raise UncapturableError(
                f"the model leaves a setting changed, by {changed[0][0].__name__}",
                "change it in a `with` block",
            )
