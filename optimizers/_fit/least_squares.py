"""Nonlinear least squares."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from curvature.extend import PyTree, Triangle, linearize, trees, validation, varying_as
from optimizers._fit import gauss_newton
from optimizers._fit.columns import columns_of
from optimizers._fit.covariance import Covariance, covariance_from, noise_of
from optimizers._fit.implicit import where_singular, with_derivatives, without_derivatives
from optimizers._fit.inputs import Layout, as_data, as_start, flat
from optimizers._fit.jacobians import ByProducts, InParts, Jacobian, Whole, chosen_jacobian
from optimizers._fit.local import Local
from optimizers._fit.loops import Callback, Watch
from optimizers._fit.recorded import Recorded
from optimizers._fit.residuals import Residuals, checked_masks
from optimizers._fit.result import LeastSquaresResult
from optimizers._fit.solved import Solved
from optimizers._fit.sparse import SPARSE_RTOL, InBlocks
from optimizers._fit.trust_region import converge
from optimizers._problems.bounds import Bounds, Box, checked_box, confined
from optimizers._problems.losses import Loss, Squares


def least_squares(
    residual_fn: Callable[..., PyTree],
    params: PyTree,
    *,
    batch: PyTree = None,
    where: PyTree = None,
    bounds: Bounds | None = None,
    loss: Loss | None = None,
    absolute_sigma: bool = False,
    max_steps: int = 1000,
    rtol: ArrayLike | None = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> LeastSquaresResult:
    """Find a local minimum of ½·Σ|r|², or of a robust loss, with its error bars.

    This is Levenberg-Marquardt's method. A step factors the Jacobian by QR, at about 2mp²
    operations for m residuals and p parameters, and a large batch is factored in parts. A large
    Jacobian is held in blocks if the function indexes or slices its parameters; see docs/sparse.md.
    Otherwise, steps with more than 2,048 parameters are solved by conjugate gradient.

    It works under `jit`, `vmap` and `shard_map`. The result can be differentiated in either mode,
    with respect to the batch, the bounds and all that `residual_fn` closes over, by the implicit
    function theorem with the full Hessian. The derivatives are NaN unless the fit has converged.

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
        batch: The data. Lists of numbers and columns arrive as arrays, and a table as a dictionary.
        where: Booleans, as a prefix tree of the residuals. Those that it leaves out may be NaN, and
            are no degrees of freedom.
        bounds: `(lower, upper)`, each None, a scalar or a prefix tree of `params`, or SciPy's
            `Bounds`. Equal bounds fix a parameter. `residual_fn` is never evaluated outside them. A
            start outside them raises, or gives `NON_FINITE` if it or they are traced.
        loss: `Huber`, `SoftL1` or `Cauchy`. None takes the squares.
        absolute_sigma: Whether the residuals are known to have a variance of 1. If not, the
            covariance is scaled by the reduced chi-square.
        max_steps: The budget.
        rtol: The fit ends once an undamped step promises less than rtol² of the cost. The default
            is the square root of the rounding unit: 1.5e-8 in float64. It is at least 1e-4 if the
            Jacobian is held in blocks.
        callback: `(step, params, cost)`, called on the host after each step. True ends the fit.
        progress: Whether to print the cost after each step.
    """
    like = trees.widen(validation.checked_params(params := as_start(params)))
    box, layout, start = (
        checked_box(bounds, jax.tree.map(_widened, params)),
        Layout.of(like),
        flat(like),
    )
    if loss is not None and not isinstance(loss, Loss):
        raise TypeError(f"loss is {loss!r}. Pass an instance, such as optimizers.Huber(scale=1.0).")
    watch = Watch.of(max_steps, callback, progress)
    leaves, structure = jax.tree.flatten(as_data(batch))
    is_numeric = [
        validation.is_array(x) and getattr(x.dtype, "kind", "V") not in "OSUM" for x in leaves
    ]
    arrays = {i: leaf for i, leaf in enumerate(leaves) if is_numeric[i]}

    def evaluate(point: Array, arrays: dict[int, Array]) -> PyTree:
        data = jax.tree.unflatten(structure, [arrays.get(i, x) for i, x in enumerate(leaves)])
        arguments = () if batch is None else (data,)
        return jax.tree.map(jnp.asarray, residual_fn(layout.argument(point), *arguments))

    if jax.sharding.get_abstract_mesh().manual_axes:
        start = varying_as(start, (jax.jit(evaluate)(start, arrays), box, where))
        # A loop in the model, such as polyval's, takes the type of its carry from the data.
        arrays = varying_as(jax.tree.map(jnp.asarray, arrays), start)
    fn = Recorded(evaluate)
    first = jax.eval_shape(lambda: fn(start, arrays))
    masks, loss = checked_masks(where, first), loss or Squares()
    epsilon = trees.epsilon((like, first))
    residuals = Residuals(fn=fn, batch=arrays, masks=masks, loss=loss, epsilon=epsilon)
    jacobian, box = chosen_jacobian(residuals, start, layout), box and Box(*map(trees.flatten, box))
    if rtol is None:
        rtol = max(epsilon**0.5, SPARSE_RTOL if isinstance(jacobian, InBlocks) else 0)
    validation.check_nonnegative("rtol", rtol)
    return _fit(residuals, jacobian, start, box, rtol, layout, watch, bool(absolute_sigma))


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
def _fit(
    residuals: Residuals,
    jacobian: Jacobian,
    start: Array,
    box: Box | None,
    rtol: Array,
    layout: Layout,
    watch: Watch,
    absolute_sigma: bool,
) -> LeastSquaresResult:
    rtol = jnp.asarray(rtol, start.dtype)
    expand = functools.partial(_local, residuals.within(box), jacobian, rtol)
    loop = functools.partial(converge, expand, start, box, rtol, watch, layout.params)
    found = without_derivatives(functools.partial(loop, getattr(jacobian, "first_damping", None)))

    def gradient(point: Array) -> Array:
        linear = linearize(lambda x: (residuals.values(x), None), point)
        return linear.pull_alone(residuals.weighed(point, jnp.ones_like(rtol))[1].gradient)

    at_bound = jnp.zeros_like(start, bool) if box is None else box.touches(found.point)
    # A model such as x·log x has no value on its bound, but only a limit.
    defined, smooth = (
        residuals.within(where_singular(box, fn, found.point)) for fn in (residuals.cost, gradient)
    )
    solved = Solved(smooth, jacobian, found.point, ~at_bound, absolute_sigma)
    helper = solved if isinstance(jacobian, InBlocks) else None
    point = with_derivatives(found.point, gradient, box, found.status, helper)
    covariance: Covariance | Solved = dataclasses.replace(solved, point=point)
    if not isinstance(jacobian, InBlocks | ByProducts):
        covariance = _covariance(smooth, jacobian, point, ~at_bound, absolute_sigma)
    values = confined(residuals.fn, defined.box)(point, residuals.batch)
    return LeastSquaresResult(
        params=layout.params(point),
        status=found.status,
        steps=found.steps,
        cost=defined.cost(point),
        residuals=values,
        at_bound=jax.tree.map(lambda flag: flag != 0, layout.params(at_bound.astype(point.dtype))),
        history=found.history,
        _covariance=covariance,
        _errors=covariance.errors() if isinstance(covariance, Covariance) else None,
        _has_met_bound=at_bound if box is None else at_bound & jnp.less(*box),
        _flaw=without_derivatives(lambda: _flaw(smooth, jacobian, point)),
    )


def _widened(leaf: Any) -> Any:
    """Unlike `trees.widen`, this leaves a NumPy array open to inspection inside `jit`."""
    return leaf.astype(trees.widened_dtype(leaf)) if validation.is_array(leaf) else leaf


def _local(residuals: Residuals, jacobian: Jacobian, rtol: Array, point: Array) -> Local:
    values, weighing, unit = residuals.weighed(point)

    def evaluate(end: Array) -> tuple[Array, Array]:
        values, weighing, _ = residuals.weighed(end, unit)
        return values, weighing.cost

    linear, none = jacobian.linearized(residuals, point, weighing, unit), jnp.zeros_like(unit)
    stake = trees.contract(weighing.gradient, weighing.gradient) / 2
    local = gauss_newton.local_model(
        linear, point, values, weighing.cost, unit, evaluate, residuals.epsilon, none, stake
    )
    return jacobian.adapted(local, rtol) if isinstance(jacobian, InBlocks) else local


def _covariance(
    residuals: Residuals, jacobian: Jacobian, point: Array, is_free: Array, is_absolute: bool
) -> Covariance:
    _, weighing, unit = residuals.weighed(point)
    unweighted = weighing._replace(weights=jnp.ones_like(weighing.weights))
    if isinstance(jacobian, InParts):
        jacobian = dataclasses.replace(jacobian, is_weighted=False)
    linear = jacobian.linearized(residuals, point, unweighted, unit)
    assert isinstance(linear.system, Triangle)
    root, blind, rank = covariance_from(linear.system, is_free, residuals.epsilon)
    spread = noise_of(residuals.loss, weighing, linear.rows, rank, unit, is_absolute)
    is_finite = trees.all_finite((linear.system.matrix, weighing.cost))
    return Covariance(root, jnp.where(is_finite, blind, 0), jnp.where(is_finite, spread, jnp.nan))


def _flaw(residuals: Residuals, jacobian: Jacobian, point: Array) -> Any:
    """Return the first row that counts and is not finite, and −1; or the row and column in J."""
    is_bad = ~jnp.isfinite(residuals.values(point))
    place = jnp.stack([jnp.where(is_bad.any(), jnp.argmax(is_bad), -1), -1])
    if isinstance(jacobian, Whole):
        are_bad = ~jnp.isfinite(columns_of(residuals.values, point)[0])
        # A tangent of zero times ∞ spoils the other columns of a row, but those have been mended.
        column, row = jnp.unravel_index(jnp.argmax(are_bad), are_bad.shape)
        place = jnp.where(are_bad.any() & ~is_bad.any(), jnp.stack([row, column]), place)
    return place
