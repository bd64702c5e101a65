"""Fused models under autograd."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusewright
from fusewright.core import task_files
from fusewright.runtime.plans import Plan, Preference
from networks import NETWORKS, random_network
from support import ROOT, backward_plans, exactly, gradients_agree, plans

close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _with_networks(_with_gradients, monkeypatch):
    monkeypatch.setattr(Plan, "preference", Preference.NETWORKS)


def test_the_conditional_vae(device):
    Plan.preference = Preference.FASTER
    task = task_files.load(ROOT / "tasks/cvae.py", device, {})
    fused = gradients_agree(task.model, *task.inputs)
    assert [sum(len(plan.kernels) for plan in each(fused)) for each in (plans, backward_plans)] == [
        1,
        2,
    ]


@pytest.mark.parametrize("name", NETWORKS)
def test_networks(name, device):
    model, inputs = NETWORKS[name](37, device)
    gradients_agree(model, *inputs)


@pytest.mark.parametrize("seed", range(10, 14))
def test_random_networks(seed, device):
    model, inputs = random_network(seed, device)
    gradients_agree(model, inputs[0][:300])


FAMILIES = {
    "activations": [
        *(F.relu, F.gelu, F.silu, F.mish, F.elu, F.leaky_relu, F.softplus, F.logsigmoid),
        *(F.hardtanh, F.hardswish, F.hardsigmoid, F.hardshrink, F.softshrink, F.glu, F.celu),
        *(torch.tanh, torch.sigmoid, lambda x: F.prelu(x, x[0, :1]), lambda x: x.sigmoid().logit()),
    ],
    "arithmetic": [
        lambda x: x.abs().sqrt() / (x.flip(0).exp() + 1),
        lambda x: x.clamp(-1, 0.5) ** 3 + torch.where(x > 0, x.sin(), x.erf()),
        lambda x: torch.maximum(x, x[0]).log1p().nan_to_num(),
        lambda x: (x * 2).mul_(x).relu_(),
    ],
    "reductions": [
        *(lambda x: x.softmax(0), lambda x: x.log_softmax(1), lambda x: x.logsumexp(1)),
        *(lambda x: x.max(1).values, lambda x: x.amin(0), lambda x: x.var(1), lambda x: x.mean()),
        *(lambda x: x.norm(dim=1), lambda x: x.std(0), lambda x: x.max()),
    ],
    "arrangements": [
        *(lambda x: x[1:, ::2] * 2, lambda x: x[2] + x[:, 1, None], lambda x: x.T.reshape(-1) * 3),
        *(lambda x: torch.cat([x, x.exp()], 1), lambda x: torch.stack(x.unbind(1)).sin()),
        *(lambda x: F.pad(x, (1, 2)), lambda x: x.repeat(2, 1), lambda x: x.tril()),
    ],
    "norms": [
        lambda x: F.layer_norm(x, (8,), x[0], x[1]),
        lambda x: F.rms_norm(x, (8,), x[0]),
        lambda x: F.group_norm(x.view(6, 4, 2), 2, x[0, :4], x[1, :4]),
        lambda x: F.batch_norm(x, None, None, x[0], x[1], training=True),
        lambda x: F.dropout(x, 0.3),
    ],
    "losses": [
        lambda x: F.mse_loss(x[:3], x[3:]) + F.l1_loss(x[:3], x[3:]),
        lambda x: F.smooth_l1_loss(x[:3], x[3:]) + F.huber_loss(x[:3], x[3:], reduction="sum"),
        lambda x: F.binary_cross_entropy(x.sigmoid(), x.detach().cos().abs(), reduction="none"),
        lambda x: F.binary_cross_entropy_with_logits(x[:3], x[3:].sigmoid()),
        lambda x: F.cross_entropy(x, x.argmin(1), x[0].detach().abs(), ignore_index=2),
        lambda x: F.cross_entropy(x, x.argmin(1), reduction="none", label_smoothing=0.1),
        lambda x: x.gather(1, x.argmin(1, keepdim=True)),
    ],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_ops(family, device):
    functions = FAMILIES[family]
    inputs = [torch.randn(6, 8, device=device) for _ in functions]
    gradients_agree(lambda *xs: [f(x) for f, x in zip(functions, xs, strict=True)], *inputs)


@pytest.mark.parametrize("task", ["logsumexp", "metropolis", "voxel_head", "contraction"])
def test_the_other_tasks(task, device):
    sizes = {"voxel_head": {"batch": 1}, "contraction": {"batch": 2, "rows": 3, "columns": 5}}
    loaded = task_files.load(ROOT / f"tasks/{task}.py", device, sizes.get(task, {}))
    gradients_agree(loaded.model, *loaded.inputs, strict=False)


WINDOWS = {
    "strided": lambda x, w: F.conv2d(x, w.detach(), stride=2, padding=1),
    "transposed": lambda x, w: F.conv_transpose2d(x, w.detach(), stride=2, output_padding=1),
    "max": lambda x, w: F.max_pool2d(x, 3, 2, 1, ceil_mode=True) + w.sum(),
    "average": lambda x, w: F.avg_pool2d(x, (2, 3), (2, 2), (1, 0), count_include_pad=False),
    "adaptive": lambda x, w: F.adaptive_avg_pool2d(x, (5, 3)),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_windows(name, device):
    Plan.preference = Preference.KERNELS
    with device:
        gradients_agree(WINDOWS[name], torch.randn(2, 3, 10, 9), torch.randn(3, 3, 3, 3))


MODELS = {
    "convolutional": lambda: (
        nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5)
        ),
        (2, 3, 6, 6),
    ),
    "transformer": lambda: (
        nn.TransformerEncoderLayer(16, 2, 24, 0.0, batch_first=True),
        (3, 5, 16),
    ),
    "cell": lambda: (nn.GRUCell(7, 9), (4, 7)),
    "half": lambda: (nn.Sequential(nn.Linear(8, 8), nn.SiLU()).bfloat16(), (4, 8)),
}


@pytest.mark.parametrize("name", MODELS)
def test_models_that_leave_ops_to_pytorch(name, device):
    model, shape = MODELS[name]()
    x = torch.randn(shape, device=device, dtype=next(model.parameters()).dtype)
    fused = gradients_agree(model.to(device), x, strict=False)
    assert any(plan.kernels for plan in backward_plans(fused))


@pytest.mark.gpu
def test_large_gradients_take_the_contraction_skeleton():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    Plan.preference = Preference.FASTER
    model = nn.Sequential(nn.Linear(2048, 2048), nn.GELU()).cuda()
    [plan] = backward_plans(gradients_agree(model, torch.randn(2048, 2048, device="cuda")))
    assert [kernel.name for kernel in plan.kernels].count("fw_gemm") == 2


def test_only_outputs_that_get_gradients_count(device):
    """A zero in place of a missing gradient would make NaN of the square root's infinity."""
    x, unused = (torch.zeros(3, device=device, requires_grad=True) for _ in range(2))
    fused = fusewright.fuse(lambda x, y: (x * 2, x.sqrt(), y + 1, x.detach() + 1), strict=True)
    outputs = fused(x, unused)
    assert [y.requires_grad for y in outputs] == [True, True, True, False]
    outputs[0].sum().backward()
    exactly(x.grad, [2, 2, 2])
    assert unused.grad is None


