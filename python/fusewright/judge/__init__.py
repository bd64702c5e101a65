"""The judge: is a kernel right, and is it faster? See docs/judge.md."""

from fusewright.judge.evaluation import evaluate

__all__ = ["evaluate"]
