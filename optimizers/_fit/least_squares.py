"""Nonlinear least squares, as a front to `hessian_free` and the loop of `minimize`."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from curvature import Residual
from curvature.extend import PyTree, Split, compiled, trees, validation
from optimizers._damping.fixed_batch import FixedBatch
from optimizers._fit.bounds import Bounds, Box, checked_box, confined
from optimizers._fit.covariance import covariance_of
from optimizers._fit.factored import CURVATURE_FLOOR, DirectSolve
from optimizers._fit.implicit import where_singular, with_derivatives
from optimizers._fit.losses import Loss, Squares
from optimizers._fit.minimize import FitResult, converge
from optimizers._fit.residuals import Residuals
from optimizers._fit.result import MAX_FACTORED_PARAMETERS, LeastSquaresResult
from optimizers._hessian_free import hessian_free
from optimizers._search.armijo import Armijo

_MAX_CG_ITERATIONS = 250
# First residuals that are larger are scaled down to this, which leaves float32 room on both sides.
_LARGEST_RESIDUAL = 2.0**40


def least_squares(
    residual_fn: Callable[..., PyTree],
    params: PyTree,
    *,
    batch: PyTree = None,
    bounds: Bounds | None = None,
    loss: Loss | None = None,
    absolute_sigma: bool = False,
    max_steps: int = 1000,
    rtol: ArrayLike | None = None,
) -> LeastSquaresResult:
    """Find a local minimum of ½·Σ|r|², or of a robust loss, with its error bars.

    This is `minimize` with the parts that make it Levenberg-Marquardt's method. A step factors the
    Jacobian by QR, at about 2mp² operations for m residuals and p parameters, and a large batch is
    factored in parts. With more than 2,048 parameters the steps are solved by conjugate gradient,
    and there is no covariance.

    It works under `jit` and `vmap`. The result can be differentiated in either mode, with respect
    to the batch, the bounds and all that `residual_fn` closes over, by the implicit function
    theorem with the full Hessian. The derivatives are NaN unless the fit has converged.

    >>> import jax.numpy as jnp
    >>> import optimizers
    >>> x, y = jnp.arange(4.0), jnp.array([1.0, 3.5, 4.5, 7.0])
    >>> line = lambda p: p["slope"] * x + p["offset"] - y
    >>> fit = optimizers.least_squares(line, {"slope": 1.0, "offset": 0.0})
    >>> print(f"{fit.params['slope']:.2f} ± {fit.standard_errors['slope']:.2f}")
    1.90 ± 0.21

    Args:
        residual_fn: `(params, batch) -> residuals`, or `(params)` without a batch. They may be any
            pytree, real or complex. Divide each by its standard deviation, if that is known.
        params: The starting point, any pytree. Half precision is fitted and returned in float32.
        batch: The data.
        bounds: `(lower, upper)`, each None, a scalar or a prefix tree of `params`. Equal bounds fix
            a parameter. `residual_fn` is never evaluated outside them. A start outside them raises,
            or gives `NON_FINITE` if it or they are traced.
        loss: `Huber`, `SoftL1` or `Cauchy`. None takes the squares.
        absolute_sigma: Whether the residuals are known to have a variance of 1. If not, the
            covariance is scaled by the reduced chi-square.
        max_steps: The budget.
        rtol: As in `minimize`.
    """
    like = trees.widen(validation.checked_params(params))
    box = checked_box(bounds, params)
    if loss is not None and not isinstance(loss, Loss):
        raise TypeError(f"loss is {loss!r}. Pass an instance, such as optimizers.Huber(scale=1.0).")

    def as_params(point: Array) -> PyTree:
        return trees.from_real(trees.unflatten(point, trees.to_real(like)), like)

    def fn(point: Array, batch: PyTree) -> PyTree:
        arguments = () if batch is None else (batch,)
        return jax.tree.map(jnp.asarray, residual_fn(as_params(point), *arguments))

    def fitted() -> LeastSquaresResult:
        start = trees.flatten(trees.to_real(like))
        flat_box = box and Box(*map(trees.flatten, box))
        data = Split(batch, None, None).batch
        first = confined(fn, flat_box)(start, data)
        residuals = _residuals(fn, data, loss or Squares(), first, like, start.dtype)
        fit = _solved(_confined(residuals, flat_box), start, flat_box, max_steps, rtol)
        point = with_derivatives(fit.params, residuals.gradient, flat_box, fit.status)

        at_bound = jnp.zeros_like(point, bool) if flat_box is None else flat_box.touches(point)
        # A model such as x·log x has no value on its bound, but only a limit.
        defined = _confined(residuals, where_singular(flat_box, residuals.cost, point))
        cost, covariance, errors = defined.cost(point), None, None
        if len(point) <= MAX_FACTORED_PARAMETERS:
            smooth = _confined(residuals, where_singular(flat_box, residuals.gradient, point))
            triangle = smooth.factored(point, residuals.epsilon).triangle
            covariance, errors = covariance_of(residuals, triangle, cost, ~at_bound, absolute_sigma)
            if flat_box is not None:
                errors = jnp.where(at_bound & jnp.less(*flat_box), jnp.nan, errors)
        return LeastSquaresResult(
            params=as_params(point),
            status=fit.status,
            steps=fit.steps,
            cost=cost * residuals.unit * residuals.unit,
            residuals=defined.fn(point, data),
            at_bound=jax.tree.map(lambda flag: flag != 0, as_params(at_bound.astype(point.dtype))),
            _covariance=covariance,
            _standard_errors=None if errors is None else as_params(errors),
        )

    return compiled(fitted)()


def _residuals(
    fn: Callable, batch: PyTree, loss: Loss, first: PyTree, params: PyTree, dtype: jnp.dtype
) -> Residuals:
    rows = trees.size(trees.to_real(first))
    if not rows or not any(map(validation.is_inexact, jax.tree.leaves(first))):
        raise ValueError("residual_fn returned no floating-point values. Return model − data.")
    size = trees.magnitude(first).astype(dtype)
    unit = size / jnp.clip(size, 1, _LARGEST_RESIDUAL)
    epsilon = trees.epsilon((params, first))
    return Residuals(fn=fn, batch=batch, loss=loss, unit=unit, rows=rows, epsilon=epsilon)


def _confined(residuals: Residuals, box: Box | None) -> Residuals:
    return dataclasses.replace(residuals, fn=confined(residuals.fn, box))


def _solved(
    residuals: Residuals, start: Array, box: Box | None, max_steps: int, rtol: ArrayLike | None
) -> FitResult:
    def loss_fn(values: list[Array], batch: PyTree = None) -> Array:
        """The cost, with the positive curvature in place of its own."""
        held = lax.stop_gradient(values)
        cost, gradient, curvature = residuals.weigh(held, CURVATURE_FLOOR)
        change = trees.subtract(values, held)
        return cost + trees.dot(
            change, trees.add_scaled(gradient, 0.5, trees.multiply(curvature, change))
        )

    precision = residuals.epsilon**0.5
    build = functools.partial(hessian_free, residuals.values, loss_fn, reduction="sum")
    if len(start) <= MAX_FACTORED_PARAMETERS:
        keywords = {"residuals": residuals}
        optimizer = build(
            preconditioner=None,
            step_rule=DirectSolve(),
            line_search=Armijo(corrections=0),
            damping_rule=FixedBatch(),
        )
    else:
        keywords = {"batch": residuals.batch}
        optimizer = build(stopping_rule=Residual(rtol=precision, max_iterations=_MAX_CG_ITERATIONS))
    return converge(optimizer, start, box, max_steps, precision if rtol is None else rtol, keywords)
