"""A fused call's products by PyTorch's oneDNN."""

import functools
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from fusewright.runtime import cpu_products
from fusewright.runtime.plans import Plan, Preference
from support import agree

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def _as_on_any_processor(monkeypatch):
    monkeypatch.setattr(cpu_products, "has_slow_blas", lambda: True)


def layer(*inputs):
    """With no kernel at all, a call would run the model itself."""
    return F.linear(*inputs).neg()


def calls_of_onednn(fused, *inputs):
    with torch.autograd.profiler.profile() as profile:
        fused(*inputs)
    return sum(event.name == "mkldnn::_linear_pointwise" for event in profile.function_events)


@pytest.mark.parametrize("seed", range(8))
def test_random_layers_keep_the_bound_of_products(seed):
    source = random.Random(seed)
    rows, columns = source.randint(32, 90), source.randint(300, 700)
    depth = source.choice([300, 512, 513, 3072, 4099])
    x = torch.randn(depth, rows).T if seed % 3 else torch.randn(rows, 2 * depth)[:, depth:]
    inputs = x, torch.randn(columns, depth), *[torch.randn(columns)] * (seed % 2)
    fused = agree(layer, *inputs, library=True)
    assert calls_of_onednn(fused, *inputs) == -(-depth // 512)
    y, expected = fused(*inputs), layer(*(each.double() for each in inputs))
    assert (y - expected).norm() < 4 * torch.finfo(y.dtype).eps * expected.norm()


def test_autocast_and_other_layouts_keep_to_blas():
    x, weight = torch.randn(64, 400), torch.randn(400, 400)
    assert not calls_of_onednn(agree(layer, x, weight.T, library=True), x, weight.T)
    with torch.autocast("cpu"):
        assert not calls_of_onednn(agree(layer, x, weight, library=True), x, weight)


def test_float32_inside_autocast_stays_float32():
    def model(x, weight):
        with torch.autocast("cpu", enabled=False):
            return layer(x, weight)

    inputs, fused = (torch.randn(64, 400), torch.randn(400, 400)), fusewright.fuse(model)
    with torch.autocast("cpu"):
        torch.testing.assert_close(fused(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)
        assert calls_of_onednn(fused, *inputs) == 1


def test_infinities_and_nans_fall_where_eagers_do():
    x, weight = torch.randn(40, 1100), torch.randn(70, 1100)
    x[3, 5], x[4, 1000], weight[6, 600] = torch.inf, torch.nan, -torch.inf
    assert calls_of_onednn(agree(layer, x, weight, library=True), x, weight) == 3


@pytest.mark.parametrize("seed", range(8))
def test_random_1x1_convolutions_are_linear_layers(seed, monkeypatch):
    source = random.Random(seed)
    inputs, outputs = source.choice([8, 90, 512]), source.randint(2, 70)
    strides, space = (source.sample(span, 2) for span in (range(1, 4), range(4, 10)))
    x = torch.rand(source.randint(1, 3), *space, inputs).movedim(-1, 1)
    weight, bias = torch.rand(outputs, inputs, 1, 1), torch.randn(2 * outputs)[::2]

    def model(x, weight, bias):
        return F.conv2d(x, weight, bias, strides).relu()

    monkeypatch.setattr(Plan, "preference", Preference.LIBRARY)
    assert calls_of_onednn(agree(model, x, weight, bias, library=True), x, weight, bias) == 1


@pytest.mark.parametrize("is_finite", [True, False], ids=["finite", "an infinite weight"])
@pytest.mark.parametrize("space", [[200], [999], [9, 9], [31, 33], [7, 8, 9]], ids=str)
def test_a_network_of_any_rank_with_its_channels_moved_last(space, is_finite, monkeypatch):
    convolution, width = getattr(nn, f"Conv{len(space)}d"), 16 if len(space) == 3 else 48
    layers = [convolution(width, width, 3, 1, 1 + n % 2, 1 + n % 2) for n in range(8)]
    model = nn.Sequential(
        *layers[:4], nn.GroupNorm(4, width), *layers[4:], convolution(width, width, 1)
    )
    if not is_finite:
        layers[-1].weight.data.view(-1)[0] = torch.inf
    x = torch.randn(1, width, *space)
    monkeypatch.setattr(Plan, "preference", Preference.FASTER)
    with mock.patch.object(
        cpu_products, "_channels_last_convolution", wraps=cpu_products._channels_last_convolution
    ) as moved:
        agree(model, x, library=True)
    assert moved.called


def test_a_window_as_large_as_its_image_keeps_eagers_accuracy():
    """Its result has the strides of either layout."""
    agree(nn.Sequential(nn.Conv2d(512, 256, 7), nn.ReLU()), torch.rand(1, 512, 7, 7), library=True)


def test_a_lower_precision_for_products_does_not_reach_convolutions(monkeypatch, request):
    def model(x, weight):
        return F.conv2d(x, weight).relu()

    inputs = torch.randn(2, 9, 9, 64).movedim(-1, 1), torch.randn(64, 64, 1, 1)
    monkeypatch.setattr(Plan, "preference", Preference.LIBRARY)
    matmul = torch.backends.mkldnn.matmul
    request.addfinalizer(
        functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision)
    )
    matmul.fp32_precision = "bf16"
    assert not calls_of_onednn(agree(model, *inputs, library=True), *inputs)
