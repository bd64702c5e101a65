"""Translations of ATen ops to graph nodes. Importing a module registers its ops."""

from fusewright.ops import (
    activations,
    arithmetic,
    arrangement,
    indexing,
    losses,
    norms,
    pool_gradients,
    products,
    reductions,
    windows,
)
from fusewright.ops.draws import Draws
from fusewright.ops.frame import Frame
from fusewright.ops.gradients import formula_for
from fusewright.ops.registry import Call, find

__all__ = [
    "Call",
    "Draws",
    "Frame",
    "activations",
    "arithmetic",
    "arrangement",
    "find",
    "formula_for",
    "indexing",
    "losses",
    "norms",
    "pool_gradients",
    "products",
    "reductions",
    "windows",
]
