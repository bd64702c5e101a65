"""`sample` and `resume`."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fusewright.core.errors import ConvergenceWarning
from fusewright.mcmc.chains import run
from fusewright.mcmc.density import LogProb
from fusewright.mcmc.parameters import placed
from fusewright.mcmc.results import Result
from fusewright.mcmc.space import Space
from fusewright.mcmc.starts import start_of
from fusewright.mcmc.state import MOST_DENSE_DIMENSIONS, State, Tuning, first_tuning, packed


def _run(state: State, log_prob: LogProb, data: Any, **options: bool) -> Result:
    if not callable(log_prob):
        raise TypeError(f"log_prob is a function, not {type(log_prob).__name__}")
    state.check()
    arguments = () if data is None else (data,)
    with torch.inference_mode(False), torch.enable_grad(), torch._C._DisableAutocast():
        result = Result(run(state, log_prob, arguments, **options))
    if doubts := result._doubts():
        warnings.warn(
            ". ".join(text[0].upper() + text[1:] for text in doubts),
            ConvergenceWarning,
            stacklevel=3,
        )
    return result


def sample(
    log_prob: LogProb,
    init: torch.Tensor | Sequence[int] | int | Mapping[str, Any],
    *,
    chains: int | None = None,
    data: Any = None,
    method: str = "hmc",
    draws: int = 1000,
    warmup: int = 1000,
    thin: int = 1,
    seed: int | None = None,
    constraints: Any = None,
    target_accept: float | None = None,
    tuning: Tuning | None = None,
    moments_only: bool = False,
    first_chain: int = 0,
    strict: bool = False,
    progress: bool = True,
) -> Result:
    """Draws from a density, with many chains at once, on the device and in the dtype of `init`.

    Args:
        log_prob: Maps one point to its log density, up to a constant.
        init: Each chain's first point: a tensor, or a dict of tensors, with a leading chain axis.
            Or only a shape, or a dict of shapes: chains then start at random, on the device and in
            the dtype of `data`.
        chains: How many, if `init` is shapes. By default 4.
        data: If given, the second argument of `log_prob`: tensors, in any containers.
        method: "hmc", "nuts", "mala" or "metropolis".
        draws: How many points each chain keeps.
        warmup: How many steps come before those, and adapt the tuning.
        thin: How many steps each draw takes.
        seed: By default, drawn from PyTorch's generator.
        constraints: One of torch.distributions.constraints, (low, high), a name such as "positive"
            or "ordered", or a function from the other parameters to bounds. For a dict `init`, a
            dict of such.
        target_accept: The mean acceptance that warm-up aims for. Raise it against divergences.
        tuning: Use this, and adapt nothing.
        moments_only: Keep each chain's mean and variance in place of its draws.
        first_chain: The number of the first chain, where several processes share a run.
        strict: Raise FusionError, rather than evaluate the density step by step in PyTorch.
        progress: Show a bar once the run has taken a second.
    """
    space, position, is_random = start_of(init, constraints, chains, data)
    if not isinstance(tuning, Tuning | None):
        raise TypeError(f"tuning is a Tuning, not {type(tuning).__name__}")
    adapts = tuning is None
    if tuning is None:
        is_dense = space.dimensions <= MOST_DENSE_DIMENSIONS and warmup != 0
        tuning = first_tuning(space.dimensions, is_dense)
    if seed is None:
        seed = int(torch.randint(2**63 - 1, (), device="cpu"))
    schedule = method, seed, first_chain, warmup, thin, draws, bool(moments_only), adapts
    lengths = packed(tuning, space.dimensions)
    state = State(space, *schedule, position, lengths, target_accept, bool(tuning.precise))
    return _run(state, log_prob, data, starts_at_random=is_random, strict=strict, progress=progress)


def _restored(space: Space, constraints: Any, like: torch.Tensor) -> Space:
    parameters = []
    for each in space.parameters:
        function: Any = each.depends
        if function is True:
            function = constraints.get(each.name) if isinstance(constraints, Mapping) else None
            if not callable(function):
                raise ValueError(
                    f"the bounds of {each.label} come from a function, which a file cannot hold: "
                    "give resume the same constraints"
                )
        parameters.append(placed(each._replace(depends=function), like))
    return Space(tuple(parameters))


def resume(
    result: Result,
    log_prob: LogProb,
    *,
    data: Any = None,
    draws: int | None = None,
    constraints: Any = None,
    strict: bool = False,
    progress: bool = True,
) -> Result:
    """Goes on with a run, and returns all its draws: those of a run that was never stopped.

    Args:
        result: From `sample`, `resume` or `load`. It is left as it is.
        log_prob: The same density.
        data: The same data.
        draws: The total to reach. By default, what the run was first asked for.
        constraints: The same ones. Only a loaded run needs them, for bounds that are functions.
        strict: As for `sample`.
        progress: As for `sample`.
    """
    if not isinstance(result, Result):
        raise TypeError(f"resume takes a Result, such as load gives, not {type(result).__name__}")
    state = result._state
    if isinstance(draws, int) and draws * state.thin < state.step - state.warmup:
        raise ValueError(f"draws is a total, and the run is already past {draws}")
    space = _restored(state.space, constraints, state.position)
    state = dataclasses.replace(state, space=space, draws=state.draws if draws is None else draws)
    return _run(state, log_prob, data, starts_at_random=False, strict=strict, progress=progress)
