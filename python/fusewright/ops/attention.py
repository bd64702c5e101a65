"""PyTorch's fused kernels for `scaled_dot_product_attention`, and their gradients."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch._ops import OpOverload

from fusewright.core.errors import LibraryError
from fusewright.core.graph import Node
from fusewright.core.layouts import Layout
from fusewright.core.sizes import Size, divide, example
from fusewright.core.storage import Array
from fusewright.core.symbols import layout_of
from fusewright.core.targets import Gpu
from fusewright.ops.frame import Frame
from fusewright.ops.registry import Call, translates

_KINDS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
KERNELS = [f"_scaled_dot_product_{kind}" for kind in _KINDS]

HOPPER = 90
# As in src/skeletons/attention/attention.c.
_WIDTH_STEP, _WIDEST, _WIDEST_WITH_GRADIENT = 8, 256, 128
# As FW_FEWEST_CPU_QUERIES.
_FEWEST_CPU_QUERIES = 12
# A plan serves sizes of up to eight times these, and the kernels count to 2^30.
_MOST_LINES = 1 << 24


def named(op: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    given = dict(zip((spec.name for spec in op._schema.arguments), args, strict=False)) | kwargs
    return {**given, "bias": given.get("attn_mask", given.get("attn_bias"))}


def _is_usual(op: OpOverload, given: dict[str, Any]) -> bool:
    """Whether the operands are as `scaled_dot_product_attention` would give them."""
    operands = [given[name] for name in ("query", "key", "value")]
    if any(x.dim() != 4 or x.dtype != operands[0].dtype for x in operands):
        return False
    q, k, v = (layout_of(x).shape for x in operands)
    # This op alone would line a causal mask up with the last key.
    is_flash = op.overloadpacket.__name__.removesuffix("_backward").endswith("flash_attention")
    return (
        all(0 < example(size) <= _MOST_LINES for size in (*q, *k, *v, q[0] * q[1]))
        and (q[0], q[3], k[:3]) == (k[0], k[3], v[:3])
        and (q[1] == k[1] or (isinstance(q[1], int) and isinstance(k[1], int) and not q[1] % k[1]))
        and not (is_flash and given.get("is_causal") and q[2] != k[2])
        and not given.get("return_debug_mask")
    )


def _is_taken(width: Size, widest: int) -> bool:
    return isinstance(width, int) and width <= widest and not width % _WIDTH_STEP


def _obstacle(op: OpOverload, given: dict[str, Any], gpu: Gpu | None) -> str | None:
    query, bias = given["query"], given["bias"]
    widths = [layout_of(given[name]).shape[-1] for name in ("query", "value")]
    is_backward = op.overloadpacket.__name__.endswith("_backward")
    has_gradient = is_backward or any(given[x].requires_grad for x in ("query", "key", "value"))
    widest = _WIDEST_WITH_GRADIENT if gpu and has_gradient else _WIDEST
    if given.get("dropout_p"):
        return "with dropout, whose draws only that kernel can make"
    if gpu and gpu.architecture != HOPPER:
        return "on a GPU other than Hopper"
    if not _is_usual(op, given) or isinstance(given.get("scale"), torch.SymFloat):
        return "when it is empty, or its shapes are unusual"
    if query.dtype not in (torch.float32, *(torch.float16, torch.bfloat16) * bool(gpu)):
        return f"in {query.dtype}"
    if not all(_is_taken(width, widest) for width in widths):
        return f"unless its heads' width is a multiple of {_WIDTH_STEP}, and at most {widest}"
    if gpu and bias is not None and bias.requires_grad:
        return "when its mask needs a gradient"
    if not gpu and (is_backward or example(layout_of(query).shape[2]) < _FEWEST_CPU_QUERIES):
        return "on a CPU, for its gradient or for few queries"
    return None


def suits_gradient_kernel(queries: torch.Tensor) -> bool:
    width = layout_of(queries).shape[-1]
    return queries.dtype in (torch.float32, torch.float16, torch.bfloat16) and _is_taken(
        width, _WIDEST_WITH_GRADIENT
    )


def check(op: OpOverload, args: Any, kwargs: Any, gpu: Gpu | None) -> None:
    """Raises if the op is attention, and no kernel of ours takes it."""
    is_attention = op.overloadpacket.__name__.removesuffix("_backward") in KERNELS
    if is_attention and (reason := _obstacle(op, named(op, args, kwargs), gpu)):
        raise LibraryError(f"attention stays with the vendor's library {reason}")


def without_seeds(op: OpOverload, args: Any, kwargs: Any, results: Any, gpu: Gpu | None) -> Any:
    """Drops the results that only PyTorch's own kernel would need, if a kernel of ours will run."""
    if op.overloadpacket.__name__ not in KERNELS or _obstacle(op, named(op, args, kwargs), gpu):
        return results
    return *results[:2], *(None if torch.is_tensor(x) else x for x in results[2:])


