"""Running sums and products."""

import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright.checking.promise import check
from support import INF, NAN, agree, agree_each, exactly, gradients_agree, kernels, plans


def backwards(x, axis):
    return x.flip(axis).cumsum(axis).flip(axis)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((37, 5), 1),
        ((9, 1100), 1),
        ((3, 70_001), 1),
        ((300_000,), 0),
        ((3, 2000, 45), 1),
        ((4, 9, 70_000), 1),
        ((5000, 3), 0),
    ],
)
def test_both_directions_in_each_tiling(shape, axis, device):
    x = torch.randint(-9, 10, shape, device=device).float()
    fused = fusewright.fuse(lambda x: (x.cumsum(axis), backwards(x, axis)), strict=True)
    for actual, expected in zip(fused(x), (x.cumsum(axis), backwards(x, axis)), strict=True):
        exactly(actual, expected)
    assert len(kernels(fused)) == 2
    assert len(fusewright.explain(fused, x, target="sm_90").kernels) == 2


def test_what_comes_before_and_after_is_in_the_kernel(device):
    def model(x, mask, scale):
        weights = (x * mask).exp() * scale
        return weights, (backwards(weights, 1) - weights).sqrt() * scale

    with device:
        inputs = torch.randn(50, 700), torch.rand(50, 700) < 0.5, torch.rand(50, 1)
    assert len(kernels(agree(model, *inputs))) == 1


def test_an_exclusive_scan_is_one_kernel(device):
    forms = [
        lambda x: torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1].cumsum(1)], 1),
        lambda x: torch.cat([torch.ones_like(x[:2]), (1 + x / 8).cumprod(0)]),
        lambda x: F.pad(x.long().cumsum(1), (1, 0)),
    ]
    x = torch.randn(9, 300, device=device)
    assert [len(kernels(agree(form, x))) for form in forms] == [1, 1, 1]
    others = {
        "another value in front": lambda x: F.pad(x.cumsum(1), (1, 0), value=1),
        "zeros before a product": lambda x: F.pad(x.cumprod(1), (1, 0)),
        "zeros behind": lambda x: F.pad(x.cumsum(1), (1, 1)),
        "another axis": lambda x: F.pad(x.cumsum(0), (1, 0)),
        "terms in front": lambda x: torch.cat([x[:, :1], x.cumsum(1)], 1),
        "a second piece": lambda x: torch.cat([x[:, :1] * 0, x[:, :1], x.cumsum(1)], 1),
    }
    agree_each(others, x)


def test_among_other_ops(device):
    functions = {
        "product": lambda x: (1 + x / 8).cumprod(1),
        "twice": lambda x: x.cumsum(1).cumsum(0),
        "normalised": lambda x: x.softmax(1).cumsum(-1) / x.abs().cumsum(1)[:, -1:],
        "both ways": lambda x: (totals := (x * 3).cumsum(1)) + totals.flip(1),
        "exclusive": lambda x: torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1].cumsum(1)], 1),
        "transposed": lambda x: x.T.cumsum(0).amax(0),
        "in place": lambda x: x.sin().cumsum_(1),
        "broadcast": lambda x: x[:, :1].expand(-1, 9).cumsum(1),
        "counts": lambda x: (x > 0).cumsum(1),
        "wrapping": lambda x: (x * 40).cumsum(1, dtype=torch.int8),
        "double": lambda x: x.double().cumsum(0),
        "half": lambda x: x.bfloat16().cumsum(1),
        "trivial": lambda x: (x[0, 0].cumsum(0), x[:, :1].cumprod(1), x[:, :0].cumsum(1)),
    }
    agree_each(functions, torch.randn(13, 40, device=device).clamp(-3, 3))


def test_long_rows_and_values_that_are_not_finite(device):
    x = torch.rand(4, 200_000, device=device)
    x[0, 5000], x[1, 77], x[1, 150_000], x[2, 9] = NAN, INF, -INF, 0
    agree(lambda x: (x.cumsum(1), (x[2:] / 500 + 0.999).cumprod(1)), x)


def test_along_a_run_time_batch(device):
    def model(x):
        return x.cumsum(0), backwards(x, 0)

    fused = fusewright.fuse(model, strict=True)
    for batch in (65, 300, 511):
        assert check(model, fused, [torch.randn(batch, 5, device=device)]).problem is None
    assert len(plans(fused)) == 1


def test_gradients_and_draws_between_layers(device):
    first, second = (torch.nn.Linear(12, 12).to(device) for _ in range(2))
    drop = torch.nn.Dropout()
    model = torch.nn.Sequential(first, drop, second)
    drop.register_forward_hook(lambda *given: given[2].cumsum(1).tanh())
    gradients_agree(model, torch.randn(20, 12, device=device), strict=False)
    gradients_agree(lambda x: x.sin().cumsum(1).tanh(), torch.randn(20, 12, device=device))


def test_a_product_that_needs_gradients_runs_in_pytorch():
    with pytest.warns(fusewright.FallbackWarning, match="cumprod"):
        gradients_agree(lambda x: x.cumprod(1), torch.randn(4, 500).sigmoid(), strict=False)