def small_pair(device):
    model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 2)).to(device)
    return (
        copy.deepcopy(model),
        fusewright.fuse(model, strict=True),
        torch.randn(9, 5, device=device),
    )


def test_accumulation_retention_and_freezing(device):
    model, fused, x = small_pair(device)
    for each in (model, fused):
        first, second = each(x).square().sum(), each(x * 2).square().sum()
        first.backward(retain_graph=True)
        (first + second).backward()
        with pytest.raises(RuntimeError, match="second time"):
            first.backward()
        each[0].requires_grad_(False).zero_grad()
        each.eval()(x).sum().backward()
    assert fused[0].weight.grad is None
    close([p.grad for p in fused.parameters()], [p.grad for p in model.parameters()])
    close(fused.state_dict(), model.state_dict())


def test_changes_in_place_are_caught_where_eager_catches_them():
    def model(x, y):
        return (x * x).sum(), y + 1, y.exp()

    def outcome(function, changed):
        leaf = torch.ones(3, requires_grad=True)
        x, y = leaf * 1, leaf * 2
        outputs = function(x, y)
        (x, y, *outputs)[changed].mul_(2)
        try:
            return torch.autograd.grad(sum(z.sum() for z in outputs), leaf)[0].round().tolist()
        except RuntimeError as error:
            return "modified by an inplace operation" in str(error)

    fused = fusewright.fuse(model, strict=True)
    outcomes = [outcome(fused, changed) for changed in range(5)]
    assert outcomes == [outcome(model, changed) for changed in range(5)]
    assert [result is True for result in outcomes] == [True, False, False, False, True]


