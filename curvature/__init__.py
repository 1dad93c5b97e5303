"""Exact Hessian, Gauss-Newton and Fisher products for any JAX model."""

from curvature import likelihoods, preconditioners
from curvature._cg import CGResult, Status, conjugate_gradient
from curvature._matrices import fisher, gauss_newton, hessian
from curvature._operator import Operator
from curvature._products import fvp, gvp, hvp
from curvature._stopping import Progress, RelativeProgress, Residual, StoppingRule

__all__ = [
    "CGResult",
    "Operator",
    "Progress",
    "RelativeProgress",
    "Residual",
    "Status",
    "StoppingRule",
    "conjugate_gradient",
    "fisher",
    "fvp",
    "gauss_newton",
    "gvp",
    "hessian",
    "hvp",
    "likelihoods",
    "preconditioners",
]