class _Attention:
    """The operands, as stacks with a matrix for each head of each sample."""

    def __init__(self, call: Call, args: Any, kwargs: Any) -> None:
        self.call, self.given = call, named(call.func, args, kwargs)
        self.batch, self.heads, self.queries, width = layout_of(self.given["query"]).shape
        scale = self.given.get("scale")
        self.scale = example(width) ** -0.5 if scale is None else scale
        factors = [self.stacked(self.given[name]) for name in ("query", "key", "value")]
        shape = (self.batch, self.heads, self.queries, factors[1].shape[1])
        logits = call.graph.add("scores", torch.float32, shape) * self.scale
        if (bias := self.given["bias"]) is not None:
            logits += call.memory.array(bias).broadcast(shape).dense().to(torch.float32)
        self.operands = [*factors, logits]
        self.attributes = "safe_softmax" + " causal" * bool(self.given.get("is_causal"))

    def stacked(self, tensor: torch.Tensor) -> Node:
        node, ((batch, heads, *matrix), strides, offset) = self.call.memory.array(tensor)
        sharing = divide(self.heads, heads, self.call.graph.examples)[0]
        layout = Layout((batch, heads, sharing, *matrix), (*strides[:2], 0, *strides[2:]), offset)
        shape = (batch * self.heads, *matrix)
        return node.view(layout).strided(Layout.dense(shape))

    def add(self, op: str, operands: list[Node], like: torch.Tensor, attributes: str = "") -> Array:
        """A result with the shape of `like`."""
        shape = batch, heads, lines, width = layout_of(like).shape
        stack: tuple[Size, ...] = batch * heads, lines, 1, width
        node = self.call.graph.add(op, like.dtype, stack, operands, attributes)
        return Array(node, Layout.dense(shape))

    @property
    def rows(self) -> tuple[Size, ...]:
        return self.batch, self.heads, self.queries


def _logsumexps(attention: _Attention, result: Node) -> Array:
    """One of PyTorch's kernels gives none unless asked, and pads them with infinities."""
    call, rows = attention.call, attention.rows
    layout = layout_of(call.outputs[1])
    if layout.elements == 0:
        return call.zeros(1)
    node = call.graph.add("companion", torch.float32, rows, [result])
    if layout.shape[2] != attention.queries:
        node = node.like(math.inf).expand(layout.shape).insert(node, (0, 0, 0), is_join=True)
    return Array(node, Layout.dense(layout.shape))


@translates(*KERNELS)
def attend(call: Call, *args: Any, **kwargs: Any) -> list[Array]:
    attention = _Attention(call, args, kwargs)
    result = attention.add("attention", attention.operands, call.outputs[0], attention.attributes)
    return [result, _logsumexps(attention, result.node)]


@translates(*(f"{name}_backward" for name in KERNELS))
def differentiate(call: Call, *args: Any, **kwargs: Any) -> list[Array]:
    attention = _Attention(call, args, kwargs)
    given, gradient = attention.given, args[0]
    frame = Frame.of(layout_of(given["out"]))
    frame = frame._replace(order=(*(axis for axis in frame.order if axis != 3), 3))
    terms = call.read(frame, gradient, call.dtype) * call.read(frame, given["out"], call.dtype)
    centers = frame._replace(order=frame.order[:3]).array(terms.reduce("sum", [3]))
    rows = [
        Array(node, Layout(attention.rows, layout.strides[:3], layout.offset)).dense()
        for node, layout in (call.memory.array(given["logsumexp"]), centers)
    ]
    operands = [*attention.operands, attention.stacked(gradient), *rows]
    attributes = f"{attention.attributes} scale={float(attention.scale)!r}"
    of_keys = attention.add("key_gradient", operands, given["key"], attributes)
    return [
        attention.add("query_gradient", operands, given["query"], attributes),
        of_keys,
        attention.add("companion", [of_keys.node], given["value"]),
    ]
