"""Writes a model's kernels for use elsewhere: as a saved plan, or as a judge's candidate."""
