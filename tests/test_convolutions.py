"""The convolution skeleton. `make sanitize-gpu` runs these."""

import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from fusewright.checking.promise import check
from fusewright.core import task_files
from fusewright.core.sizes import linear_parts
from fusewright.runtime.plans import Plan, Preference
from geometries import random_model
from support import (
    INF,
    NAN,
    ROOT,
    agree,
    agree_each,
    exactly,
    gradients_agree,
    hopper,
    kernels,
    plans,
)

LAST = torch.channels_last


@pytest.fixture(autouse=True)
def _in_kernels_at_full_precision(monkeypatch):
    """With TF32, eager's error would set a loose bound."""
    monkeypatch.setattr(Plan, "preference", Preference.KERNELS)
    before, torch.backends.cudnn.conv.fp32_precision = (
        torch.backends.cudnn.conv.fp32_precision,
        "ieee",
    )
    yield
    torch.backends.cudnn.conv.fp32_precision = before


def randn(device, *shapes):
    return [torch.randn(shape, device=device) for shape in shapes]


@pytest.mark.parametrize("seed", range(16))
def test_random_geometries(seed, device):
    model, x = random_model(seed, 3)
    agree(model.to(device), x.to(device))


@pytest.mark.gpu
@pytest.mark.parametrize("preference", [Preference.KERNELS, Preference.TENSOR_CORES])
@pytest.mark.parametrize("seed", range(24, 48))
def test_random_geometries_that_fill_a_gpu(seed, preference):
    Plan.preference = preference
    model, x = random_model(seed, 520)
    agree(model.cuda(), x.cuda())


def voxel_head(device, **sizes):
    small = {"batch": 2, "depth": 3, "height": 5, "width": 11}
    return task_files.load(ROOT / "tasks/voxel_head.py", device, small | sizes)


@pytest.mark.parametrize("channels", [16, 21])
def test_voxel_head_with_a_zero_offset(channels, device):
    task = voxel_head(device, out_channels=channels)
    task.model.offset.zero_()
    fused = agree(task.model, task.inputs[0] * 8 - 4)
    assert [kernel.launches for kernel in kernels(fused)] == [1]
    assert plans(fused)[0].workspace_bytes == 0


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "sm_120"])
def test_voxel_head_compiles_for_every_target_without_spills(target):
    task = task_files.load(ROOT / "tasks/voxel_head.py", torch.device("cpu"), {})
    [kernel] = fusewright.explain(task.model, *task.inputs, target=target).kernels
    assert re.search(r"\b0 bytes stack frame, 0 bytes spill stores", kernel.notes)


def test_one_plan_serves_several_batch_sizes_and_sees_new_weights(device):
    task = voxel_head(device)
    fused = fusewright.fuse(task.model, strict=True)
    for batch in (2, 7):
        task.model.upsample.weight.normal_()
        assert check(task.model, fused, randn(device, (batch, 3, 3, 5, 11))).problem is None
    assert len(plans(fused)) == 1


CHAINS = {
    "softmax, then two pools": lambda y: F.max_pool2d(F.max_pool2d(y.softmax(1), 2), 2),
    "a pool after a reduction": lambda y: F.avg_pool2d(y.logsumexp(1, keepdim=True), 2).tanh(),
    "min over an axis, then softmax": lambda y: y.min(2).values.softmax(1),
    "several results": lambda y: (y.argmax(1), y.norm(dim=1), y.log_softmax(1), y > 0),
    "a layer norm over channels": lambda y: F.layer_norm(y.movedim(1, -1), (24,)),
}


@pytest.mark.parametrize("memory", [torch.contiguous_format, LAST], ids=["first", "last"])
@pytest.mark.parametrize("tail", CHAINS)
def test_a_chain_is_one_kernel(tail, memory, device):
    x, weight, bias = randn(device, (3, 2, 14, 38), (24, 2, 3, 3), 24)
    x = x.contiguous(memory_format=memory)
    fused = agree(lambda x, w, b: CHAINS[tail](F.conv2d(x, w, b)), x, weight, bias)
    assert len(kernels(fused)) == 1


def test_a_mean_over_space_stores_only_partial_sums(device):
    x, weight = randn(device, (2, 2, 66, 40), (8, 2, 3, 3))
    fused = agree(lambda x, w: F.adaptive_avg_pool2d(F.gelu(F.conv2d(x, w)), 1), x, weight)
    [plan] = plans(fused)
    assert linear_parts(plan.workspace_bytes)[0] <= 8 * 64 * 38 * 4 / 8


