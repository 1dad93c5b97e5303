"""`check`, which tests what every product and the optimizer assume of a model and a loss."""

from curvature._check._report import CheckReport, Finding
from curvature._check._run import check

__all__ = ["CheckReport", "Finding", "check"]
