"""A Linear layer into a cross-entropy, whose logits are made a chunk of rows at a time."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from fusewright.checking.promise import check
from fusewright.core.sizes import at
from support import (
    INF,
    NAN,
    Differentiated,
    agree,
    backward_plans,
    exactly,
    gradients_agree,
    hopper,
    plans,
)

ROWS, WIDTH, CLASSES = 4300, 16, 16_000
LOGITS_BYTES = ROWS * CLASSES * 4


class Head(nn.Linear):
    def __init__(self, classes=CLASSES, **options):
        super().__init__(WIDTH, classes)
        self.options = options

    def forward(self, x, targets):
        logits = super().forward(x.tanh()) / 0.7
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), **self.options)


def batch(device, rows=ROWS, classes=CLASSES):
    targets = torch.randint(classes, (2, rows // 2), device=device)
    targets[:, ::7] = -100
    return torch.randn(2, rows // 2, WIDTH, device=device), targets


def largest_buffer(found):
    return max(
        at(buffer.elements, (2,)) * buffer.dtype.itemsize
        for plan in found
        for buffer in plan.buffers
        if buffer.dtype
    )


@pytest.mark.large
@pytest.mark.parametrize("options", [{}, {"reduction": "none"}])
def test_the_loss(options, device):
    fused = agree(Head(**options).to(device), *batch(device), library=True)
    assert largest_buffer(plans(fused)) < 0.6 * LOGITS_BYTES


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("widens", [False, True])
def test_the_gradient_sums_no_labels(dtype, widens, device):
    def model(logits, labels, weights):
        shares = logits.log_softmax(1)
        return F.nll_loss(shares.float() if widens else shares, labels, reduction="none") * weights

    logits = torch.randn(40, 5000, device=device, dtype=dtype)
    labels, weights = torch.randint(5000, (40,), device=device), torch.rand(40, device=device)
    labels[3] = -100
    [plan] = backward_plans(gradients_agree(model, logits, labels, weights))
    assert not any("fw_reduce" in kernel.name for kernel in plan.kernels)


def weighted_one_hots(labels, weights):
    return (F.one_hot(labels, 300) * weights).sum(-1)


@pytest.mark.parametrize("rows", [slice(None), 0, 1])
def test_a_sum_of_one_hots_meets_every_zero_with_its_weight(rows, device):
    labels = torch.tensor([1, 5, 299], device=device)[rows]
    weights = torch.tensor([[INF], [2.0], [NAN]], device=device)[rows]
    ours = fusewright.fuse(weighted_one_hots, strict=True)(labels, weights)
    exactly(ours.double(), weighted_one_hots(labels, weights.double()))


def test_a_sum_of_one_hots_checks_its_labels():
    with pytest.raises(RuntimeError):
        fusewright.fuse(weighted_one_hots, strict=True)(torch.tensor([1, 300]), torch.ones(2, 1))


@pytest.mark.large
@pytest.mark.usefixtures("_with_gradients")
def test_a_step(device):
    model, inputs = Head().to(device), batch(device)
    start, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    loss = exact(inputs[0].double(), inputs[1])
    loss.backward()
    step = fusewright.train_step(model, torch.optim.SGD(model.parameters(), 1000), strict=True)
    torch.testing.assert_close(step(*inputs), loss.detach().float())
    for new, old, right in zip(*(x.parameters() for x in (model, start, exact)), strict=True):
        assert ((old - new) / 1000 - right.grad).norm() < 1e-5 * right.grad.norm()
    assert largest_buffer(plans(step._whole)) < 0.6 * LOGITS_BYTES


@pytest.mark.large
def test_logits_that_are_returned_stay_whole(device):
    def model(x, weight, targets):
        logits = x @ weight
        return F.cross_entropy(logits, targets), logits[::5]

    x, targets = (each.flatten(0, 1) for each in batch(device))
    agree(model, x, torch.randn(WIDTH, CLASSES, device=device), targets.abs(), library=True)


def test_a_backward_pass_on_hopper_makes_the_logits_again():
    x, targets = batch("cpu")
    report = fusewright.explain(Head(), x.requires_grad_(), targets, target="sm_90", backward=True)
    for graph in (report.graph, report.backward.graph):
        assert " matmul " in graph
    assert f"input f32[{ROWS * CLASSES}]" not in report.backward.graph


@hopper
@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_on_hopper(dtype):
    rows = ROWS * 4 // dtype.itemsize
    x, targets = batch("cuda", rows)
    model = Head().to("cuda", dtype)
    fused = fusewright.fuse(model, strict=True)
    assert (
        check(Differentiated(model), Differentiated(fused), [x.to(dtype), targets]).problem is None
    )
    assert largest_buffer(plans(fused) + backward_plans(fused)) < 0.6 * LOGITS_BYTES
