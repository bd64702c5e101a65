"""Shapes that reach each tiling, with ragged edges. `make sanitize-gpu` runs these."""

import re

import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright.checking.promise import check
from support import agree, agree_each

SHAPES = [
    (1000, 3),
    (257, 16),
    (65, 100),
    (33, 1001),
    (9, 4096),
    (5, 20_000),
    (3, 70_001),
    (2, 300_000),
    (70_001, 5),
    (3000, 132),
    (300_000, 4),
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_reductions(shape, axis, device):
    x = torch.randn(shape, device=device)
    agree_each({"one phase": lambda x: (x.logsumexp(axis), x.argmax(axis), x.var(axis))}, x)
    agree(lambda x: (x - x.mean(axis, keepdim=True)).softmax(axis), x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.uint8])
@pytest.mark.parametrize("axis", [0, 1])
def test_other_widths(dtype, axis, device):
    x = (100 * torch.rand(600, 1040, device=device)).to(dtype)
    agree(lambda x: (x - x.amin(axis, keepdim=True), x.argmin(axis)), x)


@pytest.mark.parametrize("length", [1, 7, 4099, 2_500_000, 2_500_001])
def test_maps(length, device):
    agree(lambda x, y: (x * y + 1, x > y), *(torch.randn(length, device=device) for _ in range(2)))


@pytest.mark.gpu
def test_rows_as_long_as_the_batch_take_fewer_steps_when_it_is_small():
    def model(x, line):
        return x.softmax(0), x.argmax(0), line.log_softmax(0)

    fused = fusewright.fuse(model, strict=True)
    for batch in (16, 17, 32, 33, 63, 65, 128, 129, 256, 257, 511):
        inputs = torch.randn(batch, 37, device="cuda"), torch.randn(batch, device="cuda")
        assert check(model, fused, inputs).problem is None


@pytest.mark.gpu
def test_long_columns_beside_rows_of_odd_length():
    x = torch.randn(1, 1030, 68_001, device="cuda")
    agree(lambda x: x.sum(1), x)
    agree(lambda x: x.argmin(1), x)


@pytest.mark.parametrize("columns", [40_000, 65_535, 262_144, 400_004])
def test_rows_that_a_cluster_shares(columns, device):
    def model(x, scale):
        return F.layer_norm(x, (columns,)).softmax(1) * scale, (x - x.mean(1, True)).argmax(1)

    x, scale = torch.randn(20, columns, device=device), torch.rand(20, 1, device=device)
    [kernel] = fusewright.explain(model, x, scale, target="sm_90").kernels
    assert kernel.launches == 1
    assert "#define FW_IS_CLUSTER 1" in kernel.source
    if device.type == "cuda":
        agree(model, x, scale)


@pytest.mark.parametrize(("channels", "dtype"), [(264, torch.bfloat16), (37, torch.float32)])
def test_many_splits_are_merged_by_a_launch_of_their_own(channels, dtype, device):
    def model(x):
        scores = (x - x.mean(1, True)) * x.var(1, keepdim=True).rsqrt()
        return scores - scores.amax(1, True), x.argmin(1)

    x = torch.randn(2, 20_011, channels, device=device).to(dtype)
    kernels = fusewright.explain(model, x, target="sm_90").kernels
    assert any("#define FW_MERGES_APART 1" in kernel.source for kernel in kernels)
    agree(model, x)


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [33, 64, 200])
def test_short_rows_that_a_few_warps_hold(channels):
    x = torch.randn(3, channels, 50_001, device="cuda")
    agree(lambda x: (x.softmax(1), x.var(1)), x)


def test_guarded_loads_stay_in_bounds(device):
    def join(x, y):
        return F.pad(torch.cat([x, y.flip(1), x[:, :3]], 1), (2, 1, 1, 0)).softmax(1)

    agree(join, torch.randn(37, 8, device=device), torch.randn(37, 12, device=device))
    agree(lambda x, y: torch.cat([x, y], 1) * 2, *torch.randn(2, 37, 8, device=device))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(40_001, 32), (2_200_001, 1), (12_000, 100), (1500, 1024)], ids=str
)
def test_draws_shared_between_rows(shape):
    x = torch.randn(shape, device="cuda")
    agree(lambda x: (x + torch.randn_like(x)).softmax(1), x)
    agree(lambda x: x + torch.rand_like(x), x)


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "sm_120"])
def test_every_target_compiles_without_spills(target):
    def model(x, tall):
        noisy = F.dropout(x + torch.randn_like(x), 0.1)
        return F.layer_norm(noisy, (4096,)), tall.logsumexp(0), tall.half().softmax(1), x.argmax()

    x, tall = torch.empty(2048, 4096), torch.empty(65536, 96)
    report = fusewright.explain(model, x, tall, target=target)
    assert report.fallbacks == []
    assert len(report.kernels) >= 3
    for kernel in report.kernels:
        assert f"for '{target}'" in kernel.notes
        assert re.search(r"\b0 bytes stack frame, 0 bytes spill stores", kernel.notes), kernel.name
