"""What Fusewright raises and warns."""


class FusionError(RuntimeError):
    """With `strict=True`, some of the model would run in PyTorch; or a second derivative is due."""


class FallbackWarning(UserWarning):
    """A call ran whole in PyTorch, or a log density is evaluated there."""


class ConvergenceWarning(UserWarning):
    """The draws may not represent the density."""


class UnsupportedError(Exception):
    """One op has no translation, so PyTorch runs it between kernels."""


class SuppliedDrawError(UnsupportedError):
    """A random draw cannot be reproduced in a kernel, so PyTorch supplies it."""


class UncapturableError(Exception):
    """The whole call must run in PyTorch."""


class NeedsGradientError(UncapturableError):
    """The call must be captured again, with autograd recording."""


class TransientError(UncapturableError):
    """This call must run in PyTorch, which will remove the obstacle for the next."""


class NotLinearError(Exception):
    """A size is no plain multiple of the batch size, so the batch size must be a constant."""
