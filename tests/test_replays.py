"""A plan that is called often replays as CUDA graphs, and stays a drop-in."""

import collections
import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from fusewright import _native
from fusewright.checking.promise import check
from fusewright.runtime import graphs
from fusewright.runtime.plans import Plan, Preference
from fusewright.wrappers import fuser_of
from support import exactly, plans

gpu = pytest.mark.gpu
CALLS = 8
Counts = collections.namedtuple("Counts", "runs captured launched failed")


def counts(fused):
    calls = [call for each in fuser_of(fused)._calls.values() for call in each if call.replay]
    return Counts(*map(sum, zip(*(_native.count_replays(x.replay) for x in calls), strict=True)))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        normed = self.norm(x)
        parts = (f(normed).unflatten(-1, (2, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)
        return x + F.gelu(self.out(mixed))


def transformer(dtype=torch.bfloat16, width=64):
    """A product reads its input, and writes its output."""
    layers = nn.Linear(width, width), Block(width), Block(width), nn.Linear(width, 10)
    return nn.Sequential(*layers).to("cuda", dtype)


def tokens(batch=2, dtype=torch.bfloat16):
    return torch.randn(batch, 24, 64, device="cuda", dtype=dtype)


def plainly(model, monkeypatch, *inputs):
    """The model fused for plain launches, with its calls prepared."""
    with monkeypatch.context() as patch:
        patch.setenv("FUSEWRIGHT_GRAPHS", "0")
        fused = fusewright.fuse(model)
        for x in inputs:
            fused(x)
    return fused


@gpu
@pytest.mark.parametrize("preference", [Preference.FASTER, Preference.LIBRARY])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_inputs_are_read_where_they_lie_and_outputs_are_fresh(dtype, preference, monkeypatch):
    monkeypatch.setattr(Plan, "preference", preference)
    model, inputs = transformer(dtype), [tokens(dtype=dtype) for _ in range(CALLS)]
    fused, plain = fusewright.fuse(model), plainly(model, monkeypatch, inputs[0])
    for x, y in zip(inputs, [fused(x) for x in inputs], strict=True):
        exactly(y, plain(x))
    assert counts(fused) == (CALLS, 1, CALLS - 2, 0)
    assert check(model, fused, [inputs[0]]).problem is None


@gpu
def test_weights_may_change_and_move(monkeypatch):
    model, x = transformer(), tokens()
    fused, plain = fusewright.fuse(model), plainly(model, monkeypatch, x)
    for call in range(4 * CALLS):
        for weight in list(model.parameters())[call % 5 :: 5] if call % 4 == 3 else ():
            weight.data = weight.data * 0.9
        model[1].q.weight.data.mul_(1.01)
        exactly(fused(x), plain(x))
    assert counts(fused).launched


@gpu
def test_convolutions_are_captured_with_the_kernels(monkeypatch):
    monkeypatch.setattr(Plan, "preference", Preference.LIBRARY)
    layers = [m for _ in range(5) for m in (nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.ReLU())]
    model = nn.Sequential(*layers).eval().to("cuda", torch.half, memory_format=torch.channels_last)
    inputs = torch.randn(CALLS, 1, 16, 16, 64, device="cuda").half().permute(0, 1, 4, 2, 3)
    fused, plain = fusewright.fuse(model, strict=True), plainly(model, monkeypatch, inputs[0])
    for x in inputs:
        exactly(fused(x), plain(x))
    assert plans(fused)[0].library
    assert counts(fused) == (CALLS, 1, CALLS - 2, 0)


def noisy(x):
    for axis in (0, 1, 0, 1):
        x = F.dropout(x, 0.25) + torch.rand_like(x)
        x = x - x.amax(axis, keepdim=True)
    return x


@gpu
@pytest.mark.parametrize("between", [torch.clone, lambda x: torch.poisson(x.abs())])
def test_draws_are_eagers(between):
    def model(x):
        return noisy(between(noisy(x).round()))

    x, fused, results = torch.randn(40, 50, device="cuda"), fusewright.fuse(model), []
    for function in (fused, model):
        torch.manual_seed(3)
        results.append([function(x) for _ in range(CALLS)] + [torch.rand(3, device="cuda")])
    torch.testing.assert_close(*results)
    assert counts(fused).launched >= CALLS - 2


def swept(x):
    for axis in (0, 1, 0, 1):
        x = x.softmax(axis)
    return x


@gpu
def test_an_op_that_cannot_be_captured_cuts_the_plan_in_two(monkeypatch):
    def model(x):
        return swept(torch.linalg.inv(swept(x) + torch.eye(len(x.T), device=x.device)))

    inputs = torch.randn(CALLS, 40, 40, device="cuda")
    listed, tried = fusewright.fuse(model), fusewright.fuse(model)
    listed(inputs[0])
    # The inverse waits for the GPU, so that a capture of it fails.
    monkeypatch.setattr(graphs, "can_capture", lambda _: True)
    for x in inputs:
        torch.testing.assert_close(listed(x), model(x))
        torch.testing.assert_close(tried(x), model(x))
    assert (counts(listed).captured, counts(listed).failed) == (2, 0)
    assert counts(tried).failed
    assert counts(tried).launched


@gpu
def test_threads_and_streams_that_synchronise(monkeypatch):
    model, inputs = transformer(), [tokens(2 + n % 3) for n in range(6)]
    fused, plain = fusewright.fuse(model), plainly(model, monkeypatch, *inputs)
    expected = [plain(x) for x in inputs]
    torch.cuda.synchronize()

    @torch.no_grad()
    def work(number):
        with torch.cuda.stream(torch.cuda.Stream() if number % 2 else None):
            for call in range(40):
                assert torch.equal(fused(inputs[number].clone()), expected[number])
                if call % 3 == number % 3:
                    torch.cuda.synchronize()

    with ThreadPoolExecutor(len(inputs)) as threads:
        list(threads.map(work, range(len(inputs))))
    assert counts(fused).launched
    assert not counts(fused).failed


@gpu
def test_inside_a_users_own_graph():
    fused, x, other = fusewright.fuse(transformer()), tokens(), tokens()
    for _ in range(CALLS):
        expected = fused(other)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fused(x)
    x.copy_(other)
    del fused
    graph.replay()
    exactly(y, expected)


@gpu
def test_shapes_share_their_memory_and_give_it_back(monkeypatch):
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    # The memory lasts as long as any replay, and other tests may have left one alive.
    monkeypatch.setattr(graphs, "_devices", weakref.WeakValueDictionary())
    model, x = transformer(), tokens(63)
    model(x)
    before, fused, sizes = reserved(), fusewright.fuse(model), []
    for batch in range(63, 7, -1):
        for _ in range(4):
            fused(x[:batch])
        sizes += [reserved()] * (batch in (63, 8))
    assert counts(fused).captured >= 56
    assert sizes[1] - sizes[0] <= 4 << 20
    del fused
    assert reserved() <= before


@gpu
def test_a_training_step_follows_its_schedule(monkeypatch):
    class Loss(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = transformer(torch.float32)

        def forward(self, x):
            with torch.autocast("cuda", torch.bfloat16):
                return self.body(x).float().square().mean()

    first, losses, inputs = Loss(), [], [tokens(dtype=torch.float32) for _ in range(CALLS)]
    for setting in "01":
        monkeypatch.setenv("FUSEWRIGHT_GRAPHS", setting)
        model = copy.deepcopy(first)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        step = fusewright.train_step(model, optimizer)
        with torch.enable_grad():
            for call, x in enumerate(inputs):
                optimizer.param_groups[0]["lr"] = 1e-3 * (1 + call)
                losses.append(step(x))
    torch.testing.assert_close(losses[CALLS:], losses[:CALLS], rtol=1e-3, atol=0)


@gpu
def test_running_out_of_memory_leaves_the_process_usable():
    def model(x):
        return swept(x[:, :, None] * x[0]).sum(2)

    fused, x = fusewright.fuse(lambda x: model(swept(x))), torch.randn(30, 40, device="cuda")
    for _ in range(CALLS):
        expected = fused(x)
    with pytest.raises(torch.OutOfMemoryError):
        fusewright.fuse(swept)(x[:1, :1].expand(1 << 20, 1 << 18))
    exactly(fused(x), expected)


@torch.library.custom_op("replays::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("op", "is_captured"),
    [
        (lambda x: x.sort().values, True),
        (torch.special.i0, True),
        (lambda x: F.scaled_dot_product_attention(x, x, x), True),
        (torch.linalg.inv, False),
        (torch.poisson, False),
        (opaque, False),
    ],
)
def test_only_ops_that_are_known_to_be_safe_are_captured(op, is_captured):
    fused = fusewright.fuse(lambda x: op(x.exp()))
    fused(torch.randn(1, 2, 8, 8))
    assert all(map(graphs.can_capture, plans(fused)[0].untranslated)) == is_captured
