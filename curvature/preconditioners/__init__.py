"""Approximate inverses of a damped curvature matrix, which make CG converge in a few iterations.

`optimizers.hessian_free` drives them. By hand, for an operator `G` with positive damping:

    state = preconditioner.update(preconditioner.init(params), G, key)
    conjugate_gradient(G, b, preconditioner=preconditioner.inverse(state, G))
"""

from curvature.preconditioners._automatic import Automatic
from curvature.preconditioners._diagonal import Diagonal, SquaredGradients
from curvature.preconditioners._exact import OutputSpace, ParameterSpace
from curvature.preconditioners._kronecker import Kronecker
from curvature.preconditioners._nystrom import Nystrom
from curvature.preconditioners._protocol import Inverse, Preconditioner
from curvature.preconditioners._sketch import Sketch

__all__ = [
    "Automatic",
    "Diagonal",
    "Inverse",
    "Kronecker",
    "Nystrom",
    "OutputSpace",
    "ParameterSpace",
    "Preconditioner",
    "Sketch",
    "SquaredGradients",
]
