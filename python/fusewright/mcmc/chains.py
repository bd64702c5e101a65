"""Gives a run its buffers and drives it, with a progress bar and an ear for Ctrl-C."""

from __future__ import annotations

import contextlib
import copy
import math
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from fusewright import _native
from fusewright.capture.records import Fallback
from fusewright.core.errors import FallbackWarning, FusionError
from fusewright.mcmc import memory
from fusewright.mcmc.density import LogProb, Stepwise
from fusewright.mcmc.kernels import METHODS, Sampler, Shape, compiled_sampler, stepwise_sampler
from fusewright.mcmc.starts import random_positions
from fusewright.mcmc.state import DENSITY_NOW, STATISTICS, TALLIES, State

Tensor = torch.Tensor

_SECONDS_BETWEEN_LOOKS, _SECONDS_BEFORE_A_BAR = 0.1, 1.0
# As in Stan.
_MOST_RANDOM_STARTS = 100
# As in binding/samplers.c.
_STALLED = -1


class Buffers(NamedTuple):
    """In the order of binding/samplers.c."""

    position: Tensor
    tallies: Tensor
    kept: Tensor | None
    statistics: Tensor | None
    moments: Tensor | None
    tuning: Tensor
    adaptation: Tensor | None
    gradient: Tensor | None
    scale: Tensor
    reports: Tensor | None
    scratch: Tensor | None


def _kept_bytes(state: State) -> int:
    chains, values = len(state.position), state.space.values
    if state.moments_only:
        return 16 * chains * values
    return chains * state.draws * (values + len(STATISTICS)) * state.position.element_size()


def _copy(tensor: Tensor, device: Any) -> Tensor:
    return tensor.to(device, copy=True, memory_format=torch.contiguous_format)


def _allocate(state: State, sampler: Sampler, device: torch.device) -> Buffers:
    """Copies, so that an earlier result stays as it is."""
    needed = _kept_bytes(state) + 2 * state.position.nbytes + sampler.scratch_bytes
    memory.require(needed, device)
    double, chains, values = torch.float64, len(state.position), state.space.values
    if state.tallies is None:
        position = state.position.to(device)
        tallies = position.new_zeros((chains, TALLIES), dtype=double)
    else:
        position, tallies = _copy(state.position, device), _copy(state.tallies, device)
    if state.moments_only:
        kept, statistics = position.new_zeros((chains, 2, values), dtype=double), None
    else:
        kept = position.new_empty((chains, state.draws, values))
        statistics = position.new_empty((chains, state.draws, len(STATISTICS)))
    for room, earlier in ((kept, state.kept), (statistics, state.statistics)):
        if room is not None and earlier is not None:
            room[:, : earlier.shape[1]] = earlier
    adaptation = None
    if state.adapts and state.step < state.warmup:
        adaptation = state.tuning.new_zeros(sampler.adaptation_length)
        if state.adaptation is not None:
            if state.adaptation.shape != adaptation.shape:
                raise ValueError("the saved run is damaged: its warm-up has the wrong size")
            adaptation.copy_(state.adaptation)
    return Buffers(
        position,
        tallies,
        None if state.moments_only else kept,
        statistics,
        kept if state.moments_only else None,
        _copy(state.tuning, "cpu"),
        adaptation,
        None if state.method == "metropolis" else torch.empty_like(position),
        position.new_empty(state.tuning.numel() - 2),
        None if adaptation is None else position.new_empty(sampler.report_length, dtype=double),
        position.new_empty(sampler.scratch_bytes, dtype=torch.uint8)
        if sampler.scratch_bytes
        else None,
    )


def _find_starts(state: State, buffers: Buffers, evaluate: Callable[[], Any]) -> None:
    """Each chain takes the first of its random points at which the density is finite."""
    buffers.tallies[:, DENSITY_NOW] = math.nan
    for attempt in range(_MOST_RANDOM_STARTS):
        is_bad = buffers.tallies[:, DENSITY_NOW, None].isnan()
        if attempt and not is_bad.any():
            return
        drawn = random_positions(buffers.position, state.seed, state.first_chain, attempt)
        buffers.position.copy_(drawn.where(is_bad, buffers.position))
        evaluate()
    if buffers.tallies[:, DENSITY_NOW].isnan().any():
        raise ValueError(
            f"the log density or its gradient is not finite at {_MOST_RANDOM_STARTS} random starts "
            "of a chain: declare each parameter's constraint, or give init as points"
        )


