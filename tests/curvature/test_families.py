import jax
import numpy as np
import pytest

import curvature
from tests.families import FAMILIES
from tests.oracles import flat
from tests.training import dense_model

pytestmark = pytest.mark.usefixtures("float64")


def dense_matrix(family, batch):
    return dense_model(
        lambda params: family.forward_fn(params, batch),
        lambda outputs: family.loss_fn(outputs, batch),
        family.params,
    )[1]


def product(family, vector, **options):
    def multiply(params, batch, vector):
        return curvature.gvp(
            family.forward_fn, family.loss_fn, params, vector, batch=batch, **options
        )

    return jax.jit(multiply)(family.params, family.batch, vector)


def random_vector(family):
    return np.random.default_rng(0).normal(size=flat(family.params).size)


# The quick tests of test_products.py have small models of these kinds.
COVERED = "classifier", "conv_autoencoder", "rnn", "transformer", "wide_resnet"


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow) if n in COVERED else n for n in FAMILIES]
)
def test_the_product_equals_the_dense_matrix(name):
    family = FAMILIES[name](dtype="float64")
    vector = random_vector(family)
    expected = dense_matrix(family, family.batch) @ vector
    np.testing.assert_allclose(product(family, vector), expected, rtol=1e-10, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "wide_resnet"])
def test_micro_batches_do_not_change_the_product(name):
    family = FAMILIES[name](dtype="float64")
    vector = random_vector(family)
    expected = dense_matrix(family, family.batch) @ vector
    found = product(family, vector, microbatch_size=4)
    np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-10)


def test_a_graph_with_nodes_and_edges_on_the_leading_axis_is_refused_micro_batches():
    family = FAMILIES["graph_network"](dtype="float64")
    graph = jax.tree.map(lambda leaf: np.asarray(leaf)[0], family.batch)

    def forward_fn(params, graph):
        return family.forward_fn(params, jax.tree.map(lambda leaf: leaf[None], graph))[0]

    family = family._replace(forward_fn=forward_fn, batch=graph)
    with pytest.raises(ValueError, match=r"microbatch_size.*'edge_mask'\] has 7.*'nodes'\] has 4"):
        product(family, random_vector(family), microbatch_size=2)
