"""Cats whose pieces are stored in their places.

`make sanitize-gpu` runs these.
"""

import random

import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright.checking.promise import check
from fusewright.runtime.plans import Plan, Preference
from support import COMPILED_OR_ON_HOPPER, agree, gradients_agree, hopper, kernels_on_hopper

BF16 = torch.bfloat16


def selects(kernels):
    """Whether some kernel picks among a cat's pieces."""
    return any("fw_inside(" in kernel.source for kernel in kernels)


def branches(x, a, b):
    return torch.cat([F.conv2d(x, a, padding=1).relu(), F.conv2d(x, b, padding=1).tanh()], 1)


def chain(x, a, b):
    first = F.conv2d(x, a, padding=1).relu()
    second = F.conv2d(first[:, -x.shape[1] :], b, padding=1)
    return torch.cat([x, first, second], 1)


def nested(x, a, b):
    inner = torch.cat([x, F.conv2d(x, a, padding=1)], 1)
    last = F.conv2d(inner.relu()[:, : x.shape[1]] * inner[:, -x.shape[1] :], b, padding=1)
    return torch.cat([inner, last], 1), inner.sum((2, 3))


def twice(x, a, b):
    y, z = F.conv2d(x, a, padding=1), F.conv2d(x, b, padding=1)
    return torch.cat([y, z, y], 1), torch.cat([z, F.conv2d(x * 2, b, padding=1)], 1)


def with_a_piece_returned(x, a, b):
    y = F.conv2d(x, a, padding=1)
    return torch.cat([F.conv2d(x, b, padding=1), y], 1), y


def window_convolved(x, a, b):
    pieces = [F.conv2d(x, a, padding=1), F.conv2d(x, b, padding=1)]
    joined = torch.cat(pieces, 1)[:, 8 : 8 + x.shape[1]]
    return torch.cat([*pieces, F.conv2d(joined, a, padding=1)], 1)


MODELS = [branches, chain, nested, twice, with_a_piece_returned, window_convolved]


@pytest.mark.parametrize("model", MODELS)
def test_with_channels_first(model, device, monkeypatch):
    monkeypatch.setattr(Plan, "preference", Preference.KERNELS)
    shapes = (8, 3, 70, 68), (8, 3, 3, 3), (12, 3, 3, 3)
    inputs = [torch.randn(shape, device=device) for shape in shapes]
    fused = agree(model, *inputs)
    assert not selects(fusewright.explain(model, *inputs).kernels)
    inputs[0] = torch.randn(11, 3, 70, 68, device=device)
    assert check(model, fused, inputs).problem is None


@pytest.mark.parametrize("device", COMPILED_OR_ON_HOPPER)
@pytest.mark.parametrize("seed", range(18))
def test_with_channels_last(seed, device):
    draw = random.Random(seed)
    inputs, first, second = draw.choice((40, 64)), draw.choice((64, 72, 200)), draw.choice((24, 96))
    shapes = (draw.choice((14, 21)), inputs, 29, 31), (first, inputs, 3, 3), (second, inputs, 3, 3)
    tensors = [
        torch.randn(shape, device=device, dtype=BF16).contiguous(memory_format=torch.channels_last)
        / 8
        for shape in shapes
    ]
    assert not selects(kernels_on_hopper(MODELS[seed % len(MODELS)], *tensors))


def test_a_piece_that_a_scatter_changes_is_read_first(device, monkeypatch):
    def model(x, weight, places):
        joined = torch.cat([x, F.conv2d(x, weight, padding=1)], 1)
        x.index_fill_(1, places, 7)
        return joined

    monkeypatch.setattr(Plan, "preference", Preference.KERNELS)
    x, weight = torch.randn(8, 3, 70, 68, device=device), torch.randn(16, 3, 3, 3, device=device)
    agree(model, x, weight, torch.tensor([1], device=device))


def packed_attention(qkv):
    q, k, v = (part.unflatten(-1, (4, 64)).transpose(1, 2) for part in qkv.chunk(3, -1))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def test_attention_stores_its_gradients_side_by_side():
    qkv = torch.randn(8, 200, 768, dtype=BF16, requires_grad=True)
    report = fusewright.explain(packed_attention, qkv, target="sm_90", backward=True)
    assert not selects(report.backward.kernels)


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_the_gradient_of_packed_attention(dtype):
    gradients_agree(packed_attention, torch.randn(8, 200, 768, device="cuda", dtype=dtype))
