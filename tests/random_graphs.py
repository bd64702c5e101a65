"""Seeded random models, and inputs for them."""

import math
import random

import torch
import torch.nn.functional as F

from support import INTEGERS

EXTENTS = [1, 2, 3, 4, 5, 8, 12, 16, 33, 70]
WEIGHTS = 4096
_FLOAT = torch.finfo(torch.float32)
_ENDS = [0, 1, -1, 127, -128, 255, 256, -129, 2**15, 2**31 - 1, -(2**31)]
_BINARY = [torch.add, torch.sub, torch.mul, torch.maximum, torch.bitwise_xor]


def fit(x, shape):
    """Crops and repeats x to something that broadcasts to `shape`."""
    while x.dim() > len(shape):
        x = x[0]
    for axis in range(-x.dim(), 0):
        x = x.narrow(axis, 0, shape[axis] if x.shape[axis] >= shape[axis] else 1)
    return x


def reshaped(x, pick):
    divisor = pick([d for d in (1, 2, 3, 4, 5, 8) if x.numel() % d == 0])
    return x.reshape(pick([(divisor, -1), (-1, divisor), (-1, 1, divisor)]))


def sliced(x, axis, pick):
    start = pick(range(3 if x.shape[axis] >= 3 else int(x.shape[axis])))
    return x[(slice(None),) * axis + (slice(start, None, pick([1, 1, 2, 3])),)]


def overwritten(x, y, axis, pick):
    x = x.clone()
    part = sliced(x, axis, pick)
    part.mul_(0.5).add_(fit(y, part.shape))
    return x


def multiplied(x, weights, pick):
    depth, width = x.shape[-1], pick([1, 3, 8, 16])
    if depth * width > WEIGHTS:
        return x
    weight = weights[: depth * width].view(width, depth) / depth**0.5
    return F.linear(x, weight, pick([None, weights[-width:]]))


