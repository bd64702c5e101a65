"""Writes a task's fused kernels as a candidate that needs nothing of Fusewright's."""
