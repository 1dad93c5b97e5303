"""What tracing tells about a problem, with nothing compiled or run. Solvers are chosen by it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from curvature._core import trees
from curvature._core.problem import Outputs, Problem
from curvature._core.split import example_counts
from curvature._core.tracing import depends_on
from curvature._core.trees import PyTree

# A gradient makes a forward pass, and a cotangent pass that costs two.
_PASSES_PER_GRADIENT = 3


class Shapes(NamedTuple):
    """The sizes of a problem, over all devices.

    Attributes:
        parameters: Real numbers among the parameters.
        outputs: The same among the outputs.
        examples: The length of the batch's longest leaf.
        itemsize: Bytes of a number.
        gradient: The multiply-adds of one.
        has_rows: Whether each output has a row for each example of some leaf of the batch.
        has_residuals: Whether the loss judges the largest output that it reads with no target.
    """

    parameters: int
    outputs: int
    examples: int
    itemsize: int
    gradient: int
    has_rows: bool
    has_residuals: bool


def shapes_of(problem: Problem) -> Shapes:
    split = problem.split
    params, rebuilds = split.varying(problem.params), []

    def forward() -> tuple[Outputs, PyTree]:
        outputs, rebuild = problem.forward(params, split.batch)
        constants, structure = jax.tree.flatten(rebuild)
        rebuilds.append(structure)
        return outputs, constants

    traced, (outputs, constants) = jax.make_jaxpr(forward, return_shape=True)()
    lengths = set(example_counts(split.batch).values())
    examples = max([1, *(lengths or (len(each) for each in outputs if each.ndim))])

    def loss(index: int, own: Array, others: tuple[Outputs, PyTree, PyTree]) -> Array:
        rebuild = jax.tree.unflatten(rebuilds[0], others[1])
        moved = [own if i == index else each for i, each in enumerate(others[0])]
        part = split.whole()._replace(batch=others[2])
        return problem.loss(rebuild(moved), rebuild(others[0]), part)[0]

    def has_residuals() -> bool:
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), (outputs, constants))
        others = *split.varying(zeros), split.batch
        # A penalty on hidden states has no target either, so the largest output in use decides.
        for index in sorted(range(len(outputs)), key=lambda index: -outputs[index].size):
            of_own, own = functools.partial(loss, index), others[0][index]
            if depends_on(functools.partial(of_own, others=others), own) is not False:
                return depends_on(functools.partial(jax.grad(of_own), own), others) is False
        return False

    found: list[bool] = []
    jax.eval_shape(lambda: found.append(has_residuals()))
    return Shapes(
        parameters=trees.size(params),
        outputs=trees.size(outputs) * split.devices,
        examples=examples * split.devices,
        itemsize=trees.scalar_dtype(params).itemsize,
        gradient=_PASSES_PER_GRADIENT * _operations(traced) * split.devices,
        has_rows=all(each.ndim and len(each) in lengths for each in outputs),
        has_residuals=found[0],
    )


def gradient_operations(fn: Callable[[Array], Array], point: Array) -> int:
    return _PASSES_PER_GRADIENT * _operations(jax.make_jaxpr(fn)(point))


def _operations(program: Any) -> int:
    """Count the multiply-adds of products, and one for each entry of any other result."""
    total = 0
    for equation in getattr(program, "eqns", ()):
        options, name = equation.params, equation.primitive.name
        entries = sum(getattr(result.aval, "size", 0) for result in equation.outvars)
        if name == "dot_general":
            left = equation.invars[0].aval.shape
            entries *= math.prod(left[axis] for axis in options["dimension_numbers"][0][0])
        elif name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            entries *= kernel.size // kernel.shape[options["dimension_numbers"].rhs_spec[0]]
        inner = sum(map(_operations, jax.tree.leaves(options)))
        total += inner * (options["length"] if name == "scan" else 1) or entries
    return total
