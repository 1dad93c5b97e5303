"""Memory and traffic, as XLA reports them for programs that are compiled but never run."""

import collections
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import curvature
import optimizers
from curvature.extend import trees
from curvature.preconditioners import Automatic, Diagonal, Kronecker, Nystrom, SquaredGradients
from tests import parallel
from tests.collectives import collectives
from tests.parallel import forward, masked_loss

MODES = parallel.modes(devices=4)
INPUTS, HIDDEN, CLASSES = 96, 256, 10
PARAMS = jax.tree.map(np.float32, parallel.make_params(0, INPUTS, HIDDEN, CLASSES))
SIZE = sum(leaf.size for leaf in PARAMS.values())
# Losses, weights and small Gram matrices.
FEW = 64
# Exact preconditioners have a memory budget in place of the bounds that these must keep.
BESIDES_KRONECKER = [
    pytest.param(value, id=type(value).__name__, marks=pytest.mark.slow)
    for value in (Diagonal(), SquaredGradients(), Nystrom(rank=8), None)
]


def make_batch(examples):
    return jax.tree.map(np.float32, parallel.make_batch(examples, 0, INPUTS, CLASSES))


def compile_in(mode, fn, batch):
    if mode == "one_device":
        return jax.jit(fn).lower(PARAMS, batch).compile()
    return MODES[mode].compile(fn, PARAMS, batch)


def step_of(optimizer):
    def step(params, state, batch):
        updates, state = optimizer.update(None, state, params, batch=batch)
        return optax.apply_updates(params, updates), state

    return step


@functools.cache
def compiled_step(
    mode_name, examples, microbatch_size=None, preconditioner=Kronecker(iterations=2)
):
    mode, batch = MODES[mode_name], make_batch(examples)
    options = dict(microbatch_size=microbatch_size, axis_name=mode.axis_name)
    optimizer = optimizers.hessian_free(
        forward, masked_loss, preconditioner=preconditioner, **options
    )
    step = step_of(optimizer)
    if mode_name == "one_device":
        return jax.jit(step).lower(PARAMS, jax.eval_shape(optimizer.init, PARAMS), batch).compile()
    with mode.context():
        params, batch = mode.place(PARAMS, batch)
        jitted = mode.jit(lambda both, batch: step(*both, batch))
        return jitted.lower((params, optimizer.init(params)), batch).compile()


def temporaries(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("mode", "microbatch_size"),
    [
        ("shard_map", 4),
        pytest.param("auto_batch", None, marks=pytest.mark.slow),
        pytest.param("explicit_batch", None, marks=pytest.mark.slow),
    ],
)
def test_a_step_all_reduces_the_parameters_twice_and_once_for_each_iteration(mode, microbatch_size):
    found = collectives(compiled_step(mode, 32, microbatch_size))
    assert {collective.kind for collective in found} == {"all-reduce"}
    entries = collections.Counter()
    for collective in found:
        entries[collective.loop_depth] += collective.entries
    # Nothing is sent from the loop over micro-batches, which lies inside CG's.
    assert set(entries) == {0, 1}
    assert 2 * SIZE <= entries[0] < 2 * SIZE + FEW
    assert SIZE <= entries[1] < SIZE + FEW


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto_batch", "explicit_batch"])
def test_under_jit_a_product_all_reduces_the_parameters_once_for_each_micro_batch(mode):
    def product(params, batch):
        return curvature.gvp(forward, masked_loss, params, params, batch=batch, microbatch_size=8)

    found = collectives(compile_in(mode, product, make_batch(32)))
    assert {collective.kind for collective in found} == {"all-reduce"}
    assert SIZE <= sum(each.entries for each in found if each.loop_depth == 1) < SIZE + FEW


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "preconditioner"),
    [
        ("explicit_params", Kronecker()),
        ("auto_params", Kronecker()),
        ("auto_params", Kronecker(max_factor_size=HIDDEN - 1)),
        ("mixed_params", Kronecker()),
        ("auto_params", Diagonal()),
        ("auto_params", Nystrom(rank=3)),
        ("explicit_params", Nystrom(rank=3)),
    ],
)
def test_no_device_ever_holds_the_whole_of_a_sharded_leaf(mode, preconditioner):
    compiled = compiled_step(mode, 28, preconditioner=preconditioner)
    for leaf in ("first", "second"):
        rows, columns = PARAMS[leaf].shape
        whole = [f"{rows},{columns}]", f"{columns},{rows}]"]
        assert not [shape for shape in whole if shape in compiled.as_text()]
    # Kronecker needs a variance for each row and each column, and a factor, on every device.
    gathers = [found for found in collectives(compiled) if found.kind == "all-gather"]
    assert all(gather.entries <= HIDDEN or gather.entries == HIDDEN**2 for gather in gathers)


