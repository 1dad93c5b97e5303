"""The variance of each output of a linearized model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from curvature._core import sharding, trees
from curvature._core.basis import PRODUCTS_AT_ONCE, images_of_basis, shaped_as
from curvature._core.convolutions import with_fast_convolutions
from curvature._core.linearize import linearize
from curvature._core.precision import full_precision
from curvature._core.probes import gaussian_like
from curvature._core.problem import Outputs, Problem
from curvature._core.split import Part, example_counts, map_examples, varying_as
from curvature._core.trees import PyTree
from curvature._operators.output_space import half_square
from curvature._structured.form import Form

# The rows of J that are held at one time have at most this many entries, if one row has fewer.
_ENTRIES_AT_ONCE = 2**22
_MAX_ROWS_AT_ONCE = 256


@full_precision()
def predict(
    forward_fn: Callable[..., PyTree],
    params: PyTree,
    context: Any,
    precision: Form,
    microbatch_size: int | None,
    batch: PyTree,
) -> tuple[PyTree, PyTree]:
    """Return the outputs and diag(JK⁻¹Jᵀ), which is zero for integer outputs."""
    # Under shard_map, a cotangent pass would otherwise add up the rows of J from all devices.
    params = varying_as(params, (batch, context))
    options: dict[str, Any] = {
        "batch": batch,
        "context": context,
        "microbatch_size": microbatch_size,
    }
    problem = Problem(forward_fn, half_square, params, reduction="sum", **options)
    rows_at_once = min(max(_ENTRIES_AT_ONCE // precision.shape[0], 1), _MAX_ROWS_AT_ONCE)
    probe = gaussian_like(jax.random.key(0, impl="threefry2x32"), problem.params)

    def variances(batch: PyTree) -> tuple[Outputs, Outputs]:
        """Also return J·probe, by which two ways to run the model are compared."""
        model = linearize(lambda params: problem.forward(params, batch), problem.params)

        def variance(unit: Outputs) -> Array:
            return precision._variance_along(model.pull(unit))

        entries = images_of_basis(variance, model.value, min(rows_at_once, PRODUCTS_AT_ONCE))
        return shaped_as(entries[:, 0], model.value), model.push(probe)

    def on_part(part: Part, *, by_example: bool) -> tuple[PyTree, PyTree]:
        model = linearize(lambda params: problem.forward(params, part.batch), problem.params)

        def together() -> Outputs:
            return variances(part.batch)[0]

        if by_example:
            width = min(trees.size(model.value) // len(model.value[0]), PRODUCTS_AT_ONCE)
            stacked = map_examples(variances, part.batch, max(rows_at_once // width, 1))
            rows = jax.tree.map(lambda leaf: leaf[:, 0], stacked)
            alone, tangents = sharding.like(rows, (model.value, model.value))
            # Batch norm and dropout give an example other derivatives alone than in its batch.
            expected = model.push(probe)
            missed = trees.norm(trees.subtract(tangents, expected))
            is_same = missed <= trees.epsilon(expected) ** 0.5 * trees.norm(expected)
        found = lax.cond(is_same, lambda: alone, together) if by_example else together()
        return model.aux(model.value), trees.zeros_like(model.aux)(found)

    if not _has_a_row_for_each_example(problem):
        return with_fast_convolutions(lambda: on_part(problem.split.whole(), by_example=False))
    return with_fast_convolutions(
        lambda: problem.split.concatenate(lambda part: on_part(part, by_example=True))
    )


def _has_a_row_for_each_example(problem: Problem) -> bool:
    def outputs(batch: PyTree) -> list[Array]:
        values, rebuild = problem.forward(problem.params, batch)
        return list(map(jnp.asarray, jax.tree.leaves(rebuild(values))))

    batch = problem.split.batch
    if len(set(example_counts(batch).values())) != 1:
        return False
    together = jax.eval_shape(lambda: outputs(batch))
    try:
        alone = jax.eval_shape(lambda: map_examples(outputs, batch, 1))
    except Exception:
        # The model is the user's, and may refuse a batch of one in any way.
        return False
    pairs = zip(alone, together, strict=True)
    return all(each.shape == (*whole.shape[:1], 1, *whole.shape[1:]) for each, whole in pairs)
