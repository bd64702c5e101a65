"""A peer in CUDA graphs. Each set of inputs has its own, so that no call copies them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fusewright.core.trees import leaves

_WARM_UPS = 3


def _key(inputs: Any) -> tuple[Any, ...]:
    return tuple(x.data_ptr() if torch.is_tensor(x) else x for x in leaves(inputs))


class Graphed(torch.nn.Module):
    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self._stream = model, torch.cuda.Stream()
        self.forget()

    def forget(self) -> None:
        self._graphs: dict[tuple[Any, ...], torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, sets: list[list[Any]]) -> None:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            for _ in range(0 if self._graphs else _WARM_UPS):
                self.model(*sets[0])
            for inputs in sets:
                if _key(inputs) not in self._graphs:
                    graph = self._graphs[_key(inputs)] = torch.cuda.CUDAGraph()
                    graph.capture_begin(self._pool)
                    self.model(*inputs)
                    graph.capture_end()
        torch.cuda.synchronize()

    def __call__(self, *inputs: Any) -> None:
        """It is only timed, so its outputs stay in the graph's memory."""
        if _key(inputs) not in self._graphs:
            self.capture([list(inputs)])
        self._graphs[_key(inputs)].replay()
