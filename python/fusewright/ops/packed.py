"""Recurrent layers on packed sequences, which their loops take padded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright.core.targets import Gpu
from fusewright.ops.loops import Moved
from fusewright.ops.recurrent import State, as_loops, layers, loop

Tensor = torch.Tensor

_LIBRARY = torch.library.Library("fusewright", "FRAGMENT")
_LIBRARY.define(
    "packed_layers(str cell, Tensor data, Tensor rows, Tensor places, Tensor[] starts,"
    " Tensor[] weights, int count, bool is_two_way) -> Tensor[]"
)


def layout(batch_sizes: Tensor) -> tuple[Tensor, Tensor]:
    """For each step and sample its packed row, or -1; and for each row its place among those."""
    is_real = torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]
    places = is_real.flatten().nonzero()[:, 0]
    return (is_real.flatten().cumsum(0) - 1).view_as(is_real).masked_fill_(~is_real, -1), places


def _ragged(
    lengths: Tensor,
    name: str,
    given: Tensor,
    state: State,
    weights: Sequence[Tensor],
    backwards: bool,
) -> tuple[Tensor, State]:
    """Either direction meets a sample's own steps first, and then its padding."""
    steps, samples = given.shape[:2]
    step = torch.arange(steps, device=given.device)[:, None]
    sample = torch.arange(samples, device=given.device)
    if name == "rnn_relu":
        # Its states might overflow in the padding, and their gradients of 0 become NaN.
        given = given.masked_fill((step >= lengths)[..., None], -torch.inf)

    def rolled(x: Tensor, shift: Tensor) -> Tensor:
        there, back = (((step + by) % steps * samples + sample).flatten() for by in (-shift, shift))
        moved: Tensor = Moved.apply(x.flatten(0, 1), there, back)
        return torch.unflatten(moved, 0, (steps, samples))

    is_last = step == (steps - lengths if backwards else lengths - 1)
    outputs, ends = loop(
        name,
        rolled(given, steps - lengths) if backwards else given,
        state,
        weights,
        backwards,
        lambda x: x.masked_fill(~is_last[..., None], 0).sum(0),
    )
    return rolled(outputs, lengths) if backwards else outputs, ends


@torch.library.impl(_LIBRARY, "packed_layers", "CompositeImplicitAutograd")
def packed_layers(
    name: str,
    data: Tensor,
    rows: Tensor,
    places: Tensor,
    starts: Sequence[Tensor],
    weights: Sequence[Tensor],
    count: int,
    is_two_way: bool,
) -> list[Tensor]:
    """`rows` and `places` are from `layout`. It gives the packed outputs, and the last states."""
    padded = Moved.apply(data, rows.flatten(), places).unflatten(0, rows.shape)
    start: Any = starts if name == "lstm" else starts[0]
    sweep = functools.partial(_ragged, (rows >= 0).sum(0))
    outputs, *ends = layers(
        sweep, name, padded, start, weights, None, count, 0.0, False, is_two_way, False
    )
    return [Moved.apply(outputs.flatten(0, 1), places, rows.flatten()), *ends]


def with_loops(gpu: Gpu | None) -> dict[str, Callable[..., Any]]:
    return as_loops(gpu) | {"packed_layers": packed_layers}
