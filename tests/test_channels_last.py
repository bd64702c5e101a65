"""Convolutions as TMA GEMMs, depthwise ones, and networks whose channels move last.

`make sanitize-gpu` runs these.
"""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from fusewright.checking.promise import check
from fusewright.runtime.plans import Plan, Preference
from support import COMPILED_OR_ON_HOPPER, INF, NAN, agree, gradients_agree, hopper, kernels, plans

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


@pytest.fixture(autouse=True)
def _in_kernels(monkeypatch):
    monkeypatch.setattr(Plan, "preference", Preference.CHANNELS_LAST)


@pytest.fixture(params=COMPILED_OR_ON_HOPPER)
def device(request):
    return torch.device(request.param)


def names_of_kernels(model, *inputs):
    """Checks the model on a GPU, and with none compiles it."""
    if inputs[0].is_cuda:
        return [kernel.name for kernel in kernels(agree(model, *inputs))]
    report = fusewright.explain(model, *inputs, target="sm_90")
    assert not report.library
    assert not report.fallbacks
    return [kernel.name for kernel in report.kernels]


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def placed(model, shape, device, dtype):
    """The model in eval with its channels last, and an input."""
    model = model.to(device, dtype).eval()
    for weight in model.parameters():
        if weight.dim() > 2:
            weight.data = channels_last(weight.data)
    return model, channels_last(torch.randn(shape, device=device, dtype=dtype))


