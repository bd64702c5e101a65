"""A fused call stands in autograd's graph as the model's own ops would."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from fusewright import FallbackWarning, explain, fuse, stats, train_step
from support import exactly, output_of, start_python

close = torch.testing.assert_close
pytestmark = pytest.mark.usefixtures("_with_gradients")


def as_in_eager(program, make, wrap=fuse):
    """`program` takes a model, and returns what it found. It runs in float64."""
    found = []
    for each in (wrap, lambda model: model):
        torch.manual_seed(0)
        model = make()
        model = model.double() if isinstance(model, nn.Module) else model
        found.append(program(each(model)))
    close(*found)


def strictly(model):
    return fuse(model, strict=True)


def data(device, *shape):
    return torch.randn(*shape, device=device, dtype=torch.float64, requires_grad=True)


def gradients_of(model):
    return [p.grad for p in model.parameters()]


class Chained(nn.Module):
    """Its outputs lie upstream of each other, and share a weight, the input and a hidden value."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))

    def forward(self, x):
        trunk = (x * self.weight).sin()
        first, second = trunk.tanh().chunk(2, 1)
        middle = first.exp().repeat(1, 2) * self.weight
        middle[:, 0] *= second[:, 0]
        return first, middle, (middle * x + trunk).square().sum(), x.cos()


@pytest.mark.parametrize("batches", [(3,), (3, 5, 6)])
def test_outputs_upstream_of_each_other(batches, device):
    def program(model):
        found = []
        for batch in batches:
            x = data(device, batch, 4)
            first, middle, loss, apart = model.to(device)(x)
            found += torch.autograd.grad(loss, [first, middle], retain_graph=True)
            first.retain_grad()
            middle.register_hook(lambda gradient: -gradient)
            loss.backward()
            apart.sum().backward()
            found += [first.grad, x.grad, model.weight.grad.clone()]
        return found

    as_in_eager(program, Chained, strictly)


def test_heads_on_one_trunk_share_a_backward_pass():
    def model(x):
        trunk = x.exp()
        return trunk.sin(), trunk.cos()

    x = torch.randn(3, requires_grad=True)
    first, second = fuse(model)(x)
    assert first.grad_fn is second.grad_fn


def test_batch_norm_in_eval_and_then_in_training(device):
    def program(model):
        x = data(device, 6, 4)
        loss = model.to(device).eval()(x).square().sum() + model.train()(x).sin().sum()
        loss.backward()
        return x.grad, gradients_of(model), model.state_dict()

    as_in_eager(program, lambda: nn.BatchNorm1d(4), strictly)


def critic():
    return nn.Sequential(
        nn.Linear(4, 6), nn.LayerNorm(6), nn.SiLU(), nn.Dropout(0.2), nn.Linear(6, 1)
    )


@pytest.mark.parametrize("batches", [(3,), (3, 5, 6)])
def test_higher_derivatives(batches, device):
    def program(model):
        found = []
        for batch in batches:
            leaf = data(device, batch, 4)
            x = leaf.sin()
            (slope,) = torch.autograd.grad(model.to(device)(x).tanh().sum(), x, create_graph=True)
            (curve,) = torch.autograd.grad(slope.square().sum(), leaf, create_graph=True)
            (slope.norm() + curve.square().sum()).backward()
            found += [slope, curve, leaf.grad, *map(torch.clone, gradients_of(model))]
        return found

    as_in_eager(program, lambda: nn.Sequential(*critic()[:1], *critic()[2:]))


def test_second_derivatives_through_norms_and_chained_outputs(device):
    def program(model):
        x = data(device, 3, 4)
        outputs = model.to(device)(x)
        total = sum(y.square().sum() for y in (outputs if type(outputs) is tuple else [outputs]))
        (slope,) = torch.autograd.grad(total, x, create_graph=True)
        slope.square().sum().backward()
        return slope, x.grad, gradients_of(model)

    as_in_eager(program, critic)
    as_in_eager(program, Chained)
    assert torch.autograd.gradgradcheck(fuse(lambda x: (x * x.exp()).sum(0)), data(device, 3, 2))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_round_a_first_call(reentrant, device):
    def program(model):
        x = data(device, 5, 4)
        checkpoint(model.to(device), x, use_reentrant=reentrant).square().sum().backward()
        return x.grad, gradients_of(model)

    as_in_eager(program, lambda: nn.LayerNorm(4), strictly)
    as_in_eager(program, critic)


class Checkpointed(nn.Module):
    def __init__(self, reentrant=False, dropout=0.3):
        super().__init__()
        self.reentrant = reentrant
        layers = (nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU(), nn.Dropout(dropout), nn.ReLU(True))
        self.blocks = nn.ModuleList(copy.deepcopy(nn.Sequential(*layers)) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=self.reentrant)
        x = checkpoint(lambda x: x * torch.tensor([1.0, 2, 3, 4]).to(x), x, use_reentrant=False)
        return checkpoint_sequential(self.blocks[0], 2, x, use_reentrant=False).square().sum()


