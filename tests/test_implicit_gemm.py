"""The patch skeleton. `make sanitize-gpu` runs these."""

import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from fusewright.checking.promise import check
from fusewright.ops import windows
from fusewright.runtime.plans import Plan, Preference
from support import (
    INF,
    NAN,
    agree,
    backward_plans,
    exactly,
    gradients_agree,
    hopper,
    kernels,
    plans,
)

EPSILON = torch.finfo(torch.float32).eps
SETTING = torch.backends.cudnn.conv


@pytest.fixture(autouse=True)
def _by_patches_at_full_precision(monkeypatch):
    monkeypatch.setattr(Plan, "preference", Preference.IMPLICIT_GEMM)
    before, SETTING.fp32_precision = SETTING.fp32_precision, "ieee"
    yield
    SETTING.fp32_precision = before


def parts(kernel):
    return int(re.search(r"#define FW_PARTS (\d)", kernel.source)[1])


def random_case(seed):
    """A convolution of small whole numbers, which every precision gets exactly."""
    chance, rank = random.Random(seed), seed % 3 + 1

    def each(*choices):
        return [chance.choice(choices) for _ in range(rank)]

    settings = {"stride": each(1, 1, 2, 2, 3), "dilation": each(1, 1, 1, 2, 3)}
    settings["padding"] = each(0, 0, 1, 2)
    if transposed := chance.random() < 0.5:
        settings["output_padding"] = [chance.randrange(n) for n in settings["stride"]]
    channels = chance.choice([1, 3, 8, 16, 21, 40, 72]), chance.choice([2, 16, 37, 64, 100, 128])
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    model = kind(*channels, each(1, 2, 3, 3, 4, 5), **settings)
    for parameter in model.parameters():
        parameter.copy_(torch.randint(-4, 5, parameter.shape))
    extents = [chance.randint(13, {1: 3000, 2: 70, 3: 18}[rank]) for _ in range(rank)]
    return model, torch.randint(-9, 10, (chance.choice([1, 2, 19]), channels[0], *extents)).float()


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_random_geometries(seed, rounds, monkeypatch):
    monkeypatch.setattr(windows, "eager_rounds_convolution", lambda *_: rounds)
    model, x = (each.cuda() for each in random_case(seed))
    fused = fusewright.fuse(model, strict=True)
    result = fused(x)
    assert [(kernel.name, parts(kernel)) for kernel in kernels(fused)] == [
        ("fw_implicit_gemm", 2 - rounds)
    ]
    exactly(result, model.double()(x.double()).round().float())


@pytest.mark.parametrize("seed", range(6))
def test_random_geometries_compile(seed, monkeypatch):
    monkeypatch.setattr(windows, "eager_rounds_convolution", lambda *_: seed % 2)
    [kernel] = fusewright.explain(*random_case(seed), target="sm_90").kernels
    assert (kernel.name, parts(kernel)) == ("fw_implicit_gemm", 2 - seed % 2)
    assert not re.search(r"C75\d\d", kernel.notes), "ptxas serialised products or ignored a limit"


DATA = {
    "uniform": torch.rand,
    "normal": torch.randn,
    "log-uniform": lambda shape: (torch.rand(shape) * 24 - 12).exp(),
    "tiny": lambda shape: torch.rand(shape) * 1e-15,
}


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("weights", [(64, 8, 3, 3), (40, 200, 3, 4)], ids=str)
def test_split_operands_keep_the_promise(weights, data):
    x, weight = (DATA[data](shape).cuda() for shape in ((3, weights[1], 20, 42), weights))
    exact = F.conv2d(x.double(), weight.double())
    error = (fusewright.fuse(F.conv2d, strict=True)(x, weight) - exact).norm() / exact.norm()
    assert error <= 8 * EPSILON


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("dilation", [1, 2])
def test_nan_and_infinity_reach_just_their_windows(dilation, rounds, monkeypatch):
    monkeypatch.setattr(windows, "eager_rounds_convolution", lambda *_: rounds)
    x, weight = torch.randint(-9, 10, (2, 9, 9, 20)).float(), torch.randint(1, 5, (9, 20, 3, 3))
    x[0, 0, 3, 4], x[0, 1, 8, 19], x[1, 8, 0, 0] = NAN, INF, -INF
    fused = fusewright.fuse(F.conv_transpose2d, strict=True)
    expected = F.conv_transpose2d(x.double(), weight.double(), stride=2, dilation=dilation).float()
    exactly(fused(x.cuda(), weight.float().cuda(), stride=2, dilation=dilation), expected)


