"""`train_step`: forward, backward and the update as one plan."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from fusewright.capture.gradients import Recorder
from fusewright.capture.python.observer import observed
from fusewright.core.trees import map_leaves
from fusewright.runtime.fused import Fused, Fuser, Options
from fusewright.training.accumulation import Totals
from fusewright.training.arrangement import Arrangement
from fusewright.training.objective import Objective, Share, loss_in
from fusewright.training.update import Update
from fusewright.wrappers import check_options, fuse_with, fuser_of

Tensor = torch.Tensor


@dataclasses.dataclass(frozen=True)
class _Settings:
    max_norm: float | None
    accumulate: int
    scaler: Any

    def backward(self, outputs: Any) -> Any:
        """As the usual loop does it. Returns the outputs, detached."""
        with torch._C._DisableAutocast():
            loss = loss_in(outputs)
            loss = loss / self.accumulate if self.accumulate > 1 else loss
            (loss if self.scaler is None else self.scaler.scale(loss)).backward()
        return map_leaves(_detach, outputs)


def _detach(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf


@dataclasses.dataclass(frozen=True)
class _Whole:
    """What is captured: a call that updates, or one that only adds to the totals.

    With the outputs it returns what `Update.apply` does, and the gradients of the leaves that the
    optimizer does not hold. Where it cannot be captured, it leaves all the gradients in `grad`.
    """

    settings: _Settings
    update: Update
    share: Share
    updates: bool

    def __call__(self, model: Any, loss: Any, totals: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A capture guards only what it can reach from its arguments, so these three are such."""
        recorder, outputs = Recorder.current(), Objective(model, loss, self.share)(args, kwargs)
        if recorder is None:
            return self.settings.backward(outputs), None, ()
        trained, scale = self.update.trained, self.update.scale
        with torch._C._DisableAutocast():
            part = loss_in(outputs) / self.settings.accumulate
            pairs = recorder.differentiate(part if scale is None else part * scale)
            found = {id(parameter): (parameter, gradient) for parameter, gradient in pairs}
            for item in trained:
                recorder.fix(item.parameter)
            gradients = [found.pop(id(item.parameter), (None, None))[1] for item in trained]
            with torch.no_grad():
                done = self._updated(totals, gradients) if self.updates else totals.add(gradients)
        return observed(map_leaves, _detach, outputs), done, tuple(found.values())

    def _updated(self, totals: Totals | None, gradients: list[Any]) -> Any:
        if totals:
            gradients = totals.empty_into(gradients, observed(getattr, totals, "held"))
        return self.update.apply(gradients)


def _apply(update: Update, /, *gradients: Tensor | None) -> Any:
    return update.apply(gradients)


class TrainStep:
    """What `train_step` returns.

    Attributes:
        grad_norm: With `max_grad_norm`, the norm of the last update's gradients before clipping.
    """

    def __init__(
        self, objective: Objective, optimizer: Any, settings: _Settings, options: Options
    ) -> None:
        self.grad_norm: Tensor | None = None
        self._objective, self._optimizer = objective, optimizer
        self._settings, self._options, self._ledger = settings, options, options.ledger
        model, loss = objective.model, objective.loss and fuse_with(objective.loss, options)
        # Its hooks must see every backward pass, so only what it wraps is fused.
        self._parallel = model if isinstance(model, DistributedDataParallel) else None
        inner = self._parallel.module if self._parallel else model
        self._fused = inner if fuser_of(inner) else fuse_with(inner, options)
        self._apart = objective._replace(model=self._parallel or self._fused, loss=loss)
        self._arrangement: Arrangement | None = None
        # The calls since the last update, and whether the optimizer changed among them.
        self._calls, self._is_disturbed = 0, False

    def _arrange(self) -> Arrangement:
        before = self._arrangement
        found = self._arrangement = Arrangement(self._optimizer, self._settings.scaler, before)
        if not found.is_plain or (before and before.is_plain and before.key == found.key):
            return found
        settings, options = self._settings, dataclasses.replace(self._options, role="step")
        update = Update(found.trained, found.scale, settings.max_norm)
        has_totals = settings.accumulate > 1 and not self._parallel
        self._totals = Totals([item.parameter for item in found.trained]) if has_totals else None
        self._is_disturbed = self._calls > 0
        model, loss, share = self._objective
        wholes = [_Whole(settings, update, share, updates) for updates in (False, True)]
        self._adding, self._whole = (
            Fused(Fuser(functools.partial(whole, model, loss, self._totals), options))
            for whole in wholes
        )
        self._updating = Fused(Fuser(functools.partial(_apply, update), options))
        return found

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            with torch.enable_grad():
                return self(*args, **kwargs)
        found = self._arrangement
        if not (found and found.holds()):
            found = self._arrange()
        if not self._calls and not found.has_no_gradients():
            self._optimizer.zero_grad()
        updates = self._calls + 1 == self._settings.accumulate
        goes_further = False
        for argument in args:
            goes_further |= getattr(argument, "requires_grad", False) is True
        if self._parallel or goes_further or self._is_disturbed or not found.is_plain:
            outputs = self._call_apart(found, updates, args, kwargs)
        else:
            outputs = self._call_whole(found, updates, args, kwargs)
        self._calls = 0 if updates else self._calls + 1
        self._is_disturbed &= not updates
        return outputs

    def _call_whole(self, found: Arrangement, updates: bool, args: Any, kwargs: Any) -> Any:
        if found.counts_gpu_steps_on_host and torch._C._cuda_isCurrentStreamCapturing():
            raise RuntimeError("to capture a step in a CUDA graph, give Adam capturable=True")
        totals = self._totals
        if totals:
            totals.adopt()
        outputs, done, others = (self._whole if updates else self._adding)(*args, **kwargs)
        if others:
            tensors, gradients = zip(*others, strict=True)
            torch.autograd.backward(tensors, gradients)
        if done is None:
            if updates:
                self._update_in_pytorch()
        elif updates:
            if totals:
                totals.note_emptied()
            self._note_update(found, *done)
        elif totals:
            totals.note_added(done)
        return outputs

    def _note_update(self, found: Arrangement, updated: int, norm: Any, overflows: Any) -> None:
        found.count_step(self._optimizer, updated)
        self.grad_norm = norm
        if overflows is not None:
            state = found.scaler._per_optimizer_states[id(self._optimizer)]
            state["found_inf_per_device"] = {overflows.device: overflows}
            found.scaler.update()

    @contextlib.contextmanager
    def _in_parallel(self, updates: bool) -> Iterator[None]:
        """Ranks exchange their gradients only for an update."""
        assert self._parallel
        own, self._parallel.module = self._parallel.module, self._fused
        try:
            with contextlib.nullcontext() if updates else self._parallel.no_sync():
                yield
        finally:
            self._parallel.module = own

    def _call_apart(self, found: Arrangement, updates: bool, args: Any, kwargs: Any) -> Any:
        """The usual loop, round the fused model."""
        if isinstance(self._optimizer, torch.optim.LBFGS):
            return self._call_by_closure(args, kwargs)
        with self._in_parallel(updates) if self._parallel else contextlib.nullcontext():
            outputs = self._settings.backward(self._apart(args, kwargs))
        if not updates:
            return outputs
        gradients = [item.parameter.grad for item in found.trained]
        is_dense = all(x is None or x.layout == torch.strided for x in gradients)
        if self._parallel and found.is_plain and is_dense and not self._is_disturbed:
            self._note_update(found, *self._updating(*gradients))
            self._optimizer.zero_grad()
        else:
            self._update_in_pytorch()
        return outputs

    def _update_in_pytorch(self) -> None:
        optimizer, scaler, most = self._optimizer, self._settings.scaler, self._settings.max_norm
        if scaler is not None:
            scaler.unscale_(optimizer)
        if most is not None:
            parameters = [each for group in optimizer.param_groups for each in group["params"]]
            self.grad_norm = torch.nn.utils.clip_grad_norm_(parameters, most)
        if scaler is None:
            optimizer.step()
        else:
            scaler.step(optimizer)
            scaler.update()
        optimizer.zero_grad()

    def _call_by_closure(self, args: Any, kwargs: Any) -> Any:
        results = []

        def closure() -> Tensor:
            self._optimizer.zero_grad()
            results.append(self._settings.backward(self._apart(args, kwargs)))
            return loss_in(results[-1])

        self._optimizer.step(closure)
        self._optimizer.zero_grad()
        return results[0]


