"""The chains skeleton's targets, beside JAX and NumPyro."""

import functools
import importlib.util
import os
import sys
import time

import numpy
import torch
from torch.distributions import Bernoulli, HalfCauchy, Normal

from common import CPU, GPU, against, load
from fusewright import mcmc
from fusewright.checking import timing
from fusewright.core.tables import duration
from fusewright.mcmc.diagnostics import rank_diagnostics

# JAX would take most of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

STEPS, WARMUP, DRAWS = 1000, 500, 500
EFFECTS, ERRORS = [28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]


def needs_peers(section):
    @functools.wraps(section)
    def run(*arguments):
        if not importlib.util.find_spec("numpyro"):
            return [["MCMC: skipped, needs JAX and NumPyro"]]
        return section(*arguments)

    return run


def timed(function):
    start = time.perf_counter()
    result = function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def compiled_by_jax(function, device, *arguments):
    """A call that waits for its result, and the time to compile it."""
    import jax

    place = jax.devices("cpu" if device == CPU else "gpu")[0]
    with jax.default_device(place):
        arguments = [
            jax.random.key(0),
            *(jax.device_put(x.cpu().numpy(), place) for x in arguments),
        ]
        compiled, seconds = timed(lambda: jax.jit(function).lower(*arguments).compile())
    return lambda: jax.block_until_ready(compiled(*arguments)), seconds


def scan_in_jax(step_size, key, x, mean, sd):
    import jax

    def log_prob(x):
        return -0.5 * (((x - mean) / sd) ** 2).sum(-1)

    def step(state, keys):
        x, density = state
        proposal = x + step_size * jax.random.normal(keys[0], x.shape)
        proposed = log_prob(proposal)
        accepted = jax.numpy.log(jax.random.uniform(keys[1], density.shape)) < proposed - density
        where = jax.numpy.where
        return (where(accepted[:, None], proposal, x), where(accepted, proposed, density)), None

    return jax.lax.scan(step, (x, log_prob(x)), jax.random.split(key, (STEPS, 2)))[0][0]


@needs_peers
def metropolis():
    heading = ["JAX", "fused", "JAX compiles", "fused compiles", "vs JAX", "target", ""]
    rows = [[f"Metropolis, {STEPS} steps, call", *heading]]
    for chains, target in ((1024, 20), (262_144, 4)):
        task = load("metropolis", GPU, chains=chains)
        model, [x] = task.model, task.inputs
        options = {"method": "metropolis", "tuning": mcmc.Tuning(model.step_size), "strict": True}
        options |= {"warmup": 0, "draws": 1, "thin": STEPS, "seed": 0}
        ours = functools.partial(mcmc.sample, model.log_prob, x, **options)
        scan = functools.partial(scan_in_jax, model.step_size)
        theirs, their_compile = compiled_by_jax(scan, GPU, x, model.mu, model.sigma)
        result, first_call = timed(ours)
        for final in (result.draws[:, 0], torch.tensor(numpy.array(theirs()), device=GPU)):
            if abs(final.std() - 1) > 0.02 or (final * x).mean() > 0.1:
                sys.exit("the chains did not mix")
        times = timing.call_times({"jax": theirs, "fused": ours}, GPU)
        compiles = [f"{seconds:.1f} s" for seconds in (their_compile, first_call - times["fused"])]
        figures = [*map(duration, times.values()), *compiles]
        rows.append([f"{chains} chains", *figures, *against(times["jax"] / times["fused"], target)])
    return rows


def eight_schools(point, data):
    effects, errors = data
    return (
        Normal(0.0, 5.0).log_prob(point["mu"])
        + HalfCauchy(5.0).log_prob(point["tau"])
        + Normal(0.0, 1.0).log_prob(point["eta"]).sum()
        + Normal(point["mu"] + point["tau"] * point["eta"], errors).log_prob(effects).sum()
    )


def eight_schools_in_numpyro(effects, errors):
    from numpyro import distributions, sample

    mu, tau = sample("mu", distributions.Normal(0, 5)), sample("tau", distributions.HalfCauchy(5))
    eta = sample("eta", distributions.Normal(0, 1).expand([8]))
    sample("effects", distributions.Normal(mu + tau * eta, errors), obs=effects)


