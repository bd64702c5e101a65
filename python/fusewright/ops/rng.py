"""Gives each random draw its place in a Philox stream: PyTorch's CUDA stream, or our own."""

from __future__ import annotations

import torch

from fusewright.core.errors import SuppliedDrawError
from fusewright.core.graph import Graph, Node
from fusewright.core.targets import Gpu
from fusewright.ops.frame import Frame

_BLOCK_THREADS = 256
BLOCK_BYTES = 16
# The stream that kernels/cpu/cpu_draws.h generates fastest.
_CPU_THREADS = 8
# PyTorch splits a draw whose byte offsets do not fit 32 bits, and seeds each part anew.
_LARGEST_OFFSET = 2**31 - 1


class Draws:
    """The draws of one graph. Each run of them between PyTorch's own shares one seed."""

    def __init__(self, graph: Graph, rng: str, gpu: Gpu | None) -> None:
        self.gpu = gpu
        self._graph, self._follows_torch = graph, rng == "torch"
        self.restart()

    def restart(self) -> None:
        self._seed = self._graph.add("seed", torch.bool, (), opaque=True)

    def draw(
        self, op: str, output: torch.Tensor, frame: Frame, dtype: torch.dtype, width: int | None = 1
    ) -> Node:
        """Draws for `output`. A `width` of None is a layout that PyTorch alone can follow."""
        if not self._follows_torch:
            width, threads = (BLOCK_BYTES // dtype.itemsize, 1) if self.gpu else (1, _CPU_THREADS)
        elif not self.gpu:
            raise SuppliedDrawError('PyTorch\'s CPU generator is serial; rng="fast" fuses draws')
        elif width is None or (output.numel() - 1) * output.element_size() >= _LARGEST_OFFSET:
            raise SuppliedDrawError('its order cannot be reproduced; rng="fast" fuses it')
        else:
            blocks = self.gpu.threads_per_multiprocessor // _BLOCK_THREADS
            threads = self.gpu.multiprocessors * blocks * _BLOCK_THREADS
        attributes = f"width={width} threads={threads}"
        return self._graph.add(op, dtype, frame.node_shape, [self._seed], attributes)
