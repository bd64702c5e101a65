"""The chains skeleton's targets, beside JAX and NumPyro."""

import functools
import importlib.util
import os
import statistics
import sys
import time
import warnings
from pathlib import Path

import numpy
import torch
from torch.distributions import Bernoulli, HalfNormal, Normal

from common import CPU, GPU, against, load
from fusewright import mcmc
from fusewright.checking import timing
from fusewright.core.tables import duration
from fusewright.mcmc.diagnostics import rank_diagnostics

# JAX would take most of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import densities

STEPS, WARMUP, DRAWS = 1000, 1000, 1000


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
        placed = jax.tree.map(lambda x: jax.device_put(x.cpu().numpy(), place), arguments)
        arguments = [jax.random.key(0), *placed]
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


def logistic(point, data):
    likelihood = Bernoulli(logits=data["x"] @ point["beta"]).log_prob(data["y"]).sum()
    return Normal(0.0, 1.0).log_prob(point["beta"]).sum() + likelihood


def hierarchy(point, data):
    spread, noise, effects = point["spread"], point["noise"], point["effects"]
    return (
        Normal(0.0, 5.0).log_prob(point["mean"])
        + HalfNormal(2.0).log_prob(torch.stack([spread, noise])).sum()
        + Normal(point["mean"], spread).log_prob(effects).sum()
        + Normal(effects[data["groups"]], noise).log_prob(data["y"]).sum()
    )


def hierarchy_options():
    groups = torch.randint(1000, (10_000,), device=GPU)
    y = 3 + torch.randn(1000, device=GPU)[groups] + torch.randn(10_000, device=GPU)
    return {
        "init": {"mean": (), "spread": (), "noise": (), "effects": 1000},
        "constraints": {"spread": "positive", "noise": "positive"},
        "data": {"groups": groups, "y": y},
        "strict": True,
    }


def nuts(model, chains, key, data):
    from numpyro import infer

    options = {"num_warmup": WARMUP, "num_samples": DRAWS, "num_chains": chains}
    run = infer.MCMC(infer.NUTS(model), chain_method="vectorized", progress_bar=False, **options)
    run.run(key, data)
    return run.get_samples(group_by_chain=True)


def beside_numpyro(log_prob, model, options, chains, device):
    """Returns a row, and the ratio. Both sides' draws go through one estimator."""
    options = options | {"chains": chains, "warmup": WARMUP, "draws": DRAWS, "progress": False}
    ours = functools.partial(mcmc.sample, log_prob, **options)
    with warnings.catch_warnings(action="ignore", category=mcmc.ConvergenceWarning):
        first_call = timed(ours)[1]
        result, our_time = sorted((timed(ours) for _ in range(3)), key=lambda pair: pair[1])[1]
    run = functools.partial(nuts, model, chains)
    theirs, their_compile = compiled_by_jax(run, device, options["data"])
    samples, their_time = timed(theirs)
    sides = [
        torch.cat([draws[name].reshape(chains, DRAWS, -1) for name in options["init"]], 2)
        for draws in (
            {k: torch.tensor(numpy.array(x), device=device) for k, x in samples.items()},
            result.draws,
        )
    ]
    sizes = [min(rank_diagnostics(x)[1] for x in side.unbind(2)) for side in sides]
    (sd, mean), (our_sd, our_mean) = (torch.std_mean(side, (0, 1)) for side in sides)
    gap = max(((our_mean - mean) / sd).abs().max(), (our_sd / sd - 1).abs().max())
    verdict = "agree" if gap < 0.02 + 6 / min(sizes) ** 0.5 else "DIFFER"
    figures = [f"{their_time:.2f} s", f"{sizes[0]:,.0f}", duration(our_time), f"{sizes[1]:,.0f}"]
    compiles = [f"{seconds:.1f} s" for seconds in (their_compile, first_call - our_time)]
    ratio = (sizes[1] / our_time) / (sizes[0] / their_time)
    return [f"{log_prob.__name__}, {chains} chains", *figures, *compiles, verdict], ratio


HEADING = [f"{WARMUP} + {DRAWS} steps", "NumPyro", "its ESS", "fused", "its ESS"]
HEADING += ["NumPyro compiles", "fused compiles", "moments", "ESS/s ratio", "target", ""]


@needs_peers
def posteriors(device):
    import numpyro_models

    torch.manual_seed(0)
    chains, target = (1024, 30) if device == GPU else (4, 5)
    rows, ratios = [HEADING], []
    for log_prob in densities.POSTERIORS:
        model, options = (
            getattr(numpyro_models, log_prob.__name__),
            densities.posterior(log_prob, device)[0],
        )
        row, ratio = beside_numpyro(log_prob, model, options, chains, device)
        rows.append([*row, *against(ratio, 1)])
        ratios.append(ratio)
    return [
        *rows,
        ["geometric mean", *[""] * 7, *against(statistics.geometric_mean(ratios), target)],
    ]


@needs_peers
def many_chains():
    import numpyro_models

    torch.manual_seed(0)
    x = torch.randn(1000, 25, device=GPU)
    data = {"x": x, "y": (x @ torch.randn(25, device=GPU) / 5).sigmoid().bernoulli()}
    schools = densities.posterior(densities.eight_schools, GPU)[0]
    rows = [HEADING]
    for log_prob, options, chains, target in (
        (densities.eight_schools, schools, 4096, 300),
        (logistic, {"init": {"beta": 25}, "data": data, "strict": True}, 1024, 5),
        (hierarchy, hierarchy_options(), 64, 5),
    ):
        model = getattr(numpyro_models, log_prob.__name__)
        row, ratio = beside_numpyro(log_prob, model, options, chains, GPU)
        rows.append([*row, *against(ratio, target)])
    return rows


GPU_SECTIONS = {
    "mcmc-metropolis": metropolis,
    "mcmc": functools.partial(posteriors, GPU),
    "mcmc-many": many_chains,
}
CPU_SECTIONS = {"cpu-mcmc": functools.partial(posteriors, CPU)}