@pytest.mark.parametrize(
    "mode", ["one_device", "auto_batch", pytest.param("explicit_batch", marks=pytest.mark.slow)]
)
def test_a_products_memory_does_not_grow_with_the_batch(mode):
    def product(params, batch):
        return curvature.gvp(forward, masked_loss, params, params, batch=batch, microbatch_size=64)

    small, large = (compile_in(mode, product, make_batch(n)) for n in (1000, 10_000))
    assert temporaries(large) < 1.1 * temporaries(small)


@pytest.mark.slow
@pytest.mark.parametrize("preconditioner", [Kronecker(iterations=2), *BESIDES_KRONECKER])
def test_a_steps_memory_does_not_grow_with_the_batch(preconditioner):
    small, large = (compiled_step("one_device", n, 64, preconditioner) for n in (1024, 10_240))
    assert temporaries(large) < 1.1 * temporaries(small)


def assert_formula_holds(memory, shapes, activations, *, descends):
    """Check the formulas of docs/devices.md for a float32 step that returns (params, state)."""
    size = sum(map(math.prod, shapes))
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    of_descent = trees.size(jax.eval_shape(optimizers.kronecker_descent().init, params))
    assert of_descent <= max(4 * size, 2**22)
    factors = sum(n**2 for shape in shapes if len(shape) > 1 for n in shape if n <= 1024)
    state = memory.output_size_in_bytes / 4 - size - descends * of_descent
    of_kronecker = 0 if descends else 2 * factors + sum(map(sum, shapes))
    assert state == pytest.approx(size + of_kronecker, rel=0.01)
    assert 0.4 < memory.temp_size_in_bytes / 4 / (6 * size + factors + 5 * activations) < 1.5


def test_a_steps_memory_follows_the_documented_formula():
    memory = compiled_step("one_device", 1024, 64, Kronecker(iterations=2)).memory_analysis()
    shapes = [leaf.shape for leaf in PARAMS.values()]
    assert_formula_holds(
        memory, shapes, activations=64 * (INPUTS + HIDDEN + CLASSES), descends=False
    )


def step_memory(forward_fn, loss_fn, shapes, batch, **options):
    params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    optimizer = optimizers.hessian_free(forward_fn, loss_fn, **options)
    state = jax.eval_shape(optimizer.init, params)
    return jax.jit(step_of(optimizer)).lower(params, state, batch).compile().memory_analysis()


@pytest.mark.parametrize("preconditioner", [Automatic(), *BESIDES_KRONECKER])
def test_sixty_thousand_classes_need_under_thirty_times_the_logits(preconditioner):
    examples, classes = 256, 60_000
    memory = step_memory(
        lambda params, batch: jnp.tanh(batch["x"] @ params["hidden"]) @ params["head"],
        lambda z, batch: optax.softmax_cross_entropy_with_integer_labels(z, batch["y"]).mean(),
        {"hidden": (8, 16), "head": (16, classes)},
        {"x": np.zeros((examples, 8), "float32"), "y": np.zeros(examples, "int32")},
        preconditioner=preconditioner,
    )
    logits = 4 * examples * classes
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 30 * logits
    if isinstance(preconditioner, Automatic):
        assert_formula_holds(
            memory, [(8, 16), (16, classes)], examples * (8 + 16 + classes), descends=True
        )


@pytest.mark.slow
def test_a_million_embeddings_need_a_fixed_number_of_copies_of_the_table():
    rows, width = 1_000_000, 16
    memory = step_memory(
        lambda params, batch: jnp.tanh(params["table"][batch["id"]]) @ params["head"],
        lambda scores, batch: optax.sigmoid_binary_cross_entropy(scores, batch["y"]).mean(),
        {"table": (rows, width), "head": (width,)},
        {"id": np.zeros(256, "int32"), "y": np.zeros(256, "float32")},
    )
    assert_formula_holds(
        memory, [(rows, width), (width,)], activations=256 * (width + 1), descends=True
    )
