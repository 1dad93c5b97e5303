"""Exact Hessian, Gauss-Newton and Fisher products for any JAX model."""

from curvature import likelihoods, preconditioners
from curvature._check._report import CheckReport, Finding
from curvature._check._run import check
from curvature._core.division import ghost_batches
from curvature._operators.covariance import score_covariance
from curvature._operators.dataset import Dataset
from curvature._operators.linear_operator import LinearOperator
from curvature._operators.matrices import (
    empirical_fisher,
    fisher,
    gauss_newton,
    hessian,
    sampled_fisher,
)
from curvature._operators.operator import Operator
from curvature._operators.output_space import jacobian, output_hessian
from curvature._operators.products import fvp, gvp, hvp
from curvature._solvers.cg import CGResult, Status, conjugate_gradient
from curvature._solvers.eigenpairs import Eigenpairs, eigenpairs
from curvature._solvers.estimates import (
    Estimate,
    SpectralDensity,
    diagonal,
    log_determinant,
    spectral_density,
    trace,
)
from curvature._solvers.inverse import inverse
from curvature._solvers.stopping import Progress, RelativeProgress, Residual, StoppingRule
from curvature._structured.dense import dense_form
from curvature._structured.form import Form
from curvature._structured.kronecker import diagonal_form, kronecker
from curvature._structured.low_rank import low_rank
from curvature._uses.influence import Influence, influence
from curvature._uses.laplace import Posterior, laplace

__all__ = [
    "CGResult",
    "CheckReport",
    "Dataset",
    "Eigenpairs",
    "Estimate",
    "Finding",
    "Form",
    "Influence",
    "LinearOperator",
    "Operator",
    "Posterior",
    "Progress",
    "RelativeProgress",
    "Residual",
    "SpectralDensity",
    "Status",
    "StoppingRule",
    "check",
    "conjugate_gradient",
    "dense_form",
    "diagonal",
    "diagonal_form",
    "eigenpairs",
    "empirical_fisher",
    "fisher",
    "fvp",
    "gauss_newton",
    "ghost_batches",
    "gvp",
    "hessian",
    "hvp",
    "influence",
    "inverse",
    "jacobian",
    "kronecker",
    "laplace",
    "likelihoods",
    "log_determinant",
    "low_rank",
    "output_hessian",
    "preconditioners",
    "sampled_fisher",
    "score_covariance",
    "spectral_density",
    "trace",
]