def trains(device, batches=(3, 5, 6)):
    def program(model):
        found = []
        for batch in batches:
            x = data(device, batch, 4)
            model.to(device)(x).backward()
            found += [x.grad, *map(torch.clone, gradients_of(model))]
        return found

    return program


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_inside(reentrant, device):
    as_in_eager(trains(device), lambda: Checkpointed(reentrant))


def test_checkpoints_through_the_backend(device):
    torch.compiler.reset()
    wrap = lambda model: torch.compile(model, backend="fusewright")  # noqa: E731
    as_in_eager(trains(device, (3, 5)), Checkpointed, wrap)


def test_checkpoints_in_a_step(device):
    model, x = Checkpointed().to(device), torch.randn(3, 4, device=device)
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    train_step(model, torch.optim.SGD(model.parameters(), 0.1))(x)
    torch.manual_seed(1)
    twin(x).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    close(model.state_dict(), twin.state_dict())


def saved_by(model, x):
    saved = []
    with saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        model(x).sum().backward()
    return saved


def test_a_checkpoint_inside_saves_its_input_alone():
    def model(x):
        return checkpoint(lambda x: x.exp().sin().tanh().softmax(1), x, use_reentrant=False)

    x = torch.randn(5, 4, requires_grad=True)
    assert [each.data_ptr() for each in saved_by(strictly(model), x)] == [x.data_ptr()]


def test_a_checkpoint_that_eager_would_repeat_the_effects_of(device):
    class Normed(nn.BatchNorm1d):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False).sin()

    def program(model):
        model.to(device)(data(device, 5, 4)).sum().backward()
        return model.state_dict()

    with pytest.warns(FallbackWarning, match="second time"):
        as_in_eager(program, lambda: Normed(4))


def test_the_callers_hooks_get_real_tensors(device):
    saved = saved_by(fuse(critic().to(device)), torch.randn(5, 4, device=device))
    assert saved
    assert {type(x) for x in saved} <= {torch.Tensor, nn.Parameter}


def test_hooks_for_saved_tensors_inside():
    def model(x):
        with saved_tensors_hooks(torch.round, lambda x: x):
            return x * x

    x = torch.tensor([1.25], requires_grad=True)
    with pytest.warns(FallbackWarning):
        fuse(model)(x).backward()
    exactly(x.grad, [2])


def test_a_custom_backward_reads_and_writes_state(device):
    log, schedule = [], [1]

    class Reversal(torch.autograd.Function):
        strength = 1

        @staticmethod
        def forward(ctx, x):
            ctx.schedule = schedule
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            log.append(gradient.sum())
            return -Reversal.strength * ctx.schedule[0] * gradient

    x = torch.ones(1, device=device, requires_grad=True)
    fused, found = strictly(lambda x: Reversal.apply(x) * 2), []
    for Reversal.strength, schedule[0] in ((1, 1), (5, 1), (5, 3)):
        found += torch.autograd.grad(fused(x).sum(), x)
    exactly(torch.cat(found), [-2, -10, -30])
    exactly(torch.stack(log), [2, 2, 2])
    assert stats(fused).captures == 1


@pytest.mark.slow
def test_a_custom_function_in_the_first_capture_of_a_process():
    code = """
        class Reversal(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.view_as(x))
            backward = staticmethod(lambda ctx, gradient: -gradient)

        x = torch.ones(1, requires_grad=True)
        with torch.enable_grad():
            fusewright.fuse(lambda x: Reversal.apply(x) * 2, strict=True)(x).backward()
        print(x.grad.item())
    """
    assert output_of(start_python(code)) == "-2.0"


def test_asking_for_gradients_that_are_needed_already():
    x = torch.tensor([3.0], requires_grad=True)
    strictly(lambda x: (x * x).requires_grad_() * 2)(x).backward()
    exactly(x.grad, [12])


def test_a_gradient_with_no_memory(device):
    x = data(device, 3)
    (fuse(torch.exp)(x).sgn() * 2).sum().backward()
    exactly(x.grad, [0, 0, 0])


def test_explain_shows_the_backward_pass():
    model, x = nn.Sequential(nn.LayerNorm(4), nn.GELU()), torch.randn(5, 4)
    report = explain(lambda x, gain: model(x) * gain, x, gain=2, backward=True)
    assert any("aten.erf" in kernel.ops for kernel in report.backward.kernels)
    assert "backward on cpu" in str(report)
    assert explain(F.relu, x, backward=True).backward is None
