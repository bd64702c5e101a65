"""The posteriors of tests/densities.py, as a user of NumPyro would write them."""

import jax
import jax.numpy as jnp
from numpyro import deterministic, factor, sample
from numpyro import distributions as dist
from numpyro.distributions import constraints

# A GPU launches kernels for each turn of a scan.
UNROLL = 1 if jax.default_backend() == "cpu" else 20


def flat(name, support=constraints.real, shape=()):
    return sample(name, dist.ImproperUniform(support, (), shape))


def eight_schools(data):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    eta = sample("eta", dist.Normal(0, 1).expand([8]))
    sample("y", dist.Normal(mu + tau * eta, data["sigma"]), obs=data["y"])


def eight_schools_centred(data):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    theta = sample("theta", dist.Normal(mu, tau).expand([8]))
    sample("y", dist.Normal(theta, data["sigma"]), obs=data["y"])


def kidiq(data):
    beta, sigma = flat("beta", shape=(2,)), sample("sigma", dist.HalfCauchy(2.5))
    sample("y", dist.Normal(beta[0] + beta[1] * data["mom_iq"], sigma), obs=data["kid_score"])


def nes_logit(data):
    logits = flat("alpha") + flat("beta", shape=(1,))[0] * data["income"]
    sample("y", dist.Bernoulli(logits=logits), obs=data["vote"])


def earn_height(data):
    beta, sigma = flat("beta", shape=(2,)), flat("sigma", constraints.positive)
    sample("y", dist.Normal(beta[0] + beta[1] * data["height"], sigma), obs=data["earn"])


def garch11(data):
    mu, alpha0 = flat("mu"), flat("alpha0", constraints.positive)
    alpha1 = flat("alpha1", constraints.unit_interval)
    beta1 = deterministic("beta1", flat("share", constraints.unit_interval) * (1 - alpha1))
    factor("jacobian", jnp.log1p(-alpha1))

    def step(variance, shock):
        return shock + beta1 * variance, variance

    shocks = alpha0 + alpha1 * (data["y"] - mu) ** 2
    variances = jax.lax.scan(step, data["sigma1"] ** 2, shocks, unroll=UNROLL)[1]
    sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=data["y"])


def gp_regr(data):
    x, rho = data["x"], sample("rho", dist.Gamma(25, 4))
    alpha, sigma = sample("alpha", dist.HalfNormal(2)), sample("sigma", dist.HalfNormal(1))
    smooth = alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))
    sample("y", dist.MultivariateNormal(0, smooth + sigma * jnp.eye(len(x))), obs=data["y"])


def hmm_example(data):
    rows = [sample(name, dist.Dirichlet(jnp.ones(2))) for name in ("theta1", "theta2")]
    moves, mu = jnp.log(jnp.stack(rows)), flat("mu", constraints.positive_ordered_vector, (2,))
    emissions = dist.Normal(mu, 1).log_prob(data["y"][:, None])

    def step(paths, emitted):
        return jax.nn.logsumexp(paths[:, None] + moves, 0) + emitted, None

    factor("prior", dist.Normal(jnp.array([3.0, 10.0]), 1).log_prob(mu).sum())
    paths = jax.lax.scan(step, emissions[0], emissions[1:], unroll=UNROLL)[0]
    factor("y", jax.nn.logsumexp(paths))


def low_dim_gauss_mix(data):
    mu = flat("mu", constraints.ordered_vector, (2,))
    sigma, theta = sample("sigma", dist.HalfNormal(2).expand([2])), sample("theta", dist.Beta(5, 5))
    weights = jnp.log(jnp.stack([theta, 1 - theta]))
    factor("prior", dist.Normal(0, 2).log_prob(mu).sum())
    factor(
        "y",
        jax.nn.logsumexp(dist.Normal(mu, sigma).log_prob(data["y"][:, None]) + weights, 1).sum(),
    )


def hierarchy(data):
    mean, spread = sample("mean", dist.Normal(0, 5)), sample("spread", dist.HalfNormal(2))
    effects = sample("effects", dist.Normal(mean, spread).expand([1000]))
    noise = sample("noise", dist.HalfNormal(2))
    sample("y", dist.Normal(effects[data["groups"]], noise), obs=data["y"])


def logistic(data):
    beta = sample("beta", dist.Normal(0, 1).expand([data["x"].shape[1]]))
    sample("y", dist.Bernoulli(logits=data["x"] @ beta), obs=data["y"])
