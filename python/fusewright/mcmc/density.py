"""The user's log density as a function of the free point, for capture or for PyTorch to run."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from fusewright.capture.functions import stand_in
from fusewright.capture.python.frames import module_of
from fusewright.capture.python.observer import observed
from fusewright.core.trees import map_leaves
from fusewright.mcmc.space import Space
from fusewright.mcmc.spellings import Respelling

Tensor = torch.Tensor
LogProb = Callable[..., Any]

# As in kernels/abi.h.
LOG_DENSITY, CONSTRAINED_POINT, GRADIENT = range(3)

# Here an `if` asks whether a covariance is symmetric, or a probability positive.
_CHECK_BY_BRANCH = ("torch.distributions.constraints", "torch.distributions.geometric")
_CONSTRUCTORS = _device_constructors()
_CannotFactor: type[Exception] = torch.linalg.LinAlgError  # type: ignore[attr-defined]

_turning_on = threading.Lock()


class Validating:
    """Turns on the checks of torch.distributions, which torch.compile turns off for the process."""

    # How many are inside, and the setting that the first of them found.
    _users, _default = 0, True

    def __enter__(self) -> None:
        with _turning_on:
            Validating._users += 1
            if Validating._users == 1:
                Validating._default, Distribution._validate_args = Distribution._validate_args, True

    def __exit__(self, *_: object) -> None:
        with _turning_on:
            Validating._users -= 1
            if not Validating._users:
                Distribution._validate_args = Validating._default


class Checks(TorchFunctionMode):
    """Collects the checks of torch.distributions, which would raise."""

    def __init__(self) -> None:
        super().__init__()
        self.passed: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        asks = name == "__bool__" and module_of(sys._getframe(1)) in _CHECK_BY_BRANCH
        if name != "_is_all_true" and not asks:
            return func(*args, **(kwargs or {}))
        self.passed.append(args[0].all())
        return True


class _OnDevice(TorchFunctionMode):
    """Brings what is on the CPU, such as the numbers in a prior, to the chains' GPU."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._is_wanted = device, True
        # Each with its original, which keeps the id its own.
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def _brought(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or not leaf.is_cpu:
            return leaf
        if id(leaf) not in self._copies:
            self._copies[id(leaf)] = leaf.to(self._device), leaf
        return self._copies[id(leaf)][0]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_wanted and getattr(func, "__name__", "") not in ("numpy", "__array__"):
            args, kwargs = map_leaves(self._brought, (args, kwargs))
            if func in _CONSTRUCTORS:
                kwargs["device"] = self._device
        result = func(*args, **kwargs)
        # A density that goes to the CPU by itself is left to it.
        self._is_wanted &= not (isinstance(result, Tensor) and result.is_cpu)
        return result


def log_density(
    log_prob: LogProb, space: Space, free: Tensor, *data: Any
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """The value to differentiate; then the value with its checks, and the constrained point."""
    point, flat, jacobian = space.constrain(free)
    checks, placed = Checks(), _OnDevice(free.device) if free.is_cuda else contextlib.nullcontext()
    with placed, Validating(), Respelling(), checks:
        value = observed(log_prob, point, *data)
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.is_floating_point():
        kind = f"{value.dtype} {tuple(value.shape)}" if torch.is_tensor(value) else type(value)
        raise TypeError(
            f"log_prob takes one point and returns one floating-point value, not {kind}"
        )
    total = value.reshape(()).to(free.device) + jacobian
    checked = total.detach()
    for passed in checks.passed:
        checked = torch.where(passed, checked, -math.inf)
    return total, (checked, flat.detach())


def outputs_of(
    log_prob: LogProb, wants_gradient: bool, free: Tensor, space: Space, *data: Any
) -> tuple[Tensor, ...]:
    """What is captured: the outputs in their order, each in memory of its own."""
    free = stand_in(free)
    total, outputs = log_density(log_prob, space, free, *data)
    gradients: tuple[Tensor | None, ...] = (None,) * wants_gradient
    if wants_gradient and total.requires_grad:
        with torch.autograd.set_multithreading_enabled(False), torch._C.DisableTorchFunction():
            gradients = torch.autograd.grad(total, free, allow_unused=True)
    found = [torch.zeros_like(free) if gradient is None else gradient for gradient in gradients]
    return tuple(
        x.detach().clone(memory_format=torch.contiguous_format) for x in (*outputs, *found)
    )


class Stepwise:
    """Evaluates, for a CPU's kernel, a density that was not compiled."""

    def __init__(
        self, log_prob: LogProb, space: Space, data: tuple[Any, ...], like: Tensor
    ) -> None:
        self._log_prob, self._space, self._data = log_prob, space, data
        self._dtype, self._device = like.dtype, like.device
        self._takes_batches = True

    def _batched(self, output: int, points: Tensor) -> Tensor:
        def one(free: Tensor) -> Any:
            return log_density(self._log_prob, self._space, free, *self._data)

        if output == GRADIENT:
            return torch.func.vmap(torch.func.grad(one, has_aux=True))(points)[0]  # type: ignore[no-any-return]
        with torch.no_grad():
            return torch.func.vmap(one)(points)[1][output]  # type: ignore[no-any-return]

    def _alone(self, output: int, free: Tensor) -> Tensor:
        wants_gradient = output == GRADIENT
        free = free.clone().requires_grad_(wants_gradient)
        try:
            if free.isfinite().all():
                outputs = outputs_of(self._log_prob, wants_gradient, free, self._space, *self._data)
                return outputs[output].to(free.device)
        except _CannotFactor:
            pass
        return free.new_full(free.shape if wants_gradient else (), math.nan)

    def evaluate(self, output: int, points: Tensor) -> Tensor:
        if output == CONSTRAINED_POINT:
            return torch.func.vmap(lambda free: self._space.constrain(free)[1])(points)  # type: ignore[no-any-return]
        if self._takes_batches:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    return self._batched(output, points)
            except _CannotFactor:
                pass  # Some chain's matrix cannot be factored, and that chain alone is to suffer.
            except Exception:
                # Control flow on values, say. A true error comes again below.
                self._takes_batches = False
        return torch.stack([self._alone(output, free) for free in points])

    def __call__(self, output: int, points: memoryview, results: memoryview) -> None:
        # The buffers are the kernel's, and a traceback must not keep a tensor over them.
        with points, results:
            given = torch.frombuffer(bytearray(points), dtype=self._dtype)
            given = given.view(self._space.dimensions, -1).T.to(self._device).contiguous()
            found = self.evaluate(output, given).detach().t()
            dtype = torch.float64 if output == LOG_DENSITY else self._dtype
            results[:] = found.to("cpu", dtype).numpy().tobytes()
