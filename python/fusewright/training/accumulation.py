"""The gradients of the calls since the last update, in buffers that a plan can add to."""

from __future__ import annotations

from collections.abc import Iterator

import torch


def _positions_in(bits: int) -> Iterator[int]:
    return (position for position in range(bits.bit_length()) if bits >> position & 1)


class Totals:
    """Between calls, a parameter's `grad` is its total, as in the usual loop."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self._parameters = parameters
        self.buffers = [torch.zeros_like(parameter) for parameter in parameters]
        # A bit for each parameter that has a gradient. The others' buffers hold zeros.
        self.held = 0

    def adopt(self) -> None:
        """Takes in what others have done to `grad`: a backward pass of their own, or zero_grad."""
        pairs = zip(self._parameters, self.buffers, strict=True)
        for position, (parameter, total) in enumerate(pairs):
            gradient, bit = parameter.grad, 1 << position
            if gradient is None and self.held & bit:
                total.zero_()
            elif gradient is not None and gradient is not total:
                parameter.grad = total.copy_(gradient.detach().to_dense())
            self.held = self.held & ~bit if gradient is None else self.held | bit

    def add(self, gradients: list[torch.Tensor | None]) -> int:
        """To be traced. Returns a bit for each gradient."""
        given = {n: gradient for n, gradient in enumerate(gradients) if gradient is not None}
        for position, gradient in given.items():
            self.buffers[position].add_(gradient)
        return sum(1 << position for position in given)

    def empty_into(
        self, gradients: list[torch.Tensor | None], held: int
    ) -> list[torch.Tensor | None]:
        """To be traced. Returns the gradients plus the totals, and leaves those zero."""
        sums = list(gradients)
        for position in _positions_in(held):
            total, gradient = self.buffers[position], gradients[position]
            sums[position] = total.clone() if gradient is None else total + gradient
            total.zero_()
        return sums

    def note_added(self, added: int) -> None:
        for position in _positions_in(added & ~self.held):
            self._parameters[position].grad = self.buffers[position]
        self.held |= added

    def note_emptied(self) -> None:
        for position in _positions_in(self.held):
            self._parameters[position].grad = None
        self.held = 0
