"""`check`, which tests what every product and the optimizer assume of a model and a loss.

Nothing else depends on this package. `_run` lists the experiments, each of which has a module.
They work in NumPy on a `_subject`: the user's functions, which `_program` replays in float64.
"""

from curvature._check._report import CheckReport, Finding
from curvature._check._run import check

__all__ = ["CheckReport", "Finding", "check"]
