"""Seeded random convolutions, pools and tails."""

import functools
import random

import torch
import torch.nn.functional as F
from torch import nn


class Step(nn.Module):
    """A named function of a tensor and of one number for each of its channels."""

    def __init__(self, name, function, x):
        super().__init__()
        self.name, self.function = name, function
        self.each = nn.Parameter(torch.randn(x.shape[1], *[1] * (x.dim() - 2)))

    def forward(self, x):
        return self.function(x, self.each)

    def extra_repr(self):
        return self.name


POINTWISE = {
    "gelu": lambda x, each: F.gelu(x),
    "scale": lambda x, each: x * each,
    "swish": lambda x, each: F.silu(x - each),
    "relu": lambda x, each: x.relu() + each,
}
OVER_CHANNELS = {
    "softmax": lambda x, each: (x + each).softmax(1),
    "logsumexp": lambda x, each: x.logsumexp(1, keepdim=True),
    "min": lambda x, each: x.min(1, keepdim=True).values,
    "norm": lambda x, each: x / (1 + x.square().mean(1, keepdim=True)).sqrt(),
}
OVER_SPACE = {
    "mean": lambda x, each: (x + 3).flatten(2).mean(2),
    "sum of the first axis": lambda x, each: x.sum(2, keepdim=True).softmax(1),
    "max of the last axis": lambda x, each: x.amax(-1),
    "min of a sample": lambda x, each: x.amin(tuple(range(1, x.dim()))),
}


def _each_axis(chance, rank, *choices):
    return [chance.choice(choices) for _ in range(rank)]


def random_convolution(chance, rank):
    each = functools.partial(_each_axis, chance, rank)
    groups, transposed = chance.choice([1, 1, 1, 2, 3]), chance.random() < 0.5
    channels = [groups * chance.choice(n) for n in ([1, 2, 3, 5], [1, 3, 4, 7, 16, 21, 40])]
    settings = {"stride": each(1, 1, 2, 2, 3), "dilation": each(1, 1, 1, 2), "groups": groups}
    settings |= {"padding": each(0, 0, 1, 2), "bias": chance.random() < 0.8}
    if transposed:
        settings["output_padding"] = [chance.randrange(n) for n in settings["stride"]]
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    return kind(*channels, each(1, 2, 3, 3, 4), **settings)


def random_pool(chance, rank):
    sizes = _each_axis(chance, rank, 1, 2, 2, 3)
    strides = [chance.choice([size, size, 1, 2]) for size in sizes]
    paddings = [chance.randint(0, size // 2) for size in sizes]
    ceil_mode = chance.random() < 0.4
    if chance.random() < 0.5:
        return getattr(nn, f"MaxPool{rank}d")(sizes, strides, paddings, ceil_mode=ceil_mode)
    kind = getattr(nn, f"AvgPool{rank}d")
    return kind(sizes, strides, paddings, ceil_mode, count_include_pad=chance.random() < 0.5)


def random_input(chance, rank, batch, channels):
    extents = [chance.randint(7, {1: 300, 2: 37, 3: 12}[rank]) for _ in range(rank)]
    if chance.random() < 0.3:
        return torch.randn(batch, *extents, channels).movedim(-1, 1)
    return torch.randn(batch, channels, *extents)


def _random_step(chance, table, x):
    return Step(*chance.choice(list(table.items())), x)


def random_model(seed, batch, *, convolves=True):
    """A model and its input. Steps that the shape has grown too small for are left out."""
    chance, rank = random.Random(seed), seed % 3 + 1
    torch.manual_seed(seed)
    first = random_convolution(chance, rank) if convolves else random_pool(chance, rank)
    x = random_input(chance, rank, batch, getattr(first, "in_channels", chance.randint(1, 20)))
    model, y = nn.Sequential(first), first(x[:1])
    for _ in range(chance.randint(0, 4)):
        table = chance.choice([POINTWISE, OVER_CHANNELS, None])
        if table or min(y.shape[2:]) >= 3:
            model.append(_random_step(chance, table, y) if table else random_pool(chance, rank))
            y = model[-1](y)
    if chance.random() < 0.3:
        model.append(_random_step(chance, OVER_SPACE, y))
    return model, x
