"""Python integers that keep changing between calls become run-time sizes."""

import copy
import random
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusewright import fuse, stats
from fusewright.capture.python.observer import Observer
from fusewright.core.sizes import at
from fusewright.runtime.plans import Plan
from support import captures, compiles_cuda, plans

close = torch.testing.assert_close


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(2, 2, 500, 8))

    def forward(self, x, start):
        end = start + x.shape[2]
        self.cache[:, :, start:end] = x
        filled = self.cache[:, :, :end]
        return F.scaled_dot_product_attention(x, filled, filled)


@pytest.mark.parametrize("is_keyword", [False, True])
def test_a_position_slices_a_cache(is_keyword, device):
    ours, eagers = Cached().to(device), Cached().to(device)
    fused = fuse(ours, strict=True)
    for start in range(5, 60):
        x = torch.randn(2, 2, 1, 8, device=device)
        close(fused(x, start=start) if is_keyword else fused(x, start), eagers(x, start))
    close(ours.cache, eagers.cache)
    assert stats(fused).captures == 3
    for plan in plans(fused):
        own = [x for x in plan.buffers if x.kind != "input"]
        assert all(at(x.elements, (60,) * 8) < ours.cache.numel() // 4 for x in own)
    if compiles_cuda():
        found = captures(fused)[-1].capture
        assert "registers" in Plan(found, found.sizes, (90, 132, 2048)).kernels[0].notes


class Counting(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.count, self.table, self.log = step, 4, {"count": 4}, []

    def forward(self, x):
        result = self.step(self, x)
        self.count += 1
        self.table["count"] += 2
        return result


def logs(self, x):
    self.log.append(self.count)
    return x + 1


def wraps(self, x):
    self.count %= 9
    return x * self.count


STEPS = {
    "a factor": lambda self, x: x * self.count - self.table["count"],
    "a float": lambda self, x: x / (self.count + 0.5),
    "a range": lambda self, x: x[:3] * torch.arange(self.count, self.count + 3),
    "a branch": lambda self, x: x.sin() if self.count > 12 else x.cos(),
    "a result": lambda self, x: (x + 1, self.count * 2, isinstance(self.count, int)),
    "a log": logs,
    "a ring": wraps,
}
# These need a Python number, or one that is no size.
OBSTINATE_STEPS = {
    "text": lambda self, x: x * len(f"{self.count}"),
    "a size that shrinks": lambda self, x: x[: max(20 - self.count, 3)] * 2,
    "a key": lambda self, x: x * {5: 2, 9: 3}.get(self.count, 1),
    "a loop": lambda self, x: x * sum(1 for _ in range(self.count)),
    "a power": lambda self, x: (x + 1, 7**self.count),
    "a large product": lambda self, x: (x + 1, self.count**14),
    "a remainder": lambda self, x: x * (self.count % 3) - (7 - self.count) // 2,
    "bits": lambda self, x: x * (self.count & 5) + (self.count << 2),
    "a copy of the attributes": lambda self, x: x * dict(vars(self))["count"],
}


def runs_as_eager(step, calls, **options):
    ours, x = Counting(step), torch.randn(24)
    eagers, fused = copy.deepcopy(ours), fuse(Counting.forward, **options)
    for _ in range(calls):
        close(fused(ours, x), eagers(x))
        assert repr((ours.count, ours.table, ours.log)) == repr(
            (eagers.count, eagers.table, eagers.log)
        )
    return fused


@pytest.mark.parametrize("name", STEPS)
def test_a_model_counts_its_calls(name):
    assert stats(runs_as_eager(STEPS[name], 40, strict=True)).captures <= 6


@pytest.mark.filterwarnings("ignore::fusewright.FallbackWarning")
@pytest.mark.parametrize("name", OBSTINATE_STEPS)
def test_a_count_that_is_no_size_is_still_right(name):
    runs_as_eager(OBSTINATE_STEPS[name], 25)


def test_any_values_may_follow():
    def model(x, a, b):
        return x * a + b, a - b

    fused, x = fuse(model, strict=True), torch.arange(5)
    odd = [0, 1, -3, True, 2.0, 2**24, 2**40]
    pairs = [(n, n + 1) for n in range(2, 6)] + [(9, 4), (4, 9)] + [(n, 7) for n in odd]
    for a, b in pairs + random.Random(0).choices(pairs, k=60):
        assert repr(fused(x, a, b)) == repr(model(x, a, b))


def test_two_values_stay_constants():
    fused, x = fuse(lambda x, n: x * n, strict=True), torch.ones(1)
    assert [fused(x, n).item() for n in (2, 3, 2, 3)] == [2, 3, 2, 3]
    assert [each.capture.counters for each in captures(fused)] == [0, 0]


def test_gradients_take_each_value_as_a_constant():
    fused, x = fuse(lambda x, n: x * n, strict=True), torch.ones(1, requires_grad=True)
    with torch.enable_grad():
        assert [torch.autograd.grad(fused(x, n), x)[0].item() for n in range(2, 6)] == [2, 3, 4, 5]


def outcome(model, *args):
    try:
        return repr(model(*args))
    except (RuntimeError, ZeroDivisionError) as error:
        return type(error)


@pytest.mark.parametrize(
    "model",
    [
        lambda x, n: x.to(torch.int8).clamp(0, n),
        lambda x, n: x.to(torch.int8).masked_fill(x > 3, n),
        lambda x, n: x.to(torch.uint8) + n,
        lambda x, n: x.int().clamp(max=n * n),
        lambda x, n: x.half().fill_(n),
        lambda x, n: x * (1 / (n - 6)),
        lambda x, n: x * ((n - 6) ** 2) ** -0.5,
    ],
)
def test_a_value_out_of_range_does_what_it_does_in_eager(model):
    fused, x = fuse(model, strict=True), torch.arange(9.0)
    for n in (2, 3, 4, 5, 6, 127, 128, 257, 100_000, 7):
        assert outcome(fused, x, n) == outcome(model, x, n), n


def test_counters_that_moved_together_may_part_or_be_one():
    def model(x, a, b):
        a.n += 1
        return x * a.n + b.n

    fused, x = fuse(model, strict=True), torch.ones(1)
    for first, second in [(3, 3), (4, 4), (5, 5), (6, 9), (8, 2), (7, None), (9, None), (4, 4)]:
        a = SimpleNamespace(n=first)
        b = a if second is None else SimpleNamespace(n=second)
        assert fused(x, a, b).item() == first + 1 + (second or first + 1)
        assert repr(a.n) == repr(first + 1)


def test_a_capture_that_fails_leaves_the_count():
    def model(x, state):
        if state["n"] > 5:
            raise KeyError("too many")
        return x * state["n"]

    fused, state = fuse(model), {}
    for state["n"] in range(2, 6):
        assert fused(torch.ones(1), state).item() == state["n"]
    state["n"] = 6
    with pytest.raises(KeyError):
        fused(torch.ones(1), state)
    assert type(state["n"]) is int


@pytest.mark.parametrize("is_argument", [False, True])
@pytest.mark.parametrize("write", [lambda n: n + 1, lambda n: 50], ids=["adds", "replaces"])
def test_another_thread_changes_the_count_during_a_capture(write, is_argument, monkeypatch):
    shared, seen, run = SimpleNamespace(n=0), [], Observer.run

    def meddle():
        seen.append(type(shared.n))
        shared.n = write(shared.n)

    def run_after_meddling(*args):
        if shared.n == 4 if type(shared.n) is int else not seen:
            worker = threading.Thread(target=meddle)
            worker.start(), worker.join()
        return run(*args)

    monkeypatch.setattr(Observer, "run", run_after_meddling)
    fused, x = fuse(lambda x, given: x * (given or shared).n), torch.ones(1)
    for n in (2, 3, 4, 7, 8, 9):
        shared.n = n
        result = fused(x, shared if is_argument else None).item()
        assert repr(shared.n) == repr(write(n) if n == 4 else n)
        assert result == shared.n
    assert is_argument or seen == [int]
