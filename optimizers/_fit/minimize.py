"""Minimizing a function, or the objective of an optimizer, until it has converged."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from curvature.extend import PyTree, Split, compiled, memory_budget, trees, validation, varying_as
from curvature.preconditioners import ParameterSpace
from optimizers._curvatures import GaussNewton, Hessian
from optimizers._fit.implicit import with_derivatives, without_derivatives
from optimizers._fit.inputs import Layout, as_data, as_start, flat
from optimizers._fit.loops import Callback, Minimum, Watch
from optimizers._fit.recorded import Recorded, full_precision
from optimizers._fit.smooth import Function, LossOfOutputs
from optimizers._fit.trust_region import converge
from optimizers._fit.updates import run_updates
from optimizers._hessian_free import DEFAULT_PARTS
from optimizers._model import as_update
from optimizers._objective import Objective
from optimizers._problems.bounds import Bounds, Box, checked_box
from optimizers._update import Call, call_within


class FitResult(NamedTuple):
    """The outcome of `minimize`.

    Attributes:
        params: The last parameters.
        state: The optimizer's last state, or None for a function.
        status: A `curvature.Status`. Only `CONVERGED` is a minimum. A start outside bounds that
            were traced gives `NON_FINITE`, with NaN parameters.
        steps: The number of steps.
        history: The objective after each step, then NaN up to `max_steps`.
    """

    params: PyTree
    state: PyTree
    status: Array
    steps: Array
    history: Array | None = None


def minimize(
    optimizer: Callable[..., Array] | optax.GradientTransformationExtraArgs,
    params: PyTree,
    *,
    batch: PyTree = None,
    context: Any = None,
    bounds: Bounds | None = None,
    max_steps: int = 1000,
    rtol: ArrayLike | None = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> FitResult:
    """Find a local minimum of a smooth function, or of an optimizer's objective on one batch.

    A function gets damped Newton steps on its exact Hessian, which is factored or solved by
    conjugate gradient, whichever costs less. They leave saddles.

    A plain `hessian_free` whose matrix can be factored takes the steps of `least_squares`, on its
    own curvature. With parts, a rate or wrappers of your own, or a larger problem, its updates run
    until they stall and an undamped solve confirms the minimum.

    `params` can be differentiated in either mode, with respect to the batch, the bounds and all
    that the functions close over, by the implicit function theorem with the full Hessian. The
    derivatives are NaN unless the fit has converged. The state counts as a constant.

    >>> import jax.numpy as jnp
    >>> import optimizers
    >>> print(f"{optimizers.minimize(lambda x: x**4 - 4 * x**2, 0.1).params:.4f}")
    1.4142

    Args:
        optimizer: A function `(params, batch) -> scalar`, or `(params)` without a batch. Or else
            `hessian_free` or `martens_hessian_free`, alone or inside optax's wrappers.
        params: The starting point.
        batch: The data.
        context: Passed on as the keyword `context`.
        bounds: As in `least_squares`. The function is never evaluated outside them.
        max_steps: The budget.
        rtol: As in `least_squares`.
        callback: `(step, params, objective)`, called on the host after each step. True ends it.
        progress: Whether to print the objective after each step.
    """
    params = validation.checked_params(given := as_start(params))
    box, keywords = checked_box(bounds, given), {"batch": as_data(batch), "context": context}
    watch = Watch.of(max_steps, callback, progress)
    rtol = trees.epsilon(params) ** 0.5 if rtol is None else rtol
    validation.check_nonnegative("rtol", rtol)
    rtol = jnp.asarray(rtol, trees.scalar_dtype(params))

    def by_trust_region(problem: Callable[[Layout, Array], Any]) -> Minimum:
        layout, start = Layout.of(params), flat(params)
        if jax.sharding.get_abstract_mesh().manual_axes:
            start = varying_as(start, (problem(layout, start), box))
        return _fit(
            problem(layout, start),
            start,
            box and Box(*map(trees.flatten, box)),
            rtol,
            layout,
            watch,
        )

    with full_precision():
        if not hasattr(optimizer, "update"):
            found = by_trust_region(functools.partial(_as_function, optimizer, keywords))
            return FitResult(found.point, None, found.status, found.steps, found.history)
        call = call_within(optimizer, params, **keywords)
        if call.optimizer.balance is not None:
            raise ValueError(
                "With balance, the objective changes at every step, so there is no one minimum to "
                "converge to. Call update in a loop, or leave balance out."
            )
        if optimizer.update != call.optimizer.update or not _is_factored(call, params):
            run = functools.partial(
                run_updates, optimizer, call, params, box, rtol, watch, keywords
            )
            return compiled(lambda: _by_updates(run, call, params, box))()
        found = by_trust_region(functools.partial(_as_problem, call.objective))
    state = call.optimizer.init(params)
    loss = jnp.nanmin(found.history).astype(state.info.loss.dtype)
    state = state._replace(count=found.steps, info=state.info._replace(loss=loss))
    return FitResult(found.point, state, found.status, found.steps, found.history)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _fit(
    problem: Function | LossOfOutputs,
    start: Array,
    box: Box | None,
    rtol: Array,
    layout: Layout,
    watch: Watch,
) -> Minimum:
    local = problem.within(box).local
    found = without_derivatives(lambda: converge(local, start, box, rtol, watch, layout.params))
    return found._replace(
        point=layout.params(with_derivatives(found.point, problem.gradient, box, found.status))
    )


def _by_updates(
    run: Callable[[], tuple[Minimum, PyTree]], call: Call, params: PyTree, box: Box | None
) -> FitResult:
    found, state = without_derivatives(run)

    def gradient(point: PyTree) -> PyTree:
        objective = dataclasses.replace(call.objective, grads=None)
        return objective.local_model(as_update(point, params), jax.random.key(0)).gradient

    point = with_derivatives(trees.to_real(found.point), gradient, box, found.status)
    return FitResult(as_update(point, params), state, found.status, found.steps, found.history)


def _is_factored(call: Call, params: PyTree) -> bool:
    """Tell whether the optimizer was left to choose its own steps, and they can be exact."""
    own, options = call.optimizer, call.objective.split_options
    is_unit_rate = isinstance(own.learning_rate, int | float) and own.learning_rate == 1
    is_usual = dataclasses.replace(own.parts, curvature=GaussNewton()) == DEFAULT_PARTS
    is_usual &= is_unit_rate and own.init_damping is None
    is_whole = options["microbatch_size"] is None and options["axis_name"] is None
    is_wide = all(x.dtype == trees.widened_dtype(x) for x in jax.tree.leaves(params))
    if not (
        is_usual and is_whole and is_wide and own.parts.curvature in (GaussNewton(), Hessian())
    ):
        return False
    plan = own.plan(call.objective, params, same_batch=True)
    shapes = plan.shapes
    if own.parts.curvature == Hessian() or shapes.outputs == 1:
        return True
    fits = shapes.outputs * shapes.parameters * shapes.itemsize <= memory_budget()
    return plan.choice.solver == ParameterSpace() and fits


def _as_function(
    fn: Callable[..., Array], keywords: dict[str, Any], layout: Layout, start: Array
) -> Function:
    if not callable(fn):
        raise TypeError(f"optimizer is {fn!r}. Pass a function of the parameters, or hessian_free.")
    arguments = () if keywords["batch"] is None else (Split(keywords["batch"], None, None).batch,)
    context = {} if keywords["context"] is None else {"context": keywords["context"]}

    def value(point: Array) -> Array:
        result = fn(layout.argument(point), *arguments, **context)
        if not jax.tree_util.all_leaves([result]) or jnp.ndim(result) or trees.is_complex(result):
            raise ValueError(
                f"The function returned {jax.tree.map(jax.typeof, result)}, not one real number. "
                "For residuals, use least_squares."
            )
        return jnp.asarray(result, point.dtype)

    recorded = Recorded(value)
    jax.eval_shape(lambda: recorded(start))
    return Function(recorded)


def _as_problem(objective: Objective, layout: Layout, start: Array) -> Function | LossOfOutputs:
    problem = objective.problem(layout.params(start))
    decay = objective.flat_decay(problem.params)

    def forward(point: Array) -> Any:
        return problem.forward(trees.unflatten(point, problem.params), problem.split.batch)

    def outputs(point: Array) -> Array:
        # Weight decay is a loss of further outputs, the parameters themselves.
        return trees.flatten([forward(point)[0], None if decay is None else point]).astype(
            point.dtype
        )

    def loss(values: Array, point: Array) -> Array:
        # Only outputs that are integers are taken from the point.
        like, rebuild = forward(lax.stop_gradient(point))
        given = rebuild(trees.unflatten(values[: trees.size(like)], like))
        total, weight = problem.loss(given, given, problem.split.whole())
        penalty = 0 if decay is None else jnp.sum(decay * values[trees.size(like) :] ** 2) / 2
        return (total / lax.stop_gradient(weight) + penalty).astype(point.dtype)

    # The Gauss-Newton matrix of one output has a rank of one at most.
    if (
        objective.curvature == Hessian()
        or trees.size(jax.eval_shape(lambda: forward(start)[0])) == 1
    ):
        whole = Recorded(lambda point: loss(outputs(point), point))
        jax.eval_shape(lambda: whole(start))
        return Function(whole)
    found = LossOfOutputs(Recorded(outputs), Recorded(loss))
    jax.eval_shape(lambda: found.loss(found.outputs(start), start))
    return found
