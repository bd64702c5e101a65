"""What a fused update assumes of a PyTorch optimizer, and the guards on that."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch.optim import optimizer as optimizers

from fusewright import _native
from fusewright.core.guards import ABSENT, ATTRIBUTE, ITEM, OWNER, SAME, TYPE, Checklist, Guard
from fusewright.training.optimizers import RULES, Rule, State


class Trained(NamedTuple):
    parameter: torch.Tensor
    rule: Rule
    state: State


def _is_pytorchs(function: Any) -> bool:
    module = getattr(function, "__globals__", {}).get("__name__", "")
    wrapped = getattr(function, "__wrapped__", None)
    return module.startswith("torch.") and (wrapped is None or _is_pytorchs(wrapped))


class Arrangement:
    """The optimizer's groups, parameters and state, for as long as the guards hold."""

    def __init__(self, optimizer: Any, scaler: Any, before: Arrangement | None) -> None:
        self.scaler = scaler
        # The scaler's factor, if it is enabled.
        self.scale: torch.Tensor | None = None
        self.rules: list[Rule] = []
        self.trained: list[Trained] = []
        # State that is not the optimizer's until its parameter first gets a gradient.
        self.unborn: dict[torch.Tensor, State] = {}
        self._guards: list[Guard] = []
        self._parameters: list[torch.Tensor] = []
        self.is_plain = self._read_scaler(optimizer) and self._read(optimizer, before)
        self._checklist = Checklist(self._guards)
        self._no_gradients = Checklist(
            Guard(ATTRIBUTE, SAME, parameter, "grad", None) for parameter in self._parameters
        )
        self.key = (
            [
                (item.rule, item.rule.form, id(item.parameter), *map(id, item.state.values()))
                for item in self.trained
            ],
            id(self.scale),
        )
        self.counters: dict[int, list[torch.Tensor]] = {}

    def holds(self) -> bool:
        """Also takes in changed hyperparameters."""
        return (
            self.is_plain
            and self._checklist.check() is not None
            and all(map(Rule.refresh, self.rules))
        )

    def has_no_gradients(self) -> bool:
        return self.is_plain and self._no_gradients.check() is not None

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

    def _read_scaler(self, optimizer: Any) -> bool:
        scaler = self.scaler
        if scaler is None or not self._same(ATTRIBUTE, scaler, "_enabled"):
            return True
        if not all(_is_pytorchs(getattr(scaler, name)) for name in ("scale", "step", "update")):
            return False
        if scaler._scale is None:
            device = optimizer.param_groups[0]["params"][0].device
            scaler.scale(torch.ones((), device=device))
        self.scale = self._same(ATTRIBUTE, scaler, "_scale")
        # The scalers of sharded models also gather the overflows of the other ranks.
        return type(scaler).unscale_ is torch.amp.GradScaler.unscale_

    def _read(self, optimizer: Any, before: Arrangement | None) -> bool:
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

    def _add(self, parameter: Any, rule: Rule, states: Any, before: Arrangement | None) -> bool:
        self._parameters.append(parameter)
        if not parameter.requires_grad:
            return not self._same(ATTRIBUTE, parameter, "requires_grad")
        hooks = [
            self._same(ATTRIBUTE, parameter, name)
            for name in ("_backward_hooks", "_post_accumulate_grad_hooks")
        ]
        if not all(map(self._is_empty, hooks)) or not parameter.is_floating_point():
            return False
        if self.scale is not None and parameter.dtype == torch.float16:
            return False  # The scaler refuses it, in its own words.
        names, state = rule.state_names(), {}
        own = self._same(ITEM, states, parameter) if parameter in states else {}
        self._place_counter(own, parameter)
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
            self._place_counter(state, parameter)
        self.trained.append(Trained(parameter, rule, state))
        return True

    def _place_counter(self, state: State, parameter: torch.Tensor) -> None:
        """Only the device knows whether the scaler skips a step, so it does the counting."""
        if self.scale is not None and isinstance(state.get("step"), torch.Tensor):
            state["step"] = state["step"].to(parameter.device)

    def count_step(self, optimizer: Any, updated: int) -> None:
        if updated not in self.counters:
            items = [item for n, item in enumerate(self.trained) if updated >> n & 1]
            for item in items:
                if item.parameter in self.unborn:
                    optimizer.state[item.parameter].update(self.unborn.pop(item.parameter))
            counted = [item.state["step"] for item in items if "step" in item.state]
            self.counters[updated] = counted if self.scale is None else []
        if others := _native.count_steps(self.counters[updated]):
            torch._foreach_add_(others, 1)
        # Schedulers look for this.
        optimizer._opt_called = True

    @functools.cached_property
    def counts_gpu_steps_on_host(self) -> bool:
        steps = ((item.parameter, item.state.get("step")) for item in self.trained)
        return any(step is not None and step.device != owner.device for owner, step in steps)
