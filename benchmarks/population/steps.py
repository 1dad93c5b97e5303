"""`hessian_free` on equations and regressions of many shapes, against its own parts named by hand.

A network learns some sines, from their derivatives and a boundary, or from samples. A run's score
is the seconds, without compilation, until its error is within three times the least that any
contestant reached in its budget.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optimizers
from benchmarks.report import markdown_table
from curvature.preconditioners import Kronecker, OutputSpace, ParameterSpace, Sketch

SECONDS, MARGIN = 2.0, 3
# The width of two hidden layers, the outputs of a point, the points, and the kind of problem.
SHAPES = [
    (2, 1, 64, "samples"),
    (24, 5, 200, "equation"),
    (64, 1, 100, "equation"),
    (12, 20, 100, "equation"),
    (32, 2, 256, "samples"),
    (310, 8, 64, "samples"),
]


class Draw(NamedTuple):
    seed: int
    width: int
    outputs: int
    points: int
    kind: str
    dtype: str
    is_stream: bool
    noise: float


def draw(seed: int) -> Draw:
    rng, index = np.random.default_rng(seed), seed // 2
    shape = SHAPES[index // 4 % len(SHAPES)]
    dtype = ["float32", "float64"][(index // 4 + index // (4 * len(SHAPES))) % 2]
    noise = float(rng.choice([0, 0.1])) if shape[-1] == "samples" else 0.0
    # A fixed batch of noisy samples measures only how soon a run overfits.
    return Draw(seed, *shape, dtype, bool(index % 4 or noise), noise)


def problem(draw: Draw) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the first parameters, and the frequencies of the sines."""
    rng, width = np.random.default_rng([draw.seed, 1]), draw.width
    shapes = {
        (width,): 3,
        (1, width): 1.5,
        (width, width): width**-0.5,
        (width, draw.outputs, 1): 0.1 / width**0.5,
    }
    params = [(size * rng.normal(size=shape)).astype(draw.dtype) for shape, size in shapes.items()]
    return params, rng.uniform(1, 4, draw.outputs).astype(draw.dtype)


def _network(params: list[Any], x: Any) -> Any:
    return jnp.tanh(jnp.tanh(x * params[0] + params[1][0]) @ params[2]) @ params[3][..., 0]


def _equation(params: list[Any], batch: Any, context: Any) -> Any:
    def residual(x: Any) -> Any:
        return jax.jacfwd(_network, 1)(params, x) - context * jnp.cos(context * x)

    return jax.vmap(residual)(batch[0]), jax.vmap(_network, (None, 0))(params, batch[1])


FUNCTIONS = {
    "equation": (_equation, lambda terms, _: sum(jnp.mean(term**2) for term in terms)),
    "samples": (
        lambda params, batch, context: jax.vmap(_network, (None, 0))(params, batch[0]),
        lambda outputs, batch: jnp.mean((outputs - batch[1]) ** 2),
    ),
}


@functools.cache
def _stepper(kind: str, name: str) -> tuple[Callable, Callable]:
    forward_fn, loss_fn = FUNCTIONS[kind]
    parts = {type(p).__name__: p for p in (ParameterSpace(), OutputSpace(), Sketch(), Kronecker())}
    named = {"preconditioner": parts[name]} if name in parts else {}
    optimizer = optimizers.hessian_free(forward_fn, loss_fn, **named)
    if name == "adam":
        optimizer = optax.adam(1e-3)

    @jax.jit
    def step(params: Any, state: Any, batch: Any, context: Any) -> Any:
        def loss(params: Any) -> Any:
            return loss_fn(forward_fn(params, batch, context), batch)

        grads = jax.grad(loss)(params) if name == "adam" else None
        updates, state = optimizer.update(grads, state, params, batch=batch, context=context)
        return optax.apply_updates(params, updates), state

    return jax.jit(optimizer.init), step


