"""Runs one case in eager, fused and in float64, and says how they differ."""

import copy
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import fusewright
from fusewright.checking.promise import EAGER_FACTOR, EPSILONS

# These are listed and counted, but are no mismatches. The second is a difference no larger than
# a few roundings of the operands make in eager's own result.
EAGER_IS_WRONG, ILL_CONDITIONED = EXCUSES = "eager is wrong", "ill-conditioned"
NOT_FINITE = "NaN or infinity"


class Case(NamedTuple):
    # A function or a module.
    model: Callable
    args: tuple
    kwargs: dict[str, Any]
    has_gradients: bool = False
    is_elementwise: bool = False
    # False where the result is uninitialised memory.
    has_values: bool = True


class Run(NamedTuple):
    error: Exception | None
    # What the call returned, its tensors afterwards, and the gradients.
    results: list = ()
    operands: list = ()
    gradients: list = ()
    has_drawn: bool = False


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def _copied(tree, widens):
    """With the same strides and sharing. A tensor that is given twice stays one."""
    storages, copies = {}, {}

    def copy_of(x):
        dtype = torch.float64 if widens and x.is_floating_point() else x.dtype
        if x.layout != torch.strided or x.is_conj() or x.is_neg():
            return x.detach().to(dtype, copy=True)
        key = x.untyped_storage()._cdata, x.dtype
        if key not in storages:
            storages[key] = x.new_empty(0).set_(x.untyped_storage()).to(dtype, copy=True)
        return (
            storages[key]
            .new_empty(0)
            .set_(storages[key].untyped_storage(), x.storage_offset(), x.shape, x.stride())
        )

    def once(x):
        if id(x) not in copies:
            copies[id(x)] = copy_of(x.detach()).requires_grad_(x.requires_grad)
        return copies[id(x)]

    tree = tree_map_only(torch.Tensor, once, tree)
    return tree_map_only(
        torch.dtype, lambda d: torch.float64 if widens and d.is_floating_point else d, tree
    )


def _generator_states():
    return [
        torch.get_rng_state(),
        *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []),
    ]


def _gradients(results, wanted):
    outputs = [y for y in _tensors(results) if y.requires_grad]
    mixes = [
        (torch.arange(y.numel(), device=y.device) % 7 - 2).view(y.shape).to(y.dtype)
        for y in outputs
    ]
    return (
        torch.autograd.grad(outputs, wanted, mixes, allow_unused=True) if outputs and wanted else []
    )


def _run(case, wrap=lambda model: model, widens=False):
    model = copy.deepcopy(case.model) if isinstance(case.model, nn.Module) else case.model
    model = model.double() if widens and isinstance(model, nn.Module) else model
    args, kwargs = _copied((case.args, case.kwargs), widens)
    call = wrap(model)
    torch.manual_seed(0)
    before = _generator_states()
    try:
        with torch.set_grad_enabled(case.has_gradients):
            results = call(*args, **kwargs)
            state = (
                list(model.state_dict(keep_vars=True).values())
                if isinstance(model, nn.Module)
                else []
            )
            operands = _tensors((args, kwargs, state))
            wanted = [x for x in operands if x.requires_grad and x.is_leaf and case.has_gradients]
            gradients = _gradients(results, wanted)
    except Exception as error:
        return Run(error), call
    has_drawn = not all(map(torch.equal, before, _generator_states()))
    return Run(None, tree_leaves(results), operands, list(gradients), has_drawn), call


def _form(value):
    if not torch.is_tensor(value):
        return repr(value)
    is_strided = value.layout == torch.strided and value.numel()
    strides = (
        [s for n, s in zip(value.shape, value.stride(), strict=True) if n > 1] if is_strided else []
    )
    return value.dtype, tuple(value.shape), strides, value.device, value.layout, value.requires_grad


def _sharing(run):
    """For each tensor, the first that has its memory."""
    tensors = [
        x for x in _tensors((run.operands, run.results)) if x.layout == torch.strided and x.numel()
    ]
    storages = [x.untyped_storage()._cdata for x in tensors]
    return [storages.index(storage) for storage in storages]


def _wide(x):
    x = x.detach().to_dense().resolve_conj().resolve_neg()
    return (torch.view_as_real(x.cdouble()) if x.is_complex() else x).double().cpu()


def _is_equal(a, b):
    return (
        torch.equal(_wide(a), _wide(b))
        if a.is_complex()
        else torch.equal(a.to_dense(), b.to_dense())
    )


def _is_same(a, b):
    return (a == b) | (a.isnan() & b.isnan())


