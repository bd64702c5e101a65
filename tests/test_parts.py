"""A model that cannot be one plan, or that would be captured again and again."""

import copy
import threading
import warnings

import pytest
import torch
from torch import nn

from fusewright import FallbackWarning, FusionError, fuse, stats, train_step
from support import exactly

close = torch.testing.assert_close


def block():
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU())


class Obstructed(nn.Module):
    def __init__(self, obstacle):
        super().__init__()
        self.first, self.rest, self.obstacle = block(), nn.ModuleList([block(), block()]), obstacle
        self.calls = 0

    def forward(self, x):
        x = self.obstacle(self, self.first(x))
        for layer in self.rest:
            assert type(layer) is nn.Sequential
            x = layer(x)
        return x


OBSTACLES = [
    lambda _, x: x / x.abs().max().item(),
    lambda _, x: x + 1 if x.sum() > 0 else x - 1,
    lambda _, x: print(x.shape) or x,
]


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_the_rest_is_fused(obstacle, device):
    model = nn.Sequential(block(), Obstructed(obstacle)).to(device)
    twin, fused = copy.deepcopy(model), fuse(model)
    with pytest.warns(FallbackWarning, match=r"test_parts\.py:\d+: .* To fuse it, ") as caught:  # noqa: PT031
        for _ in range(3):
            x = torch.randn(5, 8, device=device)
            with torch.enable_grad():
                outputs = fused(x), twin(x)
                sum(outputs).square().sum().backward()
            close(*outputs)
    assert len(caught) == 1
    close(*([p.grad for p in each.parameters()] for each in (model, twin)), atol=1e-4, rtol=1e-4)
    assert stats(fused).captures == 4
    assert {each.op for each in stats(fused).fallbacks} >= {"the whole model", "a part, Obstructed"}
    assert all("_compiled_call_impl" not in vars(module) for module in model.modules())


def test_a_function_and_a_step_have_parts():
    first, second, x = block(), block(), torch.randn(5, 8)

    def loss(x):
        return second(first(x) * x.max().item()).sum()

    fused, step = fuse(loss), train_step(loss, torch.optim.SGD(first.parameters(), 0.0))
    for each in (fused, step):
        with pytest.warns(FallbackWarning):
            close(each(x), loss(x))
        assert stats(each).captures == 2


def test_other_threads_keep_the_original_model():
    def obstacle(self, x):
        worker = threading.Thread(target=self.rest[0], args=(torch.ones(2, 3, 8),))
        worker.start(), worker.join()
        return x

    fused = fuse(Obstructed(obstacle))
    with pytest.warns(FallbackWarning):
        fused(torch.ones(5, 8))
    assert stats(fused).captures == 3


def counts(self, x):
    self.calls += 1
    return x * self.calls


def test_state_that_keeps_changing_is_named_once():
    model, x = Obstructed(counts), torch.randn(5, 8)
    twin, fused = copy.deepcopy(model), fuse(model)
    with pytest.warns(FallbackWarning, match=r"again, since `Obstructed.calls`") as caught:
        results = [fused(x) for _ in range(40)]
    close(results, [twin(x) for _ in results], atol=1e-4, rtol=1e-4)
    assert len(caught) == 1
    assert stats(fused).captures == 8 + 3


def test_shapes_that_keep_changing_are_captured_as_calls_pay_for_them():
    fused = fuse(lambda x: x[:, :1] + sum(0 for _ in range(x.shape[1])) + 1)
    with pytest.warns(FallbackWarning, match="shapes of its arguments"):  # noqa: PT031
        for width in range(2, 40):
            exactly(fused(torch.ones(1, width)), [[2]])
    assert stats(fused).captures == 16
    for _ in range(500):
        fused(torch.ones(1, 2))
    for width in (30, 31):
        exactly(fused(torch.ones(1, width)), [[2]])
    assert stats(fused).captures == 17


def test_strict_raises_for_a_value_that_keeps_changing():
    fused, x = fuse(lambda x, step: (x, step), strict=True), torch.ones(1)
    for step in range(32):
        assert fused(x, step / 2)[1] == step / 2
    with pytest.raises(FusionError, match=r"`args\[1\]` keeps changing"):
        fused(x, 16.0)


def test_an_obstacle_under_changing_state_is_not_tried_for_ever():
    calls = []

    class Counted(nn.Module):
        step = 0

        def forward(self, x):
            calls.append(1)
            return x * self.step * x.item()

    model = Counted()
    fused = fuse(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for model.step in range(30):
            exactly(fused(torch.ones(1)), [model.step])
    assert (len(caught), len(calls)) == (1, 30)
    assert "again and again" in stats(fused).fallbacks[-1].reason