def test_outputs_that_are_inputs_or_share_memory():
    def model(x):
        y = x.sin()
        return {"same": x, "part": x[1:], "y": y, "again": y, "flat": y.view(-1), "off": y.detach()}

    x = torch.randn(3, 2, requires_grad=True)
    outputs = gradients_agree(model, x)(x)
    assert outputs["same"] is x
    assert outputs["y"] is outputs["again"]
    assert not outputs["off"].requires_grad
    with pytest.raises(RuntimeError, match="inplace"):
        outputs["y"].mul_(2)


def test_hooks_checkpoints_and_autocast(device):
    model, fused, x = small_pair(device)
    fused, calls = fusewright.fuse(fused), []
    for each in (model, fused):
        each[3].weight.register_hook(lambda gradient: calls.append(1) or gradient * 2)
        checkpoint(each, x, use_reentrant=False).square().sum().backward()
    assert len(calls) == 2
    close(fused[3].weight.grad, model[3].weight.grad)
    for each in (model, fused):
        with torch.autocast(device.type, torch.bfloat16):
            loss = each(x).float().square().sum()
        each.zero_grad()
        loss.backward()
    close(fused[3].weight.grad, model[3].weight.grad, rtol=0.05, atol=0.1)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.scale * gradient, None


def test_a_custom_function_keeps_its_backward(device):
    gradients_agree(lambda x: Reversed.apply(x.exp(), 2).sin(), torch.randn(5, device=device))


class Awkward(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.weight, self.memory = kind, nn.Parameter(torch.randn(4)), nn.LSTM(4, 600)
        if kind == "hook":
            self.register_full_backward_hook(lambda _, given, __: (given[0] * 3,))

    def forward(self, x):
        if self.kind == "parameter":
            return Reversed.apply(self.weight, 2) * x
        if self.kind == "state":
            return Reversed.apply(x * self.weight, x.detach())
        return self.memory(x)[0] if self.kind == "lstm" else x * self.weight


def test_a_custom_function_takes_a_parameter():
    gradients_agree(Awkward("parameter"), torch.randn(3, 4))


@pytest.mark.parametrize("kind", ["state", "hook", "lstm"])
def test_what_cannot_be_recorded_runs_in_pytorch(kind):
    with pytest.warns(fusewright.FallbackWarning):
        gradients_agree(Awkward(kind), torch.randn(3, 4), strict=False)


def test_a_backward_pass_that_cannot_be_captured_runs_in_pytorch():
    class Clipped(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x + 1)
        backward = staticmethod(lambda _, gradient: gradient / max(gradient.norm().item(), 1))

    with pytest.warns(fusewright.FallbackWarning):
        gradients_agree(lambda x: Clipped.apply(x.exp()).sin(), torch.randn(5), strict=False)


def test_the_backend_of_torch_compile():
    model, (x, labels) = NETWORKS["classifier"](6, torch.device("cpu"))
    compiled, twin = torch.compile(model, backend="fusewright"), copy.deepcopy(model)
    for each in (compiled, twin):
        each(x, labels)[0].backward()
    close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_fast_draws_are_the_same_in_both_passes(device):
    x = torch.ones(40, 9, device=device, requires_grad=True)
    y = fusewright.fuse(lambda x: F.dropout(x) * torch.randn_like(x), rng="fast", strict=True)(x)
    y.sum().backward()
    close(x.grad, y.detach())