def test_chains_that_feed_and_meet_each_other(device):
    def block(x, first, second, shortcut):
        hidden = F.conv2d(x, first, padding=1).relu()
        return (F.conv2d(hidden, second, padding=1) + F.conv2d(x, shortcut)).relu() * hidden

    inputs = randn(device, (2, 3, 9, 20), (4, 3, 3, 3), (4, 4, 3, 3), (4, 3, 1, 1))
    assert len(kernels(agree(block, *inputs))) == 3


def test_a_result_that_is_a_view_feeds_another_convolution(device):
    def model(x, first, second):
        rows = F.conv1d(x, first).relu().permute(2, 0, 1).contiguous()
        return rows, F.conv1d(rows, second)

    agree(model, *randn(device, (1, 1, 70), (4, 1, 3), (5, 1, 1)))


def test_a_reshape_decides_whether_one_channel_is_last(device):
    def model(x, weight):
        return F.conv1d(x.exp().transpose(1, 2).reshape(len(x), 1, 4), weight, padding=1)

    agree(model, *randn(device, (7, 4, 1), (5, 1, 3)))
    gradients_agree(model, *randn(device, (1, 4, 1), (5, 1, 3)), strict=False)


def test_what_a_chain_cannot_take_follows_it(device):
    def model(x, weight, matrix):
        y = F.conv2d(x * 2, weight)
        gated = y * y.mean((2, 3), keepdim=True).sigmoid()
        x.add_(1)
        return F.group_norm(gated, 2), y[:, 1], y.relu() + y @ matrix, F.max_pool2d(y, 2)

    agree(model, *randn(device, (2, 3, 9, 20), (4, 3, 3, 3), (18, 18)), strict=False)


def test_inputs_of_a_tail_at_every_level(device):
    def model(x, weight, before, after):
        pooled = F.max_pool2d(F.conv_transpose2d(x, weight, stride=2) * before, 2, padding=1)
        return pooled + after.transpose(2, 3)

    inputs = randn(device, (2, 3, 4, 19), (3, 5, 2, 2), (2, 5, 8, 38), (2, 1, 20, 5))
    assert len(kernels(agree(model, *inputs))) == 1


def test_operands_with_any_strides(device):
    def model(x, weight, bias):
        return F.conv2d(x[:, 1:, ::2, 1:].transpose(2, 3), weight.permute(3, 2, 1, 0), bias[::2])

    agree(model, *randn(device, (2, 4, 21, 9), (2, 3, 3, 5), 10))
    agree(lambda x, w: F.conv1d(x, w.expand(4, 3, 2)), *randn(device, (3, 50), (1, 3, 1)))


def test_depthwise_and_long_kernels(device):
    agree(
        lambda x, w: F.conv2d(x, w, padding=2, groups=6), *randn(device, (2, 6, 9, 9), (6, 1, 5, 5))
    )
    agree(lambda x, w: F.conv1d(x, w, stride=4), *randn(device, (2, 2, 900), (8, 2, 129)))
    agree(
        lambda x, w: F.conv_transpose2d(x, w, stride=5), *randn(device, (2, 2, 4, 7), (2, 3, 9, 3))
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_dtypes(dtype, device):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Tanh(), nn.AvgPool2d(2), nn.Softmax(1))
    x = torch.randn(2, 3, 10, 20, device=device, dtype=dtype)
    assert len(kernels(agree(model.to(device, dtype), x))) == 1


def test_nan_and_infinity_reach_just_their_windows(device):
    def model(x, weight):
        y = F.conv_transpose2d(x, weight, stride=2, padding=1)
        return F.max_pool2d(y, 3, 2, 1).amax(1)

    x, weight = randn(device, (2, 2, 9, 20), (2, 4, 3, 3))
    x[0, 0, 3, 4], x[0, 1, 8, 19], x[1, 0, 0, 0] = NAN, INF, -INF
    expected = model(x.cpu().double(), weight.cpu().double())
    assert expected.isnan().any()
    result = fusewright.fuse(model, strict=True)(x, weight)
    torch.testing.assert_close(result.cpu(), expected.float(), equal_nan=True)


# The preference, the kernel's mark, the input's layout, the weights' shape, and the settings.
TRANSPOSED_CASES = {
    "plain": (Preference.KERNELS, "", None, (4, 3, 3, 4), {}),
    "groups": (
        Preference.KERNELS,
        "",
        None,
        (4, 3, 3, 4),
        {"stride": (1, 3), "dilation": 2, "groups": 2},
    ),
    "tensor cores": (
        Preference.TENSOR_CORES,
        "TENSOR_CORES 1",
        None,
        (16, 32, 3, 4),
        {"stride": 2},
    ),
    "implicit GEMM": (
        Preference.IMPLICIT_GEMM,
        "implicit_gemm",
        None,
        (16, 70, 3, 4),
        {"stride": 2, "padding": 1},
    ),
    "depthwise": (Preference.KERNELS, "fw_depthwise", LAST, (64, 1, 3, 4), {"groups": 64}),
}


