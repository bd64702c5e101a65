"""A fused model is never stale, and capture changes nothing."""

import collections
import functools
import gc
import itertools
import logging
import random
import time
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from fusewright import FallbackWarning, FusionError, fuse
from support import captures, exactly

GAIN = 1.0
CALLS = 0


class Slotted:
    __slots__ = ("value",)

    def __init__(self):
        self.value = 1.0


class Knobs(nn.Module):
    factor = 1.0

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))
        self.register_buffer("shift", torch.randn(4))
        self.plain = torch.randn(4)
        self.step_size = 0.1
        self.layers = nn.ModuleList([nn.LeakyReLU(0.1)])
        self.config = types.SimpleNamespace(terms=[1.0], named={"a": 1.0}, slotted=Slotted())
        self.table, self.flags = np.ones(2), set()
        self.prior = torch.distributions.Normal(torch.zeros(()), 1.0, validate_args=False)
        self.history = 0

    @property
    def bonus(self):
        return sum(self.config.terms) + self.config.named["a"] + self.config.slotted.value

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        x = x * self.weight * self.step_size * GAIN * self.factor + self.shift + self.bonus
        x = x + self.plain.to(x) + float(self.table[0]) + len(self.flags) + self.prior.mean
        return x + self.training + hasattr(self, "extra")


CHANGES = {
    "in place": lambda m, _: m.weight.mul_(2),
    "through data": lambda m, _: setattr(m.weight, "data", torch.randn(4)),
    "state dict": lambda m, _: m.load_state_dict(Knobs().state_dict()),
    "assigned state": lambda m, _: m.load_state_dict(Knobs().state_dict(), assign=True),
    "buffer": lambda m, _: setattr(m, "shift", torch.randn(1)),
    "plain tensor": lambda m, _: setattr(m, "plain", torch.randn(4)),
    "dtype": lambda m, _: m.to(torch.float64),
    "eval": lambda m, _: m.eval(),
    "attribute": lambda m, _: setattr(m, "step_size", 0.5),
    "new attribute": lambda m, _: setattr(m, "extra", None),
    "shadowed": lambda m, _: setattr(m, "factor", 2.0),
    "class attribute": lambda _, patch: patch.setattr(Knobs, "factor", 3.0),
    "method": lambda _, patch: patch.setattr(Knobs, "bonus", property(lambda _: 9)),
    "forward": lambda m, _: setattr(m.layers[0], "forward", torch.tanh),
    "own forward": lambda m, _: setattr(m, "forward", torch.tanh),
    "parametrised": lambda m, _: parametrize.register_parametrization(m, "weight", nn.Tanh()),
    "global": lambda _, patch: patch.setitem(globals(), "GAIN", 2.0),
    "child's attribute": lambda m, _: setattr(m.layers[0], "negative_slope", 0.7),
    "child": lambda m, _: m.layers.append(nn.Tanh()),
    "list": lambda m, _: m.config.terms.append(2.0),
    "dict": lambda m, _: m.config.named.update(a=5.0),
    "slot": lambda m, _: setattr(m.config.slotted, "value", 4.0),
    "array": lambda m, _: m.table.fill(3),
    "set": lambda m, _: m.flags.add("on"),
    "distribution": lambda m, _: setattr(m.prior, "loc", torch.ones(())),
    "hook": lambda m, _: m.register_forward_hook(lambda _m, _x, y: -y),
    "child's hook": lambda m, _: m.layers[0].register_forward_pre_hook(lambda _m, x: x[0] + 1),
}


