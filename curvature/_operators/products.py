"""Single products. To multiply more than once, build the operator, which linearizes once."""

from collections.abc import Callable
from typing import Any

from jax.typing import ArrayLike

from curvature._core.problem import Reduction
from curvature._core.split import AxisName
from curvature._core.trees import PyTree
from curvature._operators.matrices import fisher, gauss_newton, hessian
from curvature._operators.operator import Operator
from curvature.likelihoods import Likelihood


def hvp(
    fn: Callable[..., Any],
    params: PyTree,
    v: PyTree,
    *,
    has_aux: bool = False,
    batch: PyTree = None,
    context: Any = None,
    damping: ArrayLike = 0.0,
    reduction: Reduction = "mean",
    microbatch_size: int | None = None,
    axis_name: AxisName = None,
) -> PyTree:
    """Return (∇²fn + damping·I)v, at the cost of three gradients.

    `v` is a pytree like `params`, or one flat vector in `ravel_pytree` order, and the result has
    the same form. See `hessian` for the other arguments and the limits.

    Examples:
        >>> import jax.numpy as jnp
        >>> import curvature
        >>> x = jnp.array([1.0, 2.0])
        >>> print(curvature.hvp(lambda x: jnp.sum(x**3), x, jnp.ones(2)))  # diag(6x)·v
        [ 6. 12.]
    """
    return _product(hessian, **locals())


def gvp(
    forward_fn: Callable[..., PyTree],
    loss_fn: Callable[..., Any],
    params: PyTree,
    v: PyTree,
    *,
    has_aux: bool = False,
    batch: PyTree = None,
    context: Any = None,
    damping: ArrayLike = 0.0,
    reduction: Reduction = "mean",
    microbatch_size: int | None = None,
    axis_name: AxisName = None,
) -> PyTree:
    """Return (JᵀHJ + damping·I)v, at the cost of a forward, a tangent and a cotangent pass.

    `v` is a pytree like `params`, or one flat vector in `ravel_pytree` order, and the result has
    the same form. See `gauss_newton` for the other arguments and the limits.

    Examples:
        >>> import jax.numpy as jnp
        >>> import curvature
        >>> x = jnp.array([1.0, 2.0])
        >>> loss_fn = lambda outputs: jnp.sum(outputs**2) / 2
        >>> print(curvature.gvp(jnp.square, loss_fn, x, jnp.ones(2)))  # J = diag(2x) and H = I
        [ 4. 16.]
    """
    return _product(gauss_newton, **locals())


def fvp(
    forward_fn: Callable[..., PyTree],
    likelihood: Likelihood,
    params: PyTree,
    v: PyTree,
    *,
    batch: PyTree = None,
    context: Any = None,
    damping: ArrayLike = 0.0,
    reduction: Reduction = "mean",
    microbatch_size: int | None = None,
    axis_name: AxisName = None,
) -> PyTree:
    """Return (JᵀFJ + damping·I)v, at the cost of a forward, a tangent and a cotangent pass.

    `v` is a pytree like `params`, or one flat vector in `ravel_pytree` order, and the result has
    the same form. See `fisher` for the other arguments and the limits.

    Examples:
        >>> import jax.numpy as jnp
        >>> import curvature
        >>> logits_fn = lambda weights, x: x @ weights
        >>> coin, x = curvature.likelihoods.Bernoulli(), jnp.array([[2.0, 0.0], [0.0, 4.0]])
        >>> print(curvature.fvp(logits_fn, coin, jnp.zeros(2), jnp.ones(2), batch=x))  # ¼xᵀx·v / 2
        [0.5 2. ]
    """
    return _product(fisher, **locals())


def _product(build: Callable[..., Operator], v: PyTree, **arguments: Any) -> PyTree:
    """A product takes `v`, and otherwise just the arguments of its operator."""
    return build(**arguments)(v)