@pytest.mark.parametrize("case", TRANSPOSED_CASES)
def test_a_weight_that_is_not_finite_reaches_just_what_it_multiplies(case, device):
    Plan.preference, mark, memory, shape, settings = TRANSPOSED_CASES[case]

    def model(x, weight):
        return F.conv_transpose2d(x, weight, **settings)

    x, weight = randn("cpu", (5, shape[0], 22, 45), shape)
    x = x.contiguous(memory_format=memory or torch.contiguous_format)
    weight[0, 0, 0, 0], weight[1, -1, 2, 3], weight[3, shape[1] // 2, 1, 0] = NAN, INF, -INF
    expected = model(x.double(), weight.double())
    result = fusewright.fuse(model, strict=True)(x.to(device), weight.to(device))
    torch.testing.assert_close(result.cpu(), expected.float(), rtol=1e-5, atol=1e-4, equal_nan=True)
    assert mark in fusewright.explain(model, x, weight, target="sm_90").kernels[0].source


def test_a_mish_that_is_written_out(device):
    x = torch.tensor([-INF, -200, -80, -9, -1, 0, 0.3, 7, 19.9, 20.1, 90, INF, NAN], device=device)
    inputs = x.view(1, 1, -1), torch.ones(4, 1, 1, device=device)

    def model(x, weight):
        return F.softplus(F.conv1d(x, weight)).tanh()

    fused = fusewright.fuse(model, strict=True)
    expected = model(*(each.double() for each in inputs)).float()
    torch.testing.assert_close(fused(*inputs), expected, rtol=1e-5, atol=0, equal_nan=True)
    assert "mish_factor" in kernels(fused)[0].source


def test_quick_exponentials_keep_their_range(device):
    x = torch.tensor([-200, -100, -88.5, -87.5, -20, 0, 20, 88, 89, 200], device=device)
    tails = (torch.exp, torch.sigmoid, F.silu, F.mish)
    results = fusewright.fuse(lambda x, w: [f(F.conv1d(x, w)) for f in tails], strict=True)(
        x.view(1, 1, -1), torch.ones(1, 1, 1, device=device)
    )
    for tail, result in zip(tails, results, strict=True):
        torch.testing.assert_close(result.flatten(), tail(x), rtol=2e-5, atol=1e-42)


def on_tensor_cores(model, *inputs):
    Plan.preference = Preference.TENSOR_CORES
    [kernel] = fusewright.explain(model, *inputs, target="sm_90").kernels
    return "FW_ON_TENSOR_CORES 1" in kernel.source


def pooled(x, weight, **settings):
    return F.max_pool2d(F.conv2d(x, weight, **settings), 2)


DATA = {
    "uniform": torch.rand,
    "normal": torch.randn,
    "log-uniform": lambda shape: (torch.rand(shape) * 24 - 12).exp(),
    "tiny": lambda shape: torch.rand(shape) * 1e-15,
    "whole": lambda shape: torch.randint(-50, 50, shape).float(),
}


@pytest.mark.gpu
@pytest.mark.parametrize("data", DATA)
def test_tensor_cores_have_float32s_accuracy(data):
    x, weight = (DATA[data](shape) for shape in ((5, 16, 42, 42), (32, 16, 3, 3)))
    assert on_tensor_cores(pooled, x, weight)
    result = fusewright.fuse(pooled, strict=True)(x.cuda(), weight.cuda())
    exact = pooled(x.cuda().double(), weight.cuda().double())
    error = ((result - exact).norm() / exact.norm()).item()
    assert error <= (0 if data == "whole" else 4 * torch.finfo(torch.float32).eps), error


TENSOR_CASES = {
    "ragged channels": (lambda x, w: pooled(x, w, padding=1).softmax(1), 7, (21, 7, 3, 3)),
    "groups": (lambda x, w: pooled(x, w, groups=2, dilation=2), 16, (44, 8, 3, 3)),
    "many taps": (lambda x, w: F.conv2d(x, w, stride=2).logsumexp(1), 4, (32, 4, 9, 9)),
    "phases with no tap": (
        lambda x, w: F.conv_transpose2d(x, w, stride=(3, 2)).amin(1),
        16,
        (16, 32, 2, 4),
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", TENSOR_CASES)
def test_geometries_for_tensor_cores(case, dtype, device):
    model, channels, shape = TENSOR_CASES[case]
    x, weight = torch.randn(3, channels, 22, 45, dtype=dtype), torch.randn(shape, dtype=dtype) / 8
    assert on_tensor_cores(model, x, weight)
    if device.type == "cuda":
        agree(model, x.cuda(), weight.cuda())


@pytest.mark.gpu
def test_tensor_cores_pass_on_nan_and_infinity():
    x, weight = torch.randn(5, 16, 42, 42), torch.randn(32, 16, 3, 3)
    x[0, 0, 5, 5], x[1, 3, 9, 9], x[2, 7, 20, 20] = INF, -INF, NAN
    x.view(torch.int32)[3, 1, 7, 7] = 0x7F800001
    x[4, 2, 3, 3], weight[:, 2] = torch.finfo(torch.float32).max, weight[:, 2] / 16
    weight[:8, 0], weight[30, 5, 1, 1], weight[31, 6, 0, 0] = 1, INF, NAN
    assert on_tensor_cores(pooled, x, weight)
    result = fusewright.fuse(pooled, strict=True)(x.cuda(), weight.cuda()).cpu()
    expected = pooled(x.double(), weight.double()).float()
    torch.testing.assert_close(result, expected, rtol=1e-5, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    ("preference", "mark"),
    [
        (Preference.TENSOR_CORES, "FW_ON_TENSOR_CORES 1"),
        pytest.param(Preference.IMPLICIT_GEMM, "implicit_gemm", marks=hopper),
    ],
)
@pytest.mark.gpu
def test_infinite_inputs_meet_infinite_weights(preference, mark):
    Plan.preference = preference
    x, weight = torch.randn(5, 16, 42, 42), torch.randn(32, 16, 3, 3)
    x[0, 5, 9, 9], x[1, 5, 9, 9], weight[30, 5, 1, 1], weight[31, 5, 0, 0] = INF, -INF, INF, -INF
    fused = fusewright.fuse(pooled, strict=True)
    expected = pooled(x.double(), weight.double()).float()
    result = fused(x.cuda(), weight.cuda()).cpu()
    torch.testing.assert_close(result, expected, rtol=1e-5, atol=1e-4, equal_nan=True)
    assert any(mark in kernel.source for kernel in kernels(fused))


@pytest.mark.gpu
@pytest.mark.large
def test_more_than_two_billion_outputs():
    x = torch.randn(33, 1, 2050, 2050, device="cuda", dtype=torch.float16)
    weight = torch.randn(16, 1, 3, 3, device="cuda", dtype=torch.float16)
    result = fusewright.fuse(F.conv2d, strict=True)(x, weight)
    assert result.numel() > 2**31
    torch.testing.assert_close(result[-1:], F.conv2d(x[-1:].double(), weight.double()).half())


INVALID = {
    "channels": lambda x, w: F.conv2d(x, w[:, :1]),
    "groups": lambda x, w: F.conv2d(x, w[:3, :1], groups=2),
    "kernel too large": lambda x, w: F.conv2d(x, w, dilation=3),
    "stride": lambda x, w: F.conv2d(x, w, stride=0),
    "padding": lambda x, w: F.conv2d(x, w, padding=-1),
    "bias": lambda x, w: F.conv2d(x, w, x[0, 0, 0, :3]),
    "dtype": lambda x, w: F.conv2d(x, w.double()),
    "output padding": lambda x, w: F.conv_transpose2d(x, w[:2], stride=2, output_padding=2),
    "no output": lambda x, w: F.conv_transpose2d(x, w[:2], padding=4),
    "pool too large": lambda x, w: F.max_pool2d(x, 6),
    "pool padding": lambda x, w: F.avg_pool2d(x, 2, padding=2),
    "divisor": lambda x, w: F.avg_pool2d(x, 2, divisor_override=0),
}


@pytest.mark.parametrize("fault", INVALID)
def test_an_invalid_geometry_raises_eagers_error(fault, device):
    inputs = randn(device, (2, 2, 5, 5), (4, 2, 3, 3))
    with pytest.raises(RuntimeError) as eager:
        INVALID[fault](*inputs)
    with pytest.raises(RuntimeError, match=re.escape(str(eager.value))):
        fusewright.fuse(INVALID[fault])(*inputs)


def test_an_empty_batch(device):
    agree(F.conv2d, *randn(device, (0, 2, 5, 5), (4, 2, 3, 3)), strict=False)


@pytest.mark.parametrize("seed", range(12))
def test_random_pools_with_no_convolution(seed, device):
    model, x = random_model(seed, 3, convolves=False)
    agree(model.to(device), x.to(device))


@pytest.mark.parametrize("memory", [torch.contiguous_format, LAST], ids=["first", "last"])
def test_kinds_of_pool(memory, device):
    x = torch.randn(2, 3, 24, 18, device=device).contiguous(memory_format=memory)
    pools = {
        "large": lambda x: F.max_pool2d(x, (11, 9), 4, 3, ceil_mode=True),
        "dilated": lambda x: F.max_pool2d(x, 3, 1, 1, dilation=2),
        "large average": lambda x: F.avg_pool2d(x, 9, 5, 4, True, count_include_pad=False),
        "divisor": lambda x: F.avg_pool2d(x, 2, divisor_override=3),
        "adaptive average": lambda x: F.adaptive_avg_pool2d(x, (4, 6)),
        "adaptive max": lambda x: F.adaptive_max_pool2d(x, (6, 1)),
        "unequal windows": lambda x: F.adaptive_avg_pool2d(x, (5, 7)),
        "more windows than elements": lambda x: F.adaptive_avg_pool3d(x.half(), (7, 5, 2)),
        "no batch axis": lambda x: F.max_pool2d(x[0], 2),
    }
    agree_each(pools, x)


@pytest.mark.parametrize("memory", [torch.contiguous_format, LAST], ids=["first", "last"])
def test_max_pool_indices_among_ties_and_nan(memory, device):
    x = torch.randint(-1, 2, (2, 3, 9, 11), device=device).float().contiguous(memory_format=memory)
    x[0, 0, 2:4, 3:6], x[1, 2, :4, :4] = NAN, -INF

    def pool(x):
        return (
            *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            *F.adaptive_max_pool2d(x, (4, 5), True),
        )

    expected = pool(x.cpu().contiguous())
    for result, right in zip(fusewright.fuse(pool, strict=True)(x), expected, strict=True):
        exactly(result, right)


@pytest.mark.parametrize("seed", range(6))
def test_max_pool_indices_of_any_window_and_layout(seed, device):
    choice = random.Random(seed).choice
    axes = choice([2, 3])
    size, stride, dilation = ([choice([1, 2, 3]) for _ in range(axes)] for _ in range(3))
    padding, ceil_mode = [choice([0, each // 2]) for each in size], choice([False, True])
    order = torch.randperm(2 + axes, generator=torch.Generator().manual_seed(seed))
    values = torch.tensor([-INF, -INF, -INF, -1, 0, 0, 1, INF] * 4 + [NAN])
    shape = torch.tensor([3, 17, 8, 9, 10])[order].tolist()
    x = values[torch.randint(len(values), shape)].to(device).permute(*order.argsort())

    def pool(x):
        sliding, adaptive = (getattr(F, f"{kind}max_pool{axes}d") for kind in ("", "adaptive_"))
        return (
            *sliding(x, size, stride, padding, dilation, ceil_mode, return_indices=True),
            *adaptive(x, (2, 3, 4)[:axes], return_indices=True),
            *adaptive(x, (4, 3, 2)[:axes], return_indices=True),
        )

    expected = pool(x.cpu())
    for result, right in zip(fusewright.fuse(pool, strict=True)(x), expected, strict=True):
        exactly(result, right)


def test_the_library_keeps_many_channels_and_a_kernel_does_the_rest(monkeypatch, device):
    monkeypatch.setattr(Plan, "preference", Preference.FASTER)
    model = nn.Sequential(nn.Conv2d(128, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Softmax(1))
    x = torch.randn(2, 128, 18, 18, device=device).contiguous(memory_format=LAST)
    agree(model.to(device), x, library=True)
    report = fusewright.explain(model, x)
    assert [fallback.op for fallback in report.library] == ["aten.convolution.default"]
    [kernel] = report.kernels
    assert ("aten.convolution" in kernel.ops) == x.is_cuda, "the bias is ours on a GPU"


@pytest.mark.parametrize(("channels", "in_library"), [(3, False), (64, False), (512, True)])
def test_the_cost_rule_on_an_h100(channels, in_library, monkeypatch):
    monkeypatch.setattr(Plan, "preference", Preference.FASTER)
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    model = nn.Sequential(nn.Conv2d(channels, 128, 3), nn.ReLU())
    side = 7 if in_library else 64
    report = fusewright.explain(model, torch.empty(64, channels, side, side), target="sm_90")
    assert ["faster" in fallback.reason for fallback in report.library] == [True] * in_library
