"""`train_step` with a loss, clipping, accumulation and a scaler, against the loop written out."""

import copy
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_

import fusewright
from support import exactly

close = functools.partial(
    torch.testing.assert_close, rtol=2e-4, atol=2e-6, check_dtype=False, check_device=False
)
ADAMW = functools.partial(optim.AdamW, lr=0.01, eps=1e-3, weight_decay=0.3)
MOMENTUM = functools.partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1)
pytestmark = pytest.mark.usefixtures("_with_gradients")


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.side, self.unused = nn.Linear(6, 4), nn.Linear(4, 4), nn.Linear(2, 2)

    def forward(self, x, *, aside=False):
        y = self.trunk(x).tanh()
        return self.side(y) if aside else y


def squares(y, x, targets, **_):
    return (y - targets).square().mean() * x.shape[1]


class Loop:
    """A fused step, beside the usual loop on a twin in float64."""

    def __init__(self, device, make_optimizer=ADAMW, model=None, scaler=None, **options):
        self.model, self.device, self.calls = (model or Branches()).to(device), device, 0
        self.twin, self.options = copy.deepcopy(self.model).double(), options
        self.optimizer, self.twins = (make_optimizer(m.parameters()) for m in self.models)
        self.scaler = scaler and torch.amp.GradScaler(device.type, **scaler)
        options = {"strict": True} | options
        self.step = fusewright.train_step(
            self.model, self.optimizer, loss=squares, scaler=self.scaler, **options
        )

    @property
    def models(self):
        return self.model, self.twin

    def call(self, overflows=False, **kwargs):
        x, targets = (torch.randn(5, width, device=self.device) for width in (6, 4))
        targets[0, 0] *= math.inf if overflows else 1
        due = squares(self.twin(x.double(), **kwargs), x, targets.double())
        close(self.step(x, targets, **kwargs), due.detach())
        count, most = self.options.get("accumulate", 1), self.options.get("max_grad_norm")
        (due / count).backward()
        self.calls += 1
        if self.calls % count == 0:
            norm = clip_grad_norm_(self.twin.parameters(), most or math.inf)
            if norm.isfinite():
                self.twins.step()
                close(self.step.grad_norm, most and norm)
            self.twins.zero_grad()
        close(self.model.state_dict(), self.twin.state_dict())
        if not self.scaler:
            close(*([p.grad for p in model.parameters()] for model in self.models))


@pytest.mark.parametrize(
    ("make_optimizer", "options"),
    [
        (ADAMW, {"max_grad_norm": 0.5}),
        (MOMENTUM, {"max_grad_norm": 1e3, "accumulate": 2}),
        (ADAMW, {"max_grad_norm": 0.5, "accumulate": 3}),
        (optim.RMSprop, {"max_grad_norm": 0.5, "accumulate": 2}),
    ],
)
def test_clipping_and_accumulation(make_optimizer, options, device):
    loop = Loop(device, make_optimizer, **options)
    for _ in range(7):
        loop.call()
    close(loop.optimizer.state_dict()["state"], loop.twins.state_dict()["state"])
    assert fusewright.stats(loop.step).captures <= 2


def test_a_parameter_that_only_some_calls_reach():
    loop = Loop(torch.device("cpu"), accumulate=2)
    for aside in (True, False, False, False, False, True, True, True):
        loop.call(aside=aside)


def test_what_happens_between_accumulating_calls_takes_effect():
    loop = Loop(torch.device("cpu"), MOMENTUM, accumulate=2)
    for change in (
        lambda model: model.zero_grad(),
        lambda model: model.unused.weight.sum().backward(),
        lambda model: model.trunk.weight.grad.mul_(3),
        lambda model: model.trunk.bias.requires_grad_(False),
        lambda model: None,
    ):
        loop.call()
        for model in loop.models:
            change(model)
        loop.call()


def test_accumulating_round_a_model_that_cannot_be_captured():
    class Branching(Branches):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    loop = Loop(torch.device("cpu"), model=Branching(), strict=False, accumulate=2, max_grad_norm=1)
    with pytest.warns(fusewright.FallbackWarning, match="values"):
        loop.call()
    for _ in range(4):
        loop.call()


