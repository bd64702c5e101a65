"""From gradients to new parameters, as ops that a trace can hold: unscaling, clipping, updating."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fusewright.core.graph import working_dtype
from fusewright.training.arrangement import Trained

Tensor = torch.Tensor

# As in clip_grad_norm_.
_NORM_FLOOR = 1e-6


class Update(NamedTuple):
    trained: list[Trained]
    scale: Tensor | None
    max_norm: float | None

    @torch.no_grad()
    def apply(self, gradients: Sequence[Tensor | None]) -> tuple[int, Tensor | None, Tensor | None]:
        """Returns a bit for each parameter that had a gradient, the gradients' norm, and 1.0 if
        they overflowed or else 0.0."""
        given = {n: x.to(working_dtype(x.dtype)) for n, x in enumerate(gradients) if x is not None}
        norm = overflows = None
        if given and self.scale is not None:
            overflows = ~torch.stack([x.isfinite().all() for x in given.values()]).all()
            inverse = self.scale.double().reciprocal().float().reshape(())
            given = {n: x * inverse for n, x in given.items()}
        if given and self.max_norm is not None:
            norm = torch.stack([x.square().sum() for x in given.values()]).sum().sqrt()
            factor = (self.max_norm / (norm + _NORM_FLOOR)).clamp(max=1)
            given = {n: x * factor for n, x in given.items()}
        for position, gradient in given.items():
            parameter, rule, state = self.trained[position]
            rule.update(parameter, gradient, state, overflows)
        updated = sum(1 << position for position in given)
        return updated, norm, None if overflows is None else overflows.float()