def curve(
    draw: Draw, problem: Any, name: str, budget: float = SECONDS, goal: float = 0
) -> list[tuple[float, float]]:
    """Return the error against the seconds, until the budget is spent or the goal is reached."""
    (params, rates), rng, grid = (
        problem,
        np.random.default_rng([draw.seed, 2]),
        np.linspace(-0.9, 0.9, 50),
    )

    def batch() -> Any:
        x = rng.uniform(-1, 1, draw.points)
        y = np.sin(x[:, None] * rates) + draw.noise * rng.normal(size=(draw.points, draw.outputs))
        return x.astype(draw.dtype), (np.zeros(1) if draw.kind == "equation" else y).astype(
            draw.dtype
        )

    def error(params: Any) -> float:
        a, b, c, d = map(np.asarray, params)
        found = np.tanh(np.tanh(grid[:, None] * a + b) @ c) @ d[..., 0]
        return float(
            np.nan_to_num(
                np.sqrt(np.mean((found - np.sin(grid[:, None] * rates)) ** 2)), nan=np.inf
            )
        )

    with jax.enable_x64(draw.dtype == "float64"):
        init, step = _stepper(draw.kind, name)
        state, data, seconds, curve = init(params), batch(), 0.0, [(0.0, error(params))]
        jax.block_until_ready(step(*step(params, state, data, rates), data, rates))
        while seconds < budget and curve[-1][1] > goal:
            data, began = batch() if draw.is_stream else data, time.perf_counter()
            params, state = jax.block_until_ready(step(params, state, data, rates))
            seconds += time.perf_counter() - began
            if seconds > 1.05 * curve[-1][0] or seconds >= budget:
                curve.append((seconds, error(params)))
    return curve


def judges(draw: Draw, problem: Any) -> dict[str, Any]:
    """Run ours too, so that all the times of a draw are taken together."""
    size, rows = sum(leaf.size for leaf in problem[0]), draw.points * draw.outputs
    names = ["ours", "adam", "Kronecker", "ParameterSpace" if size <= rows else "OutputSpace"]
    names += ["Sketch"] * (min(size, rows) > 512)
    curves = {name: curve(draw, problem, name) for name in names}
    if min(error for _, error in curves["ours"]) > _goal(curves):
        # Whether ours takes three times as long as another shows only in three times its budget.
        curves["ours"] = curve(draw, problem, "ours", 3 * SECONDS, _goal(curves))
    return curves


def _goal(curves: dict[str, Any]) -> float:
    return MARGIN * min(error for each in curves.values() for t, error in each if t < 1.1 * SECONDS)


def scores(draw: Draw, problem: Any, judged: dict[str, Any]) -> dict[str, Any]:
    goal = _goal(judged)
    times = {
        name: next((t for t, error in each[1:] if error <= goal), np.inf)
        for name, each in judged.items()
    }
    ours = times.pop("ours")
    best = min(times, key=times.get)
    return {
        "ratio": ours / min(times[best], SECONDS),
        "best": best,
        "first": judged["ours"][0][1],
        "last": next(error for t, error in judged["ours"] if t >= SECONDS or error <= goal),
        "least": goal / MARGIN,
    }


def page(draws: list[Draw], scores: dict[str, np.ndarray]) -> str:
    ratios, lost = scores["ratio"], np.sum(~(scores["last"] < scores["first"]))
    worst = [
        [*draws[i], scores["best"][i], *(f"{scores[k][i]:.2g}" for k in ("ratio", "last", "least"))]
        for i in np.argsort(-ratios)[:6]
    ]
    header = [*Draw._fields, "Best named", "Our time over its", "Our last error", "Least error"]
    parts = [
        "# The steps population",
        f"Of {len(draws)} draws, the default takes at most 3 times the best contestant's time in "
        f"{np.mean(ratios <= 3):.0%}, with a median of {np.median(ratios):.2f} times, and loses "
        f"{lost}. Each has {SECONDS:g} s, and ours goes on to three times that if need be. "
        "The worst draws:",
        markdown_table(header, worst),
    ]
    return "\n\n".join(parts) + "\n"
