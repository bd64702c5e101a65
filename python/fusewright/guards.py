"""Facts about Python state that a capture relied on. binding/guards.c checks them at each call."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from fusewright import _native

# How to fetch the value: the owner itself, owner[key], owner.key, or owner().
OWNER, ITEM, ATTRIBUTE, CALL = range(4)

# How to test it. A dict has the KEYS, in order. A TENSOR has the fingerprint, and is bound for the
# plan to read, so another tensor of the same layout will do. BOUND is the tensor of that number.
SAME, ABSENT, KEYS, LENGTH, TENSOR, BOUND = range(6)


class Guard(NamedTuple):
    fetch: int
    test: int
    owner: Any
    key: Any = None
    expected: Any = None


def check(guards: Iterable[Guard]) -> list[torch.Tensor] | None:
    """The tensors that the guards bind, if all hold."""
    return _native.check_guards(_native.checklist(tuple(guards)))
