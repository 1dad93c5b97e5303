"""How far each tile moves in a step, read once from the initial parameters."""

import jax
import jax.numpy as jnp
from jax import Array

from optimizers._descent.tiles import Stack, as_matrices
from optimizers._descent.whitening import mean_square

# For a model in which every matrix starts constant.
_FALLBACK_SPREAD = 0.1
# A layer that starts nearly at zero, such as a policy's head, must not stay there.
_LEAST_OVER_TYPICAL = 0.25
# One that starts at zero has all the way to go, as LoRA+ (Hayou et al., 2024) also found.
_CONSTANT_OVER_TYPICAL = 3.0
# Fine-tuning wants steps up to about ten times shorter than training from a random start.
_MAX_CAUTION = 10.0


def unit_lengths(stacks: list[Stack], leaves: list[Array]) -> list[Array]:
    """Return, for each stack, the lengths in which the steps of its tiles are measured.

    For a matrix that is the spread of its entries, which its initializer fitted to its role.
    Vectors, and matrices that start constant, take what is typical of the others.
    """
    matrices = [i for stack in stacks if not stack.is_vector for i in stack.members]
    measured = {i: _measure(leaves[i]) for i in matrices or [i for s in stacks for i in s.members]}
    typical = _geometric_mean([spread for spread, _ in measured.values()])
    typical_length = _geometric_mean([spread / caution for spread, caution in measured.values()])

    def of_tiles(stack: Stack, index: int) -> Array:
        spread, caution = measured[index]
        own = jnp.maximum(spread, _LEAST_OVER_TYPICAL * typical) / caution
        of_layers = jnp.where(spread > 0, own, _CONSTANT_OVER_TYPICAL * typical_length)
        return jnp.repeat(of_layers, stack.count(leaves[index]) // len(spread), axis=0)

    def of_stack(stack: Stack) -> Array:
        dtype = leaves[stack.members[0]].dtype
        if stack.is_vector:
            return typical_length.astype(dtype)
        # A tile's mean square counts its padding too.
        filled = mean_square(stack.gather([jnp.ones_like(leaf) for leaf in leaves]))
        lengths = jnp.concatenate([of_tiles(stack, index) for index in stack.members])
        return (lengths * jnp.sqrt(filled)).astype(dtype)

    with jax.numpy_dtype_promotion("standard"):
        return [of_stack(stack) for stack in stacks]


@jax.jit
def _measure(leaf: Array) -> tuple[Array, Array]:
    """Return each layer's spread, and how many times shorter it steps for being trained already.

    Training concentrates a matrix in a few directions. Independent entries of unit variance give
    WᵀW / rows a mean squared eigenvalue of 1 + columns / rows (Marchenko and Pastur, 1967).
    """
    layers = leaf.reshape(as_matrices(leaf.shape))
    layers = layers.mT if layers.shape[1] < layers.shape[2] else layers
    _, rows, columns = layers.shape
    # Starting from one entry leaves a constant matrix no rounding error to be mistaken for spread.
    shifted = layers - layers[:, :1, :1]
    centred = shifted - shifted.mean((1, 2), keepdims=True)
    spread = jnp.sqrt(mean_square(centred))
    standard = jnp.where(spread > 0, centred / spread, 0)
    gram = jnp.matmul(standard.mT, standard, precision="highest") / rows
    concentration = columns * mean_square(gram) / (1 + (columns + 1) / rows)
    # In a small matrix, chance alone concentrates by a few times 1 / rows.
    excess = concentration / (1 + 8 / rows)
    return spread, jnp.clip(excess**3, 1, _MAX_CAUTION)


def _geometric_mean(arrays: list[Array]) -> Array:
    with jax.numpy_dtype_promotion("standard"):
        values = jnp.concatenate([array.ravel() for array in arrays])
    mean = jnp.exp(jnp.mean(jnp.log(values), where=values > 0))
    return jnp.where(jnp.any(values > 0), mean, _FALLBACK_SPREAD)