def logistic(point, data):
    features, labels = data
    likelihood = Bernoulli(logits=features @ point["beta"]).log_prob(labels).sum()
    return Normal(0.0, 1.0).log_prob(point["beta"]).sum() + likelihood


def logistic_in_numpyro(features, labels):
    from numpyro import distributions, sample

    beta = sample("beta", distributions.Normal(0, 1).expand([features.shape[1]]))
    sample("labels", distributions.Bernoulli(logits=features @ beta), obs=labels)


def nuts(model, chains, key, *data):
    from numpyro import infer

    options = {"num_warmup": WARMUP, "num_samples": DRAWS, "num_chains": chains}
    run = infer.MCMC(infer.NUTS(model), chain_method="vectorized", progress_bar=False, **options)
    run.run(key, *data)
    return run.get_samples(group_by_chain=True)


def beside_numpyro(label, log_prob, model, init, data, target):
    """Both sides' draws go through one estimator, and must agree."""
    first = next(iter(init.values()))
    options = {"data": data, "warmup": WARMUP, "draws": DRAWS, "strict": True, "progress": False}
    options["constraints"] = {"tau": "positive"} if "tau" in init else None
    ours = functools.partial(mcmc.sample, log_prob, init, **options)
    first_call = timed(ours)[1]
    result, our_time = sorted((timed(ours) for _ in range(3)), key=lambda pair: pair[1])[1]
    run = functools.partial(nuts, model, len(first))
    theirs, their_compile = compiled_by_jax(run, first.device, *data)
    samples, their_time = timed(theirs)
    sides = [
        torch.cat([draws[name].reshape(len(first), DRAWS, -1) for name in init], 2)
        for draws in (
            {k: torch.tensor(numpy.array(x)).to(first) for k, x in samples.items()},
            result.draws,
        )
    ]
    sizes = [min(rank_diagnostics(x)[1] for x in side.unbind(2)) for side in sides]
    tolerance = 0.02 + 6 / min(sizes) ** 0.5
    (sd, mean), (our_sd, our_mean) = (torch.std_mean(side, (0, 1)) for side in sides)
    if max(((our_mean - mean) / sd).abs().max(), (our_sd / sd - 1).abs().max()) > tolerance:
        sys.exit(f"{label}: the moments differ from NumPyro's")
    figures = [f"{their_time:.2f} s", f"{sizes[0]:,.0f}", f"{our_time:.4f} s", f"{sizes[1]:,.0f}"]
    compiles = [f"{seconds:.1f} s" for seconds in (their_compile, first_call - our_time)]
    ratio = (sizes[1] / our_time) / (sizes[0] / their_time)
    return [f"{label}, {len(first)} chains", *figures, *compiles, *against(ratio, target)]


@needs_peers
def posteriors(device):
    torch.manual_seed(0)
    heading = ["NumPyro", "its ESS", "fused", "its ESS", "NumPyro compiles", "fused compiles"]
    rows = [[f"{WARMUP} + {DRAWS} steps", *heading, "ESS/s ratio", "target", ""]]

    def start(*shape):
        """As NumPyro starts."""
        return 4 * torch.rand(shape, device=device) - 2

    data = [torch.tensor(x, dtype=torch.float32, device=device) for x in (EFFECTS, ERRORS)]
    for chains, target in ((4096, 100),) if device == GPU else ((4, 3), (256, 3)):
        init = {"mu": start(chains), "tau": start(chains).exp(), "eta": start(chains, 8)}
        models = eight_schools, eight_schools_in_numpyro
        rows.append(beside_numpyro("eight schools", *models, init, data, target))
    if device == GPU:
        features = torch.randn(1000, 25, device=GPU)
        labels = (features @ torch.randn(25, device=GPU) / 5).sigmoid().bernoulli()
        init, models = {"beta": start(1024, 25)}, (logistic, logistic_in_numpyro)
        rows.append(beside_numpyro("logistic regression", *models, init, (features, labels), 5))
    return rows


GPU_SECTIONS = {"mcmc-metropolis": metropolis, "mcmc": functools.partial(posteriors, GPU)}
CPU_SECTIONS = {"cpu-mcmc": functools.partial(posteriors, CPU)}
