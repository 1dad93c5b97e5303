"""Second-order optimizers as optax transformations."""

from optimizers._collocation import collocation_points
from optimizers._curvatures import (
    Curvature,
    EmpiricalFisher,
    Fisher,
    GaussNewton,
    Hessian,
    SampledFisher,
)
from optimizers._damping.levenberg_marquardt import LevenbergMarquardt
from optimizers._damping.noise_aware import NoiseAware
from optimizers._damping.protocol import DampingRule
from optimizers._damping.review import Review
from optimizers._explain import explain
from optimizers._fit.least_squares import least_squares
from optimizers._fit.minimize import FitResult, minimize
from optimizers._fit.result import LeastSquaresResult
from optimizers._hessian_free import hessian_free, martens_hessian_free
from optimizers._kronecker_descent import KroneckerDescentState, kronecker_descent
from optimizers._migration import migrate_state
from optimizers._model import LocalModel
from optimizers._problems.balance import BalanceTerms
from optimizers._problems.losses import Cauchy, Huber, SoftL1
from optimizers._search.armijo import Armijo
from optimizers._search.protocol import LineSearch, SearchResult
from optimizers._state import HessianFreeInfo, HessianFreeState
from optimizers._steps.backtracking import Backtracking, cg_backtracking
from optimizers._steps.protocol import Proposal, StepRule
from optimizers._steps.subspace import Subspace
from optimizers._structural import StructuralDamping

__all__ = [
    "Armijo",
    "Backtracking",
    "BalanceTerms",
    "Cauchy",
    "Curvature",
    "DampingRule",
    "EmpiricalFisher",
    "Fisher",
    "FitResult",
    "GaussNewton",
    "Hessian",
    "HessianFreeInfo",
    "HessianFreeState",
    "Huber",
    "KroneckerDescentState",
    "LeastSquaresResult",
    "LevenbergMarquardt",
    "LineSearch",
    "LocalModel",
    "NoiseAware",
    "Proposal",
    "Review",
    "SampledFisher",
    "SearchResult",
    "SoftL1",
    "StepRule",
    "StructuralDamping",
    "Subspace",
    "cg_backtracking",
    "collocation_points",
    "explain",
    "hessian_free",
    "kronecker_descent",
    "least_squares",
    "martens_hessian_free",
    "migrate_state",
    "minimize",
]
