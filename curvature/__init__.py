"""Exact Hessian, Gauss-Newton and Fisher products for any JAX model."""

from curvature import likelihoods, preconditioners
from curvature._cg import CGResult, Status, conjugate_gradient
from curvature._check import CheckReport, Finding, check
from curvature._dataset import Dataset
from curvature._eigenpairs import Eigenpairs, eigenpairs
from curvature._estimates import (
    Estimate,
    SpectralDensity,
    diagonal,
    log_determinant,
    spectral_density,
    trace,
)
from curvature._inverse import inverse
from curvature._linear_operator import LinearOperator
from curvature._matrices import empirical_fisher, fisher, gauss_newton, hessian, sampled_fisher
from curvature._operator import Operator
from curvature._output_space import jacobian, output_hessian
from curvature._products import fvp, gvp, hvp
from curvature._stopping import Progress, RelativeProgress, Residual, StoppingRule

__all__ = [
    "CGResult",
    "CheckReport",
    "Dataset",
    "Eigenpairs",
    "Estimate",
    "Finding",
    "LinearOperator",
    "Operator",
    "Progress",
    "RelativeProgress",
    "Residual",
    "SpectralDensity",
    "Status",
    "StoppingRule",
    "check",
    "conjugate_gradient",
    "diagonal",
    "eigenpairs",
    "empirical_fisher",
    "fisher",
    "fvp",
    "gauss_newton",
    "gvp",
    "hessian",
    "hvp",
    "inverse",
    "jacobian",
    "likelihoods",
    "log_determinant",
    "output_hessian",
    "preconditioners",
    "sampled_fisher",
    "spectral_density",
    "trace",
]
