"""How the spectral tools run an operator: on flat real vectors, in one compiled program."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from curvature._core.closures import with_arrays_exposed
from curvature._operators.operator import Operator, loops_for

FlatProduct = Callable[[Array], Array]
Result = TypeVar("Result")


def run_flat(
    algorithm: Callable[[FlatProduct, Array], Result], operator: Operator, key: Array
) -> Result:
    """Return `algorithm(product, key)`. The product is a pytree of the arrays that it needs."""
    if operator._is_streamed:
        with loops_for(operator):
            return algorithm(jax.tree_util.Partial(_remembering(operator._apply_flat)), key)
    # In reverse mode, a loop would otherwise keep the activations of all its products.
    recomputed = jax.checkpoint(lambda vector: operator._apply_flat(vector), prevent_cse=False)
    product = with_arrays_exposed(recomputed, operator._flat_example())
    return jax.jit(algorithm)(product, key)


def _remembering(product: FlatProduct) -> FlatProduct:
    """matfree's short recurrence asks for each product twice, and only XLA would merge the two."""
    last: list[Array] = []

    def remembered(vector: Array) -> Array:
        if not (last and jnp.array_equal(vector, last[0])):
            last[:] = vector, product(vector)
        return last[1]

    return remembered
