"""Teach a plain tanh RNN the addition problem of Hochreiter and Schmidhuber (1997).

Each time step shows a number from [0, 1] and a marker. Two steps are marked, one in the first tenth
of the sequence and one in the rest of its first half. After the last step the network must give
the mean of the two marked numbers. Training ends when fewer than 1% of 10,000 fresh problems are
off by more than 0.04. Compiling and scoring are off the clock.
"""

import argparse
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

import optimizers
from curvature.preconditioners import Kronecker

Params = dict[str, Array]
Batch = tuple[Array, Array]

TOLERANCE, TARGET, TEST_SIZE = 0.04, 0.01, 10_000
# The gradient of a long memory drowns in the noise of a small batch. The curvature does not.
BATCH_SIZE, CURVATURE_BATCH_SIZE, CG_ITERATIONS = 1024, 128, 20
ADAMS_BATCH_SIZE = 128


def problems(key: Array, count: int, length: int) -> Batch:
    number_key, first_key, second_key = jax.random.split(key, 3)
    numbers = jax.random.uniform(number_key, (count, length))
    tenth = max(length // 10, 1)
    first = jax.random.randint(first_key, (count,), 0, tenth)
    second = jax.random.randint(second_key, (count,), tenth, length // 2)
    markers = jax.nn.one_hot(first, length) + jax.nn.one_hot(second, length)
    return jnp.stack([numbers, markers], axis=-1), (numbers * markers).sum(axis=1) / 2


def initial_params(key: Array, units: int) -> Params:
    input_key, recurrent_key, output_key = jax.random.split(key, 3)
    # The number arrives at every step, so large weights on it would saturate the units.
    scales = jnp.array([[0.03], [0.3]])
    return {
        "input": scales * jax.random.normal(input_key, (2, units)),
        "recurrent": jax.random.orthogonal(recurrent_key, units),
        "bias": jnp.zeros(units),
        "output": jax.random.normal(output_key, (units,)) / units,
        "offset": jnp.array(0.5),
    }


def predict_with_states(params: Params, batch: Batch) -> tuple[Array, Array]:
    def advance(state: Array, inputs: Array) -> tuple[Array, Array]:
        state = jnp.tanh(inputs @ params["input"] + state @ params["recurrent"] + params["bias"])
        return state, state

    sequences, _ = batch
    start = jnp.zeros((len(sequences), len(params["bias"])))
    last, states = lax.scan(advance, start, sequences.swapaxes(0, 1))
    return last @ params["output"] + params["offset"], states


def predict(params: Params, batch: Batch) -> Array:
    return predict_with_states(params, batch)[0]


def squared_error(predictions: Array, batch: Batch) -> Array:
    return jnp.mean((predictions - batch[1]) ** 2) / 2


def hessian_free(strength: float) -> optax.GradientTransformationExtraArgs:
    return optimizers.hessian_free(
        predict_with_states,
        lambda outputs, batch: squared_error(outputs[0], batch),
        curvature=optimizers.StructuralDamping(lambda outputs: outputs[1], strength=strength),
        preconditioner=Kronecker(iterations=CG_ITERATIONS),
    )


class Result(NamedTuple):
    steps: int
    seconds: float
    squared_error: float
    failures: float


def main(
    *,
    strength: float = 1 / 30,
    adam_rate: float | None = None,
    seconds: float = 600.0,
    length: int = 100,
    units: int = 100,
    seed: int = 0,
) -> Result:
    """Train until the target or the time limit, and return the last score."""
    params_key, train_key, test_key = jax.random.split(jax.random.key(seed), 3)
    if adam_rate is None:
        optimizer, batch_size, steps_per_score = hessian_free(strength), BATCH_SIZE, 5
    else:
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(adam_rate))
        batch_size, steps_per_score = ADAMS_BATCH_SIZE, 200

    def loss(params: Params, batch: Batch) -> Array:
        return squared_error(predict(params, batch), batch)

    def step(params: Params, state: Any, count: int) -> tuple[Params, Any]:
        batch = problems(jax.random.fold_in(train_key, count), batch_size, length)
        part = jax.tree.map(lambda leaf: leaf[:CURVATURE_BATCH_SIZE], batch)
        grads = None if adam_rate is None else jax.grad(loss)(params, batch)
        updates, state = optimizer.update(grads, state, params, batch=batch, curvature_batch=part)
        return optax.apply_updates(params, updates), state

    @jax.jit
    def score(params: Params, count: int) -> tuple[Array, Array]:
        batch = problems(jax.random.fold_in(test_key, count), TEST_SIZE, length)
        errors = predict(params, batch) - batch[1]
        return jnp.mean(errors**2), jnp.mean(~(jnp.abs(errors) <= TOLERANCE))

    params = jax.jit(initial_params, static_argnums=1)(params_key, units)
    state = jax.jit(optimizer.init)(params)
    compiled, steps, spent = jax.jit(step).lower(params, state, 0).compile(), 0, 0.0
    while True:
        start = time.perf_counter()
        for count in range(steps, steps + steps_per_score):
            params, state = compiled(params, state, count)
        jax.block_until_ready(params)
        steps, spent = steps + steps_per_score, spent + time.perf_counter() - start
        error, failures = map(float, score(params, steps))
        print(f"{steps:6} steps {spent:6.1f} s  squared error {error:.5f}  {failures:.1%} wrong")
        if failures < TARGET or spent >= seconds:
            break
    verdict = "Reached" if failures < TARGET else "Missed"
    print(f"{verdict} the target after {spent:.1f} s and {steps} steps: {failures:.2%} wrong")
    return Result(steps, spent, error, failures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    method = parser.add_mutually_exclusive_group()
    method.add_argument(
        "--structural", dest="strength", type=float, nargs="?", const=1 / 30,
        help="the strength of the structural damping (1/30)",
    )  # fmt: skip
    method.add_argument(
        "--adam", dest="adam_rate", type=float, nargs="?", const=1e-3,
        help="use Adam with clipped gradients, at this rate (0.001)",
    )  # fmt: skip
    parser.add_argument("--seconds", type=float, help="the limit on training (600)")
    parser.add_argument("--length", type=int, help="of the sequences (100)")
    parser.add_argument("--seed", type=int)
    main(**vars(parser.parse_args()))
