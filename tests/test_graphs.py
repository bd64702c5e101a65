"""Seeded random graphs agree with float64, with nothing left to PyTorch."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from fusewright.checking import check
from support import agree

EXTENTS = [1, 2, 3, 4, 5, 8, 12, 16, 33, 70]
SEEDS = range(int(os.environ.get("FUSEWRIGHT_TEST_SEEDS", "24")))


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
    start = pick(range(min(int(x.shape[axis]), 3)))
    return x[(slice(None),) * axis + (slice(start, None, pick([1, 1, 2, 3])),)]


def overwritten(x, y, axis, pick):
    x = x.clone()
    part = sliced(x, axis, pick)
    part.mul_(0.5).add_(fit(y, part.shape))
    return x


STEPS = [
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
    lambda x, y, axis, pick: x.transpose(axis, -1),
    lambda x, y, axis, pick: x.movedim(axis, 0).contiguous(),
    lambda x, y, axis, pick: x.flip(axis),
    lambda x, y, axis, pick: torch.cat([x, sliced(x, axis, pick).cos()], axis),
    lambda x, y, axis, pick: F.pad(x, (pick([0, 1, 4]), pick([0, 3, 4]))),
    lambda x, y, axis, pick: x[None].expand(2, *x.shape) if x.dim() < 4 else x,
    lambda x, y, axis, pick: reshaped(x, pick),
    lambda x, y, axis, pick: sliced(x, axis, pick),
    overwritten,
]


def random_model(seed):
    """The choices are made ahead, since a model that calls `random` is not captured."""
    source = random.Random(seed)
    rolls = [[source.randrange(10**6) for _ in range(12)] for _ in range(source.randint(3, 12))]

    def model(*inputs):
        values = list(inputs)
        for step in rolls:
            unused = list(step)

            def pick(options, unused=unused):
                return options[unused.pop() % len(options)]

            x, y = torch.atleast_1d(pick(values[-2:]), pick(values))
            values.append(pick(STEPS)(x, y, pick(range(x.dim())), pick))
        return values[-1], values[-2], values[len(values) // 2]

    return model


def random_input(source, shape, device):
    order = source.sample(range(len(shape)), len(shape)) if source.random() < 0.3 else None
    margin = source.choice([0, 0, 0, 1])
    x = torch.randn(*shape[:-1], shape[-1] + margin, device=device)
    if order:
        x = torch.empty_permuted(x.shape, order, device=device).copy_(x)
    return x[..., margin:]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed, device):
    source, model = random.Random(-seed), random_model(seed)
    shape = [source.choice(EXTENTS) for _ in range(source.randint(1, 3))]

    def inputs():
        return [random_input(random.Random(seed + n), shape, device) for n in (0, 10**6)]

    fused = agree(model, *inputs())
    shape[0] += source.randint(1, 3)
    assert check(model, fused, inputs()).problem is None