def _value_fault(ours, eager, exact, scale, is_elementwise):
    """Holds floats to the promise on numbers, and an elementwise op to it at each element."""
    if not (eager.is_floating_point() or eager.is_complex()):
        if torch.equal(ours.to_dense(), eager.to_dense()):
            return None
        return (
            EAGER_IS_WRONG
            if torch.equal(ours.to_dense(), exact.to_dense().to(ours.dtype))
            else "values"
        )
    limits, rounded = torch.finfo(eager.dtype), _wide(exact.to(eager.dtype))
    ours, eager, exact = map(_wide, (ours, eager, exact))
    differs = ~_is_same(ours, eager)
    is_odd = differs & ~(ours.isfinite() & eager.isfinite())
    are_finite = ours.isfinite() & exact.isfinite()
    if (is_odd & ~(_is_same(ours, rounded) | are_finite)).any():
        return NOT_FINITE
    # Where eager alone is not finite, ours is held to the bound as if eager had no error.
    eager = torch.where(is_odd & are_finite, exact, eager)
    kept = ours.isfinite() & eager.isfinite()
    exact = torch.where(exact.isfinite(), exact, eager)
    parts = [(ours - exact) * differs, eager - exact, exact]
    parts = [part[kept].abs() if is_elementwise else part[kept].norm() for part in parts]
    bound = torch.maximum(
        EAGER_FACTOR * parts[1], EPSILONS * limits.eps * parts[2].clamp(min=scale)
    )
    if (parts[0] > bound).any():
        return f"values, {(parts[0] / bound).max():.2g} times as far off as they may be"
    return EAGER_IS_WRONG if is_odd.any() else None


def _exact_values(case, eager):
    """In float64, or eager's own where that gives no reference."""
    values = _tensors(eager[1:4])
    torch.set_default_dtype(torch.float64)
    try:
        wide = [] if eager.has_drawn else _tensors(_run(case, widens=True)[0][1:4])
    finally:
        torch.set_default_dtype(torch.float32)
    return wide if [x.shape for x in wide] == [x.shape for x in values] else values


def _fault(case, ours, eager):
    if eager.error or ours.error:
        is_alike = type(ours.error) is type(eager.error)
        return (
            None if is_alike else f"error: {ours.error!r:.150}, and eager's is {eager.error!r:.150}"
        )
    for part in ("results", "operands", "gradients"):
        forms = [list(map(_form, getattr(run, part))) for run in (ours, eager)]
        if forms[0] != forms[1]:
            return f"form of the {part}: {forms[0]}, and eager's is {forms[1]}"
    if _sharing(ours) != _sharing(eager):
        return f"aliasing: {_sharing(ours)}, and eager's is {_sharing(eager)}"
    pairs = list(zip(_tensors(ours[1:4]), _tensors(eager[1:4]), strict=True))
    if not case.has_values or all(_is_equal(*pair) for pair in pairs):
        return None
    # Where values cancel, the promise reaches to the inputs' norm.
    sizes = [_wide(x).nan_to_num(0, 0, 0).norm().item() for x in _tensors((case.args, case.kwargs))]
    scale = 1 if case.is_elementwise else min(max(sizes, default=1), 100)

    def faults_beside(reference):
        exacts = zip(pairs, _exact_values(reference, eager), strict=True)
        return [
            _value_fault(*pair, x.to(pair[0].device), scale, case.is_elementwise)
            for pair, x in exacts
        ]

    faults = faults_beside(case)
    # In float64 too, cuDNN spreads what is not finite as its algorithm happens to.
    if NOT_FINITE in faults and pairs[0][0].is_cuda and not isinstance(case.model, nn.Module):
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (case.args, case.kwargs))
        on_a_cpu = faults_beside(case._replace(args=args, kwargs=kwargs))
        faults = [b if a == NOT_FINITE else a for a, b in zip(faults, on_a_cpu, strict=True)]
    return next(filter(None, sorted(faults, key=lambda fault: fault == EAGER_IS_WRONG)), None)


def _jittered(x):
    if not x.is_floating_point():
        return x
    factors = 1 + torch.finfo(x.dtype).eps * torch.randint_like(x, -1, 2)
    return x.detach().clone().mul_(factors).requires_grad_(x.requires_grad)


def _is_within_rounding(case, ours, eager):
    if case.is_elementwise:
        return False
    moved = []
    for seed in range(3):
        torch.manual_seed(seed)
        args, kwargs = tree_map_only(torch.Tensor, _jittered, (case.args, case.kwargs))
        moved.append(_run(case._replace(args=args, kwargs=kwargs))[0])
    if any(run.error for run in moved):
        return False
    for own, eagers, *others in zip(
        *(_tensors(x[1:4]) for x in (ours, eager, *moved)), strict=True
    ):
        error, *moves = ((_wide(x) - _wide(eagers)).nan_to_num().norm() for x in (own, *others))
        if error > EAGER_FACTOR * max(moves):
            return False
    return True


def compare(case):
    """What is wrong, if anything; and whether the call ran with nothing left to PyTorch."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        eager, _ = _run(case)
        ours, fused = _run(case, fusewright.fuse)
        fault = _fault(case, ours, eager)
        if fault and _fault(case, _run(case)[0], eager):
            fault = EAGER_IS_WRONG
        if fault and fault.startswith("values,") and _is_within_rounding(case, ours, eager):
            fault = ILL_CONDITIONED
    left = [
        each
        for each in fusewright.stats(fused).fallbacks + fusewright.stats(fused).library
        if "generator is serial" not in each.reason
    ]
    return fault, None if eager.error else not left
