"""What Fusewright raises and warns."""


class FusionError(RuntimeError):
    """With `strict=True`, some of the model would run in PyTorch."""


class FallbackWarning(UserWarning):
    """A call was not fused whole, or a log density is evaluated in PyTorch."""


class ConvergenceWarning(UserWarning):
    """The draws may not represent the density."""


class UnsupportedError(Exception):
    """One op has no translation, so PyTorch runs it between kernels."""


class SuppliedDrawError(UnsupportedError):
    """A random draw cannot be reproduced in a kernel, so PyTorch supplies it."""


class LibraryError(UnsupportedError):
    """An op is best left to a vendor's kernel, which PyTorch calls."""


class UncapturableError(Exception):
    """The call cannot be one plan."""

    def __init__(self, reason: str, remedy: str = "move that out of the fused code") -> None:
        super().__init__(reason)
        self.remedy = remedy


class NeedsGradientError(Exception):
    """The call must be captured again, with autograd recording."""


class NeedsConstantError(Exception):
    """The model or an op needs a run-time size to be a constant."""
