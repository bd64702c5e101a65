"""A training step as one plan. See docs/training.md."""
