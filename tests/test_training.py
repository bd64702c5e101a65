"""`train_step`, against the usual loop in float64."""

import copy
import functools
import io
import types

import pytest
import torch
from torch import nn, optim

import fusewright
from fusewright.core import task_files
from networks import NETWORKS
from support import ROOT, exactly, plans, run_two_ranks

close = functools.partial(torch.testing.assert_close, rtol=2e-4, atol=2e-6, check_dtype=False)
pytestmark = pytest.mark.usefixtures("_with_gradients")


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.unused = nn.Linear(6, 9), nn.Linear(9, 1), nn.Linear(2, 2)

    def forward(self, x, *, scale=1.0):
        y = self.last(self.first(x).tanh())
        return scale * (y - x[:, :1]).square().mean(), y


def eager_step(model, optimizer, *inputs):
    optimizer.zero_grad()
    outputs = model(*inputs)
    outputs[0].backward()
    optimizer.step()
    return tuple(y.detach() for y in outputs)


class Pair:
    """A fused run, and its twin in float64."""

    def __init__(self, make_optimizer, device, model=None, strict=True):
        self.model = (model or Regression()).to(device)
        self.twin, self.device = copy.deepcopy(self.model).double(), device
        self.optimizer, self.twins = make_optimizer(self.model), make_optimizer(self.twin)
        self.step = fusewright.train_step(self.model, self.optimizer, strict=strict)

    def run(self, steps, batch=16, step=None):
        for _ in range(steps):
            x = torch.randn(batch, 6, device=self.device)
            close((step or self.step)(x), eager_step(self.twin, self.twins, x.double()))
        close(self.model.state_dict(), self.twin.state_dict())
        close(self.optimizer.state_dict()["state"], self.twins.state_dict()["state"])


def grouped(model):
    rest = [*model.last.parameters(), *model.unused.parameters()]
    return [{"params": model.first.parameters(), "lr": 0.03, "weight_decay": 0}, {"params": rest}]


