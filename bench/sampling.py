"""The chains skeleton's targets, beside JAX and NumPyro."""

import functools
import importlib.util
import multiprocessing
import os
import statistics
import sys
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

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


def logistic_options(device):
    x = torch.randn(1000, 25, device=device)
    y = (x @ torch.randn(25, device=device) / 5).sigmoid().bernoulli()
    return {"init": {"beta": 25}, "data": {"x": x, "y": y}, "strict": True}


def hierarchy_options(device):
    groups = torch.randint(1000, (10_000,), device=device)
    y = 3 + torch.randn(1000, device=device)[groups] + torch.randn(10_000, device=device)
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


def problem(name, device):
    """A density, and the other arguments of `sample`."""
    torch.manual_seed(0)
    if name == "hierarchy":
        return hierarchy, hierarchy_options(device)
    if name == "logistic":
        return logistic, logistic_options(device)
    return getattr(densities, name), densities.posterior(getattr(densities, name), device)[0]


class Run(NamedTuple):
    seconds: float
    effective_draws: float  # the least of any coordinate
    sd: Any = None
    mean: Any = None


# In a problem's process: each side's call, the parameters' names and the latest draws.
_sides = {}


def _prepare(name, chains, device):
    """Returns the seconds of our first call, and of NumPyro's compilation."""
    import numpyro_models

    warnings.simplefilter("ignore", mcmc.ConvergenceWarning)
    log_prob, options = problem(name, device)
    options |= {"chains": chains, "warmup": WARMUP, "draws": DRAWS, "progress": False}
    _sides["names"] = list(options["init"])
    _sides["ours"] = lambda: mcmc.sample(log_prob, **options).draws
    first_call = timed(_sides["ours"])[1]
    run = functools.partial(nuts, getattr(numpyro_models, name), chains)
    _sides["theirs"], their_compile = compiled_by_jax(run, device, options["data"])
    return first_call, their_compile


def _time(side):
    _sides["draws"], seconds = timed(_sides[side])
    return seconds


def _estimate(seconds):
    """Both sides' draws go through one estimator."""
    parts = [torch.from_dlpack(_sides["draws"][name]) for name in _sides["names"]]
    values = torch.cat([x.reshape(len(x), DRAWS, -1) for x in parts], 2)
    least = min(float(rank_diagnostics(x)[1]) for x in values.unbind(2))
    return Run(seconds, least, *(x.cpu().numpy() for x in torch.std_mean(values, (0, 1))))


def _compared(worker, chains, patience):
    """A peer that is stopped gets the time so far, and all its draws as independent ones."""
    runs = [worker.apply(_estimate, [worker.apply(_time, ["ours"])]) for _ in range(3)]
    ours = sorted(runs, key=lambda run: run.seconds)[1]
    try:
        theirs = worker.apply(_estimate, [worker.apply_async(_time, ["theirs"]).get(patience)])
    except multiprocessing.TimeoutError:
        return Run(patience, chains * DRAWS), ours, "NumPyro was stopped"
    gaps = (ours.mean - theirs.mean) / theirs.sd, ours.sd / theirs.sd - 1
    noise = 0.02 + 6 / min(ours.effective_draws, theirs.effective_draws) ** 0.5
    return theirs, ours, "agree" if numpy.abs(gaps).max() < noise else "DIFFER"


def beside_numpyro(cases, device, patience):
    """Yields a row and the ratio for each name, number of chains and target. Each has a process.
    On a GPU they compile side by side, and then each is timed while the others wait."""
    workers = [multiprocessing.get_context("spawn").Pool(1) for _ in cases]
    prepared = []
    for worker, (name, chains, _) in zip(workers, cases, strict=True):
        prepared.append(worker.apply_async(_prepare, [name, chains, device]))
        if device == CPU:
            prepared[-1].wait()
    firsts = [each.get() for each in prepared]
    for worker, (name, chains, target), first in zip(workers, cases, firsts, strict=True):
        with worker:
            theirs, ours, verdict = _compared(worker, chains, patience)
        row = [f"{name}, {chains} chains"]
        for run in (theirs, ours):
            row += [duration(run.seconds), f"{run.effective_draws:,.0f}"]
        row += [f"{first[1]:.1f} s", f"{first[0] - ours.seconds:.1f} s", verdict]
        ratio = (ours.effective_draws / ours.seconds) / (theirs.effective_draws / theirs.seconds)
        print(*row, f"{ratio:.1f}x", sep="  ", file=sys.stderr, flush=True)
        yield [*row, *against(ratio, target)], ratio


HEADING = [f"{WARMUP} + {DRAWS} steps", "NumPyro", "its ESS", "fused", "its ESS"]
HEADING += ["NumPyro compiles", "fused compiles", "moments", "ESS/s ratio", "target", ""]


@needs_peers
def posteriors(device):
    chains, target = (1024, 30) if device == GPU else (4, 5)
    cases = [(log_prob.__name__, chains, 1) for log_prob in densities.POSTERIORS]
    rows, ratios = zip(*beside_numpyro(cases, device, patience=12), strict=True)
    mean = against(statistics.geometric_mean(ratios), target)
    return [HEADING, *rows, ["geometric mean", *[""] * 7, *mean]]


@needs_peers
def many_chains():
    cases = [("eight_schools", 4096, 300), ("logistic", 1024, 5), ("hierarchy", 64, 5)]
    return [HEADING, *(row for row, _ in beside_numpyro(cases, GPU, patience=30))]


GPU_SECTIONS = {
    "mcmc-metropolis": metropolis,
    "mcmc": functools.partial(posteriors, GPU),
    "mcmc-many": many_chains,
}
CPU_SECTIONS = {"cpu-mcmc": functools.partial(posteriors, CPU)}
