"""The fast paths of nn.MultiheadAttention and nn.TransformerEncoderLayer, as other ATen ops."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

aten = torch.ops.aten

# What `mask_type` says that a mask of rank 2 has: queries by keys, or samples by keys.
_PADDING = 1


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    rows = torch.addmm(bias, x.reshape(-1, x.shape[-1]), weight.t())
    return rows.view(*x.shape[:-1], weight.shape[0])


def _attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    weight: Any,
    bias: Any,
    merge_weight: Any,
    merge_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any] | None:
    """Here any mask is taken as booleans, and a row that is wholly masked is NaN."""
    if query is not key or key is not value or not query.numel():
        return None
    parts = _linear(query, weight, bias).chunk(3, dim=-1)
    q, k, v = (part.view(*part.shape[:2], heads, width // heads).transpose(1, 2) for part in parts)
    weights = None
    if mask is None and not need_weights:
        mixed = F.scaled_dot_product_attention(q, k, v)
    else:
        q, k, v = (part.reshape(-1, *part.shape[2:]) for part in (q, k, v))
        scores = torch.bmm(q * (width // heads) ** -0.5, k.transpose(1, 2))
        scores = scores.view(-1, heads, *scores.shape[1:])
        if mask is not None:
            mask = mask[:, None, None] if mask.dim() == 2 and mask_type == _PADDING else mask
            scores = scores.masked_fill(mask.to(torch.bool), -math.inf)
        weights = scores.softmax(-1)
        mixed = torch.bmm(weights.flatten(0, 1), v).view(-1, heads, *v.shape[1:])
    merged = _linear(mixed.transpose(1, 2).flatten(2), merge_weight, merge_bias)
    if weights is None or not need_weights:
        return merged, None
    return merged, weights.mean(1) if average else weights


def _encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> torch.Tensor | None:
    projections, (uses_gelu, norms_first, eps) = rest[:4], rest[4:7]
    norms, linears, (mask, mask_type) = rest[7:11], rest[11:15], (*rest[15:], None, None)[:2]

    def attended(x: Any) -> Any:
        found = _attention(x, x, x, width, heads, *projections, mask, False, True, mask_type)  # type: ignore[call-arg]
        return found and found[0]

    def fed(x: Any) -> Any:
        # On a GPU, eager takes cuBLASLt's GELU, which is the approximation by tanh.
        inner, form = _linear(x, *linears[:2]), "tanh" if x.is_cuda else "none"
        return _linear(F.gelu(inner, approximate=form) if uses_gelu else inner.relu(), *linears[2:])

    if not x.numel():
        return None
    for block, (weight, bias) in ((attended, norms[:2]), (fed, norms[2:])):
        if norms_first:
            x = x + block(F.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x.contiguous()  # type: ignore[no-any-return]


FORMULAS: dict[Any, Callable[..., Any]] = {
    aten._native_multi_head_attention.default: _attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
