"""With default settings and from random starts, the draws have the known moments."""

import math

import pytest
import torch
from torch import distributions as dist
from torch.distributions import constraints

import densities
from densities import POSTERIORS, errors, posterior, unit_gaussian
from fusewright import mcmc

pytestmark = pytest.mark.filterwarnings("ignore::fusewright.mcmc.ConvergenceWarning")
_WELL_POSED = [each for each in POSTERIORS if each is not densities.eight_schools_centred]


@pytest.mark.parametrize("log_prob", _WELL_POSED, ids=lambda each: each.__name__)
@pytest.mark.parametrize("method", ["hmc", pytest.param("nuts", marks=pytest.mark.slow)])
def test_posteriors(log_prob, method, device):
    options, reference = posterior(log_prob, device)
    result = mcmc.sample(log_prob, **options, method=method, chains=32, seed=0)
    assert max(errors(result.draws, reference)) < 0.08
    assert all((r_hat < 1.01).all() for r_hat in result.summary().r_hat.values())
    assert result.acceptance.shape == result.divergences.shape == (32,)
    assert result.divergences.sum() < 320
    assert not result.tuning.precise


@pytest.mark.parametrize("method", ["hmc", "nuts"])
def test_no_chain_is_left_behind_on_badly_scaled_data(method, device):
    options, reference = posterior(densities.earn_height, device)
    lengths = []
    for seed, chains in enumerate([4, 4, 4, 16, 16, 64, 300]):
        result = mcmc.sample(
            densities.earn_height, **options, method=method, chains=chains, seed=seed
        )
        assert max(errors(result.draws, reference)) < 0.1
        assert result.acceptance.min() > 0.7
        lengths.append(result.tuning.trajectory_length)
    assert max(lengths) < 2 * min(lengths)


def test_a_chain_is_taken_from_a_negligible_mode_and_not_from_a_real_one(device):
    def log_prob(x, gap):
        return torch.logaddexp(unit_gaussian(x - 300), unit_gaussian(x + 300) - gap)

    init = torch.tensor([[-300.0], [300.0]], device=device).repeat(8, 1)
    for gap, share in ((100.0, 1), (3.0, 0.5)):
        draws = mcmc.sample(log_prob, init, data=torch.tensor(gap, device=device), seed=0).draws
        assert (draws > 0).float().mean() == share


def test_a_funnel_gives_a_warning():
    def log_prob(x):
        return (
            dist.Normal(0, 3.0).log_prob(x[0])
            + dist.Normal(0, (x[0] / 2).exp()).log_prob(x[1:]).sum()
        )

    for seed in range(3):
        with pytest.warns(mcmc.ConvergenceWarning):
            mcmc.sample(log_prob, 10, chains=16, seed=seed)


def test_a_wide_hierarchical_model(device):
    def log_prob(point, data):
        effects = dist.Normal(point["mean"], 2.0).log_prob(point["effects"]).sum()
        return (
            effects + dist.Normal(point["effects"][data["groups"]], 1.0).log_prob(data["y"]).sum()
        )

    groups = torch.arange(100, device=device).repeat(4)
    y = 50 + 2 * torch.randn(100, device=device)[groups] + torch.randn(400, device=device)
    shapes, data = {"mean": (), "effects": 100}, {"groups": groups, "y": y}
    mean = mcmc.sample(log_prob, shapes, data=data, chains=16, strict=True).draws["mean"]
    assert mean.mean().item() == pytest.approx(y.mean().item(), abs=0.02)
    assert mean.std().item() == pytest.approx(math.sqrt(4.25 / 100), rel=0.05)


def test_simplexes_and_matrices(device):
    def log_prob(point, weights):
        return (
            dist.Dirichlet(weights).log_prob(point["simplex"]).sum()
            + dist.LKJCholesky(3, 2.0).log_prob(point["factor"])
            + point["covariance"].logdet()
            - point["covariance"].trace() / 2
        )

    shapes = {"simplex": (2, 4), "factor": (3, 3), "covariance": (2, 2)}
    limits = {
        "simplex": constraints.simplex,
        "factor": constraints.corr_cholesky,
        "covariance": constraints.positive_definite,
    }
    weights = torch.tensor([0.5, 1, 2.5, 4], device=device)
    result = mcmc.sample(log_prob, shapes, data=weights, constraints=limits, chains=32, strict=True)
    mean, factors = result.summary().mean, result.draws["factor"]
    close = {"rtol": 0.02, "atol": 0.005, "check_dtype": False, "check_device": False}
    torch.testing.assert_close(mean["simplex"], weights.expand(2, 4) / 8, **close)
    # Each correlation has variance 1 / (2 eta + n - 1). The last is a Wishart with 5 degrees.
    variances = (factors @ factors.mT).var((0, 1))
    torch.testing.assert_close(variances, (1 - torch.eye(3)) / 6, **close)
    torch.testing.assert_close(mean["covariance"], 5 * torch.eye(2), **close | {"atol": 0.1})
    assert "R-hat" not in " ".join(result._doubts())


@pytest.mark.parametrize("method", ["hmc", "nuts"])
def test_counts_of_millions_in_float32(method, device, tmp_path):
    def log_prob(rates, data):
        return dist.Poisson(rates).log_prob(data).sum()

    counts = torch.poisson(torch.tensor([1e6, 3e6]).expand(10, 2)).to(device)
    options = {"data": counts, "constraints": "positive", "method": method, "chains": 16, "seed": 0}
    result = mcmc.sample(log_prob, 2, **options, strict=True)
    total = counts.double().sum(0) + 1
    sd, mean = torch.std_mean(result.draws.double(), (0, 1))
    assert ((mean - total / 10).abs() < 0.1 * sd).all()
    assert ((sd * 10 / total.sqrt() - 1).abs() < 0.05).all()
    assert result.tuning.precise
    assert result.draws.dtype == torch.float32
    mcmc.sample(log_prob, 2, **options, draws=10).save(tmp_path / "run")
    resumed = mcmc.resume(mcmc.load(tmp_path / "run", device), log_prob, data=counts, draws=1000)
    assert torch.equal(resumed.draws, result.draws)
