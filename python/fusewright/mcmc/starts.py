"""Where the chains start: at the user's points, or at random ones of the user's shapes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy
import torch

from fusewright.core.trees import tensors_in
from fusewright.mcmc import memory
from fusewright.mcmc.space import Space
from fusewright.mcmc.state import MOST_CHAINS, check_count

Tensor = torch.Tensor

_MOST_RANK, _DEFAULT_CHAINS = 4, 4
# As in Stan.
_RADIUS = 2
_WORDS_IN_A_BLOCK = 4


class Start(NamedTuple):
    space: Space
    position: Tensor
    # If so, the position is yet to be drawn.
    is_random: bool


def _label(name: str | None) -> str:
    return "init" if name is None else f"init[{name!r}]"


def _at_points(named: dict[Any, Tensor], constraints: Any, chains: int | None) -> Start:
    first = next(iter(named.values()))
    for name, value in named.items():
        if value.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"{_label(name)} is float32 or float64, not {value.dtype}")
        if not (value.is_cpu or value.is_cuda):
            raise ValueError(f"{_label(name)} is on {value.device}, not on a CPU or a CUDA device")
        if not 1 <= value.dim() <= 1 + _MOST_RANK or not value.numel():
            raise ValueError(
                f"{_label(name)} has shape {tuple(value.shape)}: it needs an axis of chains, at "
                f"most {_MOST_RANK} more, and none that is empty"
            )
        if (len(value), value.dtype, value.device) != (len(first), first.dtype, first.device):
            raise ValueError(
                f"{_label(name)} differs from the first in its chains, dtype or device"
            )
    if chains not in (None, len(first)):
        raise ValueError(f"chains is {chains}, and the first axis of init has {len(first)}")
    space = Space.of({name: tuple(x.shape[1:]) for name, x in named.items()}, constraints, first)
    return Start(space, space.free({name: x.detach() for name, x in named.items()}), False)


def _of_shapes(named: dict[Any, Any], constraints: Any, chains: int | None, data: Any) -> Start:
    shapes = {name: (x,) if isinstance(x, int) else x for name, x in named.items()}
    for name, shape in shapes.items():
        if not isinstance(shape, tuple | list) or not all(type(size) is int for size in shape):
            raise TypeError(
                "init is a tensor with a leading axis of chains, a shape, or a dict of only "
                f"tensors or only shapes; {_label(name)} is a {type(shape).__name__}"
            )
        if len(shape) > _MOST_RANK or min(shape, default=1) < 1:
            raise ValueError(
                f"{_label(name)} is {shape}: a shape has at most {_MOST_RANK} axes, and none empty"
            )
    chains = _DEFAULT_CHAINS if chains is None else chains
    check_count("chains", chains, 1, MOST_CHAINS)
    given = tensors_in(data)
    dtypes = {x.dtype for x in given if x.is_floating_point()} or {torch.get_default_dtype()}
    like = torch.empty(
        (),
        dtype=torch.float64 if torch.float64 in dtypes else torch.float32,
        device=next((x.device for x in given if x.is_cuda), None),
    )
    space = Space.of({name: tuple(shape) for name, shape in shapes.items()}, constraints, like)
    memory.require(chains * space.dimensions * like.element_size(), like.device)
    return Start(space, like.new_zeros(chains, space.dimensions), True)


def start_of(init: Any, constraints: Any, chains: int | None = None, data: Any = None) -> Start:
    named = dict(init) if isinstance(init, Mapping) else {None: init}
    if isinstance(init, Mapping) and not (named and all(isinstance(name, str) for name in named)):
        raise TypeError("a dict for init has one name or more, which are strings")
    if all(isinstance(value, Tensor) for value in named.values()):
        return _at_points(named, constraints, chains)
    return _of_shapes(named, constraints, chains, data)


def random_positions(like: Tensor, seed: int, first_chain: int, attempt: int) -> Tensor:
    """A chain's depends on its number, and not on how many chains there are."""
    chains, dimensions = like.shape
    blocks = -(-dimensions // _WORDS_IN_A_BLOCK)
    words = numpy.random.Philox(key=attempt << 64 | seed, counter=first_chain * blocks)
    drawn = numpy.random.Generator(words).uniform(
        -_RADIUS, _RADIUS, (chains, blocks * _WORDS_IN_A_BLOCK)
    )
    return torch.from_numpy(drawn[:, :dimensions]).to(like).contiguous()
