"""Sums and moments of channels that a product's kernel takes, and the norms that use them.

`make sanitize-gpu` runs these.
"""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from fusewright.checking.promise import check
from fusewright.core import task_files
from support import (
    INF,
    NAN,
    ROOT,
    agree,
    gradients_agree,
    hopper,
    kernels,
    kernels_on_hopper,
)

pytestmark = [pytest.mark.for_hopper, pytest.mark.usefixtures("_channels_last")]
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
LAST = torch.channels_last


def takers(model, *inputs):
    return [
        each.name for each in kernels_on_hopper(model, *inputs) if "FW_STATISTICS(X)" in each.source
    ]


def images(device, dtype, *shapes):
    return [
        torch.randn(shape, device=device, dtype=dtype).contiguous(memory_format=LAST)
        for shape in shapes
    ]


TAILS = {
    "batch norm": lambda y: F.batch_norm(y, None, None, training=True).relu(),
    "batch norm after a residual": lambda y: F.batch_norm(
        F.silu(y) + y + 9, None, None, training=True
    ),
    "excitation": lambda y: y * y.mean((2, 3), keepdim=True),
    "group norm": lambda y: F.group_norm(y + 3, y.shape[1] // 4),
    "floats": lambda y: y.float().tanh().sum((0, 2, 3)),
    "global pool": lambda y: y.relu().mean((2, 3)),
}


@pytest.mark.parametrize("seed", range(36))
def test_random_convolutions(seed, device):
    draw = random.Random(seed)
    tail = list(TAILS.values())[seed % len(TAILS)]
    outputs, size = draw.choice((20, 64, 96, 200, 256, 520)), draw.choice((1, 3))
    is_depthwise = seed // len(TAILS) % 3 == 2 and seed % len(TAILS) < 3
    inputs = outputs if is_depthwise else draw.choice((32, 72))
    groups = outputs if is_depthwise else 4 if outputs in (64, 96) and inputs == 32 else 1
    shape = (draw.choice((2, 5, 48)), inputs, draw.randint(6, 30), draw.randint(6, 30))
    x, weight = images(
        device, (BF16, F16)[seed // 18], shape, (outputs, inputs // groups, size, size)
    )

    def model(x, weight):
        return tail(F.conv2d(x, weight, padding=size // 2, groups=groups))

    assert takers(model, x, weight / 8) == ["fw_depthwise" if is_depthwise else "fw_tma_gemm"]


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("mean", [100, 3000])
def test_moments_of_channels_with_a_large_mean(dtype, mean, device):
    def model(x, weight, bias):
        return F.batch_norm(F.conv2d(x, weight, bias), None, None, training=True)

    x, weight = images(device, dtype, (48, 64, 30, 30), (256, 64, 1, 1))
    bias = torch.full((256,), mean, device=device, dtype=dtype)
    assert takers(model, x, weight / 8, bias) == ["fw_tma_gemm"]


@pytest.mark.parametrize(("rows", "columns"), [(40, 30), (333, 768), (9000, 1000)])
def test_the_sums_of_a_products_columns(rows, columns, device):
    def model(x, weight, gate):
        y = x @ weight * gate
        return y, y.sum(0)

    shapes = (rows, 128), (columns, 128), (rows, columns)
    x, weight, gate = (torch.randn(shape, device=device, dtype=BF16) for shape in shapes)
    assert takers(model, x, weight.T, gate) == ["fw_tma_gemm"]


def test_an_epilogue_that_reads_other_columns_leaves_them_to_another_kernel(device):
    def model(x, weight):
        y = x @ weight.T
        return y.float().var(0), y * y.unflatten(1, (-1, 2)).flip(2).flatten(1)

    inputs = [torch.randn(shape, device=device, dtype=BF16) for shape in ((700, 64), (256, 64))]
    assert len(kernels_on_hopper(model, *inputs)) > 1


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_batch_norm_in_training_keeps_its_running_statistics_at_any_batch(dtype):
    layers = nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()
    model = nn.Sequential(*layers).to("cuda", dtype, memory_format=LAST)
    model[0].bias.data += 20
    twin, fused = copy.deepcopy(model), fusewright.fuse(model, strict=True)
    for batch in (9, 12, 11, 70):
        [x] = images("cuda", dtype, (batch, 64, 21, 23))
        with torch.no_grad():
            torch.testing.assert_close(fused(x), twin(x), rtol=0.05, atol=0.3)
        for ours, theirs in zip(model.buffers(), twin.buffers(), strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0)
    assert check(model, fused, [x]).problem is None


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("groups", [1, 64])
def test_nan_and_infinity_stay_in_their_samples(groups):
    def model(x, weight):
        return F.conv2d(x, weight, groups=groups).relu().mean((2, 3))

    x, weight = images("cuda", BF16, (5, 64, 9, 9), (64, 64 // groups, 3, 3))
    x[1, 0, -1, -1], x[3, 7, 0, 0] = NAN, INF
    actual = fusewright.fuse(model, strict=True)(x, weight).double().cpu()
    expected = model(x.double().cpu(), weight.double().cpu())
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.02, equal_nan=True)


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("norm", [nn.BatchNorm2d(64), nn.GroupNorm(8, 64)], ids=["batch", "group"])
def test_gradients(norm):
    layers = (
        nn.Conv2d(32, 64, 3),
        copy.deepcopy(norm),
        nn.SiLU(),
        nn.Conv2d(64, 32, 3),
        nn.Tanh(),
        nn.Conv2d(32, 32, 1),
    )
    model = nn.Sequential(*layers).to("cuda", BF16, memory_format=LAST)
    gradients_agree(model, *images("cuda", BF16, (4, 32, 20, 22)), strict=False)


@pytest.mark.parametrize("memory", [torch.contiguous_format, LAST], ids=["first", "last"])
def test_a_diffusion_unet_stays_channels_last(memory, device):
    sizes = {"batch_size": 3, "side": 16, "width": 64, "multiples": (1, 2)}
    task = task_files.load(ROOT / "bench/models/unet.py", device, sizes)
    model = task.model.to(F16, memory_format=memory)
    found = kernels_on_hopper(model, task.inputs[0].to(F16, memory_format=memory), task.inputs[1])
    norms = sum(isinstance(layer, nn.GroupNorm) for layer in model.modules())
    assert sum("FW_STATISTICS(X)" in kernel.source for kernel in found) >= norms - 2


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(8, 96, 31, 33), (3, 40, 130, 131), (600, 24, 7, 7)])
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_thread_keeps_to_its_channels_in_a_norms_scale_and_shift(shape, dtype):
    norm = nn.BatchNorm2d(shape[1]).to("cuda", dtype).eval()
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    [kernel] = kernels(agree(nn.Sequential(norm, nn.SiLU()), *images("cuda", dtype, shape)))
    assert "FW_SWEEPS 1" in kernel.source


def test_a_convolution_adds_what_a_later_product_makes(device):
    def model(x, weight, time, projection):
        y = F.conv2d(x, weight)
        return y + F.linear(time, projection)[:, :, None, None]

    inputs = images(device, F16, (12, 32, 9, 9), (64, 32, 3, 3))
    inputs += [torch.randn(shape, device=device, dtype=F16) for shape in ((12, 96), (64, 96))]
    assert [kernel.name for kernel in kernels_on_hopper(model, *inputs)] == ["fw_tma_gemm"] * 2


@pytest.mark.gpu
def test_moments_of_long_rows_in_many_blocks():
    x = torch.randn(8, 24, 2048, 1026, device="cuda") + 5
    [kernel] = kernels(agree(lambda x: F.batch_norm(x, None, None, training=True), x))
    assert "FW_MERGES_APART 1" in kernel.source


NORMS = {
    "layer": nn.LayerNorm,
    "rms": nn.RMSNorm,
    "no bias": lambda width: nn.LayerNorm(width, bias=False),
}


class Normed(nn.Module):
    def __init__(self, norm, width):
        super().__init__()
        self.norm, self.bias = norm, nn.Parameter(torch.randn(width))

    def forward(self, x):
        return self.norm(x + self.bias)


@pytest.mark.parametrize("seed", range(12))
def test_a_norms_gradients_take_one_pass(seed, device):
    draw = random.Random(seed)
    width = (64, 100, 333, 384, 768, 1024, 1030, 4096)[seed % 8]
    rows = (
        width if width == 1024 else (1 << 19) // width + draw.choice((1, 900, 40_000 * 64 // width))
    )
    model = Normed(list(NORMS.values())[seed % 3](width), width).to(device, (F32, BF16)[seed % 2])
    x = torch.randn(rows, width, device=device, dtype=model.bias.dtype)
    if x.is_cuda:
        gradients_agree(model, x)
    report = fusewright.explain(model, x.requires_grad_(), target="sm_90", backward=True).backward
    [kernel] = [each for each in report.kernels if "reduce" in each.name]
    assert "FW_COLUMN_SUMS" in kernel.source
    assert " 0 bytes spill stores" in kernel.notes


@hopper
@pytest.mark.gpu
def test_one_plan_sums_the_columns_of_any_batch():
    def model(x):
        y = x - x.mean(1, keepdim=True)
        return y, y.sum(0), (x * y).sum(0)

    fused = fusewright.fuse(model, strict=True)
    for rows in (4096, 32_767, 5001):
        assert check(model, fused, [torch.randn(rows, 256, device="cuda")]).problem is None
    assert ["FW_COLUMN_SUMS" in kernel.source for kernel in kernels(fused)] == [True]


@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize(("channels", "groups"), [(6, 3), (320, 32)])
def test_a_channels_last_group_norm_is_made_from_its_channels(channels, groups, offset):
    x = (torch.randn(2, 9, 11, channels) + offset).movedim(-1, 1)
    fused = agree(nn.GroupNorm(groups, channels), x)
    assert f"#define FW_PERIOD {channels}\n" in kernels(fused)[-1].source
    expected = F.group_norm(x.double(), groups)
    assert (fused(x) - expected).norm() < 2e-7 * (1 + offset) * expected.norm()
