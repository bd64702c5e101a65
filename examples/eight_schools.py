"""Samples the eight schools model, and draws its traces and posteriors. Needs matplotlib.

The data are the estimated effects of coaching in eight schools, from D. B. Rubin, "Estimation in
Parallel Randomized Experiments" (1981).
"""

import argparse

import torch
from matplotlib.figure import Figure
from torch.distributions import HalfCauchy, Normal

from fusewright import mcmc

EFFECTS, ERRORS = [28.0, 8, -3, 7, -1, 1, 18, 12], [15.0, 10, 16, 11, 9, 11, 10, 18]
TRACED_CHAINS = 4


def school_effects(point):
    return point["mu"][..., None] + point["tau"][..., None] * point["eta"]


def log_prob(point, data):
    return (
        Normal(0.0, 5.0).log_prob(point["mu"])
        + HalfCauchy(5.0).log_prob(point["tau"])
        + Normal(0.0, 1.0).log_prob(point["eta"]).sum()
        + Normal(school_effects(point), data["errors"]).log_prob(data["effects"]).sum()
    )


def draw(draws, path):
    figure = Figure(figsize=(11, 5), layout="constrained")
    axes = figure.subplot_mosaic([["mu trace", "mu", "schools"], ["tau trace", "tau", "schools"]])
    for name in ("mu", "tau"):
        axes[f"{name} trace"].plot(draws[name][:TRACED_CHAINS].T, linewidth=0.5)
        axes[f"{name} trace"].set(title=f"Traces of {name}", xlabel="Draw")
        axes[name].hist(draws[name].flatten(), 80, range=(-10 * (name == "mu"), 20), density=True)
        axes[name].set(title=f"Posterior of {name}", yticks=[])
    effects = school_effects(draws).flatten(0, 1)
    low, middle, high = effects.quantile(torch.tensor([0.05, 0.5, 0.95]), 0)
    schools = list("ABCDEFGH")
    axes["schools"].errorbar(
        middle, schools, xerr=torch.stack([middle - low, high - middle]), fmt="o", label="posterior"
    )
    axes["schools"].plot(EFFECTS, schools, "x", label="observed")
    axes["schools"].set(title="Effects, with 90% intervals")
    axes["schools"].legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chains", type=int, default=256)
    parser.add_argument("--output", default="eight_schools.png")
    options = parser.parse_args()
    if not 1 <= options.chains <= 4096:
        parser.error("--chains is from 1 to 4096")
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        data = {"effects": torch.tensor(EFFECTS), "errors": torch.tensor(ERRORS)}
    shapes, limits = {"mu": (), "tau": (), "eta": len(EFFECTS)}, {"tau": "positive"}
    result = mcmc.sample(
        log_prob, shapes, chains=options.chains, data=data, constraints=limits, target_accept=0.98
    )
    print(result.summary())
    print(f"Acceptance {result.acceptance.mean():.2f}, {result.divergences.sum()} divergences")
    draw({name: x.cpu() for name, x in result.draws.items()}, options.output)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
