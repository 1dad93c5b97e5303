"""Hessian-free optimization as optax transformations."""

from optimizers._curvatures import (
    Curvature,
    EmpiricalFisher,
    Fisher,
    GaussNewton,
    Hessian,
    SampledFisher,
)
from optimizers._damping import DampingRule, LevenbergMarquardt, NoiseAware
from optimizers._hessian_free import hessian_free, martens_hessian_free
from optimizers._line_search import Armijo
from optimizers._minimize import FitResult, minimize
from optimizers._model import LocalModel, Proposal
from optimizers._review import Review
from optimizers._state import HessianFreeInfo, HessianFreeState
from optimizers._steps import Backtracking, StepRule, cg_backtracking
from optimizers._structural import StructuralDamping
from optimizers._subspace import Subspace

__all__ = [
    "Armijo",
    "Backtracking",
    "Curvature",
    "DampingRule",
    "EmpiricalFisher",
    "Fisher",
    "FitResult",
    "GaussNewton",
    "Hessian",
    "HessianFreeInfo",
    "HessianFreeState",
    "LevenbergMarquardt",
    "LocalModel",
    "NoiseAware",
    "Proposal",
    "Review",
    "SampledFisher",
    "StepRule",
    "StructuralDamping",
    "Subspace",
    "cg_backtracking",
    "hessian_free",
    "martens_hessian_free",
    "minimize",
]
