"""Where a pickle from 0.1.0 looks for the result of `minimize`."""

from optimizers._fit.minimize import FitResult

__all__ = ["FitResult"]
