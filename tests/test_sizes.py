"""Several run-time sizes: lengths, caches and images, found from what changes between calls."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusewright
import random_graphs as graphs
from fusewright.checking.promise import check
from fusewright.core import sizes
from fusewright.runtime.plans import Plan, Preference
from support import Differentiated, captures, compiles_cuda, hopper, plans
from test_graphs import SEEDS

close = torch.testing.assert_close


def agree_at(shapes, model, make_inputs, *, strict=True, wrap=lambda f: f):
    fused = fusewright.fuse(model, strict=strict)
    for shape in shapes:
        assert check(wrap(model), wrap(fused), make_inputs(*shape)).problem is None, shape
    return fused


def attention(x):
    scores = x @ x.mT + torch.full((x.shape[1],) * 2, -1e9, device=x.device).triu(1)
    return scores.softmax(-1) @ x


def placed(x):
    table = torch.arange(800.0, device=x.device).view(100, 8)
    return x + table[: x.shape[1]] * torch.arange(x.shape[1], device=x.device)[:, None]


def overwritten(x):
    y = x.new_zeros(len(x), 100, 8)
    y[:, : x.shape[1]] = x
    y[:, x.shape[1] - 1] += 1
    return y


MODELS = {
    "attention": attention,
    "positions": placed,
    "shifted": lambda x: (x[:, 1:] - x[:, :-1]).square().mean((0, 1)),
    "len": lambda x: x.view(len(x), -1).logsumexp(1) / len(x),
    "joined": lambda x: torch.cat([x[:, :1], x, x.flip(1)], 1).cumsum(1),
    "padded": lambda x: F.pad(x, (0, 0, 2, -1), value=3.0).transpose(0, 1).contiguous(),
    "strided": lambda x: x[:, ::2].sum(1) + x[:, 1::3].amax(1),
    "normed": lambda x: F.layer_norm(x.mT, x.shape[1:2]).flatten(0, 1).var(0),
    "overwritten": overwritten,
    "rolled": lambda x: x.roll(3, 1) * x.roll((-2, 1), (1, 0)),
    "biased": lambda x: torch.baddbmm(x[:, None, :, 0], x, x.mT).tanh(),
    "selected": lambda x: x[None, len(x) - 2, ..., 3].sum() * x[..., None, 1 - x.shape[1], 1:],
    "gathered": lambda x: x.gather(1, x.argmax(1, keepdim=True).expand(-1, x.shape[1], -1)),
}


@pytest.mark.parametrize("name", MODELS)
def test_batch_and_length_take_two_captures(name, device):
    shapes = [(3, 20), (5, 11), (7, 63), (2, 12), (4, 37), (6, 80)]
    fused = agree_at(shapes, MODELS[name], lambda *shape: [torch.randn(*shape, 8, device=device)])
    assert len(captures(fused)) == 2
    if compiles_cuda():
        found = captures(fused)[1].capture
        assert all(
            "registers" in k.notes for k in Plan(found, found.sizes, (90, 132, 2048)).kernels
        )


@pytest.mark.parametrize("name", MODELS)
def test_the_smallest_sizes(name):
    shapes = [(3, 20), (5, 11), (1, 9), (2, 2), (1, 3), (2, 3), (2, 4)]
    agree_at(shapes, MODELS[name], lambda *shape: [torch.randn(*shape, 8)])


@pytest.mark.parametrize("name", ["attention", "positions", "shifted", "joined", "strided"])
def test_gradients(name, device):
    def inputs(*shape):
        return [torch.randn(*shape, 8, device=device)]

    shapes = [(3, 20), (5, 11), (7, 30), (2, 12), (4, 37)]
    fused = agree_at(shapes, MODELS[name], inputs, wrap=Differentiated)
    assert len(captures(fused)) == 2


def test_a_step_follows_eager_through_lengths(device):
    class Loss(nn.Sequential):
        def forward(self, ids):
            logits = self[1](attention(self[0](ids)))
            return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

    model = Loss(nn.Embedding(11, 8), nn.Linear(8, 11)).to(device)
    twin = copy.deepcopy(model).double()
    ours, theirs = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, twin))
    step = fusewright.train_step(model, ours)
    for shape in (3, 20), (5, 11), (7, 30), (2, 12):
        ids = torch.randint(11, shape, device=device)
        with torch.enable_grad():
            step(ids)
            theirs.zero_grad()
            twin(ids).backward()
        theirs.step()
    close(model.state_dict(), twin.state_dict(), check_dtype=False, rtol=1e-4, atol=1e-6)
    assert fusewright.stats(step).captures == 2


def test_a_cache_that_grows_with_its_mask(device):
    def model(x, cache, mask):
        cache = torch.cat([cache, x], 1)
        return (x @ cache.mT).masked_fill(~mask[:, None], -1e9).softmax(-1) @ cache, cache

    fused, cache = fusewright.fuse(model, strict=True), torch.randn(2, 9, 8, device=device)
    for _ in range(60):
        x, mask = torch.randn(2, 1, 8, device=device), torch.rand(2, cache.shape[1] + 1) < 0.8
        inputs = x, cache, mask.to(device)
        close(results := fused(*inputs), model(*inputs))
        cache = results[1]
    assert len(captures(fused)) == 2


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_images(layout, device):
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.ConvTranspose2d(4, 6, 4, 2, 1), nn.GroupNorm(2, 6), nn.AdaptiveAvgPool2d(1)),
    )

    def inputs(batch, *space):
        return [torch.randn(batch, 3, *space, device=device).contiguous(memory_format=layout)]

    shapes = [(2, 20, 30), (3, 33, 25), (4, 47, 21), (2, 24, 24)]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        fused = agree_at(shapes, model.eval().to(device), inputs, strict=False)
    assert len(captures(fused)) == 2
    assert not fusewright.stats(fused).fallbacks


@pytest.mark.parametrize(
    ("mode", "aligns"),
    [("nearest", None), ("nearest-exact", None), ("bilinear", False), ("bilinear", True)],
)
def test_upsampling(mode, aligns, device):
    def model(x):
        large = F.interpolate(x, scale_factor=2, mode=mode, align_corners=aligns)
        return x + F.interpolate(large[..., ::4, ::4], x.shape[2:], mode=mode, align_corners=aligns)

    def inputs(batch, *space):
        return [torch.randn(batch, 3, *space, device=device)]

    assert len(captures(agree_at([(2, 9, 12), (5, 9, 12)], model, inputs))) == 1
    shapes = [(2, 9, 12), (3, 14, 10), (4, 21, 11), (2, 37, 50), (3, 16, 8)]
    assert len(captures(agree_at(shapes, model, inputs))) == 2


def test_a_roll_by_more_than_a_length_that_has_changed(device):
    shapes = [(2, 20), (3, 31), (2, 12), (2, 9), (3, 5), (2, 13)]
    agree_at(shapes, lambda x: x.roll(12, 1), lambda *shape: [torch.randn(shape, device=device)])


def test_padding_by_reflection_and_replication(device):
    def model(x):
        return F.pad(x, (1, 2, 3, 2), "reflect") * F.pad(x, (3, 0, -1, 6), "replicate")

    def inputs(*shape):
        return [torch.randn(shape, device=device)]

    shapes = [(2, 9, 12), (3, 14, 10), (4, 21, 11), (2, 4, 3), (3, 70, 8)]
    fused = agree_at(shapes, model, inputs)
    assert len(captures(fused)) == 2
    agree_at(shapes[:3], model, inputs, wrap=Differentiated)
    with pytest.raises(RuntimeError, match="Padding size should be less"):
        fused(*inputs(2, 3, 9))


def test_sizes_that_the_model_ties_or_fixes():
    def model(x, y, whole):
        return (torch.cat([x, y], 1) + whole) * sum(range(x.shape[2]))

    def inputs(first, second, width):
        return [torch.randn(2, length, width) for length in (first, second, first + second)]

    fused = agree_at([(9, 10, 3), (11, 15, 4), (20, 13, 4), (14, 30, 4)], model, inputs)
    assert len(captures(fused)) == 2
    assert check(model, fused, inputs(14, 30, 5)).problem is None
    with pytest.raises(RuntimeError, match="must match"):
        fusewright.fuse(model)(*inputs(9, 9, 4)[:2], torch.randn(2, 19, 4))


def test_a_branch_on_sizes_is_guarded():
    def model(x):
        return x.sin() if x.shape[1] % 3 == 0 or x.numel() > 100 else x[:, :10].cos()

    shapes = [(2, 11), (3, 13), (2, 12), (9, 13), (4, 8), (5, 14), (2, 15)]
    agree_at(shapes, model, lambda *shape: [torch.randn(shape)])


@pytest.mark.parametrize(
    "view",
    [
        lambda x, n: x[:, :n],
        lambda x, n: x[:, :n].contiguous()[:, :, 1:],
        lambda x, n: x[:, :n].transpose(0, 1).contiguous().transpose(0, 1),
        lambda x, n: x[:, :n].contiguous()[:, -1:],
        lambda x, n: x[:, :1].expand(-1, n, -1),
    ],
)
def test_strides_vary_too(view):
    def model(x):
        return x.exp() + x.sum(1, keepdim=True)

    fused, whole = fusewright.fuse(model, strict=True), torch.randn(3, 50, 4)
    for length in (9, 12, 30, 17):
        x = view(whole, length)
        close(fused(x), model(x), check_stride=True)
    assert len(captures(fused)) <= (4 if x.shape[1] == 1 else 2)


@pytest.mark.gpu
@hopper
def test_a_gemm_whose_rows_are_a_product_of_sizes(monkeypatch):
    monkeypatch.setattr(Plan, "preference", Preference.KERNELS)
    model = nn.Sequential(nn.Linear(200, 130), nn.GELU()).cuda()
    shapes = [(3, 70), (5, 100), (7, 333), (2, 65)]
    fused = agree_at(shapes, model, lambda *shape: [torch.randn(*shape, 200, device="cuda")])
    assert [kernel.name for plan in plans(fused) for kernel in plan.kernels] == ["fw_gemm"] * 2


@pytest.mark.gpu
def test_draws_are_eagers():
    def model(x):
        return F.dropout(x, 0.5) + torch.randn_like(x)

    fused = agree_at([(4, 20), (6, 12), (2, 52)], model, lambda *s: [torch.ones(s, device="cuda")])
    assert len(captures(fused)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs(seed, device):
    """Every axis changes. A model that loops over one, or branches on it, is captured again."""
    model, source = graphs.random_model(seed + 10**8, graphs.FLOAT_STEPS), random.Random(seed)
    shape = [source.choice(graphs.EXTENTS) for _ in range(source.randint(2, 3))]
    fused = fusewright.fuse(model)
    for _ in range(4):
        sources = [random.Random(seed + n) for n in (0, 10**6)]
        inputs = [graphs.random_input(each, shape, device, torch.float32) for each in sources]
        inputs.append(torch.randn(graphs.WEIGHTS, device=device))
        assert check(model, fused, inputs).problem is None
        shape = [size + source.randint(1, 4) for size in shape]


TERMS = st.tuples(st.lists(st.integers(0, 2), max_size=2), st.integers(-6, 6))
POLYNOMIALS = st.lists(TERMS, max_size=3).map(sizes.polynomial)


@settings(derandomize=True, deadline=None)
@given(POLYNOMIALS, POLYNOMIALS, st.tuples(*[st.integers(1, 9)] * 3))
def test_polynomials_agree_with_numbers(a, b, values):
    left, right = sizes.at(a, values), sizes.at(b, values)
    assert sizes.at(a * b - b, values) == left * right - right
    assert left >= 0 or not sizes.is_never_negative(a)
    if b != 0:
        quotient, rest = sizes.divide(a, b, values)
        assert quotient * b + rest == a
        assert sizes.divide(a * b, b, values) == (a, 0)


def test_grouped_queries_without_a_fused_kernel(device):
    def model(q, k):
        return F.scaled_dot_product_attention(q, k, -k, is_causal=True, enable_gqa=True)

    def inputs(batch, length):
        return [torch.randn(batch, heads, length, 8, device=device) for heads in (4, 2)]

    with sdpa_kernel(SDPBackend.MATH):
        fused = agree_at([(3, 16), (4, 17), (5, 19), (6, 21), (7, 22)], model, inputs)
    assert len(captures(fused)) <= 3


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(3, 2, 1, return_indices=True),
        nn.MaxPool2d((2, 3), (2, 1), dilation=(1, 2), ceil_mode=True),
        nn.AvgPool2d(2),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(3, (1, 3), 1, count_include_pad=False),
    ],
    ids=str,
)
def test_pools_of_images_of_any_size(pool, device):
    shapes = [(14, 19), (17, 22), (20, 27), (23, 25), (26, 30), (31, 33), (18, 41), (29, 20)]
    fused = agree_at(shapes, pool, lambda *space: [torch.randn(2, 3, *space, device=device)])
    assert len(captures(fused)) <= 4


def test_a_length_that_is_rounded_up(device):
    def model(x):
        return F.pad(x, (0, 8 - x.shape[1] % 8), value=2).cumsum(1)

    shapes = [(n,) for n in (70, 99, 131, 17, 64)]
    fused = agree_at(shapes, model, lambda n: [torch.randn(3, n, device=device)])
    assert len(captures(fused)) == 2
