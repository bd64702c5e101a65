"""Changes how a model's ops are computed. judge_faults.py puts this text in its candidates."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

MASKS = ("relu", "leaky_relu", "hardtanh", "clamp", "masked_fill", "tril", "triu", "minimum", "elu")
UNCOUNTED = ("empty", "detach", "lift_fresh", "_unsafe_view", "clone", "_to_copy", "zeros")


def name_of(func):
    return func.overloadpacket.__name__.rstrip("_")


def drop_a_term(func, args, kwargs):
    name = name_of(func)
    if name in ("add", "sub") and args[0].is_floating_point():
        return func(args[0], args[1] * 0, *args[2:], **kwargs)
    if name in ("mm", "bmm", "addmm", "convolution", "sum", "mean", "cumsum"):
        place, given = int(name == "addmm"), list(args)
        axis = 1 if name == "convolution" else -1
        if name in ("sum", "mean", "cumsum") and args[1:] and args[1] is not None:
            axis = tree_leaves(args[1])[0]
        given[place] = args[place].clone()
        given[place].select(axis, -1).zero_()
        return func(*given, **kwargs)
    return None


def miss_an_edge(func, args, kwargs):
    result = func(*args, **kwargs)
    first = tree_leaves(result)[0]
    if torch.is_tensor(first) and first.is_floating_point() and first.shape[-1:] > (1,):
        first[..., -1] = first[..., -2].clone()
    return result


def change_a_constant(func, args, kwargs):
    if any(isinstance(x, float) for x in args):
        return func(*(1.1 * x if isinstance(x, float) else x for x in args), **kwargs)
    result = func(*args, **kwargs)
    if torch.is_tensor(first := tree_leaves(result)[0]) and first.is_floating_point():
        first *= 1.001
    return result


def miss_a_mask(func, args, kwargs):
    if name_of(func) not in MASKS:
        return None
    return args[0] if func._schema.is_mutable else args[0].clone()


def widen(func, args, kwargs):
    if func._schema.is_mutable or "batch_norm" in name_of(func):
        return None
    wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, args)
    result = func(*wide, **kwargs)
    return tree_map_only(torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, result)


def sum_serially(func, args, kwargs):
    name = name_of(func)
    if name in ("mm", "bmm", "addmm") and not kwargs:
        pairs = zip(args[-2].unbind(-1), args[-1].unbind(-2), strict=True)
        return sum((a[..., None] * b[..., None, :] for a, b in pairs), sum(args[:-2]))
    if name in ("sum", "mean") and args[1:] and len(axes := args[1]) == 1:
        total = sum(args[0].split(1, axes[0])) / (args[0].shape[axes[0]] if name == "mean" else 1)
        return total if args[2:] and args[2] else total.squeeze(axes[0])
    return None


FAULTS = {
    "a dropped term": drop_a_term,
    "an edge off by one": miss_an_edge,
    "a wrong constant": change_a_constant,
    "a missing mask": miss_a_mask,
}
REWRITES = {"each op in float64": widen, "serial sums": sum_serially}


class Injection(TorchDispatchMode):
    """Has `change` do the op of this number, or with None every op. It may decline with None."""

    def __init__(self, change, number=None):
        super().__init__()
        self.change, self.number, self.count, self.taken = change, number, 0, False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = None
        if not func.is_view and not name_of(func).startswith(UNCOUNTED):
            if self.number in (None, self.count):
                result = self.change(func, args, kwargs or {})
                self.taken |= result is not None
            self.count += 1
        return func(*args, **(kwargs or {})) if result is None else result