@pytest.mark.parametrize(
    ("make_optimizer", "options"),
    [(ADAMW, {}), (MOMENTUM, {"accumulate": 2, "max_grad_norm": 0.5}), (optim.RMSprop, {})],
)
def test_a_scaler_skips_overflows_and_adapts(make_optimizer, options, device):
    loop = Loop(device, make_optimizer, scaler={"init_scale": 64, "growth_interval": 2}, **options)
    scales = []
    for overflows in (True, False, False, False, True, False):
        for call in range(options.get("accumulate", 1)):
            loop.call(overflows and not call)
        scales.append(loop.scaler.get_scale())
    assert scales == [32, 32, 64, 64, 32, 32]
    close(loop.optimizer.state_dict()["state"], loop.twins.state_dict()["state"])
    loop.scaler.load_state_dict(loop.scaler.state_dict() | {"scale": 8.0})
    loop.call()


def test_changes_to_the_loss_take_effect():
    weight, settings = nn.Parameter(torch.zeros(())), {"factor": 1.0}
    step = fusewright.train_step(
        lambda x: weight * x,
        optim.SGD([weight], 1),
        loss=lambda y, _: settings["factor"] * y,
        strict=True,
    )
    for settings["factor"] in (1.0, 10.0):
        step(torch.ones(()))
    exactly(weight.detach(), -11)


def test_a_disabled_scaler_changes_nothing():
    loop = Loop(torch.device("cpu"), scaler={"enabled": False})
    for _ in range(2):
        loop.call()


@pytest.mark.gpu
def test_nothing_waits_for_the_gpu():
    loop = Loop(torch.device("cuda"), scaler={"init_scale": 8}, accumulate=2, max_grad_norm=1)
    for _ in range(10):
        loop.call()
    x, targets = torch.ones(5, 6, device="cuda"), torch.ones(5, 4, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [loop.step(x, targets) for _ in range(4)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[0] == losses[1] != losses[2] == losses[3]


def test_tied_weights_under_autocast(device):
    model = nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)).to(device)
    model[1].weight = model[0].weight
    twin, ids = copy.deepcopy(model), torch.randint(11, (2, 9), device=device)

    def loss(logits, _, labels):
        return F.cross_entropy(logits, labels), logits.argmax(1)

    step = fusewright.train_step(model, MOMENTUM(model.parameters()), loss=loss, max_grad_norm=1)
    with torch.autocast(device.type, torch.bfloat16):
        ours, guesses = step(ids[0], labels=ids[1])
        theirs = loss(twin(ids[0]), *ids)[0]
    theirs.backward()
    norm = clip_grad_norm_(twin.parameters(), 1)
    MOMENTUM(twin.parameters()).step()
    assert guesses.shape == (9,)
    assert not fusewright.stats(step).fallbacks
    close([ours, step.grad_norm], [theirs.detach(), norm], rtol=0.02, atol=0)
    close(model.state_dict(), twin.state_dict(), atol=2e-3)


def test_an_output_named_loss_is_the_loss():
    weight = nn.Parameter(torch.ones(3))
    step = fusewright.train_step(
        lambda x: {"size": (weight * x).sum(), "loss": weight.sum()},
        optim.SGD([weight], 0.5),
        strict=True,
    )
    exactly(step(torch.full((3,), 4.0))["size"], 12)
    exactly(weight.detach(), [0.5] * 3)


@pytest.mark.parametrize(
    ("error", "words", "options"),
    [
        (RuntimeError, r"shape \(5, 4\).*`loss` function", {}),
        (TypeError, "no loss in a float", {"loss": lambda *_: 1.0}),
        (TypeError, "a module or a function", {"loss": "mse"}),
        (ValueError, "accumulate is 1 or more", {"accumulate": 0}),
        (TypeError, "accumulate is an int", {"accumulate": 2.0}),
        (ValueError, "max_grad_norm is positive", {"max_grad_norm": math.nan}),
        (TypeError, "GradScaler", {"scaler": 1024}),
    ],
)
def test_bad_options(error, words, options):
    model = Branches()
    with pytest.raises(error, match=words):
        fusewright.train_step(model, ADAMW(model.parameters()), **options)(torch.ones(5, 6))
