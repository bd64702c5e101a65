"""`train_step`: forward, backward and the update as one plan."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim import optimizer as optimizers

from fusewright import _native
from fusewright.capture.gradients import Recorder
from fusewright.capture.python.observer import observed
from fusewright.core.guards import ABSENT, ATTRIBUTE, ITEM, OWNER, SAME, TYPE, Checklist, Guard
from fusewright.core.trees import map_leaves, tensors_in
from fusewright.runtime.fused import Fused, Fuser, Options
from fusewright.training.optimizers import RULES, Rule, State
from fusewright.wrappers import check_options, fuse_with, fuser_of


class _Trained(NamedTuple):
    parameter: torch.Tensor
    rule: Rule
    state: State


def _loss_of(outputs: Any) -> torch.Tensor:
    tensors = tensors_in(outputs)
    if not tensors:
        raise TypeError(
            "train_step needs a model whose first output is its loss, not one that "
            f"returns {type(outputs).__name__}"
        )
    return tensors[0]


def _detach(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, torch.Tensor) else leaf


def _step_apart(model: Callable[..., Any], optimizer: Any, args: Any, kwargs: Any) -> Any:
    """The usual loop. A closure serves every optimizer, but only L-BFGS needs one."""
    results = []

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        results.append(model(*args, **kwargs))
        loss = _loss_of(results[-1])
        with torch._C._DisableAutocast():
            loss.backward()
        return loss

    if isinstance(optimizer, torch.optim.LBFGS):
        optimizer.step(closure)
    else:
        closure()
        optimizer.step()
    optimizer.zero_grad()
    return map_leaves(_detach, results[0])


class _Whole:
    """What is captured.

    With the outputs it returns a bit for each parameter that it updated, and the gradients of the
    leaves that the optimizer does not hold.
    """

    def __init__(self, optimizer: Any, trained: list[_Trained]) -> None:
        self.optimizer, self.trained = optimizer, trained

    def __call__(self, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        recorder = Recorder.current()
        if recorder is None:
            return _step_apart(model, self.optimizer, args, kwargs), 0, ()
        outputs, updated = observed(model, *args, **kwargs), 0
        with torch._C._DisableAutocast():
            found = {id(pair[0]): pair for pair in recorder.differentiate(_loss_of(outputs))}
            with torch.no_grad():
                for position, item in enumerate(self.trained):
                    recorder.fix(item.parameter)
                    if pair := found.pop(id(item.parameter), None):
                        item.rule.update(*pair, item.state)
                        updated |= 1 << position
        return observed(map_leaves, _detach, outputs), updated, tuple(found.values())


def _is_pytorchs(function: Any) -> bool:
    module = getattr(function, "__globals__", {}).get("__name__", "")
    wrapped = getattr(function, "__wrapped__", None)
    return module.startswith("torch.") and (wrapped is None or _is_pytorchs(wrapped))


class _Arrangement:
    """The optimizer's groups, parameters and state, for as long as the guards hold."""

    def __init__(self, optimizer: Any, before: _Arrangement | None) -> None:
        self.rules: list[Rule] = []
        self.trained: list[_Trained] = []
        # State that is not the optimizer's until its parameter first gets a gradient.
        self.unborn: dict[torch.Tensor, State] = {}
        self._guards: list[Guard] = []
        self.is_plain = self._read(optimizer, before)
        self.checklist = Checklist(self._guards)
        self.key = [
            (item.rule, item.rule.form, id(item.parameter), *map(id, item.state.values()))
            for item in self.trained
        ]
        self.counters: dict[int, list[torch.Tensor]] = {}

    def _same(self, fetch: int, owner: Any, key: Any) -> Any:
        value = owner[key] if fetch == ITEM else getattr(owner, key)
        self._guards.append(Guard(fetch, SAME, owner, key, value))
        return value

    def _length(self, container: Any, length: int) -> None:
        self._guards.append(Guard(OWNER, TYPE, container, None, type(container), number=length))

    def _items(self, items: list[Any]) -> list[Any]:
        self._length(items, len(items))
        return [self._same(ITEM, items, position) for position in range(len(items))]

    def _is_empty(self, hooks: Any) -> bool:
        if hooks is not None:
            self._length(hooks, 0)
        return not hooks

    def _has_own_step(self, optimizer: Any) -> bool:
        """Whether `step` is PyTorch's, through all that wraps it. A scheduler's wrapper is."""
        step, space = self._same(ATTRIBUTE, type(optimizer), "step"), vars(optimizer)
        if "step" not in space:
            self._guards.append(Guard(ITEM, ABSENT, space, "step"))
        elif not _is_pytorchs(self._same(ITEM, space, "step")):
            return False
        return _is_pytorchs(step)

    def _read(self, optimizer: Any, before: _Arrangement | None) -> bool:
        kind, space = RULES.get(type(optimizer)), vars(optimizer)
        if kind is None or not self._has_own_step(optimizer):
            return False
        hooks = [
            self._same(ITEM, space, f"_optimizer_step_{when}_hooks") for when in ("pre", "post")
        ]
        hooks += [optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks]
        groups = self._items(self._same(ITEM, space, "param_groups"))
        if not all(map(self._is_empty, hooks)) or not all(map(kind.takes, groups)):
            return False
        states = self._same(ITEM, space, "state")
        self._length(states, len(states))
        for group in groups:
            known = [rule for rule in (before.rules if before else ()) if rule.group is group]
            self.rules.append(known[0] if known else kind(group))
            self.rules[-1].refresh()
            for parameter in self._items(self._same(ITEM, group, "params")):
                if not self._add(parameter, self.rules[-1], states, before):
                    return False
        return len({item.parameter for item in self.trained}) == len(self.trained) > 0

    def _add(self, parameter: Any, rule: Rule, states: Any, before: _Arrangement | None) -> bool:
        self._guards.append(Guard(ATTRIBUTE, SAME, parameter, "grad", None))
        if not parameter.requires_grad:
            return not self._same(ATTRIBUTE, parameter, "requires_grad")
        hooks = [
            self._same(ATTRIBUTE, parameter, name)
            for name in ("_backward_hooks", "_post_accumulate_grad_hooks")
        ]
        if not all(map(self._is_empty, hooks)) or not parameter.is_floating_point():
            return False
        names, state = rule.state_names(), {}
        own = self._same(ITEM, states, parameter) if parameter in states else {}
        if own and all(isinstance(own.get(name), torch.Tensor) for name in names):
            state = {name: self._same(ITEM, own, name) for name in names}
        elif names and (own or rule.starts_apart):
            return False
        elif names:
            self._length(own, 0)
            state = before.unborn.get(parameter, {}) if before else {}
            fits = tuple(state) == names and state[names[-1]].is_same_size(parameter)
            fits = fits and state[names[-1]].type() == parameter.type()
            state = self.unborn[parameter] = state if fits else rule.first_state(parameter)
        self.trained.append(_Trained(parameter, rule, state))
        return True

    def count_step(self, optimizer: Any, updated: int) -> None:
        if updated not in self.counters:
            items = [item for n, item in enumerate(self.trained) if updated >> n & 1]
            for item in items:
                if item.parameter in self.unborn:
                    optimizer.state[item.parameter].update(self.unborn.pop(item.parameter))
            self.counters[updated] = [item.state["step"] for item in items if "step" in item.state]
        if others := _native.count_steps(self.counters[updated]):
            torch._foreach_add_(others, 1)

    @functools.cached_property
    def counts_gpu_steps_on_host(self) -> bool:
        steps = ((item.parameter, item.state.get("step")) for item in self.trained)
        return any(step is not None and step.device != owner.device for owner, step in steps)


