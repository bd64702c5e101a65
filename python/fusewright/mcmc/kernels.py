"""Captures a log density, compiles its sampler, and remembers both."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from fusewright import _native
from fusewright.capture.records import Capture, Fallback, Refusal, Viewed
from fusewright.capture.session import Request, capture, compiling
from fusewright.capture.settings import MODES
from fusewright.core.guards import Checklist
from fusewright.core.layouts import Layout
from fusewright.core.targets import Gpu, preload_nvrtc
from fusewright.mcmc.density import LogProb, Validating, outputs_of
from fusewright.mcmc.space import Space
from fusewright.runtime.calls import Call, Preparation
from fusewright.runtime.fused import obstacle
from fusewright.runtime.plans import Plan

# As in kernels/abi.h.
METHODS = ("metropolis", "mala", "hmc", "nuts")
# Densities remembered; the one unused for longest is forgotten first.
_MOST_DENSITIES = 8


class Shape(NamedTuple):
    method: int
    is_double: bool
    chains: int
    dimensions: int
    values: int
    is_dense: bool
    is_precise: bool = False


class Sampler(NamedTuple):
    """The fields are in the order of binding/samplers.c."""

    handle: object
    prologue: str | None
    data_count: int
    scratch_bytes: int
    report_length: int
    adaptation_length: int
    source: str
    notes: str | None


class Compiled(NamedTuple):
    # Kept alive, since the key holds its address.
    log_prob: LogProb
    sampler: Sampler
    checklist: Checklist
    prologue: Call | None


_remembered: dict[Hashable, Compiled] = {}


def stepwise_sampler(shape: Shape) -> Sampler:
    return Sampler(*_native.make_sampler(None, -1, shape, None))


def density_request(
    log_prob: LogProb, space: Space, shape: Shape, point: torch.Tensor, data: tuple[Any, ...]
) -> Request:
    target = functools.partial(outputs_of, log_prob, shape.method != 0)
    # As an argument, the space has its bounds guarded.
    args = point.detach().clone().requires_grad_(), space, *data
    return Request(target, args, {}, "fast", "density")


def make_sampler(found: Capture, shape: Shape, inspected: Gpu | None = None) -> Sampler | Fallback:
    for external in found.externals:
        op: Any = external.op
        if torch.Tag.nondeterministic_seeded in op.tags:
            return dataclasses.replace(external.fallback, reason="it is random")
    gpu = found.device.index if found.device.type == "cuda" else -1
    if gpu >= 0 or inspected:
        preload_nvrtc()
    try:
        return Sampler(*_native.make_sampler(found.text, gpu, shape, inspected))
    except ValueError as error:
        reason, origin, number = error.args
    if number >= 0:
        fallback: Fallback = found.externals[number].fallback
        return dataclasses.replace(fallback, reason=reason)
    return Fallback(found.origins[origin].op if origin >= 0 else "the whole density", reason, "")


def _prologue(found: Capture, sampler: Sampler) -> Call | None:
    if not sampler.data_count or not sampler.prologue:
        return None
    found = dataclasses.replace(found, text=sampler.prologue)
    plan = Plan(found, ())
    layouts = [Layout.dense((plan.buffers[buffer].elements,)) for buffer in plan.outputs]
    outputs = [Viewed("output", number, layout) for number, layout in enumerate(layouts)]
    return Preparation(
        dataclasses.replace(found, outputs=outputs, returns_one=False), plan
    ).call_at(())


def _compile(log_prob: LogProb, request: Request, shape: Shape) -> Compiled | Fallback:
    found = obstacle() or capture(request)
    if isinstance(found, Refusal) or found.has_effects:
        # A wrong density raises PyTorch's own error here, and a lazy one fills its caches.
        request.target(*request.args)
        found = obstacle() or capture(request)
    if isinstance(found, Refusal):
        return dataclasses.replace(found.fallback, op="the whole density")
    if found.has_effects or found.awaits_error:
        return Fallback(
            "the whole density", "it changes Python objects, or catches an op's error", ""
        )
    if found.device != request.args[0].device:
        return Fallback("the whole density", f"it uses {found.device}, and init does not", "")
    sampler = make_sampler(found, shape)
    if isinstance(sampler, Fallback):
        return sampler
    return Compiled(log_prob, sampler, found.checklist, _prologue(found, sampler))


def _key(log_prob: LogProb, request: Request) -> Hashable:
    is_method = isinstance(log_prob, types.MethodType)
    owners = (log_prob.__func__, log_prob.__self__) if is_method else (log_prob,)  # type: ignore[attr-defined]
    layouts = tuple(_native.fingerprint(x, True) for x in request.tensors)
    return *map(id, owners), layouts, *(mode() for mode in MODES)


def compiled_sampler(
    log_prob: LogProb, space: Space, shape: Shape, point: torch.Tensor, data: tuple[Any, ...]
) -> tuple[Sampler, tuple[torch.Tensor, ...]] | Fallback:
    """The sampler, and the data that its kernel reads."""
    request = density_request(log_prob, space, shape, point, data)
    key = _key(log_prob, request), space.form, shape
    with compiling, Validating():
        known = _remembered.pop(key, None)
        bound = request.check(known.checklist) if known else None
        if known is None or bound is None:
            made = _compile(log_prob, request, shape)
            if isinstance(made, Fallback):
                return made
            known, bound = made, request.check(made.checklist)
        if bound is None:
            return Fallback("the whole density", "it changed while it was being compiled", "")
        _remembered[key] = known
        if len(_remembered) > _MOST_DENSITIES:
            del _remembered[next(iter(_remembered))]
    return known.sampler, _native.run(known.prologue, bound) if known.prologue else ()
