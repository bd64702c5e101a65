"""Parts autograd's graph of a trace, so that its outputs stand to each other as in eager.

An output that another is computed from must be a tensor of the caller's graph in between, for hooks
and for `autograd.grad`. Outputs that share nothing must be free to go backward one after the other.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.autograd.graph import GradientEdge

from fusewright.core.errors import UncapturableError
from fusewright.core.symbols import hint_of
from fusewright.ops.loops import runs_users_python

# A node, and which of its operation's results is meant.
Edge = tuple[Any, int]
# Each piece of a backward pass is a call from Python, with a capture of its own.
_MOST_PIECES = 8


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
        if runs_users_python(node) and node not in part.nodes:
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
    if any(runs_users_python(node) for part in parts for node in part.nodes):
        for part in parts:
            _check_cuts(part, edges, numbers)
    return parts


def key_of(edge: Edge) -> tuple[int, int]:
    """It names an edge, and does not keep the node alive."""
    return edge[0]._sequence_nr(), edge[1]


def bucket_cuts(
    outputs: Sequence[GradientEdge], bucket_bytes: int, may_cut: Container[tuple[int, int]]
) -> list[Edge]:
    """Further edges at which to part the graph, so that gradients come a bucket at a time.

    Each is the only way from the nodes after it to those before it, and has a key in `may_cut`.
    """
    whole = reach(edge.node for edge in outputs)
    if any(runs_users_python(node) for node in whole.nodes):
        return []
    left = {
        leaf: hint_of(leaf.variable.numel()) * leaf.variable.element_size() for leaf in whole.leaves
    }
    wanted, ready = max(bucket_bytes, sum(left.values()) // _MOST_PIECES), 0
    given = {(edge.node, edge.output_nr) for edge in outputs}
    cuts, open_edges = list[Edge](), set[Edge]()
    for node in sorted(whole.nodes, key=lambda node: -node._sequence_nr()):
        open_edges = {edge for edge in open_edges if edge[0] is not node}
        for edge in node.next_functions:
            ready += left.pop(edge[0], 0)
            if edge[0] in whole.nodes:
                open_edges.add(edge)
        if ready >= wanted and left and len(open_edges) == 1:
            [edge] = open_edges
            if edge not in given and key_of(edge) in may_cut:
                cuts.append(edge)
                given.add(edge)
                ready = 0
    return cuts
