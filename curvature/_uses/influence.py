"""Which training examples a prediction owes its loss to."""

import contextlib
import dataclasses
import functools
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from curvature._core import trees
from curvature._core.closures import compiled, compiled_by_shape
from curvature._core.precision import full_precision
from curvature._core.problem import call_loss, checked_loss, without_aux
from curvature._core.split import AxisName, example_counts, map_examples
from curvature._core.trees import PyTree
from curvature._operators.dataset import Dataset, check_keeps_order, joined_over, progress_bar
from curvature._operators.matrices import gauss_newton
from curvature._operators.operator import Operator, loops_for
from curvature._operators.output_space import jacobian
from curvature._solvers.cg import Status, conjugate_gradient
from curvature._solvers.recycling import Directions, Solve, no_directions, solve_and_keep
from curvature._solvers.stopping import Residual
from curvature._structured.form import Form, built_by

# Rounding keeps a fresh residual above CG's own. Beyond this, it has left fewer than two digits.
_MAX_ROUNDING = 0.01
_SECONDS_BEFORE_BAR = 5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Influence:
    """The outcome of `influence`: a pytree, in which each field has a row for each query.

    Attributes:
        values: ∇ℓ(query)ᵀ (G + damping)⁻¹ ∇ℓ(example), with a column for each example. Training
            without one of N examples raises the query's loss by about that value / N. With a
            `(total, weight)` loss, the example's fraction of all weight takes the place of 1 / N.
        residual_norms: ‖b − Ax‖ / ‖b‖ of the query's solve, from a fresh product.
        converged: Whether the solve met `rtol`, and rounding left it at least two digits.
        iterations: How many products it took.
    """

    values: Array
    residual_norms: Array
    converged: Array
    iterations: Array


@full_precision()
def influence(
    forward_fn: Callable[..., PyTree],
    loss_fn: Callable[..., Any],
    params: PyTree,
    *,
    batch: PyTree,
    queries: PyTree,
    key: Array,
    damping: ArrayLike = 1e-3,
    form: Callable[..., Form] | Literal["recycled"] | None = "recycled",
    rtol: ArrayLike = 1e-6,
    max_iterations: int = 1000,
    progress: bool | None = None,
    has_aux: bool = False,
    context: Any = None,
    microbatch_size: int | None = None,
    axis_name: AxisName = None,
) -> Influence:
    """Return the influence of each training example on each query's loss (Koh and Liang, 2017).

    ℓ is what `loss_fn` returns for an example alone, and G the mean of the examples' Gauss-Newton
    matrices, weighted if the loss is (total, weight). Each query costs a solve and a tangent pass
    over the data, in full precision. No example's gradient is formed. A solve that does not
    converge gives a warning, except under `jit`. The other options are those of `gauss_newton`.

    Args:
        forward_fn: `(params, batch) -> outputs`, each with the examples on its leading axis.
        loss_fn: `(outputs, batch) -> loss`. It must not couple the examples.
        params: The trained parameters. To use only some, leave the others in `context`.
        batch: The training examples, as one batch or a `Dataset` that keeps its order.
        queries: Examples of the same kind. With `axis_name`, every device has all of them.
        key: For the form.
        damping: Added to G. Include the weight decay of the training.
        form: What speeds up the solves. It changes the cost, not the answer. "recycled" keeps up to
            256 MiB of search directions, which no later iteration or query searches again. One of
            the four forms, or another function `(operator, key=) -> Form`, preconditions CG. None
            is plain CG.
        rtol: A solve stops when ‖b − Ax‖ ≤ rtol·‖b‖.
        max_iterations: The budget of each solve.
        progress: Whether to show a bar, which needs tqdm. None shows one after 5 seconds if it can.
    """
    rule = Residual(rtol=rtol, max_iterations=max_iterations)
    check_keeps_order(batch, "a column")
    check_keeps_order(queries, "a row")
    batches = queries._read() if isinstance(queries, Dataset) else [queries]
    count = sum(_count_examples(each, "queries") for each in batches)
    loss_fn = without_aux(loss_fn) if has_aux else loss_fn
    by_example = functools.partial(_totals_and_weights, loss_fn, context)
    options: dict[str, Any] = {"context": context, "microbatch_size": microbatch_size}

    def mean_loss(outputs: PyTree, batch: PyTree) -> tuple[Array, Array]:
        totals, weights = by_example(outputs, batch)
        return totals.sum(), weights.sum()

    def losses(params: PyTree, batch: PyTree, **keywords: Any) -> Array:
        totals, weights = by_example(forward_fn(params, batch, **keywords), batch)
        return totals / lax.stop_gradient(jnp.where(weights == 0, 1, weights))

    @compiled_by_shape
    def gradient(index: Array, queries: PyTree) -> PyTree:
        rows = jacobian(losses, params, batch=queries, **options)
        return rows.T._apply_in_own_dtypes(jax.nn.one_hot(index, rows.shape[0]))

    @compiled_by_shape
    def slopes(direction: PyTree, batch: PyTree) -> Array:
        rows = jacobian(losses, params, batch=batch, axis_name=axis_name, **options)
        return rows._apply(direction)

    matrix = gauss_newton(
        forward_fn, mean_loss, params, batch=batch, damping=damping, axis_name=axis_name, **options
    )
    directions = precondition = None
    if form == "recycled":
        directions = no_directions(trees.to_real(matrix.like), count * rule.max_iterations)
    elif form is not None:
        precondition = compiled_by_shape(built_by(form, matrix, key).solve)

    def answer(
        report: Callable[[Array], None], queries: PyTree, kept: Directions | None, index: Array
    ) -> tuple[Directions | None, Influence]:
        b = gradient(index, queries)
        result, kept = _solve(matrix, b, kept, precondition, rule, lambda: report(index))
        missing, norm = trees.norm(trees.subtract(b, matrix(result.solution))), trees.norm(b)
        residual = missing / jnp.where(norm == 0, 1, norm)
        converged = (result.status == Status.CONVERGED) & (residual <= rtol + _MAX_ROUNDING)
        values = joined_over(batch, functools.partial(slopes, result.solution))
        # CG's last finite iterate would pass for an answer.
        values = jnp.where(result.status == Status.NON_FINITE, jnp.nan, values)
        return kept, Influence(
            values=values,
            residual_norms=residual,
            converged=converged,
            iterations=result.iterations,
        )

    def answer_all(queries: PyTree) -> Influence:
        nonlocal directions
        count = _count_examples(queries, "queries")
        # Under the caller's jit, the work would begin only after the bar has closed.
        is_traced = isinstance(jnp.zeros(()), jax.core.Tracer) or axis_name is not None
        with _reporter(False if is_traced else progress, count) as report, loops_for(matrix):

            def run() -> tuple[Directions | None, Influence]:
                step = functools.partial(answer, report, queries)
                return lax.scan(step, directions, jnp.arange(count))

            directions, scores = run() if matrix._is_streamed else compiled(run)()
        return scores

    scores = joined_over(queries, answer_all)
    if not isinstance(scores.converged, jax.core.Tracer) and not scores.converged.all():
        warnings.warn(
            f"The solves of {int((~scores.converged).sum())} queries did not converge, with "
            f"relative residuals up to {scores.residual_norms.max():.2g}. Raise damping or "
            "max_iterations, or use float64.",
            stacklevel=3,
        )
    return scores


