"""The backward pass of a Python loop over a cell, which is a loop too."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F

import fusewright
import python_loops
from fusewright.checking.promise import check
from fusewright.runtime.plans import Plan, Preference
from python_loops import INPUTS, WIDTH, Layers, random_cell
from support import Differentiated, hopper, plans

pytestmark = hopper
STEPS = 14
close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _without_networks(monkeypatch):
    """The first and last steps, which stay unrolled, then compile quickly."""
    monkeypatch.setattr(Plan, "preference", Preference.LIBRARY)


def loops(report):
    return sum(kernel.name == "fw_loop" for kernel in report.kernels)


def gradients_agree(model, *inputs):
    fused = fusewright.fuse(model, strict=True)
    assert check(Differentiated(model), Differentiated(fused), inputs).problem is None
    return fused


def last_of_an_lstm(own, x, h):
    return python_loops.lstm(own, x, h)[1]


def in_place(own, x, h):
    for step in x.unbind(1):
        gates = own.given[0](step)
        gates += own.recalled[0](h)
        h = gates.tanh_()
    return h


def with_dropout(own, x, h):
    outputs = []
    for step in F.dropout(x, 0.2).unbind(1):
        h = own.gru(step, h)
        outputs.append(h)
    return F.dropout(torch.stack(outputs), 0.2)


CELLS = ["joint_with_a_head", "backwards_in_place", "masked", "a_layer_for_each_gate"]
CELLS += ["sliced_gates", "embedded_with_a_loss", "normed_lstm", "reset_before_the_product"]
COUNTS = {getattr(python_loops, name): 1 for name in CELLS}
COUNTS |= {last_of_an_lstm: 1, in_place: 1, with_dropout: 1, python_loops.two_layers: 2}


@pytest.mark.parametrize("function", COUNTS)
def test_the_steps_are_made_again_by_one_loop_and_undone_by_another(function, device):
    model, x = Layers(function).to(device), torch.randn(3, STEPS, INPUTS, device=device)
    gradients_agree(model, x)
    report = fusewright.explain(model, x.requires_grad_(), backward=True)
    assert (loops(report), loops(report.backward)) == (COUNTS[function], 2 * COUNTS[function])


@pytest.mark.parametrize("function", [python_loops.lstm, python_loops.fed_back])
def test_several_outputs_and_steps_that_are_no_cell(function, device):
    gradients_agree(Layers(function).to(device), torch.randn(3, 9, INPUTS, device=device))


PEAKS = {
    "amax": lambda x: x.amax(1).sum(),
    "min": torch.min,
    "norm": lambda x: torch.linalg.vector_norm(x, torch.inf, 1).sum(),
}


@pytest.mark.parametrize("name", PEAKS)
def test_a_gradient_that_looks_for_its_result_among_the_inputs(name, device):
    """Those would have other last bits if they were made again."""

    def function(own, x, h):
        total = 0
        for step in x.unbind(1):
            h = own.gru(step, h)
            total = total + PEAKS[name](own.wide(h))
        return total

    gradients_agree(Layers(function).to(device), torch.randn(2, 9, INPUTS, device=device))


@pytest.mark.parametrize("seed", range(3))
def test_random_cells(seed, device):
    model, x, recipe = random_cell(seed, device, more_steps=5)
    model.forward = functools.partial(model.forward, recipe=recipe)
    gradients_agree(model, x)


def test_other_batch_sizes(device):
    model = Layers(python_loops.masked).to(device)
    fused = fusewright.fuse(model, strict=True)
    for batch in (2, 7):
        inputs = [torch.randn(batch, STEPS, INPUTS, device=device)]
        assert check(Differentiated(model), Differentiated(fused), inputs).problem is None


def test_the_kernels_do_not_grow_with_the_steps():
    inputs = [torch.randn(3, steps, INPUTS, requires_grad=True) for steps in (16, 40)]
    model = Layers(python_loops.masked)
    reports = [fusewright.explain(model, x, backward=True).backward for x in inputs]
    short, long = (sum(len(kernel.source) for kernel in each.kernels) for each in reports)
    assert long < 1.1 * short


@pytest.mark.usefixtures("_with_gradients")
def test_what_eager_does_not_save_may_change_before_the_backward_pass(device):
    layer = torch.nn.Linear(WIDTH, WIDTH).to(device)

    def model(x, h):
        for step in x:
            h = (step + layer(h)).tanh()
        return h.sum()

    x, h = torch.randn(STEPS, 3, WIDTH, device=device), torch.randn(3, WIDTH, device=device)
    [due] = torch.autograd.grad(model(x, h), layer.weight)
    loss = fusewright.fuse(model, strict=True)(x, h)
    x.zero_()
    close(torch.autograd.grad(loss, layer.weight)[0], due, rtol=1e-4, atol=1e-5)


@pytest.mark.usefixtures("_with_gradients")
def test_a_second_derivative(device):
    model, x = Layers(in_place).to(device), torch.randn(2, 9, INPUTS, device=device)

    def curvature(model, x):
        [slope] = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    due = curvature(copy.deepcopy(model).double(), x.double())
    close(curvature(fusewright.fuse(model, strict=True), x).double(), due, rtol=1e-4, atol=1e-5)


@pytest.mark.usefixtures("_with_gradients")
def test_a_training_step(device):
    model = Layers(lambda *given: last_of_an_lstm(*given).square().sum()).to(device)
    twin, x = copy.deepcopy(model).double(), torch.randn(3, STEPS, INPUTS, device=device)
    step = fusewright.train_step(model, torch.optim.SGD(model.parameters(), 0.1), strict=True)
    step(x)
    twin(x.double()).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-6, check_dtype=False)
    assert [loops(plan) for plan in plans(step._whole)] == [2]
