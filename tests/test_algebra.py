"""Sums that are moved through a product."""

import pytest
import torch
import torch.nn.functional as F

import fusewright
from support import INF, NAN, agree

FORMS = {
    "scaled": lambda x, w, b: (x @ w.T / 2).sum(1, keepdim=True) * 1.5,
    "mean": lambda x, w, b: (3 - F.linear(x.view(2, -1, 1024), w, b) - b.flip(0)).mean(2),
    "all": lambda x, w, b: (0.5 * F.linear(x, w) + x).sum(),
    "batched": lambda x, w, b: torch.bmm(x.view(4, -1, 1024), w.expand(4, -1, -1)).sum(2),
}


@pytest.fixture
def inputs(device):
    with device:
        return torch.randn(512, 1024), torch.randn(1024, 1024), torch.randn(1024)


@pytest.mark.parametrize("form", FORMS)
def test_no_product_is_made(form, inputs):
    agree(FORMS[form], *inputs)
    report = fusewright.explain(FORMS[form], *inputs, target="sm_90")
    assert {kernel.name.split("_")[1] for kernel in report.kernels} - {"map"} == {"reduce"}


def test_infinities_and_nan_fall_where_eager_has_them(inputs):
    x, w, b = inputs
    w[:, :3] = w[:, :3].abs()
    w[7, 1], w[:, 2] = 0, -w[:, 2]
    x[0, 0], x[1, 1], x[2, 2], x[3, 3], x[4, 4] = INF, INF, INF, -INF, NAN
    fused = agree(FORMS["scaled"], x, w, b)
    assert repr(fused(x, w, b)[:5, 0].tolist()) == "[inf, nan, -inf, nan, nan]"
    w[5, 9], x[8, 9] = INF, 0
    agree(FORMS["scaled"], x, w, b)


def test_terms_that_cancel_lose_nothing(inputs):
    x, w, _ = (each.abs() for each in inputs)
    agree(lambda x, w, near: (x @ w - near).sum(1), x, w, x @ w + torch.randn_like(x))


@pytest.mark.parametrize(
    "model",
    [
        lambda x, w: ((y := x @ w).sum(1), y),
        lambda x, w: (x @ w).relu().sum(1),
        lambda x, w: (1 / (x @ w)).sum(1),
        lambda x, w: (x @ w * INF).sum(1),
        lambda x, w: (x @ w).view(-1, 2, 512).sum(2),
        lambda x, w: (x @ w).sum(0),
    ],
)
def test_other_sums_keep_their_product(model):
    report = fusewright.explain(model, torch.empty(512, 1024), torch.empty(1024, 1024))
    assert [fallback.op for fallback in report.library] == ["aten.mm.default"]