def _solve(
    matrix: Operator,
    b: PyTree,
    kept: Directions | None,
    solve_form: Callable[[PyTree], PyTree] | None,
    rule: Residual,
    report: Callable[[], None],
) -> tuple[Solve, Directions | None]:
    if kept is not None:
        like = matrix.like
        on_pairs = Operator(
            lambda x: trees.to_real(matrix._apply(trees.from_real(x, like))), like=trees.to_real(b)
        )._built_from(matrix)
        found, kept = solve_and_keep(on_pairs, trees.to_real(b), kept, rule, report)
        return found._replace(solution=trees.from_real(found.solution, like)), kept

    def precondition(residual: PyTree) -> PyTree:
        report()
        return solve_form(residual) if solve_form else residual

    result = conjugate_gradient(matrix, b, preconditioner=precondition, stopping_rule=rule)
    return Solve(result.solution, result.iterations, result.status), None


def _totals_and_weights(
    loss_fn: Callable[..., Any], context: Any, outputs: PyTree, batch: PyTree
) -> tuple[Array, Array]:
    """Call the loss on each example alone. One that is a scalar has the weight 1."""
    count = _count_examples(batch, "batch")
    if set(example_counts(outputs).values()) != {count}:
        raise ValueError(
            f"influence needs the {count} examples on the leading axis of every output, but "
            f"forward_fn returned the shapes {jax.tree.map(jnp.shape, outputs)}. Move them there."
        )

    def alone(example: tuple[PyTree, PyTree]) -> tuple[Array, Array]:
        total, weight = checked_loss(call_loss(loss_fn, *example, context))
        return trees.widen((total, jnp.ones_like(total) if weight is None else weight))

    return map_examples(alone, (outputs, batch))


def _count_examples(batch: PyTree, name: str) -> int:
    lengths = set(example_counts(batch).values())
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            f"{name} needs one or more examples on a common leading axis, but its leaves have the "
            f"lengths {sorted(lengths)}. Keep that axis for a single example, and move shared "
            "arrays into context."
        )
    return lengths.pop()


@contextlib.contextmanager
def _reporter(progress: bool | None, count: int) -> Iterator[Callable[[Array], None]]:
    """Yield a function that a solve calls at each iteration, with the number of its query."""
    if progress is False or (progress is None and not importlib.util.find_spec("tqdm")):
        yield lambda index: None
        return
    delay = 0 if progress else _SECONDS_BEFORE_BAR
    with progress_bar()(desc="influence", unit=" products", delay=delay, leave=False) as bar:

        def show(index: Array) -> None:
            bar.set_postfix_str(f"query {int(index) + 1} of {count}", refresh=False)
            bar.update()

        yield functools.partial(jax.debug.callback, show)
        jax.effects_barrier()
