"""Convolutions as TMA GEMMs, depthwise ones, and networks whose channels move last.

`make sanitize-gpu` runs these.
"""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from fusewright.checking.promise import check
from fusewright.runtime.plans import Plan, Preference
from support import (
    INF,
    NAN,
    gradients_agree,
    hopper,
    kernels,
    kernels_on_hopper,
    plans,
)

pytestmark = [pytest.mark.for_hopper, pytest.mark.usefixtures("_channels_last")]
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


def names_of_kernels(model, *inputs):
    return [kernel.name for kernel in kernels_on_hopper(model, *inputs)]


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


def test_a_depthwise_convolution_of_floats_with_nothing_after_it(device):
    model, x = placed(nn.Conv2d(24, 24, 3, groups=24, bias=False), (3, 24, 17, 19), device, F32)
    assert names_of_kernels(model, x) == ["fw_depthwise"]


OVER_CHANNELS = [
    lambda y: F.layer_norm(y, y.shape[-1:], y.new_full(y.shape[-1:], 2)),
    lambda y: F.gelu(F.layer_norm(y + 50, y.shape[-1:])),
    lambda y: y.softmax(-1),
    lambda y: (y, y.float().amax(-1)),
]


@pytest.mark.parametrize("seed", range(12))
def test_reductions_over_the_channels_after_a_depthwise_convolution(seed, device):
    draw = random.Random(seed)
    channels, size = draw.choice((12, 40, 96, 192, 384)), draw.choice((3, 5, 7))
    layer = nn.Conv2d(channels, channels, size, draw.choice((1, 1, 2)), size // 2, groups=channels)
    shape = draw.choice((1, 3, 20)), channels, draw.randint(4, 30), draw.randint(4, 30)
    layer, x = placed(layer, shape, device, (BF16, F16, F32)[seed % 3])

    def model(x, *weights):
        y = F.conv2d(x, *weights, layer.stride, layer.padding, groups=channels)
        return OVER_CHANNELS[seed % 4](y.movedim(1, -1))

    assert names_of_kernels(model, x, *layer.state_dict().values()) == ["fw_depthwise"]


def pools_in_the_gemm(model, *inputs):
    return sum("tma_squares.cuh" in kernel.source for kernel in kernels_on_hopper(model, *inputs))


@pytest.mark.parametrize("seed", range(18))
def test_pools_of_two_by_two_after_random_convolutions(seed, device):
    draw, dtype = random.Random(seed), (BF16, F16, F32)[seed % 3]
    inputs = draw.choice((32, 64, 136) if dtype == F32 else (3, 24, 64, 136))
    size, stride = draw.choice((4, 3, 3, 5)), draw.choice((1, 1, 2)) if dtype != F32 else 1
    outputs = draw.choice((32, 64, 100, 256, 520))
    layer = nn.Conv2d(inputs, outputs, size, stride, draw.randint(0, 2), bias=seed % 4 > 0)
    pool = (nn.MaxPool2d, nn.AvgPool2d)[seed // 3 % 2](2)
    model = nn.Sequential(*([normalized(layer), pool] if seed % 2 else [layer, pool, nn.ReLU()]))
    batch = draw.choice((8, 48) if dtype == F32 else (1, 3, 48))
    shape = batch, inputs, draw.randint(20, 50), draw.randint(20, 50)
    assert pools_in_the_gemm(*placed(model, shape, device, dtype)) == 1


def test_a_pool_after_a_residual_keeps_nan_and_one_of_a_shared_value_is_apart(device):
    layer, x = placed(nn.Conv2d(64, 64, 3), (3, 64, 15, 18), device, BF16)
    weight, x[1, 2, 5, 5] = layer.weight.detach(), NAN

    def pooled(x, weight):
        y = (F.conv2d(x, weight, padding=1) + x).relu()
        return F.max_pool2d(y, 2), y

    assert pools_in_the_gemm(lambda *given: pooled(*given)[0], x, weight) == 1
    assert pools_in_the_gemm(pooled, x, weight) == 0


@pytest.mark.parametrize("seed", range(16))
def test_random_grouped_convolutions(seed, device):
    draw = random.Random(seed)
    rank, groups = draw.choice((1, 2, 2, 3)), draw.choice((4, 12, 20))
    inputs, outputs = draw.choice(((2, 2), (4, 8), (8, 4), (24, 24), (16, 40), (72, 136), (64, 64)))
    settings, extents = random_geometry(draw, rank, 5 if rank < 3 else 3)
    layer = CONVOLUTIONS[rank](
        groups * inputs, groups * max(outputs, 4), *settings, groups, seed % 3 > 0
    )
    shape = (draw.choice((1, 2, 5, 40)), groups * inputs, *extents)
    model, x = placed(normalized(layer), shape, device, (BF16, F16)[seed % 2])
    assert "fw_tma_gemm" in names_of_kernels(model, x)


@pytest.mark.parametrize("seed", range(12))
def test_random_transposed_convolutions(seed, device):
    draw = random.Random(seed)
    rank, groups = draw.choice((1, 2, 2, 3)), draw.choice((1, 1, 4))
    sizes = [1 if seed % 4 == 3 else draw.randint(1, 4) for _ in range(rank)]
    paddings, extents = (
        [draw.randrange(n) for n in sizes],
        [draw.randint(5, 90 // rank**2) for _ in sizes],
    )
    layer = getattr(nn, f"ConvTranspose{rank}d")(
        draw.choice((32, 64, 160)),
        draw.choice((32, 96, 160)),
        sizes,
        1,
        paddings,
        0,
        groups,
        dilation=1 + seed % 5 // 4,
    )
    model, x = placed(
        normalized(layer),
        (draw.choice((1, 3, 40)), layer.in_channels, *extents),
        device,
        (BF16, F16)[seed % 2],
    )
    assert "fw_tma_gemm" in names_of_kernels(model, x)


@pytest.mark.parametrize("seed", range(20))
def test_random_strided_transposed_convolutions(seed, device):
    draw = random.Random(seed)
    rank = draw.choice((1, 2, 2, 3))
    strides = [draw.choice((2, 2, 3)), *(draw.choice((1, 2, 2)) for _ in range(rank - 1))]
    sizes = [stride + draw.choice((0, 1, 2, 3)) for stride in strides]
    paddings = [
        draw.randint(0, (n - stride + 1) // 2) for n, stride in zip(sizes, strides, strict=True)
    ]
    # Most results are whole strides long.
    extras = [
        (2 * pad - n) % stride if pad and seed % 4 else 0
        for pad, n, stride in zip(paddings, sizes, strides, strict=True)
    ]
    layer = getattr(nn, f"ConvTranspose{rank}d")(
        draw.choice((32, 72, 160)), draw.choice((20, 64, 264)), sizes, strides, paddings, extras
    )
    extents = [draw.randint(3, 60 // rank**2) for _ in sizes]
    shape = (draw.choice((1, 3, 40)), layer.in_channels, *extents)
    model, x = placed(normalized(layer), shape, device, (BF16, F16)[seed % 2])
    assert "fw_tma_gemm" in names_of_kernels(model, x)


@pytest.mark.parametrize("settings", [(2, 2), (4, 2, 1), (3, 2, 1, 1)])
def test_a_strided_transposed_convolution_stores_its_epilogue_in_place(settings, device):
    layer = nn.ConvTranspose2d(64, 48, *settings)
    model, x = placed(normalized(layer), (5, 64, 9, 14), device, BF16)
    assert names_of_kernels(model, x)[-1] == "fw_tma_gemm"


def test_an_epilogue_follows_windows_back_to_their_places(device):
    def model(x, weight, skipped):
        windows = F.linear(x, weight).view(-1, 2, 3, 7, 7, 96)
        return windows.transpose(2, 3).reshape(skipped.shape) + skipped

    shapes = (12, 6 * 49, 96), (96, 96), (12, 14, 21, 96)
    inputs = [torch.randn(shape, device=device, dtype=BF16) for shape in shapes]
    assert names_of_kernels(model, *inputs) == ["fw_tma_gemm"]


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
@pytest.mark.parametrize(
    ("inputs", "groups"), [(3, 1), (24, 1), (72, 1), (24, 24), (24, 6), (72, 3)]
)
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
@pytest.mark.parametrize("batch", [2, 150])
@pytest.mark.parametrize(
    ("kind", "groups", "stride"),
    [(nn.Conv2d, 8, 1), *((nn.ConvTranspose2d, *x) for x in ((1, 1), (4, 1), (1, 2)))],
)
def test_what_is_not_finite_reaches_just_the_sums_that_have_it(kind, groups, stride, batch):
    layer = kind(96, 96, 3, stride, 1, groups=groups)
    model, x = placed(layer, (batch, 96, 13, 15), "cuda", BF16)
    x[0, 0, 0, 0], x[1, -1, -1, -1], x[-1, 30, 4, 6] = NAN, INF, -INF
    model.weight.data[5, 1, 0, 0], model.weight.data[70, 2, 2, 1] = INF, NAN
    with torch.no_grad():
        fused = fusewright.fuse(model, strict=True)
        actual, expected = fused(x), model.double().cpu()(x.double().cpu().contiguous())
    torch.testing.assert_close(
        actual.double().cpu(), expected, rtol=0.02, atol=0.02, equal_nan=True
    )
    assert "fw_tma_gemm" in [kernel.name for kernel in kernels(fused)]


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


def weights_gradient(settings, given, x, weight):
    zeros = [0] * (x.dim() - 2)
    rest = None, *settings, False, zeros, 1, [False, True, False]
    return torch.ops.aten.convolution_backward(given, x, weight, *rest)[1]


@pytest.mark.parametrize("seed", range(30))
def test_random_gradients_of_weights(seed, device):
    draw = random.Random(seed)
    rank, inputs = draw.choice((1, 2, 2, 3)), draw.choice((3, 12, 24, 64, 72, 130))
    (sizes, *settings), extents = random_geometry(draw, rank, 7 if rank < 3 else 4)
    if seed % 5 == 0:
        sizes, settings = [1] * rank, ([1 + seed % 2] * rank, [0] * rank, [1] * rank)
    layer = CONVOLUTIONS[rank](inputs, draw.choice((8, 64, 136, 256)), sizes, *settings)
    shape = (draw.choice((1, 5, 64)), inputs, *extents)
    layer, x = placed(layer, shape, device, (BF16, F16)[seed % 2])
    like = layer.to("meta")(x.to("meta"))
    given = channels_last(torch.randn(like.shape, device=device, dtype=x.dtype)) / 8
    weight = channels_last(torch.randn(layer.weight.shape, device=device, dtype=x.dtype))
    model = functools.partial(weights_gradient, settings)
    assert "fw_tma_gemm" in names_of_kernels(model, given, x, weight)


@hopper
@pytest.mark.gpu
def test_a_networks_gradients_at_any_batch():
    layers = (
        nn.Conv2d(3, 32, 7, 2, 3),
        nn.Conv2d(32, 64, 3, 2, 1),
        nn.ConvTranspose2d(64, 40, 4, 2, 1),
    )
    model, _ = placed(nn.Sequential(*layers), (1, 3, 1, 1), "cuda", BF16)
    fused = fusewright.fuse(model, strict=True)
    for batch in (16, 9, 10):
        x = channels_last(torch.randn(batch, 3, 64, 64, device="cuda", dtype=BF16))
        assert check(LastGradients(model), LastGradients(fused), [x]).problem is None


class LastGradients(nn.Module):
    """Those of the weights, for an output's gradient whose channels are last."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        with torch.enable_grad():
            y = self.model(x)
        return torch.autograd.grad(y, list(self.parameters()), torch.ones_like(y))


@pytest.mark.parametrize("batch", [1, 4])
def test_the_channels_move_for_a_network_and_not_for_a_lone_convolution(batch):
    Plan.preference = Preference.FASTER
    layers = [normalized(nn.Conv2d(64, 64, 3, padding=1)).to(BF16).eval() for _ in range(8)]
    x = torch.randn(batch, 64, 20, 20, dtype=BF16)
    assert names_of_kernels(nn.Sequential(*layers), x).count("fw_tma_gemm") == 8
    lone = fusewright.explain(layers[0], x, target="sm_90")
    assert "fw_tma_gemm" not in [kernel.name for kernel in lone.kernels]


class Excitation(nn.Conv2d):
    def forward(self, x):
        return super().forward(x * x.mean((2, 3), keepdim=True).sigmoid())


@pytest.mark.parametrize(("side", "is_stored"), [(9, True), (27, False)])
def test_an_excitation_of_large_images_scales_the_weights(side, is_stored, device):
    model, x = placed(Excitation(48, 24, 1), (3, 48, side, side), device, BF16)
    assert names_of_kernels(model, x)[-1] == "fw_tma_gemm"
    product = fusewright.explain(model, x, target="sm_90").kernels[-1]
    assert ("FW_RIGHT_IS_BATCHED 0" in product.source) == is_stored


class Dense(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(16 * n), nn.ReLU(), nn.Conv2d(16 * n, 16, 1))
            for n in range(1, count + 1)
        )

    def forward(self, x):
        images = [x]
        for layer in self.layers:
            images.append(layer(torch.cat(images, 1)))
        return torch.cat(images, 1)


@pytest.mark.parametrize("is_last", [False, True])
def test_a_dense_network(is_last, device):
    model, x = placed(Dense(22), (8, 16, 20, 21), device, BF16)
    if not is_last:
        model, x = model.to(memory_format=torch.contiguous_format), x.contiguous()
    assert names_of_kernels(model, x).count("fw_tma_gemm") >= 22


VIEWS = {
    "space": lambda y: y[:, :, 1:, ::2],
    "channels and space": lambda y: y[:, 8:24, 2:-1],
    "shuffled": lambda y: y.unflatten(1, (4, -1)).transpose(1, 2).flatten(1, 2),
    "transposed": lambda y: y.mT,
    "flipped": lambda y: y.flip(1, 3),
    "pixels shuffled": lambda y: F.pixel_shuffle(y, 2),
    "pixels unshuffled": lambda y: F.pixel_unshuffle(y, 2),
    "tokens": lambda y: y.flatten(2).mT.softmax(-1).mT.reshape(y.shape),
    "mixed up": lambda y: y.reshape(len(y), 16, 20, 12),
    "samples": lambda y: y[1:],
    "one channel": lambda y: y * y[:, 3:4],
    "columns' means": lambda y: y - y.mean(2, keepdim=True),
    "groups' peaks": lambda y: y.unflatten(1, (8, 4)).amax(2),
    "upsampled": lambda y: F.interpolate(y, scale_factor=(2, 4)),
    "group norm": lambda y: F.group_norm(y, 8),
    "instance norm": F.instance_norm,
}


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_views_between_convolutions(name, is_last, device):
    def model(x, first, second):
        y = VIEWS[name](F.conv2d(x, first).relu()).tanh()
        return y, F.conv2d(y, second[:, : y.shape[1]])

    shapes = (3, 16, 12, 14), (32, 16, 3, 3), (16, 128, 3, 3)
    inputs = [torch.randn(shape, device=device, dtype=BF16) / 4 for shape in shapes]
    assert "fw_tma_gemm" in names_of_kernels(
        model, *(map(channels_last, inputs) if is_last else inputs)
    )


def as_images(tokens, height):
    return tokens.mT.unflatten(2, (height, -1)).contiguous()


@pytest.mark.parametrize("name", VIEWS)
def test_views_of_tokens_that_were_made_images(name, device):
    def model(x, first, second):
        y = VIEWS[name](as_images(F.linear(x, first), 10)).tanh()
        return y, F.conv2d(y, second[:, : y.shape[1]])

    shapes = (3, 120, 64), (32, 64), (16, 128, 3, 3)
    inputs = [torch.randn(shape, device=device, dtype=BF16) / 4 for shape in shapes]
    assert names_of_kernels(model, *inputs).count("fw_tma_gemm") == 2


@pytest.mark.parametrize("axes", [(3,), (2,), (0, 2)])
def test_a_reduction_over_part_of_space_keeps_the_channels_last(axes, device):
    def model(x, weight):
        y = F.conv2d(x, weight, padding=1)
        return F.conv2d(y - y.logsumexp(axes, keepdim=True), weight)

    shapes = (3, 32, 20, 37), (32, 32, 3, 3)
    inputs = [channels_last(torch.randn(shape, device=device, dtype=BF16) / 4) for shape in shapes]
    assert len(names_of_kernels(model, *inputs)) == 3
    x = inputs[0].contiguous()
    found = kernels_on_hopper(model, x, inputs[1].contiguous())
    assert all("FW_ALONG_ROWS 1" in each.source for each in found if "reduce" in each.name)


def test_pooled_tokens_are_never_transposed(device):
    def model(x, stem, skip, weight):
        tokens = F.conv2d(x, stem).flatten(2).mT
        tokens = F.layer_norm(tokens, (64,))
        pooled = F.max_pool2d(as_images(F.linear(tokens, skip), 28), 3, 2, 1).flatten(2).mT
        return F.linear(F.layer_norm(pooled + 1, (128,)), weight)

    shapes = (8, 32, 28, 28), (64, 32, 1, 1), (128, 64), (64, 128)
    x, *weights = [torch.randn(shape, device=device, dtype=BF16) / 4 for shape in shapes]
    assert names_of_kernels(model, channels_last(x), *weights).count("fw_tma_gemm") == 3
    found = fusewright.explain(model, channels_last(x), *weights, target="sm_90").kernels
    norms = [kernel.source for kernel in found if "aten.native_layer_norm" in kernel.ops]
    assert len(norms) == 2
    assert all("FW_ALONG_ROWS 0" in source and "FW_VECTOR 8" in source for source in norms)


def test_a_scale_that_is_rounded_to_integers_stays_with_the_images(device):
    def model(x, scale, weight):
        return F.conv2d((x * scale).to(torch.int8).to(x.dtype), weight)

    shapes = (3, 32, 27, 27), (3, 32, 1, 1), (16, 32, 1, 1)
    inputs = [channels_last(torch.randn(shape, device=device, dtype=BF16) * 2) for shape in shapes]
    assert "fw_tma_gemm" in names_of_kernels(model, *inputs)
    assert (
        "FW_RIGHT_IS_BATCHED 0"
        in fusewright.explain(model, *inputs, target="sm_90").kernels[-1].source
    )
