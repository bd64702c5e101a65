"""Fusewright turns an unmodified PyTorch model into a few fused kernels.

The names in `__all__` are the public interface. Every other submodule is private.
"""

from fusewright import _native, judge, mcmc
from fusewright.core.errors import FallbackWarning, FusionError
from fusewright.exporting.saved_plans import export
from fusewright.report import explain
from fusewright.training.step import train_step
from fusewright.wrappers import fuse, stats

__version__ = _native.VERSION

__all__ = [
    "FallbackWarning",
    "FusionError",
    "explain",
    "export",
    "fuse",
    "judge",
    "mcmc",
    "stats",
    "train_step",
]