def random_geometry(draw, rank, largest):
    sizes, strides, dilations = (
        [draw.choice(choices) for _ in range(rank)]
        for choices in ((1, 2, 3, 3, largest), (1, 1, 2, 3), (1, 1, 1, 2))
    )
    paddings = [draw.randint(0, size) for size in sizes]
    extents = [
        (size - 1) * dilation + draw.randint(1, 90 // rank**2)
        for size, dilation in zip(sizes, dilations, strict=True)
    ]
    return (sizes, strides, paddings, dilations), extents


def normalized(layer):
    norm = {3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}[layer.weight.dim()]
    statistics = norm(layer.out_channels)
    statistics.running_mean.normal_()
    statistics.running_var.uniform_(0.5, 2)
    return nn.Sequential(layer, statistics, nn.SiLU())


@pytest.mark.parametrize("seed", range(24))
def test_random_convolutions(seed, device):
    draw = random.Random(seed)
    rank, inputs = draw.choice((1, 2, 2, 3)), draw.choice((1, 3, 12, 24, 64, 72, 130))
    settings, extents = random_geometry(draw, rank, 7 if rank < 3 else 4)
    layer = CONVOLUTIONS[rank](inputs, draw.choice((16, 20, 64, 136)), *settings, bias=seed % 3 > 0)
    shape = (draw.choice((1, 2, 5)), inputs, *extents)
    model, x = placed(normalized(layer), shape, device, (BF16, F16)[seed % 2])
    assert "fw_tma_gemm" in names_of_kernels(model, x)


@pytest.mark.parametrize("seed", range(16))
def test_random_depthwise_convolutions(seed, device):
    draw = random.Random(seed)
    channels = draw.choice((2, 7, 24, 96, 130))
    settings, extents = random_geometry(draw, 2, 7)
    layer = nn.Conv2d(channels, channels, *settings, groups=channels, bias=seed % 4 > 0)
    shape = (draw.choice((1, 3)), channels, *extents)
    model, x = placed(normalized(layer), shape, device, (BF16, F16, F32)[seed % 3])
    assert names_of_kernels(model, x)[-1] == "fw_depthwise"


class Residual(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return F.relu(x + self.layers(x))


class Excited(nn.Linear):
    def forward(self, x):
        return x * super().forward(x.mean((2, 3))).sigmoid()[..., None, None]


class Joined(nn.Conv2d):
    def forward(self, x):
        return torch.cat([x[:, 8:], super().forward(x)], 1)


def network():
    return nn.Sequential(
        normalized(nn.Conv2d(3, 32, 7, 2, 3)),
        nn.MaxPool2d(3, 2, 1),
        Residual(normalized(nn.Conv2d(32, 64, 1)), nn.Conv2d(64, 32, 3, padding=1)),
        Joined(32, 16, 3, padding=1),
        normalized(nn.Conv2d(40, 48, 1, 2)),
        Residual(nn.Conv2d(48, 48, 5, padding=2, groups=48), Excited(48, 48), nn.Conv2d(48, 48, 1)),
        nn.Conv2d(48, 24, 3),
        nn.GroupNorm(4, 24),
        nn.Conv2d(24, 16, 1),
    ).eval()


@pytest.mark.parametrize(("is_last", "batch"), [(False, 1), (False, 3), (True, 3)])
def test_a_network_runs_with_its_channels_last_and_keeps_eagers_strides(is_last, batch, device):
    model, x = network().to(device, BF16), torch.randn(batch, 3, 50, 61, device=device, dtype=BF16)
    if is_last:
        model, x = placed(model, x.shape, device, BF16)
    names = names_of_kernels(model, x)
    assert names.count("fw_tma_gemm") >= 8
    assert "fw_depthwise" in names


@hopper
@pytest.mark.gpu
def test_one_plan_serves_every_batch():
    model = network().to("cuda", F16)
    fused = fusewright.fuse(model, strict=True)
    for batch in (2, 37, 5):
        x = torch.randn(batch, 3, 40, 44, device="cuda", dtype=F16)
        assert check(model, fused, [x]).problem is None
    assert fusewright.stats(fused).captures == 1
    assert "fw_tma_gemm" in [kernel.name for kernel in plans(fused)[0].kernels]


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize(("inputs", "groups"), [(3, 1), (24, 1), (72, 1), (24, 24)])
def test_nan_and_infinity_reach_just_the_windows_over_them(inputs, groups):
    layer = nn.Conv2d(inputs, 24, 3, 2, 1, groups=groups)
    model, x = placed(layer, (3, inputs, 11, 13), "cuda", BF16)
    x[0, 0, 0, 0], x[1, -1, -1, -1], x[2, 1, 4, 6], x[2, 0, 7, 0] = NAN, INF, -INF, NAN
    actual = fusewright.fuse(model, strict=True)(x)
    expected = model.double().cpu()(x.double().cpu())
    torch.testing.assert_close(
        actual.double().cpu(), expected, rtol=0.02, atol=0.02, equal_nan=True
    )


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("channels", [slice(8, 40), slice(3, 35), slice(0, 64, 2)])
def test_a_slice_of_the_channels_is_convolved(channels):
    layer, x = placed(nn.Conv2d(32, 16, 3), (2, 64, 9, 14), "cuda", F16)
    assert "fw_tma_gemm" in names_of_kernels(
        lambda y, w: F.conv2d(y[:, channels, 1:, ::2], w), x, layer.weight
    )


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("is_last", [False, True])
def test_tf32_is_used_where_eager_uses_it(is_last):
    model = nn.Sequential(*(normalized(nn.Conv2d(64, 64, 3, padding=1)) for _ in range(8)))
    model, x = placed(model, (8, 64, 28, 30), "cuda", F32)
    if not is_last:
        model, x = model.to(memory_format=torch.contiguous_format), x.contiguous()
    assert names_of_kernels(model, x).count("fw_tma_gemm") == 8


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("groups", [1, 32])
def test_gradients(groups):
    layer = nn.Conv2d(32, 32, 3, padding=1, groups=groups)
    gradients_agree(*placed(normalized(layer), (2, 32, 9, 12), "cuda", BF16), strict=False)


@pytest.mark.parametrize("batch", [1, 4])
def test_the_channels_move_for_a_network_and_not_for_a_lone_convolution(batch):
    Plan.preference = Preference.FASTER
    layers = [normalized(nn.Conv2d(64, 64, 3, padding=1)).to(BF16).eval() for _ in range(8)]
    x = torch.randn(batch, 64, 20, 20, dtype=BF16)
    assert names_of_kernels(nn.Sequential(*layers), x).count("fw_tma_gemm") == 8
    lone = fusewright.explain(layers[0], x, target="sm_90")
    assert "fw_tma_gemm" not in [kernel.name for kernel in lone.kernels]
