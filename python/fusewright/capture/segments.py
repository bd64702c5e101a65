"""Parts autograd's graph of a trace, so that its outputs stand to each other as in eager.

An output that another is computed from must be a tensor of the caller's graph in between, for hooks
and for `autograd.grad`. Outputs that share nothing must be free to go backward one after the other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from fusewright.core.errors import UncapturableError

# A node, and which of its operation's results is meant.
Edge = tuple[Any, int]


@dataclass
class Part:
    """What lies between some outputs and the leaves or other outputs that they come from."""

    outputs: list[int]
    # Dicts keep the order, and so the order of the plan's results.
    nodes: dict[Any, None] = field(default_factory=dict)
    leaves: dict[Any, None] = field(default_factory=dict)
    upstream: dict[int, None] = field(default_factory=dict)

    def absorb(self, other: Part) -> None:
        self.outputs += other.outputs
        self.nodes |= other.nodes
        self.leaves |= other.leaves
        self.upstream |= other.upstream


def reach(starts: Iterable[Any], stop_at: Callable[[Edge], int | None] = lambda _: None) -> Part:
    part, pending = Part([]), list(starts)
    while pending:
        node = pending.pop()
        if hasattr(node, "variable"):
            part.leaves[node] = None
        elif node not in part.nodes:
            part.nodes[node] = None
            for edge in node.next_functions:
                if (output := stop_at(edge)) is not None:
                    part.upstream[output] = None
                elif edge[0] is not None:
                    pending.append(edge[0])
    return part


def _check_cuts(part: Part, edges: Sequence[GradientEdge], numbers: dict[Edge, int]) -> None:
    """Autograd runs what lies behind an upstream output, with no gradient, if that leads to another
    of the part's inputs. Python's backward functions would take that for a gradient of zeros."""
    behind = reach(edges[output].node for output in part.upstream)
    for node in behind.nodes:
        if isinstance(node, BackwardCFunction) and node not in part.nodes:
            further = reach([node])
            passed = {numbers.get(edge) for each in further.nodes for edge in each.next_functions}
            if further.leaves.keys() & part.leaves.keys() or passed & part.upstream.keys():
                raise UncapturableError(
                    "an autograd.Function lies between an input and two outputs, one of which "
                    "is computed from the other",
                    "return the first one detached",
                )


def partition(edges: Sequence[GradientEdge]) -> list[Part]:
    """Each part comes after those of the outputs upstream of it."""
    numbers = {(edge.node, edge.output_nr): number for number, edge in enumerate(edges)}
    own = [reach([edge.node], numbers.get) for edge in edges]
    waiting, done, parts = list(range(len(edges))), set[int](), list[Part]()
    while waiting:
        ready = [number for number in waiting if done.issuperset(own[number].upstream)]
        level: list[Part] = []
        for number in ready:
            own[number].outputs.append(number)
            sharing = [
                part for part in level if not part.nodes.keys().isdisjoint(own[number].nodes)
            ]
            first, *others = *sharing, own[number]
            for other in others:
                first.absorb(other)
            level = [part for part in level if all(part is not each for each in sharing)] + [first]
        parts += level
        done.update(ready)
        waiting = [number for number in waiting if number not in done]
    if any(isinstance(node, BackwardCFunction) for part in parts for node in part.nodes):
        for part in parts:
            _check_cuts(part, edges, numbers)
    return parts
