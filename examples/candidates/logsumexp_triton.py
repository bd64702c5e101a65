"""A Triton candidate for tasks/logsumexp.py. It takes its input to be contiguous."""

import triton
import triton.language as tl
from torch import nn

BLOCK = 128


@triton.jit
def merge(x, out, parts, count, rows: tl.constexpr, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    part = tl.arange(0, rows)[:, None]
    inside = (part < parts) & (at[None, :] < count)
    values = tl.load(x + part * count + at[None, :], inside, other=-float("inf"))
    most = tl.max(values, 0)
    tl.store(out + at, most + tl.log(tl.sum(tl.exp(values - most[None, :]), 0)), at < count)


class ModelNew(nn.Module):
    def forward(self, x):
        out = x.new_empty(x.shape[1:])
        grid = (triton.cdiv(out.numel(), BLOCK),)
        merge[grid](x, out, len(x), out.numel(), triton.next_power_of_2(len(x)), BLOCK)
        return out
