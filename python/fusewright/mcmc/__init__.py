"""Markov chain Monte Carlo on a log density written in PyTorch (docs/mcmc.md)."""

from fusewright.core.errors import ConvergenceWarning
from fusewright.mcmc.results import Result, Summary, load
from fusewright.mcmc.sampling import resume, sample
from fusewright.mcmc.state import Tuning

__all__ = ["ConvergenceWarning", "Result", "Summary", "Tuning", "load", "resume", "sample"]
