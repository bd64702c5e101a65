"""Log densities for the tests of sampling: posteriors of posteriordb, with their known moments."""

import json
from pathlib import Path

import torch
from torch.distributions import (
    Bernoulli,
    Beta,
    Gamma,
    HalfCauchy,
    HalfNormal,
    MultivariateNormal,
    Normal,
    constraints,
)


def eight_schools(point, data):
    theta = point["mu"] + point["tau"] * point["eta"]
    return (
        Normal(0.0, 5.0).log_prob(point["mu"])
        + HalfCauchy(5.0).log_prob(point["tau"])
        + Normal(0.0, 1.0).log_prob(point["eta"]).sum()
        + Normal(theta, data["sigma"]).log_prob(data["y"]).sum()
    )


def eight_schools_centred(point, data):
    return (
        Normal(0.0, 5.0).log_prob(point["mu"])
        + HalfCauchy(5.0).log_prob(point["tau"])
        + Normal(point["mu"], point["tau"]).log_prob(point["theta"]).sum()
        + Normal(point["theta"], data["sigma"]).log_prob(data["y"]).sum()
    )


def kidiq(point, data):
    mean = point["beta"][0] + point["beta"][1] * data["mom_iq"]
    likelihood = Normal(mean, point["sigma"]).log_prob(data["kid_score"]).sum()
    return HalfCauchy(2.5).log_prob(point["sigma"]) + likelihood


def nes_logit(point, data):
    logits = point["alpha"] + point["beta"][0] * data["income"]
    return Bernoulli(logits=logits).log_prob(data["vote"]).sum()


def earn_height(point, data):
    mean = point["beta"][0] + point["beta"][1] * data["height"]
    return Normal(mean, point["sigma"]).log_prob(data["earn"]).sum()


def garch11(point, data):
    shocks = point["alpha0"] + point["alpha1"] * (data["y"] - point["mu"]) ** 2
    variances = [data["sigma1"] ** 2]
    for shock in shocks[:-1]:
        variances.append(shock + point["beta1"] * variances[-1])
    return Normal(point["mu"], torch.stack(variances).sqrt()).log_prob(data["y"]).sum()


def gp_regr(point, data):
    x, rho, alpha, sigma = data["x"], point["rho"], point["alpha"], point["sigma"]
    smooth = alpha**2 * (-((x[:, None] - x) ** 2) / (2 * rho**2)).exp()
    covariance = smooth + sigma * torch.eye(len(x))
    return (
        Gamma(25.0, 4.0).log_prob(rho)
        + HalfNormal(2.0).log_prob(alpha)
        + HalfNormal(1.0).log_prob(sigma)
        + MultivariateNormal(torch.zeros_like(x), covariance).log_prob(data["y"])
    )


def hmm_example(point, data):
    moves = torch.stack([point["theta1"], point["theta2"]]).log()
    emissions = Normal(point["mu"], 1.0).log_prob(data["y"][:, None])
    paths = emissions[0]
    for t in range(1, len(emissions)):
        paths = (paths[:, None] + moves).logsumexp(0) + emissions[t]
    return Normal(torch.tensor([3.0, 10.0]), 1.0).log_prob(point["mu"]).sum() + paths.logsumexp(0)


def low_dim_gauss_mix(point, data):
    mu, sigma, theta = point["mu"], point["sigma"], point["theta"]
    parts = Normal(mu, sigma).log_prob(data["y"][:, None]) + torch.stack([theta, 1 - theta]).log()
    return (
        Normal(0.0, 2.0).log_prob(mu).sum()
        + HalfNormal(2.0).log_prob(sigma).sum()
        + Beta(5.0, 5.0).log_prob(theta)
        + parts.logsumexp(1).sum()
    )


# The parameters' shapes, and their constraints.
POSTERIORS = {
    eight_schools: ({"mu": (), "tau": (), "eta": 8}, {"tau": "positive"}),
    eight_schools_centred: ({"mu": (), "tau": (), "theta": 8}, {"tau": "positive"}),
    kidiq: ({"beta": 2, "sigma": ()}, {"sigma": "positive"}),
    nes_logit: ({"alpha": (), "beta": 1}, {}),
    earn_height: ({"beta": 2, "sigma": ()}, {"sigma": constraints.positive}),
    garch11: (
        dict.fromkeys(["mu", "alpha0", "alpha1", "beta1"], ()),
        {"alpha0": "positive", "alpha1": (0, 1), "beta1": lambda point: (0, 1 - point["alpha1"])},
    ),
    gp_regr: (
        dict.fromkeys(["rho", "alpha", "sigma"], ()),
        dict.fromkeys(["rho", "alpha", "sigma"], "positive"),
    ),
    hmm_example: (
        {"theta1": 2, "theta2": 2, "mu": 2},
        {"theta1": constraints.simplex, "theta2": "simplex", "mu": "positive_ordered"},
    ),
    low_dim_gauss_mix: (
        {"mu": 2, "sigma": 2, "theta": ()},
        {"mu": "ordered", "sigma": "positive", "theta": constraints.unit_interval},
    ),
}


def posterior(log_prob, device, dtype=torch.float32):
    """The arguments of `sample` after the density, and each parameter's known means and sds."""
    shapes, limits = POSTERIORS[log_prob]
    path = Path(__file__).parent / "posteriors" / f"{log_prob.__name__}.json"
    record, reference = json.loads(path.read_text()), {}
    data = {key: torch.tensor(x, dtype=dtype, device=device) for key, x in record["data"].items()}
    for name, moments in record["reference"].items():
        due = torch.tensor([moments["mean"], moments["sd"]], dtype=torch.float64).view(2, -1)
        name = name.partition("[")[0]  # noqa: PLW2901
        reference[name] = torch.cat([reference[name], due], 1) if name in reference else due
    return {"init": shapes, "data": data, "constraints": limits, "strict": True}, reference


def errors(draws, reference):
    """The worst error of a mean, in reference sds, and the worst relative error of an sd."""
    if "eta" in draws:
        draws = draws | {"theta": draws["mu"][..., None] + draws["tau"][..., None] * draws["eta"]}
    columns = [
        draws[name].flatten(0, 1).reshape(-1, due.shape[1]) for name, due in reference.items()
    ]
    sd, mean = torch.std_mean(torch.cat(columns, 1).double().cpu(), 0)
    due_mean, due_sd = torch.cat(list(reference.values()), 1)
    return float(((mean - due_mean) / due_sd).abs().max()), float((sd / due_sd - 1).abs().max())


def unit_gaussian(x):
    return -0.5 * x.square().sum()
