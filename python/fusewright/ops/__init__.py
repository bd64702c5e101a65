"""Translations of ATen ops to graph nodes. Importing a module registers its ops."""

from fusewright.ops import (
    activations,
    arithmetic,
    arrangement,
    attention,
    densities,
    draws,
    exported_attention,
    indexing,
    loops,
    losses,
    norms,
    optimizers,
    packed,
    pool_gradients,
    products,
    rearranging,
    recurrent,
    reductions,
    updates,
    upsampling,
    weight_gradients,
    windows,
)
from fusewright.ops.frame import Frame
from fusewright.ops.gradients import formula_for
from fusewright.ops.registry import Call, Rules, find
from fusewright.ops.rng import Draws

FOR_PLANS = Rules(formula_for, find, functions=packed.with_loops)
FOR_EXPORT = Rules(
    exported_attention.formula_for, find, has_pytorch=False, functions=recurrent.for_export
)
FOR_DENSITIES = Rules(densities.formula_for, densities.find)

__all__ = [
    "FOR_DENSITIES",
    "FOR_EXPORT",
    "FOR_PLANS",
    "Call",
    "Draws",
    "Frame",
    "Rules",
    "activations",
    "arithmetic",
    "arrangement",
    "attention",
    "draws",
    "indexing",
    "loops",
    "losses",
    "norms",
    "optimizers",
    "pool_gradients",
    "products",
    "rearranging",
    "reductions",
    "updates",
    "upsampling",
    "weight_gradients",
    "windows",
]
