"""The backend of `torch.compile(model, backend="fusewright")`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright.wrappers import fuse


def compile_graph(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` are the keywords of `fuse`."""
    # The graph's code may be generated lazily, which a capture would take for a side effect.
    torch.fx._lazy_graph_module._LazyGraphModule.force_recompile(graph)
    return fuse(graph.forward, **(options or {}))