def _checked_settings(optimizer: Any, max_norm: Any, accumulate: Any, scaler: Any) -> _Settings:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if not isinstance(max_norm, numbers.Real | None):
        raise TypeError(f"max_grad_norm is a number, not {type(max_norm).__name__}")
    if max_norm is not None and not float(max_norm) > 0:
        raise ValueError(f"max_grad_norm is positive, or None for no clipping, not {max_norm}")
    if isinstance(accumulate, bool) or not isinstance(accumulate, numbers.Integral):
        raise TypeError(f"accumulate is an int, not {type(accumulate).__name__}")
    if int(accumulate) < 1:
        raise ValueError(f"accumulate is 1 or more, not {accumulate}")
    if not isinstance(scaler, torch.amp.GradScaler | None):
        raise TypeError(f"scaler is a GradScaler, not {type(scaler).__name__}")
    settings = _Settings(None if max_norm is None else float(max_norm), int(accumulate), scaler)
    if isinstance(optimizer, torch.optim.LBFGS) and settings != _Settings(None, 1, None):
        raise ValueError("L-BFGS takes no clipping, accumulation or scaler")
    return settings


def train_step(
    model: Callable[..., Any],
    optimizer: torch.optim.Optimizer,
    *,
    loss: Callable[..., Any] | None = None,
    max_grad_norm: float | None = None,
    accumulate: int = 1,
    scaler: torch.amp.GradScaler | None = None,
    rng: str | None = None,
    strict: bool | None = None,
) -> TrainStep:
    """Returns a function that runs the model, differentiates its loss and updates.

    It returns the model's outputs, or else those of `loss`, detached. An update leaves each trained
    parameter's `grad` as None.

    Args:
        model: A module or function. Its loss is its output's `loss`, or else its first output.
        optimizer: It keeps all the state. SGD, Adam and AdamW are fused with the backward pass, and
            any other gets its own `step()`.
        loss: For a model that computes none: `loss(outputs, *args, **kwargs)`. The model is then
            given only the arguments that its signature takes.
        max_grad_norm: Clip as `clip_grad_norm_` does. The step's `grad_norm` holds the norm.
        accumulate: Each call adds the gradient of its loss over this, and so many make an update.
        scaler: It scales the loss, skips an update whose gradients overflow, and is updated.
        rng: As for `fuse`. By default, what `model` was fused with, or else "torch".
        strict: Likewise, or else False.
    """
    fuser = fuser_of(model)
    rng = (fuser.options.rng if fuser else "torch") if rng is None else rng
    strict = bool(fuser and fuser.options.strict) if strict is None else bool(strict)
    check_options(model, rng)
    settings = _checked_settings(optimizer, max_grad_norm, accumulate, scaler)
    model, share = fuser.target if fuser else model, Share()
    if loss is not None:
        check_options(loss, rng)
        share = Share.of(model.module if isinstance(model, DistributedDataParallel) else model)
    return TrainStep(Objective(model, loss, share), optimizer, settings, Options(rng, strict))
