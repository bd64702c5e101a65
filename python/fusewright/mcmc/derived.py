"""Applies a function of one point to every draw."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch

from fusewright.core.trees import map_leaves, tensors_in
from fusewright.mcmc.density import Checks
from fusewright.mcmc.space import Point

Tensor = torch.Tensor

_DRAWS_AT_ONCE = 4096


def _at_once(one: Callable[[Point], Any], points: Point) -> Any:
    def checked(point: Point) -> tuple[Any, list[Tensor]]:
        with Checks() as checks:
            return one(point), checks.passed

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        each = torch.func.vmap(checked, randomness="different", chunk_size=_DRAWS_AT_ONCE)
        results, passed = each(points)
    if not all(verdicts.all() for verdicts in passed):
        raise ValueError("a check of torch.distributions fails")
    return results


def _in_turn(one: Callable[[Point], Any], points: Point) -> Any:
    count = len(tensors_in(points)[0])
    results = [one(map_leaves(lambda x, n=n: x[n], points)) for n in range(count)]  # type: ignore[misc]
    stacked = map(torch.stack, zip(*map(tensors_in, results), strict=True))
    return map_leaves(lambda x: next(stacked) if torch.is_tensor(x) else x, results[0])


def derived(function: Callable[..., Any], draws: Point, data: tuple[Any, ...], seed: Any) -> Any:
    first = tensors_in(draws)[0]
    if not first.numel():
        raise ValueError("the run has no draws")

    def one(point: Point) -> Any:
        """A copy, so that the function may change it in place."""
        return function(map_leaves(torch.clone, point), *data)

    points = map_leaves(lambda x: x.flatten(0, 1), draws)
    gpus = [first.device.index] if first.is_cuda else []
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if seed is not None:
            stack.enter_context(torch.random.fork_rng(gpus))
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(seed)
        try:
            results = _at_once(one, points)
        except (RuntimeError, ValueError):
            # Control flow on values, say. A true error comes again, in PyTorch's own words.
            results = _in_turn(one, points)
    return map_leaves(
        lambda x: x.unflatten(0, first.shape[:2]) if torch.is_tensor(x) else x, results
    )