def _check_start(state: State, buffers: Buffers) -> None:
    density = buffers.tallies[:, DENSITY_NOW]
    if state.tallies is not None:
        before = state.tallies[:, DENSITY_NOW].to(density.device)
        if not torch.allclose(density, before, rtol=1e-4, atol=1e-2):
            raise ValueError(
                "log_prob or data is not what this run was sampling: the densities differ"
            )
    elif math.isnan(density.sum()):
        [chains] = density.isnan().nonzero(as_tuple=True)
        chain = int(chains[0])
        inside = buffers.position[chain].isfinite().all()
        raise ValueError(
            f"chain {state.first_chain + chain} starts "
            + (
                "where the log density or its gradient is not finite, or outside a support"
                if inside
                else "at a value that is not finite, or not strictly within its constraint"
            )
            + (f", and {len(chains) - 1} more start badly" if len(chains) > 1 else "")
        )


@contextlib.contextmanager
def _deferred_interrupts() -> Iterator[list[bool]]:
    """The first Ctrl-C is noted, so that the run can stop between steps. A second one raises."""
    heard: list[bool] = []
    usual = signal.default_int_handler
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not usual:
        yield heard
        return

    def note(*_: Any) -> None:
        if heard:
            raise KeyboardInterrupt
        heard.append(True)

    signal.signal(signal.SIGINT, note)
    try:
        yield heard
    finally:
        signal.signal(signal.SIGINT, usual)


def _take_steps(advance: Any, state: State, shows_progress: bool) -> int:
    bar, bar_time = None, time.monotonic() + _SECONDS_BEFORE_A_BAR
    step: int = advance(state.step, _SECONDS_BETWEEN_LOOKS)
    if step in (state.steps, _STALLED):
        return step
    with _deferred_interrupts() as heard, contextlib.ExitStack() as stack:
        while step < state.steps and not heard:
            step = advance(step, _SECONDS_BETWEEN_LOOKS)
            if step == _STALLED:
                break
            if bar is None and shows_progress and time.monotonic() > bar_time:
                from tqdm.auto import tqdm  # Slow to import, and most runs end sooner.

                bar = stack.enter_context(tqdm(total=state.steps, initial=step, unit="step"))
            if bar is not None:
                bar.set_description("warm-up" if step < state.warmup else "sampling", refresh=False)
                bar.update(step - bar.n)
    return step


def run(
    state: State,
    log_prob: LogProb,
    data: tuple[Any, ...],
    *,
    starts_at_random: bool,
    strict: bool,
    progress: bool,
) -> State:
    """Takes the state to its last step, or to a Ctrl-C."""
    like, device = state.position, state.position.device
    memory.require(_kept_bytes(state), device)
    method, is_double = METHODS.index(state.method), like.dtype == torch.float64
    sizes = like.shape[0], like.shape[1], state.space.values
    shape = Shape(method, is_double, *sizes, state.is_dense, state.precise)
    found = compiled_sampler(log_prob, state.space, shape, like[0], data)
    evaluate = None
    if isinstance(found, Fallback):
        if strict:
            raise FusionError(f"cannot compile {found}")
        message = f"fusewright samples step by step in PyTorch, since it cannot compile {found}"
        warnings.warn(message, FallbackWarning, stacklevel=4)
        found, evaluate = (stepwise_sampler(shape), ()), Stepwise(log_prob, state.space, data, like)
    sampler, arrays = found
    buffers = _allocate(state, sampler, torch.device("cpu") if evaluate else device)
    schedule = (
        state.seed,
        state.first_chain,
        state.warmup,
        state.thin,
        state.draws,
        state.target_accept or 0,
    )
    place = buffers.position.get_device(), torch.get_num_threads()

    def advance(step: int, seconds: float) -> int:
        return _native.advance(
            sampler.handle, schedule, buffers, arrays, evaluate, *place, step, seconds
        )

    if starts_at_random:
        _find_starts(state, buffers, lambda: advance(0, 0))
    else:
        advance(state.step, 0)
    _check_start(state, buffers)
    step, state = _take_steps(advance, state, progress), copy.copy(state)
    if step == _STALLED:
        state = state.begun_precisely(buffers.position)
        del buffers
        return run(state, log_prob, data, starts_at_random=False, strict=strict, progress=progress)
    state.step, kept = step, buffers.moments if buffers.kept is None else buffers.kept
    assert kept is not None
    state.position, state.tallies = buffers.position.to(device), buffers.tallies.to(device)
    state.tuning, state.adaptation = buffers.tuning, buffers.adaptation
    state.kept = (kept if state.moments_only else kept[:, : state.drawn].contiguous()).to(device)
    if buffers.statistics is not None:
        state.statistics = buffers.statistics[:, : state.drawn].contiguous().to(device)
    return state
