"""Random draws: eager's own numbers with rng="torch", and sound ones with rng="fast"."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import fusewright
from support import FLOATS, exactly, kernels

DRAWS = {
    "rand": torch.rand_like,
    "randn": torch.randn_like,
    "uniform": lambda x: torch.empty_like(x).uniform_(-2, 3),
    "normal": lambda x: torch.empty_like(x).normal_(1, 3),
    "bernoulli": lambda x: torch.empty_like(x).bernoulli_(0.3),
    "dropout": lambda x: F.dropout(x, 0.3),
    "shaped": lambda x: torch.randn(x.shape, dtype=x.dtype, device=x.device),
}


def generator_state(device):
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def draws_as_eager(function, x, strict=True):
    fused = fusewright.fuse(function, strict=strict)
    runs = []
    for model in (function, fused):
        torch.manual_seed(2**63 + 5)
        runs.append([*model(x), *model(x), generator_state(x.device)])
    for expected, actual in zip(*runs, strict=True):
        assert actual.stride() == expected.stride()
        exactly(actual, expected)
    return fused


@pytest.mark.parametrize("dtype", FLOATS)
def test_draws_are_eagers(dtype, device):
    for shape in [(64, 64), (3, 35), (2, 35)]:
        x = torch.ones(shape, dtype=dtype, device=device)
        draws_as_eager(lambda x: [draw(x) for draw in DRAWS.values()], x)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("length", [100_001, 3_000_000, 3_000_002, 3_000_004])
def test_large_draws_are_eagers_in_one_kernel(length, dtype):
    x = torch.ones(length, dtype=dtype, device="cuda")
    assert len(kernels(draws_as_eager(lambda x: [draw(x) for draw in DRAWS.values()], x))) == 1


def test_draws_follow_the_layout(device):
    def draws(x):
        return [draw(x) for draw in DRAWS.values()] + [x.clone()[:, ::2].normal_()]

    whole = torch.ones(4, 8, 6, 10, device=device)
    draws_as_eager(draws, whole.contiguous(memory_format=torch.channels_last))
    draws_as_eager(draws, whole[1:, :, 1:])
    draws_as_eager(draws, whole.flatten()[2:1002].view(10, 100))
    draws_as_eager(lambda x: [F.dropout2d(x, 0.5)], whole)


def test_an_unused_draw_still_moves_the_generator(device):
    def second(x):
        torch.randn_like(x)
        kept = torch.rand_like(x)
        torch.rand(7, device=x.device)
        return [kept]

    draws_as_eager(second, torch.ones(1000, device=device))


def test_our_draws_and_pytorchs_interleave(device):
    def mixed(x):
        first = torch.rand_like(x)
        return [first, torch.randint(9, x.shape, device=x.device), torch.rand_like(x) + first]

    draws_as_eager(mixed, torch.ones(100, device=device), strict=False)


@pytest.mark.parametrize("rng", ["torch", "fast"])
def test_two_draws_do_not_merge(rng, device):
    fused = fusewright.fuse(
        lambda x: torch.randn_like(x) - torch.randn_like(x), rng=rng, strict=True
    )
    assert fused(torch.empty(400_000, device=device)).var().item() == pytest.approx(2, abs=0.02)


@pytest.mark.parametrize("rng", ["torch", "fast"])
def test_uniform_draws_stay_below_one(rng, device):
    def largest(x):
        return torch.rand(2**26, device=x.device).max(), torch.rand_like(x).max()

    halves = torch.empty(100_000, dtype=torch.bfloat16, device=device)
    assert all(0.99 < top < 1 for top in fusewright.fuse(largest, rng=rng, strict=True)(halves))


def distance_from(draws, cdf):
    """Kolmogorov and Smirnov's statistic, which exceeds 1.95 once in a thousand samples."""
    ordered = draws.flatten().double().sort().values
    steps = torch.arange(len(ordered), device=draws.device) / len(ordered)
    return ((cdf(ordered) - steps).abs().max() * len(ordered) ** 0.5).item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fast_draws_have_their_distributions(dtype, device):
    fused = fusewright.fuse(
        lambda x: (torch.rand_like(x), torch.randn_like(x), F.dropout(x, 0.25)),
        rng="fast",
        strict=True,
    )
    x = torch.ones(1000, 500, dtype=dtype, device=device)
    uniform, normal, dropped = fused(x)
    assert fusewright.explain(fused, x).fallbacks == []
    assert distance_from(uniform, lambda u: u) < 1.95
    assert distance_from(normal, torch.special.ndtr) < 1.95
    assert (dropped == 0).double().mean().item() == pytest.approx(0.25, abs=0.003)
    for lag in (1, 2, 8, 16, 32):
        assert (normal.flatten()[lag:] * normal.flatten()[:-lag]).mean().abs() < 0.006


def test_fast_draws_follow_the_seed_and_not_the_kernel(device):
    def uses(x):
        noise = torch.randn_like(x)
        return noise, noise.T.contiguous()[1:], noise[:, 5:].amax(1), noise[2:].amin(0)

    fused, x = fusewright.fuse(uses, rng="fast", strict=True), torch.empty(50, 77, device=device)
    torch.manual_seed(1)
    noise, transposed, largest, smallest = fused(x)
    exactly(transposed, noise.T[1:])
    exactly(largest, noise[:, 5:].amax(1))
    exactly(smallest, noise[2:].amin(0))
    assert not torch.equal(fused(x)[0], noise)
    torch.manual_seed(1)
    exactly(fused(x)[0], noise)


def test_supplied_draws_are_reported():
    [fallback] = fusewright.explain(torch.randn_like, torch.ones(3)).fallbacks
    assert "randn_like" in fallback.op
    assert 'rng="fast"' in fallback.reason


@pytest.mark.gpu
@pytest.mark.parametrize("rng", ["torch", "fast"])
def test_draws_in_a_users_cuda_graph(rng):
    fused = fusewright.fuse(lambda x: x + torch.randn_like(x), rng=rng, strict=True)
    x, graph = torch.zeros(100_000, device="cuda"), torch.cuda.CUDAGraph()
    fused(x)
    with torch.cuda.graph(graph):
        out = fused(x)

    def replays():
        torch.manual_seed(3)
        return [(graph.replay(), out.clone())[1] for _ in range(2)]

    first, second = replays()
    assert (first * second).mean().abs() < 0.02
    assert first.var().item() == pytest.approx(1, abs=0.02)
    exactly(torch.stack(replays()), torch.stack([first, second]))


@pytest.mark.gpu
def test_eager_and_fused_threads_share_no_offset():
    def draw(x):
        return torch.rand_like(x)

    x, count = torch.empty(4, device="cuda"), 20_000
    functions = [draw, fusewright.fuse(draw, strict=True)]
    functions[1](x)
    with ThreadPoolExecutor(2) as threads:
        draws = threads.map(lambda f: torch.stack([f(x) for _ in range(count)]), functions)
    assert len(torch.cat(list(draws)).unique(dim=0)) == 2 * count
