"""Python loops whose steps are a recurrent cell's, and which run as loops."""

import pytest
import torch
from torch import nn

import fusewright
import python_loops
from fusewright.checking.promise import check
from fusewright.runtime.plans import Plan, Preference
from python_loops import (
    INPUTS,
    Layers,
    a_layer_for_each_gate,
    an_unlike_first_step,
    backwards_in_place,
    both_ways,
    embedded_with_a_loss,
    fed_back,
    five_gates,
    joint_with_a_head,
    lstm,
    masked,
    no_input,
    normed,
    normed_lstm,
    normed_residual_block,
    one_odd_step,
    out_of_order,
    random_cell,
    shuffled_units,
    sliced_gates,
    twice,
    two_layers,
    two_steps_back,
)
from running_plans import agrees
from support import agree, hopper, kernels

pytestmark = hopper
STEPS = 11


@pytest.fixture
def _without_networks(monkeypatch):
    """Steps that stay unrolled then compile quickly."""
    monkeypatch.setattr(Plan, "preference", Preference.LIBRARY)


def loops(fused):
    return sum(kernel.name == "fw_loop" for kernel in kernels(fused))


ROLLED = [lstm, joint_with_a_head, backwards_in_place, masked, a_layer_for_each_gate, no_input]
ROLLED += [embedded_with_a_loss, an_unlike_first_step, sliced_gates]
ROLLED += [normed, five_gates, two_steps_back, *python_loops.REDUCING, *python_loops.STAGED]
UNROLLED = [fed_back, shuffled_units, python_loops.normed_over_the_batch, python_loops.wider_inside]
COUNTS = dict.fromkeys(ROLLED, 1) | {two_layers: 2, both_ways: 2, twice: 2}


@pytest.mark.parametrize("function", COUNTS)
def test_loops(function, device):
    model, x = Layers(function).to(device), torch.randn(3, STEPS, INPUTS, device=device)
    assert loops(agree(model, x, library=True)) == COUNTS[function]


@pytest.mark.usefixtures("_without_networks")
@pytest.mark.parametrize("function", UNROLLED)
def test_steps_that_are_no_cells_stay_as_they_are(function, device):
    model, x = Layers(function).to(device), torch.randn(3, STEPS, INPUTS, device=device)
    assert not loops(agree(model, x, library=True))


@pytest.mark.parametrize("function", [lstm, joint_with_a_head, two_layers, normed_residual_block])
def test_other_batch_sizes(function, device):
    model = Layers(function).to(device)
    fused = fusewright.fuse(model, strict=True)
    for batch in (2, 7, 1, 30):
        inputs = [torch.randn(batch, STEPS, INPUTS, device=device)]
        assert check(model, fused, inputs).problem is None


WIDE = [(normed_lstm, 130, 7), (normed_residual_block, 200, 1)]
WIDER = [(normed_lstm, 256, 100), (normed_lstm, 500, 3), (python_loops.five_gates, 256, 20)]
WIDER += [(each, 256, 40) for each in python_loops.REDUCING[1:] + python_loops.STAGED]


@pytest.mark.parametrize(
    ("function", "width", "batch"),
    [*WIDE, *(pytest.param(*case, marks=pytest.mark.gpu) for case in WIDER)],
)
def test_states_that_several_blocks_or_threads_share(function, width, batch, device, monkeypatch):
    monkeypatch.setattr(python_loops, "WIDTH", width)
    model, x = Layers(function).to(device), torch.randn(batch, STEPS, INPUTS, device=device)
    assert loops(agree(model, x, library=True)) == 1


@pytest.mark.parametrize("function", [normed_lstm, python_loops.reset_before_the_product])
@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_a_special_value_stays_in_its_sample(function, special, device):
    model, x = Layers(function).to(device), torch.randn(3, STEPS, INPUTS, device=device)
    x[1, 4, 2] = special
    assert loops(agree(model, x, library=True)) == 1


@pytest.mark.parametrize("seed", range(8))
def test_random_cells(seed, device):
    assert loops(agree(*random_cell(seed, device), library=True)) == 1


@pytest.mark.parametrize("seed", range(5))
def test_random_stages(seed, device):
    model = python_loops.RandomStages(seed).to(device)
    assert loops(agree(model, torch.randn(model.shape, device=device), library=True)) == 1


@pytest.mark.parametrize("function", [one_odd_step, out_of_order])
def test_the_steps_round_an_odd_one(function, device):
    model, x = Layers(function).to(device), torch.randn(3, STEPS, INPUTS, device=device)
    assert loops(agree(model, x, library=True))


@pytest.mark.parametrize("target", [None, "sm_90"])
@pytest.mark.parametrize("function", [lstm, joint_with_a_head, backwards_in_place, two_layers])
def test_the_kernels_do_not_grow_with_the_steps(function, target):
    model = Layers(function)
    reports = [fusewright.explain(model, torch.randn(3, n, INPUTS), target=target) for n in (9, 60)]
    short, long = (sum(len(kernel.source) for kernel in each.kernels) for each in reports)
    assert long < 1.1 * short


@pytest.mark.gpu
def test_steps_too_small_for_tf32_do_not_round_once_stacked(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    model, x = Layers(joint_with_a_head).cuda(), torch.randn(1, 300, INPUTS, device="cuda")
    assert loops(agree(model, x, library=True)) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_one_step_of_a_cell(kind, dtype, device):
    cell = kind(INPUTS, 24, bias=dtype == torch.float32).to(device, dtype)
    x, fused = torch.randn(5, INPUTS).to(device, dtype), fusewright.fuse(cell, strict=True)
    state = cell(x)
    assert check(cell, fused, [x, state]).problem is None
    with pytest.raises(RuntimeError, match="batch size"):
        fusewright.fuse(cell)(x[:1], state)


def test_a_saved_plan(device, plan):
    model, x = Layers(two_layers).to(device), torch.randn(3, STEPS, INPUTS, device=device)
    fusewright.export(model, x, plan)
    agrees(model, plan, x[:2])