OPTIMIZERS = {
    "sgd": lambda m: optim.SGD(m.parameters(), 0.1),
    "nesterov": lambda m: optim.SGD(grouped(m), 0.1, 0.9, weight_decay=0.1, nesterov=True),
    "dampened": lambda m: optim.SGD(grouped(m)[:1], 0.1, 0.9, 0.3, maximize=True),
    "adam": lambda m: optim.Adam(m.parameters(), 0.01, (0.0, 0.99), weight_decay=0.1, amsgrad=True),
    "adamw": lambda m: optim.AdamW(grouped(m), 0.01, weight_decay=0.5),
    "on device": lambda m: optim.AdamW(m.parameters(), torch.tensor(0.01), fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_with_a_scheduler_and_a_short_last_batch(name, device, recwarn):
    pair = Pair(OPTIMIZERS[name], device)
    schedulers = [optim.lr_scheduler.ExponentialLR(o, 0.7) for o in (pair.optimizer, pair.twins)]
    for batch in (16, 16, 16, 16, 3):
        pair.run(1, batch)
        for scheduler in schedulers:
            scheduler.step()
    assert len(plans(pair.step._whole)) == 2
    assert all(p.grad is None for group in pair.optimizer.param_groups for p in group["params"])
    assert [str(warning.message) for warning in recwarn] == []


def test_a_run_moves_between_fused_eager_and_a_checkpoint(device):
    pair = Pair(OPTIMIZERS["adamw"], device)
    pair.run(2, step=functools.partial(eager_step, pair.model, pair.optimizer))
    pair.run(2)
    saved = io.BytesIO()
    torch.save([pair.model.state_dict(), pair.optimizer.state_dict()], saved)
    pair.step(torch.randn(16, 6, device=device))
    weights, state = torch.load(io.BytesIO(saved.getvalue()))
    pair.model.load_state_dict(weights)
    pair.optimizer.load_state_dict(state)
    pair.run(2)
    pair.run(2, step=functools.partial(eager_step, pair.model, pair.optimizer))


def test_changes_to_the_optimizer_and_the_model_take_effect():
    pair = Pair(lambda m: optim.Adam(m.last.parameters(), 0.01), torch.device("cpu"))
    changes = [
        lambda model, optimizer: optimizer.add_param_group({"params": model.first.parameters()}),
        lambda model, optimizer: model.first.bias.requires_grad_(False),
        lambda model, optimizer: optimizer.param_groups[0].update(weight_decay=1, betas=(0.5, 0.6)),
        lambda model, optimizer: model.first.bias.requires_grad_(True),
        lambda model, optimizer: optimizer.state.clear(),
        lambda model, optimizer: model.last.weight.register_hook(torch.neg),
    ]
    pair.run(1)
    for change in changes:
        change(pair.model, pair.optimizer)
        change(pair.twin, pair.twins)
        pair.run(2)


def test_a_step_count_whose_memory_is_replaced(device):
    pair = Pair(OPTIMIZERS["adamw"], device)
    for count in (7.0, 2.0):
        pair.run(2)
        for optimizer in (pair.optimizer, pair.twins):
            for state in optimizer.state.values():
                state["step"].data = torch.tensor(count)
    pair.run(2)


@pytest.mark.parametrize("is_scheduled", [False, True])
def test_a_patched_step_is_called(is_scheduled):
    pair, calls = Pair(OPTIMIZERS["sgd"], torch.device("cpu")), []
    pair.run(0 if is_scheduled else 1)
    own = pair.optimizer.step
    pair.optimizer.step = types.MethodType(lambda _: calls.append(own()), pair.optimizer)
    if is_scheduled:
        optim.lr_scheduler.ConstantLR(pair.optimizer, 1)
    pair.run(2)
    assert len(calls) == 2


def test_parameters_that_the_optimizer_does_not_hold(device):
    pair = Pair(lambda m: optim.SGD(m.last.parameters(), 0.1), device)
    others = [optim.SGD(m.first.parameters(), 0.1) for m in (pair.model, pair.twin)]
    for _ in range(2):
        pair.run(2)
        assert pair.model.first.weight.grad is not None
        for other in others:
            other.step()
            other.zero_grad()
    for model in (pair.model, pair.twin):
        model.last.weight = nn.Parameter(torch.ones_like(model.last.weight))
    pair.run(2)
    exactly(pair.model.last.weight.detach(), torch.ones(1, 9))


@pytest.mark.parametrize("kind", [optim.RMSprop, type("Own", (optim.SGD,), {})])
def test_another_optimizer_gets_its_own_step(kind, device):
    Pair(lambda m: kind(m.parameters(), 0.01), device).run(3)


def test_an_optimizer_that_needs_a_closure():
    model, x = Regression(), torch.randn(16, 6)
    step = fusewright.train_step(model, optim.LBFGS(model.parameters()))
    assert step(x)[0] > 10 * step(x)[0]


def test_a_model_that_cannot_be_captured_still_trains():
    class Branching(Regression):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    with pytest.warns(fusewright.FallbackWarning, match="values"):
        Pair(OPTIMIZERS["adam"], torch.device("cpu"), Branching(), strict=False).run(3)


def test_gradients_reach_what_made_an_input():
    model, shift = Regression(), nn.Parameter(torch.zeros(6))
    step = fusewright.train_step(model, optim.SGD([shift, *model.parameters()], 0.1))
    step(torch.randn(4, 6) + shift)
    assert shift.abs().min() > 0


def test_bad_input_changes_nothing():
    model, (x, labels) = NETWORKS["classifier"](8, torch.device("cpu"))
    optimizer = optim.Adam(model.parameters())
    step = fusewright.train_step(model, optimizer)
    step(x, labels)
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
    with pytest.raises(IndexError):
        step(x, labels + 10)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        step(x[:, 1:], labels)
    torch.testing.assert_close(
        [model.state_dict(), optimizer.state_dict()["state"]], before, rtol=0, atol=0
    )
    with pytest.raises(RuntimeError, match="scalar outputs"):
        fusewright.train_step(model.layers, optimizer)(x)
    with pytest.raises(TypeError, match="Optimizer"):
        fusewright.train_step(model, optim.Adam)


def test_a_step_invalidates_an_earlier_graph_and_runs_under_no_grad():
    model, x = Regression(), torch.randn(4, 6)
    stale = model(x)[0]
    with torch.no_grad():
        fusewright.train_step(model, optim.SGD(model.parameters(), 0.1), strict=True)(x, scale=2.0)
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()


@pytest.mark.parametrize("name", ["cvae", "784-400-20", "towers", "classifier"])
def test_networks_follow_eager_seed_for_seed(name, device):
    if name == "cvae":
        task = task_files.load(ROOT / "tasks/cvae.py", device, {})
        model, inputs = task.model, task.inputs
    else:
        model, inputs = NETWORKS[name](128, device)
    twin = copy.deepcopy(model)
    # Adam's first steps are the gradients' signs, which rounding can change unless eps is large.
    ours, theirs = (optim.Adam(each.parameters(), eps=0.01) for each in (model, twin))
    step = fusewright.train_step(model, ours, strict=True)
    for seed in range(4):
        torch.manual_seed(seed)
        outputs = step(*inputs)
        torch.manual_seed(seed)
        close(outputs, eager_step(twin, theirs, *inputs))
    close(model.state_dict(), twin.state_dict(), atol=2e-5)
    assert name != "cvae" or len(plans(step._whole)[0].kernels) == 2


@pytest.mark.gpu
def test_a_step_in_a_cuda_graph():
    pair = Pair(lambda m: optim.Adam(m.parameters(), 0.01, capturable=True), torch.device("cuda"))
    pair.run(2)
    x, graph = torch.empty(16, 6, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = pair.step(x)
    pair.run(3, step=lambda batch: (x.copy_(batch), graph.replay(), outputs)[-1])
    step = fusewright.train_step(pair.model, optim.Adam(pair.model.parameters()))
    with pytest.raises(RuntimeError, match="capturable"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        step(x + 1)


@pytest.mark.slow
def test_two_ranks_train_as_one_process(tmp_path):
    run_two_ranks(ROOT / "tests/ranks.py", tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    exactly(
        torch.cat([w.flatten() for w in first["trained"].values()]),
        torch.cat([w.flatten() for w in second["trained"].values()]),
    )
    close(first["trained"], first["alone"])


@pytest.mark.slow
def test_a_bucket_is_handed_over_before_the_backward_pass_ends(tmp_path):
    run_two_ranks(ROOT / "tests/overlapping_ranks.py", tmp_path)
    for rank in range(2):
        saved = torch.load(tmp_path / f"{rank}.pt")
        close(saved["trained"], saved["alone"])
        assert " ".join(saved["events"]).count("bucket piece") >= 2, saved["events"]


@pytest.mark.slow
def test_fused_blocks_can_be_sharded(tmp_path):
    run_two_ranks(ROOT / "tests/sharded_ranks.py", tmp_path)
    saved = torch.load(tmp_path / "0.pt")
    close(saved["trained"], saved["alone"])
    assert saved["captures"] == [1, 1]