def convolved(x, weights, pick):
    x = x.reshape(*[1] * (3 - x.dim()), *x.shape) if x.dim() < 5 else x.flatten(3)
    inputs, window = x.shape[1], [pick([1, 2, 3])] * (x.dim() - 2)
    outputs, groups = pick([(1, 1), (4, 1), (5, 1), (inputs, inputs)])
    shape, is_transposed = [outputs, inputs // groups, *window], pick([False, False, True])
    if math.prod(shape) > WEIGHTS:
        return x
    weight = weights[: math.prod(shape)].view(shape) / math.prod(shape[1:]) ** 0.5
    weight = weight.transpose(0, 1) if is_transposed and groups == 1 else weight
    stride, dilation = pick([(1, 1), (2, 1), (1, 2)])
    padding = dilation * (window[0] // 2) * (not is_transposed)
    geometry = [[n] * len(window) for n in (stride, padding, dilation)]
    rest = is_transposed, [0] * len(window), groups
    return torch.convolution(x, weight, weights[-outputs:], *geometry, *rest)


def written_through_views(x, y, axis, pick):
    x = x.clone()
    x.transpose(axis, 0)[-1:].neg_()
    x.select(axis, 0).copy_(fit(y, x.shape).expand_as(x).select(axis, -1))
    return x


# These move values, or compute exactly, in any dtype.
MOVES = [
    lambda x, y, axis, pick: x.transpose(axis, -1),
    lambda x, y, axis, pick: x.movedim(axis, 0).contiguous(),
    lambda x, y, axis, pick: x.flip(axis),
    lambda x, y, axis, pick: x.roll(pick([1, -2, 5]), axis),
    lambda x, y, axis, pick: F.pad(x, (pick([0, 1, 4]), pick([0, 3, 4]))),
    lambda x, y, axis, pick: x[None].expand(2, *x.shape) if x.dim() < 4 else x,
    lambda x, y, axis, pick: reshaped(x, pick),
    lambda x, y, axis, pick: sliced(x, axis, pick),
    written_through_views,
]
FLOAT_STEPS = [
    *MOVES,
    lambda x, y, axis, pick: x + fit(y, x.shape),
    lambda x, y, axis, pick: x * fit(y, x.shape).tanh(),
    lambda x, y, axis, pick: torch.maximum(x, fit(y, x.shape)),
    lambda x, y, axis, pick: pick([torch.sigmoid, torch.relu, torch.tanh, F.silu, torch.neg])(x),
    lambda x, y, axis, pick: x / x.shape[0] + 1,
    lambda x, y, axis, pick: x.mean(axis, keepdim=pick([True, False])),
    lambda x, y, axis, pick: x.logsumexp(axis, keepdim=True) - x,
    lambda x, y, axis, pick: x.amax(axis, keepdim=pick([True, False])),
    lambda x, y, axis, pick: x * x.var(axis, correction=0, keepdim=True).add(1).rsqrt(),
    lambda x, y, axis, pick: x.softmax(axis),
    lambda x, y, axis, pick: torch.cat([x, sliced(x, axis, pick).cos()], axis),
    lambda x, y, axis, pick: x.clamp(-_FLOAT.max, pick([_FLOAT.max, 0.7])) + _FLOAT.tiny,
    lambda x, y, axis, pick: F.pad(x, (1, 0), value=_FLOAT.min).softmax(-1),
    overwritten,
]
INTEGER_STEPS = [
    *MOVES,
    lambda x, y, axis, pick: pick(_BINARY)(x, fit(y, x.shape)),
    lambda x, y, axis, pick: pick(_BINARY[:3])(x, pick(_ENDS)),
    lambda x, y, axis, pick: x.clamp(*sorted([pick(_ENDS), pick(_ENDS)])),
    lambda x, y, axis, pick: pick([torch.floor_divide, torch.remainder])(x, pick([3, 127, -7])),
    lambda x, y, axis, pick: torch.where(x > pick(_ENDS), fit(y, x.shape), x),
    lambda x, y, axis, pick: x.masked_fill(fit(y, x.shape) % 3 == 0, pick(_ENDS[:6])),
    lambda x, y, axis, pick: x.to(pick(INTEGERS)),
    lambda x, y, axis, pick: x.sum(axis, keepdim=pick([True, False])).to(pick(INTEGERS)),
    lambda x, y, axis, pick: pick([x.amax, x.amin, x.argmax])(axis, keepdim=True) - x,
    lambda x, y, axis, pick: pick([x.any, x.all])(axis).to(pick(INTEGERS)),
    lambda x, y, axis, pick: x.cumsum(axis, dtype=x.dtype),
    lambda x, y, axis, pick: torch.cat([x, ~sliced(x, axis, pick)], axis),
]


def random_model(seed, steps, layers=()):
    """A function of weights and two tensors. One step in four is a layer, if there are any.

    The choices are made ahead, since a model that calls `random` is not captured.
    """
    source = random.Random(seed)
    rolls = [[source.randrange(10**6) for _ in range(12)] for _ in range(source.randint(3, 12))]

    def model(*inputs):
        *values, weights = inputs
        for step in rolls:
            unused = list(step)

            def pick(options, unused=unused):
                return options[unused.pop() % len(options)]

            x, y = torch.atleast_1d(pick(values[-2:]), pick(values))
            if layers and pick(range(4)) == 0:
                values.append(pick(layers)(x, weights, pick))
            else:
                values.append(pick(steps)(x, y, pick(range(x.dim())), pick))
        return values[-1], values[-2], values[len(values) // 2]

    return model


def random_input(source, shape, device, dtype):
    order = source.sample(range(len(shape)), len(shape)) if source.random() < 0.3 else None
    margin = source.choice([0, 0, 0, 1])
    x = torch.randn(*shape[:-1], shape[-1] + margin, device=device)
    x = x if dtype.is_floating_point else (100 * x).long().to(dtype)
    if order:
        x = torch.empty_permuted(x.shape, order, dtype=dtype, device=device).copy_(x)
    return x[..., margin:]
