"""Runs the cases of one entry, dtype and kind."""

import faulthandler
import random
import warnings

import torch
from torch.utils._pytree import tree_map_only

from conformance.cases import is_supported, makers_of
from conformance.comparing import compare

_MOST_SECONDS = 300


def start_worker():
    torch.set_num_threads(1)
    faulthandler.enable()


def _described(case):
    def form(x):
        return f"{str(x.dtype)[6:]}{list(x.shape)}"

    return repr(tree_map_only(torch.Tensor, form, (case.args, case.kwargs))).replace("'", "")[:200]


def run_unit(unit, device, limit, seed, may_exit=False):
    """For each case: a label, what is wrong, and whether it was fused whole (None on an error)."""
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            makers = list(enumerate(makers_of(unit, device)))
        except Exception:
            if is_supported(unit, device):
                raise
            return []
        if limit is not None and len(makers) > limit:
            makers = random.Random(f"{seed} {unit}").sample(makers, limit)
        made = [(number, make()) for number, make in makers]
    verdicts = []
    for number, case in made:
        if case is None:
            continue
        if may_exit:
            faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)
        verdicts.append((f"#{number} {_described(case)}", *compare(case)))
        if may_exit:
            faulthandler.cancel_dump_traceback_later()
    return verdicts
