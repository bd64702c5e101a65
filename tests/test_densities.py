"""Compiled log densities and their gradients, against PyTorch in float64."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as dist

from fusewright import FusionError, mcmc
from fusewright.capture.session import capture
from fusewright.core.targets import TARGETS
from fusewright.core.trees import map_leaves
from fusewright.mcmc import chains, kernels
from fusewright.mcmc.starts import start_of
from support import INF, NAN, compiles_cuda


def evaluated(log_prob, points, data, constraints=None, method="hmc", precise=False):
    """The density and the gradient that a kernel finds at its start."""
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chains, "_check_start", lambda _, buffers: seen.append(buffers))
        options = {"draws": 0, "warmup": 0, "constraints": constraints, "strict": True}
        tuning = mcmc.Tuning(0.1, precise=precise)
        mcmc.sample(log_prob, points, data=data, method=method, tuning=tuning, **options)
    return seen[0].tallies[:, 0].cpu(), seen[0].gradient.cpu()


def compiled_for(target, log_prob, points, data, method="hmc", precise=False):
    space, free, _ = start_of(points, None)
    shape = kernels.Shape(
        kernels.METHODS.index(method),
        free.dtype == torch.float64,
        *free.shape,
        space.values,
        free.shape[1] <= 32,
        precise,
    )
    with torch.enable_grad():
        found = capture(kernels.density_request(log_prob, space, shape, free[0], (data,)))
    return kernels.make_sampler(found, shape, TARGETS[target])


def cast(data, device, dtype):
    return map_leaves(lambda x: x.to(device, dtype if x.is_floating_point() else None), data)


def agree(log_prob, dimensions, data, device, dtype=torch.float32, method="nuts", *, precise=False):
    points, data = torch.randn(3, dimensions, dtype=dtype) / 2, cast(data, "cpu", dtype)
    density, gradient = evaluated(
        log_prob, points.to(device), cast(data, device, dtype), method=method, precise=precise
    )
    tolerance = 40 * torch.finfo(dtype).eps
    for point, ours, slope in zip(points.double(), density, gradient, strict=True):
        with torch.enable_grad():
            exact = log_prob(point.requires_grad_(), cast(data, "cpu", torch.float64))
            [due] = torch.autograd.grad(exact, point)
        assert abs(ours - exact) <= tolerance * (1 + abs(exact))
        assert (slope - due).norm() <= tolerance * (1 + due.norm())
    if compiles_cuda():
        assert compiled_for("sm_90", log_prob, points, data, method, precise).notes


def continuous_families(x, data):
    y, unit, a, b = data["y"], data["y"].sigmoid(), x[0].exp(), x[1].exp()
    on_line = [dist.Normal, dist.Cauchy, dist.Laplace, dist.Gumbel]
    on_half_line = [
        dist.Gamma(a, b),
        dist.LogNormal(x[2], a),
        dist.Weibull(a, b),
        dist.Exponential(a),
        dist.HalfNormal(b),
        dist.InverseGamma(a, b),
    ]
    return (
        sum(family(x[2], a).log_prob(y).sum() for family in on_line)
        + sum(each.log_prob(y.exp()).sum() for each in on_half_line)
        + dist.StudentT(1 + b, x[2], a).log_prob(y).sum()
        + dist.Beta(a, b).log_prob(unit).sum()
        + dist.Uniform(-a, 1 + b).log_prob(unit).sum()
        + dist.Dirichlet(x.exp()).log_prob(y[:3].softmax(0))
    )


def discrete_families(x, data):
    counts, logits = data["counts"], x[0] + x[1] * data["y"]
    return (
        dist.Poisson(logits.exp()).log_prob(counts).sum()
        + dist.Binomial(counts + 2, logits=logits).log_prob(counts).sum()
        + dist.NegativeBinomial(x[2].exp(), logits=logits).log_prob(counts).sum()
        + dist.Bernoulli(logits.sigmoid()).log_prob(counts.clamp(max=1)).sum()
        + dist.Geometric(x[2].sigmoid()).log_prob(counts).sum()
        + dist.Multinomial(6, logits=x).log_prob(counts[:3])
        + dist.Categorical(logits=x * data["y"][:, None]).log_prob(counts.long()).sum()
    )


def multivariate_normals(x, data):
    own = torch.diag(x[:3].exp()) + x[3:12].view(3, 3).tril(-1)
    covariance = data["root"] @ data["root"].T + 12 * data["root"].new_ones(12).diag()
    return dist.MultivariateNormal(x[9:], scale_tril=own).log_prob(
        data["rows"]
    ).sum() + dist.MultivariateNormal(data["root"][0], covariance).log_prob(x)


def mixture(x, data):
    weights, parts = dist.Categorical(logits=x[:3]), dist.Normal(x[3:6], x[6:].exp())
    return dist.MixtureSameFamily(weights, parts).log_prob(data["y"]).sum()


def regression(x, data):
    return dist.Bernoulli(logits=data["x"] @ x).log_prob(data["y"]).sum() - x @ x / 2


def hierarchy(x, data):
    effects = x[2:] * x[1].exp() + x[0]
    return -(data["y"] - effects[data["groups"]]).square().sum() - x.square().sum()


def indexing(x, data):
    table, rows, columns = x.view(5, 4), data["rows"], data["columns"]
    picks = [
        table[rows, columns],
        table[rows],
        table[:, columns - 4].T,
        x[[0, 7, 7]].sum() * data["y"],
        x.index_select(0, rows),
        table.gather(0, torch.stack([rows, columns], 1)),
        F.embedding(rows, table),
    ]
    return sum((each.sin().movedim(0, -1) * data["y"]).sum() for each in picks)


def assembled(x, data):
    series, lower = data["y"].clone(), x.new_zeros(3, 3)
    series[data["gaps"]] = x[:4]
    lower[tuple(torch.tril_indices(3, 3))] = x[4:10]
    blocks = torch.block_diag(lower @ lower.T, x[10:].view(1, 2))
    return (
        blocks.sin().sum()
        - series.diff().square().sum()
        + torch.cdist(x.view(6, 2), data["y"].view(-1, 2)).sum()
        + torch.cdist(x.view(6, 2), x.view(6, 2)).sum()
        + torch.special.xlog1py(data["y"], x[0].exp()).sum()
        + torch.mvlgamma(x.exp() + 1, 3).sum()
    )


def running_products(x, data):
    sticks = (1 - x.sigmoid()).cumprod(0)
    table = (x[:12].view(3, 4) + 1) * data["weights"]
    return (sticks.log() + sticks).sum() + table.cumprod(1).sum() + table.prod(0).sum() + x.prod()


def network(x, data):
    hidden = torch.tanh(F.linear(data["x"], x[:120].view(40, 3), x[120:160]))
    return -F.cross_entropy(hidden @ x[160:].view(40, 2), data["labels"], reduction="sum")


def reductions(x, _):
    grid = x.view(-1, 5)
    return (
        grid.logsumexp(0).square().sum()
        + grid.max(0).values.sum()
        + grid.amin(1).sum()
        + grid.var(0).sum()
        + (grid.softmax(0) * grid).sum()
        + x.cumsum(0).sin().mean()
        + (x.diff() * x.roll(2)[1:]).norm()
        + torch.lgamma(3 * x[:3]).sum()
    )


def in_place_loop(x, data):
    total, level = torch.zeros((), dtype=x.dtype, device=x.device), torch.zeros_like(data["y"])
    for t in range(1, len(level)):
        level[t] = x[0] * level[t - 1].clone() + x[1] * data["y"][t - 1]
        total += -((data["y"][t] - level[t]) ** 2)
    return total


def gaussian_process(x, data):
    places = data["places"]
    smooth = (x[0] - (places[:, None] - places) ** 2 * x[1].exp()).exp()
    covariance = smooth + (1 + x[2].exp()) * torch.eye(len(places), dtype=x.dtype)
    return dist.MultivariateNormal(x[3].expand(len(places)), covariance).log_prob(data["y"])


def factors(x, data):
    square = x[:72].view(2, 6, 6) / 2 + 3 * data["swap"]
    covariance = square @ square.mT
    lower, upper = torch.linalg.cholesky(covariance), torch.linalg.cholesky(covariance, upper=True)
    parts = [
        torch.linalg.solve(square, x[72:]),
        square.inverse(),
        torch.linalg.slogdet(square).logabsdet + square.det() / 999 + covariance.logdet(),
        torch.cholesky_solve(data["y"], lower) + torch.cholesky_inverse(upper, upper=True)[..., :2],
        torch.linalg.solve_triangular(upper, data["y"].T, upper=True, left=False),
        torch.linalg.solve_triangular(square, data["y"], upper=False, unitriangular=True) / 9,
    ]
    return sum((part + 0.5).square().sum() for part in parts)


def volatility(x, data):
    variances, y = [x.new_ones(())], data["y"]
    for t in range(1, len(y)):
        variances.append(
            x[0].exp() + (x[1] * (y[t - 1] - x[2])) ** 2 + x[3].sigmoid() * variances[-1]
        )
    return dist.Normal(x[2], torch.stack(variances).sqrt()).log_prob(y).sum()


def hidden_states(x, data):
    moves, paths = x[:9].view(3, 3).log_softmax(1), x[9:] * 0
    for emitted in dist.Normal(x[9:], 1.0).log_prob(data["y"][:, None]):
        paths = (paths[:, None] + moves).logsumexp(0) + emitted
        paths = paths - paths.mean().detach()
    return paths.logsumexp(0)


def two_lags(x, data):
    """With a latent value at each time, a mask, and a number that is another at each turn."""
    older = old = total = x[0]
    for t, y in enumerate(data["y"]):
        new = torch.where(old > y, x[1] * old, x[2] * older).tanh() + x[3 + t] * math.sin(t)
        older, old, total = old, new, total + (new - y) ** 2 / 9
    return total


def large_factors(x, data):
    square = x.view(40, 40) / 20 + 2 * data["swap"]
    return torch.linalg.solve(square, data["y"]).square().sum() + square.slogdet().logabsdet


def walks(x, _):
    grid = x[:1200].view(2, 150, 4)
    return sum((each / 30).sin().sum() for each in (x.cumsum(0), grid.cumsum(1), grid.cumsum(2)))


def grouped(groups, rows):
    return {"y": torch.randn(rows), "groups": torch.randint(groups, (rows,))}


def labelled(rows, features):
    return {"x": torch.randn(rows, features), "y": torch.rand(rows).round()}


CASES = {
    "continuous": lambda: (continuous_families, 3, {"y": torch.randn(41)}),
    "discrete": lambda: (
        discrete_families,
        3,
        {"y": torch.randn(50), "counts": torch.randint(3, (50,)).float()},
    ),
    "multivariate": lambda: (
        multivariate_normals,
        12,
        {"root": torch.randn(12, 12), "rows": torch.randn(35, 3)},
    ),
    "mixture": lambda: (mixture, 9, {"y": torch.randn(300)}),
    "regression": lambda: (regression, 25, labelled(1001, 25)),
    "wide regression": lambda: (regression, 70, labelled(333, 70)),
    "more features than rows": lambda: (regression, 90, labelled(40, 90)),
    "few groups": lambda: (hierarchy, 9, grouped(7, 5000)),
    "many groups": lambda: (hierarchy, 87, grouped(85, 919)),
    "a thousand groups": lambda: (hierarchy, 1002, grouped(1000, 10_007)),
    "sorted groups": lambda: (
        hierarchy,
        302,
        {"y": torch.randn(4999), "groups": (300 * torch.rand(4999) ** 3).long().sort().values},
    ),
    "more groups than fit on chip": lambda: (hierarchy, 30_002, grouped(30_000, 41_000)),
    "walks": lambda: (walks, 1237, {}),
    "large factors": lambda: (
        large_factors,
        1600,
        {"swap": torch.eye(40).roll(7, 0), "y": torch.randn(40)},
    ),
    "indexing": lambda: (
        indexing,
        20,
        {"y": torch.randn(37), "rows": torch.randint(5, (37,)), "columns": torch.randint(4, (37,))},
    ),
    "assembled": lambda: (
        assembled,
        12,
        {"y": torch.randn(60), "gaps": torch.tensor([31, 0, 7, -1])},
    ),
    "running products": lambda: (
        running_products,
        40,
        {"weights": torch.tensor([[1, -2, 0, 1], [-1, -1, 2, 1], [2, 1, -1, -1.0]])},
    ),
    "network": lambda: (network, 240, {"x": torch.randn(65, 3), "labels": torch.randint(2, (65,))}),
    "short reductions": lambda: (reductions, 15, {}),
    "long reductions": lambda: (reductions, 185, {}),
    "loop": lambda: (in_place_loop, 2, {"y": torch.randn(12)}),
    "long loop": lambda: (in_place_loop, 2, {"y": torch.randn(150) / 3}),
    "volatility": lambda: (volatility, 4, {"y": torch.randn(90)}),
    "hidden states": lambda: (hidden_states, 12, {"y": torch.randn(40)}),
    "two lags": lambda: (two_lags, 63, {"y": torch.randn(60)}),
    "small process": lambda: (gaussian_process, 4, {"places": torch.randn(5), "y": torch.randn(5)}),
    "process": lambda: (gaussian_process, 4, {"places": 9 * torch.randn(64), "y": torch.randn(64)}),
    "factors": lambda: (factors, 78, {"swap": torch.eye(6).roll(1, 0), "y": torch.randn(6, 2)}),
}


@pytest.mark.parametrize("name", CASES)
def test_density_and_gradient(name, device):
    agree(*CASES[name](), device)


@pytest.mark.parametrize("name", ["discrete", "many groups", "factors", "two lags"])
def test_float64(name, device):
    agree(*CASES[name](), device, torch.float64, "hmc")


@pytest.mark.parametrize("name", ["discrete", "many groups", "factors", "two lags"])
def test_a_precise_density(name, device):
    agree(*CASES[name](), device, precise=True)


@pytest.mark.parametrize("rows", [5, 200])
@pytest.mark.parametrize(
    "family",
    [
        lambda size, x: dist.NegativeBinomial(size, logits=x - size.log()),
        lambda size, x: dist.StudentT(size, x, 10.0),
    ],
    ids=["negative binomial", "student"],
)
def test_log_gammas_that_nearly_cancel(family, rows, device):
    def log_prob(x, data):
        return family((15 + x[0]).exp(), 2 + x[1]).log_prob(data["y"]).sum()

    agree(log_prob, 2, {"y": torch.randint(30, (rows,)).float()}, device)


def test_a_product_stays_zero_where_later_factors_would_overflow(device):
    def log_prob(x, data):
        factors = x.exp() * data["weights"]
        return factors.cumprod(0).sum() + factors.prod()

    # PyTorch's gradient is NaN here, so only the density is compared.
    point, data = torch.randn(1, 14), {"weights": torch.tensor([2, 0, *[-1e30] * 12])}
    density, _ = evaluated(log_prob, point.to(device), cast(data, device, None))
    due = log_prob(point[0].double(), cast(data, "cpu", torch.float64))
    assert density.item() == pytest.approx(due.item(), 1e-5)


@pytest.mark.parametrize("log_prob", [volatility, hidden_states, in_place_loop])
def test_a_recurrence_is_a_loop(log_prob):
    short, long = (
        compiled_for("sm_90", log_prob, torch.zeros(1, 12), {"y": torch.randn(steps)}, "nuts")
        for steps in (70, 140)
    )
    assert long.source.count("\n") < 1.2 * short.source.count("\n")


def random_recurrence(seed):
    """Any mix of the last few states, the data and the point, read out in any order."""
    rng = random.Random(seed)
    steps, width, lags = rng.randint(40, 70), rng.randint(1, 3), rng.randint(1, 3)
    squash, every = rng.choice([torch.tanh, torch.sin, F.softsign]), rng.choice([1, 1, 2, 25])
    order = rng.choice([range(steps), range(steps - 1, -1, -1), rng.sample(range(steps), steps)])

    def log_prob(x, y):
        states = [x[:width]] * lags
        for turn, t in enumerate(order):
            state = squash(states[-lags] * x[3] + states[-1].flip(0) * x[4] + y[t])
            states.append(state if turn % every else state * x[5])
        return (torch.stack(states[lags:], seed % 2).movedim(seed % 2, -1) * y).mean()

    return log_prob, 6, torch.randn(steps)


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUSEWRIGHT_TEST_RECURRENCES", "4"))))
def test_random_recurrences(seed, device):
    agree(*random_recurrence(seed), device)


def random_density(seed):
    """Broadcasts, transposes, slices and reductions, on both sides of what is unrolled."""
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 7, 33, 40]) for _ in range(3)]
    axis, fold = rng.randrange(3), rng.choice([torch.sum, torch.logsumexp, torch.amax, torch.mean])
    order, again = rng.sample(range(3), 3), rng.sample(range(3), rng.randint(1, 2))

    def log_prob(x, data):
        first, second, third = x.split(shape)
        grid = (first[:, None, None] * data + second[:, None]).tanh() * third.flip(0)
        grid = (grid - fold(grid, axis, keepdim=True) / 9).permute(order)
        grid = torch.cat([grid[1:], grid[:1].cos()])
        return fold(grid, again).sin().mean()

    return log_prob, sum(shape), torch.randn(shape)


@pytest.mark.parametrize("seed", range(4))
def test_random_densities(seed, device):
    agree(*random_density(seed), device)


def test_constraints_bring_their_jacobians(device):
    limits = {"a": "positive", "b": (-1, 3), "c": (None, 2), "d": "ordered"}
    init = {"a": torch.rand(3), "b": torch.rand(3, 2), "c": -torch.rand(3)}
    init["d"] = torch.randn(3, 2, 3).sort().values
    space, free, _ = start_of(cast(init, "cpu", torch.float64), limits)
    density, _ = evaluated(lambda p: 0 * p["a"], cast(init, device, None), None, limits)
    for chain, point in enumerate(free):
        values = space.constrain(point)[0]
        torch.testing.assert_close(
            cast(values, "cpu", torch.float32), {k: x[chain] for k, x in init.items()}
        )
        jacobian = torch.autograd.functional.jacobian(lambda x: space.constrain(x)[1], point)
        assert float(density[chain]) + 2 * math.log(4) == pytest.approx(
            float(jacobian.slogdet()[1]), abs=1e-5
        )


@pytest.mark.parametrize(
    ("constraint", "shape", "is_free"),
    [
        ("positive_ordered", (3,), lambda x: x),
        (dist.constraints.simplex, (2, 4), lambda x: x[:, :-1]),
        (dist.constraints.corr_cholesky, (4, 4), lambda x: x[*torch.tril_indices(4, 4, -1)]),
        (dist.constraints.lower_cholesky, (3, 3), lambda x: x[*torch.tril_indices(3, 3)]),
        (dist.constraints.positive_definite, (3, 3), lambda x: x[*torch.tril_indices(3, 3)]),
        ((torch.tensor([-INF, 1, -INF, 2]), torch.tensor([INF, INF, 0, 5])), (4,), lambda x: x),
        (lambda point: dist.constraints.interval(point["b"], 3 * point["b"]), (2,), lambda x: x),
    ],
)
def test_other_constraints_and_their_jacobians(constraint, shape, is_free, device):
    limits = {"a": constraint, "b": "positive"}
    space = start_of({"a": shape, "b": ()}, limits, data=torch.ones(1).double()).space
    free = torch.randn(3, space.dimensions, dtype=torch.float64)
    points = torch.func.vmap(lambda x: space.constrain(x)[0])(free)
    torch.testing.assert_close(space.free(points), free)
    if isinstance(constraint, dist.constraints.Constraint):
        assert constraint.check(points["a"]).all()

    def independent_values(x):
        point = space.constrain(x)[0]
        return torch.cat([is_free(point["a"]).flatten(), point["b"][None]])

    density, _ = evaluated(lambda p: 0 * p["b"], cast(points, device, None), None, limits)
    due = [torch.autograd.functional.jacobian(independent_values, x).slogdet()[1] for x in free]
    torch.testing.assert_close(density.diff(), torch.stack(due).diff())


def test_a_matrix_that_cannot_be_factored_is_refused(device):
    def log_prob(x):
        return torch.linalg.cholesky(x.diag()).sum()

    points = torch.tensor([[4.0, 9], [4, -1], [0, 1]], device=device)
    assert evaluated(log_prob, points, None)[0].tolist() == pytest.approx(
        [5, NAN, NAN], nan_ok=True
    )


def test_long_sums_keep_differences_accurate(device):
    def log_prob(x, y):
        return dist.Normal(x[0], x[1].exp()).log_prob(y).sum()

    y, points = 50 + torch.randn(100_000), torch.tensor([50.0, 0.0]) + torch.randn(32, 2) / 300
    density, _ = evaluated(log_prob, points.to(device), y.to(device))
    exact = torch.stack([log_prob(x, y.double()) for x in points.double()])
    assert abs(exact[0]) > 1e5
    assert (density - exact).std() < 0.005


@pytest.mark.parametrize("name", ["a thousand groups", "wide regression", "process"])
def test_long_arrays_are_a_blocks_and_lie_on_chip(name):
    log_prob, dimensions, data = CASES[name]()
    sampler = compiled_for("sm_90", log_prob, torch.zeros(64, dimensions), data)
    assert "FW_HAS_TEAM 1" in sampler.source
    assert sampler.scratch_bytes == 0


def test_a_sum_over_the_data_needs_no_memory_for_each_row():
    for target in TARGETS:
        sampler = compiled_for(target, regression, torch.zeros(64, 4), labelled(100_000, 4))
        assert sampler.scratch_bytes == 0
        assert "0 bytes spill stores" in sampler.notes


@pytest.mark.gpu
def test_priors_and_data_may_be_on_the_cpu():
    prior, y = dist.HalfCauchy(2.0), torch.randn(100)

    def log_prob(x, y):
        return prior.log_prob(x[0]) + dist.Gamma(2.0, 3.0).log_prob(x[1]) - (y - x[0]).abs().sum()

    points = torch.rand(3, 2)
    density, _ = evaluated(log_prob, points.cuda(), y)
    torch.testing.assert_close(density.float(), torch.stack([log_prob(x, y) for x in points]))


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(IndexError):
        mcmc.sample(hierarchy, torch.zeros(2, 9), data=grouped(8, 5000), strict=True)


@pytest.mark.parametrize(
    ("log_prob", "words"),
    [
        (lambda x: -(x.sort().values[0] ** 2), r"aten\.sort.*test_densities\.py:\d+"),
        (lambda x: -(x + torch.randn(2)).square().sum(), "random"),
        (lambda x: -(x + torch.poisson(torch.ones(2))).square().sum(), "random"),
        (lambda x: -x[x.argmax()[None]].sum(), "indices depend on the point"),
        (lambda x: -x[0] if x[0] > 0 else x[0], "values"),
    ],
)
def test_what_cannot_be_compiled_is_named(log_prob, words):
    with pytest.raises(FusionError, match=words):
        mcmc.sample(log_prob, torch.ones(2, 2), strict=True)


def test_logsumexp_at_the_edges(device):
    def log_prob(x, row):
        return (row + 0 * x).logsumexp(0)

    rows = [[1, 2], [-INF, -INF], [INF, 0], [NAN, 0], [1e4, 1e4], [-INF, 3]]
    # A density that is not finite is tallied as NaN.
    for row, due in zip(rows, [2.3133, NAN, NAN, NAN, 10000.693, 3], strict=True):
        density, _ = evaluated(
            log_prob, torch.zeros(1, 1, device=device), torch.tensor(row).to(device, torch.float32)
        )
        assert density.item() == pytest.approx(due, rel=2e-5, nan_ok=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_special_functions_far_out(dtype, device):
    def log_prob(x):
        return torch.special.log_ndtr(x[0]) + x[1].lgamma()

    firsts, seconds = [-50, -29, -11, -9, -1, 2, 9], [1e-3, 0.7, 1.46, 6.5, 1e3, -0.3, -7.6]
    points = torch.tensor([firsts, seconds], dtype=dtype).T
    density, gradient = evaluated(log_prob, points.to(device), None)
    value, due = log_prob(points.double().T), points.double().digamma()
    tolerance = 20 * torch.finfo(dtype).eps
    torch.testing.assert_close(density, value, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(gradient[:, 1].double(), due[:, 1], rtol=tolerance, atol=tolerance)


def test_cases_that_break_compilers(device):
    def log_prob(x, data):
        ties = x[:3].max(0).values + x[3:6].amax()
        sharp = (x[6:] / 1e-6).detach().softmax(0).sum()
        sums = (data["tenths"] + 0 * x[0]).sum() + (data["empty"] * x[0]).sum()
        return ties + sharp + sums + (data["close"] + 0 * x[0]).var()

    data = {"tenths": torch.full((1_000_001,), 0.1), "empty": torch.ones(0)}
    data = cast(data | {"close": 1e4 + torch.arange(6.0) / 2}, device, None)
    data |= {"tenths": data["tenths"][1:], "close": data["close"][::2]}
    point = torch.tensor([[3, 3, 1, 3, 3, 1, 0.3, 0.7]], device=device)
    density, gradient = evaluated(log_prob, point, data)
    assert density.item() == pytest.approx(6 + 1 + 100_000 + 1, abs=0.01)
    assert gradient.tolist() == [[1, 0, 0, 0.5, 0.5, 0, 0, 0]]
