"""Turns the installed PyTorch's databases into calls."""

import functools
import sys
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_utils import noncontiguous_like
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_map_only

from conformance.comparing import Case

DTYPES = ["float32", "float16", "bfloat16", "int64", "bool"]
OP_KINDS = [
    "samples",
    "references",
    "errors",
    "out",
    "in-place",
    "gradients",
    "channels-last",
    "strided",
]
# The samples again, with values at the ends of the range. These are run only on request.
EXTREME_KINDS = ["huge", "tiny", "odd-gradients"]
OP_KINDS += EXTREME_KINDS
MODULE_KINDS = ["eval", "training"]


class Unit(NamedTuple):
    """Some cases, by the names that a command line gives them."""

    entry: str
    dtype: str
    kind: str


def _unseeded(op, *args, **kwargs):
    return op(*args, **kwargs)


# Some entries seed the generator round their op, which no fused model can. The runner seeds it.
for _module in list(sys.modules.values()):
    if getattr(_module, "__name__", "").startswith("torch.testing") and "wrapper_set_seed" in vars(
        _module
    ):
        _module.wrapper_set_seed = _unseeded

OPS = {op.full_name: op for op in op_db}
MODULES = {module.name: module for module in module_db}


def units():
    found = [Unit(name, dtype, kind) for name in OPS for dtype in DTYPES for kind in OP_KINDS]
    found += [
        Unit(name, dtype, kind) for name in MODULES for dtype in DTYPES[:3] for kind in MODULE_KINDS
    ]
    return [unit for unit in found if _applies(unit)]


def _applies(unit):
    op = OPS.get(unit.entry)
    if unit.kind in EXTREME_KINDS and "linalg" in unit.entry and "norm" not in unit.entry:
        # LAPACK may hang or crash on such values.
        return False
    return {
        "references": op and op.reference_inputs_func,
        "errors": op and op.error_inputs_func and unit.dtype == DTYPES[0],
        "out": op and op.supports_out,
        "in-place": op and op.inplace_variant,
        "gradients": op and op.supports_autograd and "float" in unit.dtype,
        "odd-gradients": op and op.supports_autograd and unit.dtype == DTYPES[0],
        **dict.fromkeys(("huge", "tiny"), unit.dtype == DTYPES[0]),
    }.get(unit.kind, True)


def _relaid(case, change):
    def changed(x):
        return change(x) if x.layout == torch.strided else x

    args, kwargs = tree_map_only(torch.Tensor, changed, (case.args, case.kwargs))
    return case._replace(args=args, kwargs=kwargs)


def _channels_last(x):
    """A matrix is transposed in memory."""
    return (
        x.movedim(1 % (x.dim() - 1), -1).contiguous().movedim(-1, 1 % (x.dim() - 1))
        if x.dim() > 1
        else x
    )


def _with_odd_values(x):
    if not x.requires_grad:
        return x
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf, 0], device=x.device)
    many = x.detach().flatten().clone()
    many[: min(len(many) // 2, 4)] = odd[: len(many) // 2]
    return many.view(x.shape).requires_grad_()


_CHANGES = {
    "channels-last": _channels_last,
    "strided": noncontiguous_like,
    "huge": lambda x: x * 1e19 if x.dtype == torch.float32 else x,
    "tiny": lambda x: x * 1e-25 if x.dtype == torch.float32 else x,
    "odd-gradients": _with_odd_values,
}


def _with_out(case, number):
    """In turn: a tensor that fits, one with gaps, one of a wider dtype, one of another shape."""
    makers = [
        torch.zeros_like,
        lambda y: noncontiguous_like(torch.zeros_like(y)),
        lambda y: torch.zeros_like(y, dtype=torch.float64),
        lambda y: y.new_zeros(y.numel() + number % 8 // 4),
    ]
    try:
        results = case.model(*case.args, **case.kwargs)
        is_one = torch.is_tensor(results)
        outs = tuple(map(makers[number % 4], [results] if is_one else results))
    except Exception:
        return None
    return case._replace(kwargs=case.kwargs | {"out": outs[0] if is_one else outs})


def _op_cases(op, dtype, kind, device):
    if kind == "errors":
        samples = [each.sample_input for each in op.error_inputs(device)]
    else:
        make = op.reference_inputs if kind == "references" else op.sample_inputs
        samples = make(device, dtype, requires_grad="gradients" in kind)
    function = op.inplace_variant if kind == "in-place" else op.op
    # The gradient of a broadcast operand is a sum.
    is_elementwise = isinstance(op, UnaryUfuncInfo) or (
        isinstance(op, BinaryUfuncInfo) and "gradients" not in kind
    )
    traits = "gradients" in kind, is_elementwise, "empty" not in op.name
    cases = [Case(function, (x.input, *x.args), x.kwargs, *traits) for x in samples]
    if kind == "out":
        return [functools.partial(_with_out, case, n) for n, case in enumerate(cases)]
    return [functools.partial(_relaid, case, _CHANGES.get(kind, lambda x: x)) for case in cases]


def _module_case(info, sample, dtype, device, trains):
    made, given = sample.constructor_input, sample.forward_input
    model = info.module_cls(*made.args, **made.kwargs).to(device, dtype).train(trains)
    return Case(model, given.args, given.kwargs, trains)


def is_supported(unit, device):
    """The database may fail to make inputs of a dtype that an op refuses."""
    entry = OPS[unit.entry] if unit.kind in OP_KINDS else MODULES[unit.entry]
    return getattr(torch, unit.dtype) in entry.supported_dtypes(torch.device(device).type)


def makers_of(unit, device):
    """For each case, a function that makes it or returns None."""
    dtype = getattr(torch, unit.dtype)
    if unit.kind in OP_KINDS:
        return _op_cases(OPS[unit.entry], dtype, unit.kind, device)
    info, trains = MODULES[unit.entry], unit.kind == "training"
    samples = info.module_inputs_func(
        info, device=device, dtype=dtype, requires_grad=trains, training=trains
    )
    return [
        functools.partial(_module_case, info, sample, dtype, device, trains)
        for sample in samples
        if sample.forward_input
    ]