@pytest.mark.parametrize("through_fused", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(change, through_fused, monkeypatch):
    model, x = Knobs(), torch.randn(3, 4) - 0.5
    fused = fuse(model, strict=True)
    before = fused(x)
    CHANGES[change](fused if through_fused else model, monkeypatch)
    after = fused(x)
    torch.testing.assert_close(after, model(x))
    assert after.dtype != before.dtype or not torch.equal(after, before)


def test_changes_that_need_no_new_capture():
    model, x = Knobs(), torch.randn(3, 4)
    fused = fuse(model, strict=True)
    for step in range(4):
        fused.train(step % 2 == 0)
        fused.history, fused.shift, fused.step_size = step, torch.randn(4), float("0.1")
        torch.testing.assert_close(fused(x), model(x))
    assert model.history == 3
    assert len(captures(fused)) == 2


def test_closures_and_global_hooks_take_effect():
    scale, layer, x = 2.0, nn.ReLU(), torch.ones(2)
    fused = fuse(lambda x: layer(x) * scale, strict=True)
    exactly(fused(x), [2, 2])
    scale = 3.0
    exactly(fused(x), [3, 3])
    with nn.modules.module.register_module_forward_hook(lambda _m, _x, y: y + 1):
        exactly(fused(x), [6, 6])
    exactly(fused(x), [3, 3])


@pytest.mark.gpu
def test_moving_between_devices():
    fused, x = fuse(nn.LayerNorm(4), strict=True), torch.randn(3, 4)
    on_cpu = fused(x)
    torch.testing.assert_close(fused.cuda()(x.cuda()).cpu(), on_cpu)
    exactly(fused.cpu()(x), on_cpu)


def test_autocast_takes_effect(device):
    first, second = nn.Linear(8, 8).to(device), nn.Linear(8, 8).to(device)

    def model(x):
        hidden = first(x).relu()
        with torch.autocast(device.type, enabled=False):
            return hidden, second(hidden.float()).softmax(1)

    fused, x = fuse(model), torch.randn(3, 8, device=device)
    for dtype in (None, torch.bfloat16, torch.float16, None):
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            torch.testing.assert_close(fused(x), model(x))


def test_a_value_that_changes_at_every_call_ends_in_pytorch():
    model, x = nn.Identity(), torch.ones(2)
    model.step = 0
    fused = fuse(lambda x: (x, model.step))
    with pytest.warns(FallbackWarning, match="more than 32 values"):  # noqa: PT031
        for model.step in range(40):
            assert fused(x)[1] == model.step
    assert len(captures(fused)) == 32


class Effects(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.effect = effect
        self.count, self.log, self.recent = 0, [], collections.deque(maxlen=2)
        self.ticks, self.table = itertools.count(), np.zeros(1)
        self.weight = nn.Parameter(torch.ones(2))
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        return x + self.effect(self, x)


def counts(self, _):
    self.count += 1
    return self.count


def counts_globally(*_):
    global CALLS  # noqa: PLW0603
    CALLS += 1
    return CALLS


def rebinds_a_buffer(self, x):
    self.total = self.total + x
    return self.total


def swaps_data(self, x):
    self.weight.data = self.weight.data * 2
    return self.weight


def fills_an_array(self, _):
    self.table += 1
    return float(self.table[0])


def hides_the_failure(_, x):
    try:
        return x.sum().item()
    except Exception:
        return 0


EFFECTS = [
    counts,
    counts_globally,
    rebinds_a_buffer,
    swaps_data,
    fills_an_array,
    hides_the_failure,
    lambda self, x: self.log.append(x) or sum(self.log),
    lambda self, x: self.recent.append(x) or sum(self.recent),
    lambda self, _: next(self.ticks),
    lambda _, x: type(x) is torch.Tensor,
    lambda *_: random.random(),
    lambda *_: random.randint(0, 1000),
    lambda *_: np.random.rand(),
    lambda _, x: torch.manual_seed(1) and torch.rand_like(x),
]


@pytest.mark.parametrize("effect", EFFECTS)
def test_side_effects_happen_once_a_call(effect):
    def three_calls(wrap):
        global CALLS  # noqa: PLW0603
        CALLS = 0
        random.seed(0), np.random.seed(0)
        model = wrap(Effects(effect))
        return [model(torch.full((2,), float(n))) for n in (1, 2, 3)]

    with pytest.warns(FallbackWarning) as caught:
        actual = three_calls(fuse)
    assert len(caught) == 1
    torch.testing.assert_close(actual, three_calls(lambda model: model))


def test_printing_logging_and_the_clock(capsys, caplog):
    log, x = logging.getLogger("model"), torch.ones(2)
    for model in (
        lambda x: print("hello") or x,
        lambda x: log.warning("hello") or x,
        lambda x: x * 0 * time.time() + 1,
    ):
        fused = fuse(model)
        with pytest.warns(FallbackWarning):
            exactly(fused(x) + fused(x), [2, 2])
    assert capsys.readouterr().out == "hello\nhello\n"
    assert [name for name, _, _ in caplog.record_tuples].count("model") == 2
    exactly(fuse(lambda x: log.debug("quiet") or x + 1, strict=True)(x), [2, 2])


def test_the_garbage_collectors_callbacks_are_not_the_models():
    def model(x):
        return x + len([[] for _ in range(5000)])

    def note(*_):
        time.perf_counter()

    gc.callbacks.append(note)
    try:
        exactly(fuse(model, strict=True)(torch.zeros(2)), [5000, 5000])
    finally:
        gc.callbacks.remove(note)
    assert gc.isenabled()


def test_a_recording_hook_sees_real_tensors():
    model, seen = nn.Sequential(nn.ReLU(), nn.Tanh()), {}
    fused = fuse(model)
    fused(torch.ones(2))
    with model[0].register_forward_hook(lambda _m, _x, y: seen.update(y=y)):
        with pytest.warns(FallbackWarning, match="side effect"):
            fused(torch.ones(2))
        fused(torch.full((2,), 3.0))
    exactly(seen["y"], [3, 3])


def test_a_changed_argument_container():
    def model(x, out):
        out.append(x + 1)

    out = []
    with pytest.warns(FallbackWarning, match="container"):
        fuse(model)(torch.ones(1), out)
    exactly(torch.cat(out), [2])


@functools.cache
def ramp(length):
    return torch.arange(length) * 2.0


def caches_lazily(self, x):
    if not hasattr(self, "cached"):
        self.cached = torch.arange(2) * 2.0
    return self.cached


@pytest.mark.parametrize("effect", [caches_lazily, lambda *_: ramp(2)])
def test_a_lazy_cache_is_filled_by_pytorch_and_then_fused(effect):
    ramp.cache_clear()
    fused, x = fuse(Effects(effect)), torch.ones(2)
    with pytest.warns(FallbackWarning):
        exactly(fused(x), [1, 3])
    exactly(fused(x), [1, 3])
    assert len(captures(fused)) == 1


@pytest.mark.parametrize("effect", [counts, rebinds_a_buffer, swaps_data, caches_lazily])
def test_a_refused_capture_leaves_no_trace(effect):
    model = Effects(effect)
    before, total = dict(vars(model)), model.total
    with pytest.raises(FusionError):
        fuse(model, strict=True)(torch.ones(2))
    assert vars(model) == before
    assert model.total is total
    exactly(model.weight, [1, 1])