@hopper
@pytest.mark.gpu
def test_a_tail_with_inputs_of_each_kind_and_operands_with_any_strides():
    def model(x, weight, residual, line):
        y = F.conv2d(x[:, 1:, ::2].flip(3), weight.transpose(0, 1), padding=1)
        return F.gelu(y + residual.transpose(2, 3)) * line, y.half(), y > 100

    shapes = (3, 13, 22, 45), (12, 70, 3, 3), (3, 70, 45, 11), (11, 1)
    fused = agree(model, *(torch.randn(shape, device="cuda") for shape in shapes))
    assert kernels(fused)[-1].name == "fw_implicit_gemm"


@hopper
@pytest.mark.gpu
def test_one_plan_serves_several_batch_sizes_and_sees_new_weights():
    model = nn.Sequential(nn.Conv2d(8, 130, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Softmax(1)).cuda()
    fused = fusewright.fuse(model, strict=True)
    for batch in (8, 63):
        model[0].weight.normal_(std=0.1)
        assert check(model, fused, [torch.randn(batch, 8, 30, 30, device="cuda")]).problem is None
    assert len(plans(fused)) == 1


@hopper
@pytest.mark.gpu
def test_operands_are_rounded_only_while_eager_rounds():
    model, x = nn.Conv2d(64, 64, 3).cuda(), torch.randn(8, 64, 40, 40, device="cuda")
    fused, exact = fusewright.fuse(model, strict=True), F.conv2d(x.double(), model.weight.double())
    for precision, enabled, rounds in (
        ("tf32", True, True),
        ("ieee", True, False),
        ("tf32", False, False),
    ):
        SETTING.fp32_precision = precision
        torch._C._set_cudnn_enabled(enabled)
        try:
            assert check(model, fused, [x]).problem is None
            error = (fused(x) - model.bias[:, None, None] - exact).norm() / exact.norm()
        finally:
            torch._C._set_cudnn_enabled(True)
        assert (error > 1e-5) == rounds


@hopper
@pytest.mark.gpu
def test_gradients_through_rounded_convolutions():
    SETTING.fp32_precision = "tf32"
    model = nn.Sequential(nn.Conv2d(32, 64, 3), nn.Tanh(), nn.ConvTranspose2d(64, 32, 3, 2)).cuda()
    fused = gradients_agree(model, torch.randn(16, 32, 40, 40, device="cuda"), strict=False)
    backward = [kernel for plan in backward_plans(fused) for kernel in plan.kernels]
    assert 1 in [parts(kernel) for kernel in backward if kernel.name == "fw_implicit_gemm"]


def test_a_narrow_convolution_is_never_rounded():
    SETTING.fp32_precision = "tf32"
    for channels, expected in ((64, 1), (8, 2)):
        model, x = nn.Conv2d(channels, 64, 3), torch.empty(64, channels, 64, 64)
        [kernel] = fusewright.explain(model, x, target="sm_90").kernels
        assert parts(kernel) == expected


@hopper
@pytest.mark.gpu
@pytest.mark.large
def test_more_than_two_billion_outputs():
    x, weight = torch.ones(33, 8, 1026, 1026, device="cuda"), torch.ones(64, 8, 3, 3, device="cuda")
    x[-1, 0, -1, -1] = 5
    y = fusewright.fuse(F.conv2d, strict=True)(x, weight)
    assert y.numel() > 2**31
    assert y[-1, :, -1, -1].tolist() == [76] * 64
    assert (y.amin().item(), y[:-1].amax().item()) == (72, 72)
