"""A run-time batch size in matrix products, and under autograd."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fusewright
from fusewright.checking.promise import check
from fusewright.report import inspected
from fusewright.runtime.plans import Plan, Preference
from networks import NETWORKS
from support import Differentiated, backward_plans, captures, plans

close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _with_networks(_with_gradients, monkeypatch):
    monkeypatch.setattr(Plan, "preference", Preference.NETWORKS)


def gradients_agree_at(batches, model, make_inputs, strict=True):
    fused = fusewright.fuse(model, strict=strict)
    for batch in batches:
        assert (
            check(Differentiated(model), Differentiated(fused), make_inputs(batch)).problem is None
        )
    return fused


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_products_of_any_rank_are_captured_once(mode):
    weight, layer = torch.randn(8, 8), nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).eval()

    def model(x):
        heads = layer(x @ weight.T).unflatten(2, (2, 4)).transpose(1, 2)
        return heads @ heads.mT, F.linear(x.flip(1).mT, weight[:, :3], weight[0])

    fused = fusewright.fuse(model)
    for batch in (9, 12):
        with mode():
            x = torch.randn(batch, 3, 8)
            close(fused(x), model(x))
    assert len(captures(fused)) == 1


@pytest.mark.parametrize("name", ["towers", "tokens"])
def test_gradients_of_networks(name, device):
    model = NETWORKS[name](2, device)[0]
    fused = gradients_agree_at((3, 17, 61), model, lambda n: NETWORKS[name](n, device)[1])
    assert len(captures(fused)) == 2
    assert len(backward_plans(fused)) == sum(len(c.backwards.passes) for c in captures(fused))


@pytest.mark.parametrize("batch", [5, 40])
def test_a_layer_whose_depth_is_the_batch(batch, device):
    def model(x, y):
        return (x.T @ y).tanh(), x.sin().T.contiguous() @ y

    fused = fusewright.fuse(model, strict=True)
    for size in (batch, batch + 1, batch + 2):
        inputs = [torch.randn(size, width, device=device) for width in (1100, 37)]
        assert check(model, fused, inputs).problem is None
    assert len(plans(fused)) == 1
    assert fusewright.explain(model, *inputs, target="sm_90").fallbacks == []


def test_a_contraction_whose_depth_is_the_batch(device):
    def model(x, y):
        return x.flatten(0, 1).T @ y.flatten(0, 1), x[:, 0].sin().T.contiguous() @ y[:, 1]

    Plan.preference, fused = Preference.KERNELS, fusewright.fuse(model, strict=True)
    sized = [
        [torch.randn(n, 3, width, device=device) for width in (300, 130)] for n in (64, 101, 511)
    ]
    report = fusewright.explain(model, *sized[0], target="sm_90")
    assert ["a->batch" in k.source for k in report.kernels if k.name == "fw_gemm"] == [True] * 2
    if device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        assert [check(model, fused, inputs).problem for inputs in sized] == [None] * 3
        assert len(plans(fused)) == 1


def test_200_batch_sizes_train_with_four_sets_of_kernels(device):
    Plan.preference = Preference.FASTER
    fused = fusewright.fuse(nn.Sequential(nn.Linear(6, 9), nn.Linear(9, 2)).to(device))
    for batch in range(1, 201):
        fused(torch.ones(batch, 6, device=device)).sum().backward()
    assert len(plans(fused)) == len(backward_plans(fused)) == 4


@pytest.mark.parametrize("width", [9, 65_535])
def test_rows_of_odd_length_need_at_most_five_plans(width):
    made = []
    for batch in range(2, 201):
        if not any(plan.serves((batch,)) for plan in made):
            made.append(
                inspected(torch.relu, (torch.empty(batch, width),), {}, "fast", "sm_90")[1][1][1]
            )
    assert 1 + len(made) == (4 if width == 9 else 5)


def test_a_convolutional_network(device):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 5)
    ).to(device)
    fused = gradients_agree_at(
        (2, 9, 10), model, lambda n: [torch.randn(n, 3, 6, 6, device=device)], strict=False
    )
    assert len(captures(fused)) == 2


def pair_of_outputs(x):
    return x.sin().view(-1, 2, 3).transpose(0, 1), x.sqrt()


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: y[0].sum(),
        lambda y: y[0].sum(1).square().sum(),
        lambda y: torch.cat([y[0], y[0].flip(0)], 2).square().sum(),
    ],
)
def test_gradients_come_in_any_layout_for_some_outputs(loss):
    fused = fusewright.fuse(pair_of_outputs, strict=True)
    for batch in (2, 9, 12):
        x = torch.randn(batch, 6, requires_grad=True)
        close(*(torch.autograd.grad(loss(each(x)), x) for each in (fused, pair_of_outputs)))
    assert len(captures(fused)) == 2


def test_backward_passes_out_of_order_under_hooks_and_modes():
    def model(x, weight):
        return (x.T * weight.sum(1, keepdim=True).expand(-1, x.shape[0])).T.tanh() @ weight

    def gradients(function):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
            outputs = [function(x, weight) for x in inputs]
        found = [
            torch.autograd.grad(y.square().sum(), weight, retain_graph=True) for y in outputs[::-1]
        ]
        with FlopCounterMode(display=False) as counter:
            found.append(torch.autograd.grad(outputs[2].sum(), weight))
        return found, counter.get_total_flops()

    weight, inputs = torch.randn(4, 5, requires_grad=True), [torch.randn(n, 4) for n in (3, 9, 11)]
    with pytest.warns(fusewright.FallbackWarning, match="mode"):
        close(gradients(fusewright.fuse(model)), gradients(model))


class Scaled(torch.autograd.Function):
    factor = 1.0
    forward = staticmethod(lambda _, x: x + 1)
    backward = staticmethod(lambda _, gradient: gradient * Scaled.factor)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: Scaled.apply(x.exp()),
        lambda x: x.std(0),
        lambda x: x[:10].exp() / len(x),
        lambda x: x.sin() if x.shape[0] > 10 else x.cos(),
    ],
)
def test_what_needs_a_constant_batch_size_gets_one(model, monkeypatch):
    fused = fusewright.fuse(model, strict=True)
    for batch in (3, 9, 12):
        monkeypatch.setattr(Scaled, "factor", float(batch))
        x = torch.randn(batch, 3, requires_grad=True)
        close(*(torch.autograd.grad(each(x).square().sum(), x) for each in (fused, model)))


def test_a_step_follows_eager_through_batch_sizes(device):
    model = NETWORKS["classifier"](2, device)[0]
    twin = copy.deepcopy(model).double()
    ours, theirs = (torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (model, twin))
    step = fusewright.train_step(model, ours, strict=True)
    for batch in (8, 70, 333, 8):
        x, labels = NETWORKS["classifier"](batch, device)[1]
        step(x, labels)
        theirs.zero_grad()
        twin(x.double(), labels)[0].backward()
        theirs.step()
    close(model.state_dict(), twin.state_dict(), check_dtype=False, rtol=1e-4, atol=1e-6)
    assert len(plans(step._whole)) == 2


@pytest.mark.parametrize(
    ("batch", "is_wide"), [(64, False), (126, False), (129, True), (500, True)]
)
def test_only_the_batches_that_need_wide_indexes_get_them(batch, is_wide):
    x = torch.empty(1, 1 << 24).expand(batch, -1)
    [kernel] = fusewright.explain(lambda x: x.sin(), x, target="sm_90").kernels
    assert f"FW_WIDE_INDEX {is_wide:d}" in kernel.source
