"""Log densities for the tests of sampling, and three posteriors with known moments."""

import json
from pathlib import Path

import torch
from torch.distributions import Bernoulli, HalfCauchy, Normal


def eight_schools(point, data):
    theta = point["mu"] + point["tau"] * point["eta"]
    return (
        Normal(0.0, 5.0).log_prob(point["mu"])
        + HalfCauchy(5.0).log_prob(point["tau"])
        + Normal(0.0, 1.0).log_prob(point["eta"]).sum()
        + Normal(theta, data["sigma"]).log_prob(data["y"]).sum()
    )


def kidiq(point, data):
    mean = point["beta"][0] + point["beta"][1] * data["mom_iq"]
    likelihood = Normal(mean, point["sigma"]).log_prob(data["kid_score"]).sum()
    return HalfCauchy(2.5).log_prob(point["sigma"]) + likelihood


def nes_logit(point, data):
    logits = point["alpha"] + point["beta"][0] * data["income"]
    return Bernoulli(logits=logits).log_prob(data["vote"]).sum()


# The density, its parameters' shapes, and those that are positive.
POSTERIORS = {
    "eight_schools": (eight_schools, {"mu": (), "tau": (), "eta": (8,)}, ["tau"]),
    "kidiq": (kidiq, {"beta": (2,), "sigma": ()}, ["sigma"]),
    "nes_logit": (nes_logit, {"alpha": (), "beta": (1,)}, []),
}


def posterior(name, chains, device, dtype=torch.float32):
    """The arguments of `sample`, with a start that knows nothing, and the reference moments."""
    log_prob, shapes, positive = POSTERIORS[name]
    record = json.loads((Path(__file__).parent / "posteriors" / f"{name}.json").read_text())
    data = {key: torch.tensor(x, dtype=dtype, device=device) for key, x in record["data"].items()}
    init = {key: torch.randn(chains, *shape).to(device, dtype) for key, shape in shapes.items()}
    init |= {key: init[key].exp() for key in positive}
    options = {"data": data, "constraints": dict.fromkeys(positive, "positive"), "strict": True}
    return (log_prob, init), options, record["reference"]


def reported(draws):
    """The draws under the references' names, which count from 1."""
    if "eta" in draws:
        draws = draws | {"theta": draws["mu"][..., None] + draws["tau"][..., None] * draws["eta"]}
    named = {name: x for name, x in draws.items() if x.dim() == 2}
    for name, x in draws.items():
        if x.dim() == 3:
            named |= {f"{name}[{i}]": each for i, each in enumerate(x.unbind(2), 1)}
    return named


def unit_gaussian(x):
    return -0.5 * x.square().sum()
