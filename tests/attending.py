"""Attention as models write it out, for the tests of both passes."""

import math
import re

import torch

from support import INF


def operands(kind, queries, keys=None, *, batch=2, heads=3, key_heads=None, width=64):
    keys_shape = batch, key_heads or heads, keys or queries, width
    shapes = (batch, heads, queries, width), keys_shape, keys_shape
    return [torch.randn(shape, **kind) for shape in shapes]


def attention_in(some_plans):
    kernels = (kernel for plan in some_plans for kernel in plan.kernels)
    return [kernel for kernel in kernels if re.search(r"attention\.(h|cuh)", kernel.source)]


def positions(scores):
    rows, columns = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
    return rows[:, None], columns


def written_out(change, weigh=lambda logits: logits.softmax(-1)):
    def model(q, k, v, *rest):
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
        return weigh(change(scores, *rest)) @ v

    return model


def causal(scores):
    rows, columns = positions(scores)
    return scores.masked_fill(columns > rows, -INF)


def windowed(scores, reach=70):
    rows, columns = positions(scores)
    return scores.masked_fill((rows - columns).abs() > reach, -INF)


def alibi(scores):
    rows, columns = positions(scores)
    slopes = 0.5 ** torch.arange(1, scores.shape[1] + 1, device=scores.device)
    return causal(scores + (slopes[:, None, None] * (columns - rows)).to(scores.dtype))


CHANGES = {
    "causal": causal,
    "window": windowed,
    "alibi": alibi,
    "soft cap": lambda scores: 3 * torch.tanh(scores / 3),
    "in float32": lambda scores: causal(scores.float()),
}


def with_weights_rounded(change):
    def model(q, k, v, *rest):
        return written_out(change, lambda logits: logits.softmax(-1).to(v.dtype))(q, k, v, *rest)

    return model
