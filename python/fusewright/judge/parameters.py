"""Matches a candidate's parameters and buffers with the task's by initial value, perturbs them, and
takes their gradients."""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from fusewright.core.trees import map_leaves, tensors_in

_FINGERPRINTED_ELEMENTS = 1 << 14
# What a layer with a ReLU takes from a signal, as PyTorch initialises it.
_GAIN, _FEWEST_LAYERS = 2.5, 4


class Held(NamedTuple):
    name: str
    is_parameter: bool
    value: str
    elements: int = 1


class Match(NamedTuple):
    """Tensors that all start equal, and so are perturbed alike: none needs a partner of its own."""

    task: list[str]
    candidate: list[str]


def floating_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    named = dict(model.named_parameters()) | dict(model.named_buffers())
    return {name: x for name, x in named.items() if x.is_floating_point() and x.numel()}


def _fingerprint(tensor: torch.Tensor) -> str:
    sample = tensor.detach().reshape(-1)[:: tensor.numel() // _FINGERPRINTED_ELEMENTS | 1]
    values = hashlib.sha256(sample.double().cpu().numpy().tobytes()).hexdigest()
    return f"{tensor.dtype} {tensor.numel()} {values}"


def inventory(model: nn.Module) -> list[Held]:
    return [
        Held(name, isinstance(tensor, nn.Parameter), _fingerprint(tensor), tensor.numel())
        for name, tensor in floating_tensors(model).items()
    ]


def matched(task: list[Held], candidate: list[Held]) -> tuple[list[Match], list[str]]:
    """The matches, and the task's names that have none."""
    keys: list[Callable[[Held], Hashable]] = [
        lambda held: (held.name, held.value),
        lambda held: (held.is_parameter, held.value),
        lambda held: held.value,
    ]
    matches: list[Match] = []
    for key in keys:
        groups: dict[Hashable, Match] = collections.defaultdict(lambda: Match([], []))
        for held in task:
            groups[key(held)].task.append(held.name)
        for held in candidate:
            groups[key(held)].candidate.append(held.name)
        whole = {k: group for k, group in groups.items() if len(group.task) == len(group.candidate)}
        matches += whole.values()
        task, candidate = ([h for h in side if key(h) not in whole] for side in (task, candidate))
    return matches, [held.name for held in task]


@torch.no_grad()
def perturb(model: nn.Module, seeds: Mapping[str, int]) -> None:
    """Signs and scattered zeros stay, so a variance is still positive and a mask is still one."""
    tensors = floating_tensors(model)
    for name, seed in seeds.items():
        tensor = tensors[name]
        generator = torch.Generator(tensor.device).manual_seed(seed)
        noise = torch.rand(tensor.numel(), generator=generator, device=tensor.device)
        noise = noise.view(tensor.shape)
        tensor.copy_(tensor * (0.5 + noise) if tensor.any() else noise - 0.5)


def deep_weights(model: nn.Module) -> list[str]:
    """Those of a model with so many layers that a fault in the first may fade before the last."""
    names = [name for name, x in model.named_parameters() if x.dim() > 1 and x.is_floating_point()]
    return names if len(names) >= _FEWEST_LAYERS else []


@torch.no_grad()
def amplify(model: nn.Module, names: Sequence[str]) -> None:
    for name, tensor in floating_tensors(model).items():
        if name in names:
            tensor.mul_(_GAIN)


def _mix(output: torch.Tensor) -> torch.Tensor:
    """Irregular values that every dtype holds exactly, made without a generator."""
    places = torch.arange(output.numel(), device=output.device) % 65521
    return ((places * places % 65521 % 31 - 12) / 8).view(output.shape).to(output.dtype)


class Probe(nn.Module):
    """Gives something else of a model than its outputs, for some groups of its tensors."""

    def __init__(self, model: nn.Module, groups: Sequence[Sequence[str]]) -> None:
        super().__init__()
        self.model, self.groups = model, groups


class Updated(Probe):
    """Gives each group's sum after a call."""

    def forward(self, *inputs: Any) -> list[torch.Tensor]:
        self.model(*inputs)
        named = floating_tensors(self.model)
        return [torch.stack([named[n].reshape(-1) for n in names]).sum(0) for names in self.groups]


class Differentiated(Probe):
    """Gives the gradients of a fixed mix of a model's outputs: for each floating input, and then
    summed over each group of parameters."""

    def forward(self, *inputs: Any) -> list[torch.Tensor]:
        def tracked(leaf: Any) -> Any:
            is_float = isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
            return leaf.detach().requires_grad_() if is_float else leaf

        inputs, named = map_leaves(tracked, inputs), floating_tensors(self.model)
        groups = [[x] for x in tensors_in(inputs) if x.requires_grad]
        groups += [[named[name] for name in names] for names in self.groups]
        wanted = [x for group in groups for x in group if x.requires_grad]
        with torch.enable_grad():
            # A model may change its inputs in place, which a leaf would refuse.
            given = map_leaves(lambda x: x.clone() if torch.is_tensor(x) else x, inputs)
            outputs = [y for y in tensors_in(self.model(*given)) if y.requires_grad]
        if not outputs:
            raise RuntimeError("no output has a gradient")
        found = torch.autograd.grad(outputs, wanted, list(map(_mix, outputs)), allow_unused=True)
        gradients = {id(x): g for x, g in zip(wanted, found, strict=True) if g is not None}
        return [
            sum(
                (gradients[id(x)].reshape(-1) for x in group if id(x) in gradients),
                group[0].new_zeros(group[0].numel()),
            )
            for group in groups
        ]