class TrainStep:
    def __init__(self, model: Callable[..., Any], optimizer: Any, rng: str, strict: bool) -> None:
        self._model, self._optimizer, self._options = model, optimizer, Options(rng, strict)
        self._ledger = self._options.ledger
        # Its hooks must see every backward pass, and what it wraps may be fused.
        self._is_parallel = isinstance(model, torch.nn.parallel.DistributedDataParallel)
        self._fused = model if self._is_parallel else fuse_with(model, self._options)
        self._arrangement: _Arrangement | None = None
        self._whole: Fused | None = None

    def _arrange(self) -> _Arrangement:
        self._optimizer.zero_grad()
        before, found = self._arrangement, _Arrangement(self._optimizer, self._arrangement)
        if found.is_plain and not (before and before.is_plain and before.key == found.key):
            target = functools.partial(_Whole(self._optimizer, found.trained), self._model)
            self._whole = Fused(Fuser(target, dataclasses.replace(self._options, role="step")))
        self._arrangement = found
        return found

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            with torch.enable_grad():
                return self(*args, **kwargs)
        found = self._arrangement
        if not (
            found
            and found.is_plain
            and found.checklist.check() is not None
            and all(map(Rule.refresh, found.rules))
        ):
            found = self._arrange()
        goes_further = False
        for argument in args:
            goes_further |= getattr(argument, "requires_grad", False) is True
        if self._is_parallel or goes_further or not found.is_plain or self._whole is None:
            return _step_apart(self._fused, self._optimizer, args, kwargs)
        if found.counts_gpu_steps_on_host and torch._C._cuda_isCurrentStreamCapturing():
            raise RuntimeError("to capture a step in a CUDA graph, give Adam capturable=True")
        outputs, updated, others = self._whole(*args, **kwargs)
        if others:
            tensors, gradients = zip(*others, strict=True)
            torch.autograd.backward(tensors, gradients)
        found.count_step(self._optimizer, updated)
        # Schedulers look for this.
        self._optimizer._opt_called = True
        return outputs


def train_step(
    model: Callable[..., Any],
    optimizer: torch.optim.Optimizer,
    *,
    rng: str | None = None,
    strict: bool | None = None,
) -> Callable[..., Any]:
    """Returns a function that runs the model, differentiates its first output and updates.

    It returns the model's outputs, detached, and leaves each trained parameter's `grad` as None.

    Args:
        model: A module or function whose first output is a scalar loss.
        optimizer: It keeps all the state. SGD, Adam and AdamW are fused with the backward pass, and
            any other gets its own `step()`.
        rng: As for `fuse`. By default, what `model` was fused with, or else "torch".
        strict: Likewise, or else False.
    """
    fuser = fuser_of(model)
    rng = (fuser.options.rng if fuser else "torch") if rng is None else rng
    strict = bool(fuser and fuser.options.strict) if strict is None else bool(strict)
    check_options(model, rng)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
    return TrainStep(fuser.target if fuser else model, optimizer, rng, strict)
