"""What descent carries between steps. Saved states depend on these names and their order."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from curvature.extend import PyTree, marked_varying, sharding, trees, varying_axes
from optimizers._descent import lengths
from optimizers._descent.layers import Layers
from optimizers._descent.layout import layout_of
from optimizers._descent.sizes import Sizes
from optimizers._descent.stacks import Stacks


class OfLayers(NamedTuple):
    """Arrays with a number for each layer of each leaf.

    Attributes:
        sizes: Of its gradients.
        squares: The running mean square of its whitened momentum.
        walk: The mean square that its `travel` would have, were its gradients mere noise.
        gain: A factor on its steps, above 1 only while its gradient stays as it is.
        start: See `Start`.
        survey: See `Survey`.
    """

    sizes: Sizes
    squares: Array
    walk: Array
    gain: Array
    start: lengths.Start
    survey: lengths.Survey


class Learned(NamedTuple):
    """What the steps have learned. The four trees are like the parameters, and shard as they do.

    Attributes:
        steps: The number of finite gradients.
        momentum: The running mean of the gradients, in their usual size.
        travel: The sum of the recent steps at a learning rate of 1, in each layer's unit.
        left: The left factors; see `Layout.factor_shapes`.
        right: The right factors.
        layers: Small, and the same on all devices.
    """

    steps: Array
    momentum: PyTree
    travel: PyTree
    left: PyTree
    right: PyTree
    layers: OfLayers


def init(params: PyTree) -> Learned:
    leaves, structure = jax.tree.flatten(trees.widen(params))
    # Along an axis on which every leaf differs, the devices may well train unrelated models.
    axes = list(map(varying_axes, leaves))
    own_axes = frozenset.intersection(*axes) if axes else frozenset()

    def zeros(leaf: Array) -> list[Array]:
        factors = layout_of(leaf.shape).factor_shapes() if leaf.size else [leaf.shape] * 2
        arrays = (sharding.zeros(shape, like=leaf) for shape in (leaf.shape, leaf.shape, *factors))
        return [marked_varying(array, varying_axes(leaf)) for array in arrays]

    of_leaves = list(map(zeros, leaves))
    shaped = (jax.tree.unflatten(structure, [arrays[i] for arrays in of_leaves]) for i in range(4))
    # optax.masked may leave nothing, and optax.tree_map_params passes an empty tree.
    filled = leaves if trees.size(leaves) else [jnp.zeros(())]
    small = sharding.automatic(functools.partial(_first_of_layers, own_axes), filled)
    steps, small = jax.tree.map(
        lambda array: marked_varying(array, own_axes), (jnp.zeros((), jnp.int32), small)
    )
    return Learned._make((steps, *shaped, small))


@functools.partial(jax.jit, static_argnums=0)
def _first_of_layers(own_axes: frozenset, leaves: list[Array]) -> OfLayers:
    stacks = Stacks.of(leaves)
    layers = Layers.of(stacks.layouts, leaves := stacks.gather(leaves), own_axes)
    start = lengths.start_of(layers, layers.matrices(leaves))
    start = jax.tree.map(lambda array: array[np.argsort(stacks.order)], start)
    zeros = jnp.zeros_like(start.unit)
    sizes = Sizes(zeros, zeros)
    return OfLayers(sizes, zeros, zeros, zeros + 1, start, lengths.first_survey(start))
