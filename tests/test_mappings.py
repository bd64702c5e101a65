"""Norms and activations that a product does as it loads its input.

`make sanitize-gpu` runs these.
"""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from fusewright.checking.promise import check
from support import INF, NAN, hopper, kernels_on_hopper, plans

pytestmark = [pytest.mark.for_hopper, pytest.mark.usefixtures("_channels_last")]
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
LAST = torch.channels_last


def takers(found):
    return [kernel.name for kernel in found if "FW_HAS_MAPPING" in kernel.source]


def shifted(norm):
    nn.init.uniform_(norm.weight, 0.5, 2)
    nn.init.normal_(norm.bias)
    return norm


def placed(layers, shape, device, dtype):
    model = nn.Sequential(*layers).to(device, dtype, memory_format=LAST)
    return model, (torch.randn(shape, device=device, dtype=dtype) + 3).contiguous(
        memory_format=LAST
    )


NORMS = [
    lambda channels: nn.BatchNorm2d(channels, track_running_stats=False),
    lambda channels: nn.BatchNorm2d(channels).eval(),
    lambda channels: nn.GroupNorm(2, channels),
]


@pytest.mark.parametrize("seed", range(18))
def test_random_norms_ahead_of_one_tap(seed, device):
    draw, dtype = random.Random(seed), (BF16, F16, F32)[seed // 6]
    inputs, outputs = draw.choice((64, 104, 256, 520)), draw.choice((32, 72, 128, 200))
    # cuDNN rounds float32 only in larger products.
    batch, side = (draw.choice((1, 3, 40)), 5) if dtype != F32 else (draw.choice((8, 40)), 24)
    shape = batch, inputs, draw.randint(side, 40), draw.randint(side + 3, 40)
    layers = [nn.Conv2d(inputs, inputs, 1), shifted(NORMS[seed % 3](inputs))]
    layers += [draw.choice((nn.ReLU, nn.SiLU, nn.ReLU6))(), nn.Conv2d(inputs, outputs, 1)]
    layers += [nn.BatchNorm2d(outputs, track_running_stats=False)] * (seed % 2)
    # A norm in eval would go to the first convolution's epilogue.
    model, x = placed(layers[seed % 3 == 1 :], shape, device, dtype)
    assert takers(kernels_on_hopper(model, x)) == ["fw_tma_gemm"]


@pytest.mark.parametrize("seed", range(12))
def test_random_norms_ahead_of_a_depthwise_convolution(seed, device):
    draw = random.Random(seed)
    channels, size = draw.choice((6, 24, 96, 130)), draw.choice((3, 3, 5))
    layer = nn.Conv2d(channels, channels, size, draw.choice((1, 2)), size // 2, groups=channels)
    shape = draw.choice((1, 5)), channels, draw.randint(7, 30), draw.randint(7, 30)
    layers = [shifted(NORMS[seed % 2](channels)), draw.choice((nn.ReLU, nn.SiLU))(), layer]
    model, x = placed(layers, shape, device, (BF16, F16, F32)[seed % 3])
    assert takers(kernels_on_hopper(model, x)) == ["fw_depthwise"]


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(shifted(nn.BatchNorm2d(width)), nn.ReLU(), nn.Conv2d(width, 40, 1))
            for width in (40, 80, 120)
        )
        self.stem = nn.Conv2d(16, 40, 1)

    def forward(self, x):
        pieces = [self.stem(x)]
        for layer in self.layers:
            pieces.append(layer(torch.cat(pieces, 1)))
        return torch.cat(pieces, 1)


def test_the_input_may_be_a_window_on_a_cat(device):
    model, x = placed([Dense().eval()], (16, 16, 31, 29), device, BF16)
    assert len(takers(kernels_on_hopper(model, x))) == 3


def test_a_value_that_something_else_reads_is_stored(device):
    [layer], x = placed([nn.Conv2d(64, 64, 1)], (4, 64, 9, 9), device, BF16)
    weight = layer.weight.detach()
    assert not takers(kernels_on_hopper(lambda x, w: (y := x.relu(), F.conv2d(y, w)), x, weight))


@pytest.mark.parametrize("groups", [1, 72])
def test_padding_and_channels_past_the_last_stay_zeros(groups, device):
    """Mapped, they would be infinite."""
    size = 3 if groups > 1 else 1
    [layer], x = placed([nn.Conv2d(72, 72, size, groups=groups)], (4, 72, 9, 9), device, BF16)
    x = x.abs() + 1
    x[0, 5, 3, 3], x[1, 70, 0, 0] = NAN, INF

    def model(x, weight):
        return F.conv2d(1 / x, weight, padding=size // 2, groups=groups)

    assert takers(kernels_on_hopper(model, x, layer.weight.detach()))


@pytest.mark.gpu
@hopper
def test_batch_sizes_that_change():
    layers = [shifted(NORMS[1](96)), nn.ReLU(), nn.Conv2d(96, 48, 1)]
    model, x = placed(layers, (70, 96, 13, 11), "cuda", BF16)
    fused = fusewright.fuse(model, strict=True)
    for batch in (2, 3, 7, 33, 70):
        assert check(model, fused, [x[:batch]]).problem is None
    assert all(takers(plan.kernels) for plan in plans(fused))
