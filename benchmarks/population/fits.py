"""Textbook curves in any units, from good and careless starts, judged by SciPy in float64."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import optimizers
from benchmarks.report import markdown_table
from curvature import Status

POINTS, SIZE = 60, 4
# Costs that differ by less than this part count as equal.
TIE = 1e-3


class Curve(NamedTuple):
    """A model, and its true parameters for x from `low` over `span`, and y of size `height`."""

    model: Callable
    truth: Callable
    takes_offset: bool


CURVES = {
    "line": Curve(
        lambda p, x, xp: p[0] * x + p[1],
        lambda low, span, h: [h / span, h / 2 - h * low / span],
        True,
    ),
    "parabola": Curve(
        lambda p, x, xp: p[0] * x**2 + p[1] * x + p[2],
        lambda low, span, h: h * np.poly([low + span / 5, low + span]) * 4 / span**2,
        True,
    ),
    "decay": Curve(
        lambda p, x, xp: p[0] * xp.exp(-p[1] * x) + p[2],
        lambda low, span, h: [h, 4 / span, h / 5],
        False,
    ),
    "two decays": Curve(
        lambda p, x, xp: p[0] * xp.exp(-p[1] * x) + p[2] * xp.exp(-p[3] * x),
        lambda low, span, h: [h, 15 / span, h, 2 / span],
        False,
    ),
    "gaussian": Curve(
        lambda p, x, xp: p[0] * xp.exp(-(((x - p[1]) / p[2]) ** 2) / 2) + p[3],
        lambda low, span, h: [h, low + span / 2, span / 8, h / 5],
        True,
    ),
    "lorentzian": Curve(
        lambda p, x, xp: p[0] / (1 + ((x - p[1]) / p[2]) ** 2),
        lambda low, span, h: [h, low + span / 2, span / 8],
        True,
    ),
    "logistic": Curve(
        lambda p, x, xp: p[0] / (1 + xp.exp(-p[1] * (x - p[2]))),
        lambda low, span, h: [h, 12 / span, low + span / 2],
        True,
    ),
    "hill": Curve(
        lambda p, x, xp: p[0] / (1 + (x / p[1]) ** p[2]),
        lambda low, span, h: [h, span / 4, 0.9],
        False,
    ),
    "saturation": Curve(
        lambda p, x, xp: p[0] * x / (p[1] + x), lambda low, span, h: [h, span / 5], False
    ),
    "power": Curve(
        lambda p, x, xp: p[0] * x ** p[1], lambda low, span, h: [h / span**1.5, 1.5], False
    ),
    "sinusoid": Curve(
        lambda p, x, xp: p[0] * xp.sin(p[1] * x + p[2]) + p[3],
        lambda low, span, h: [h, 6 / span, 0.7, h / 3],
        False,
    ),
}


class Draw(NamedTuple):
    seed: int
    curve: str
    dtype: str
    start: str
    trouble: str
    x_unit: float
    y_unit: float
    offset: float


class Problem(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    keep: np.ndarray
    start: np.ndarray
    lower: np.ndarray
    scale: float
    truth: np.ndarray


def draw(seed: int) -> Draw:
    rng = np.random.default_rng([seed, 3])
    curve = str(rng.choice(list(CURVES)))
    x_unit, y_unit = (10.0 ** np.round(rng.uniform(-1, 1, 2) * rng.choice([1, 3, 12]), 1)).tolist()
    offset = float(rng.choice([0, 0, 3, 200, 1e4])) if CURVES[curve].takes_offset else 0.0
    start = str(rng.choice(["near", "near", "far", "ones", "ones", "zeros"]))
    trouble = str(rng.choice(["none", "none", "mask", "bounds", "outliers"]))
    return Draw(
        seed, curve, ["float32", "float64"][seed // 2 % 2], start, trouble, x_unit, y_unit, offset
    )


def problem(draw: Draw) -> Problem:
    rng, curve = np.random.default_rng([draw.seed, 1]), CURVES[draw.curve]
    span, height = 5 * draw.x_unit, draw.y_unit * rng.uniform(1, 3)
    low, noise = draw.offset * span, height * 10 ** rng.uniform(-3, -1.5)
    x = np.linspace(low, low + span, POINTS).astype(draw.dtype).astype(float)
    truth = np.array(curve.truth(low, span, height), float)
    errors = noise * rng.normal(size=POINTS)
    if draw.trouble == "outliers":
        errors *= np.where(rng.random(POINTS) < 0.1, 20, 1)
    keep = rng.random(POINTS) < (0.6 if draw.trouble == "mask" else 1)
    y = np.where(keep, curve.model(truth, x, np) + errors, np.nan).astype(draw.dtype).astype(float)
    # A guess is read off a plot, so it errs by a part of the span and not of the offset.
    spread = {"near": 0.1, "far": 0.7}.get(draw.start, 0)
    guess = curve.truth(
        low + spread * span * rng.normal() / 3,
        *(np.array([span, height]) * np.exp(spread * rng.normal(size=2))),
    )
    start = np.array(guess, float) if spread else np.full(len(truth), float(draw.start == "ones"))
    is_positive = (draw.trouble == "bounds") & (truth > 0) & (start >= 0)
    start = start.astype(draw.dtype).astype(float)
    return Problem(x, y, keep, start, np.where(is_positive, 0, -np.inf), 2 * noise, truth)


@functools.partial(jax.jit, static_argnums=0)
def _ours(
    is_robust: bool, curve: Any, x: Any, y: Any, keep: Any, start: Any, lower: Any, scale: Any
) -> Any:
    models = [functools.partial(each.model, xp=jnp) for each in CURVES.values()]
    fit = optimizers.least_squares(
        lambda p: jax.lax.switch(curve, models, p, x) - y,
        start,
        where=keep,
        bounds=(lower, jnp.where(lower == 1, 1, jnp.inf)),
        loss=optimizers.SoftL1(scale) if is_robust else None,
    )
    return fit.params, fit.standard_errors, fit.status, fit.steps


def ours(draw: Draw, problem: Problem) -> tuple[np.ndarray, np.ndarray, Status, int]:
    """All curves share a program, in which bounds fix the parameters that a curve lacks."""
    size = len(problem.start)
    start, lower = (np.r_[x, np.ones(SIZE - size)] for x in (problem.start, problem.lower))
    x, y, *rest = (
        np.asarray(a, draw.dtype) for a in (problem.x, problem.y, start, lower, problem.scale)
    )
    with jax.enable_x64(draw.dtype == "float64"):
        index = np.int32(list(CURVES).index(draw.curve))
        params, errors, status, steps = jax.device_get(
            _ours(draw.trouble == "outliers", index, x, y, problem.keep, *rest)
        )
    return params[:size].astype(float), errors[:size], Status(int(status)), int(steps)


def _residuals(draw: Draw, problem: Problem, params: np.ndarray) -> np.ndarray:
    return (CURVES[draw.curve].model(params, problem.x, np) - problem.y)[problem.keep]


def cost(draw: Draw, problem: Problem, params: np.ndarray) -> float:
    """Return it in units of the noise."""
    squares = (_residuals(draw, problem, params) / problem.scale) ** 2
    terms = 2 * (np.sqrt(1 + squares) - 1) if draw.trouble == "outliers" else squares
    return float(np.nan_to_num(terms.sum() / 2, nan=np.inf, posinf=np.inf))


def by_scipy(
    draw: Draw, problem: Problem, start: np.ndarray, *, is_careful: bool = False, **options: Any
) -> float:
    """A careful run knows the units of the noise and of its start, as no user's would."""
    unit = problem.scale if is_careful else 1.0
    sizes = np.where(start == 0, abs(problem.truth), abs(start)) if is_careful else 1.0
    if is_careful:
        options |= {"x_scale": "jac", "jac": "cs", "ftol": 1e-10, "xtol": 1e-14, "max_nfev": 60}
    if draw.trouble == "outliers":
        options |= {"loss": "soft_l1", "f_scale": problem.scale / unit}
    try:
        fit = scipy.optimize.least_squares(
            lambda p: _residuals(draw, problem, p * sizes) / unit,
            start / sizes,
            bounds=(problem.lower, np.inf),
            **options,
        )
    except (ValueError, np.linalg.LinAlgError):
        return np.inf
    return cost(draw, problem, fit.x * sizes)


@np.errstate(all="ignore")
def judges(draw: Draw, problem: Problem) -> dict[str, float]:
    known = {"from_truth": by_scipy(draw, problem, problem.truth, is_careful=True)}
    if draw.dtype == "float32":
        return known | {"scipy": np.inf, "scipy_jac": np.inf}
    starting = functools.partial(by_scipy, draw, problem, problem.start)
    return known | {"scipy": starting(), "scipy_jac": starting(x_scale="jac")}


@np.errstate(all="ignore")
def scores(draw: Draw, problem: Problem, judged: dict[str, float]) -> dict[str, Any]:
    params, errors, status, steps = ours(draw, problem)
    found = cost(draw, problem, params)
    best = min(found, *judged.values())
    # Data in float32 are only known to their own rounding.
    blur = np.sum((2 * np.finfo(draw.dtype).eps * problem.y[problem.keep] / problem.scale) ** 2)
    is_best = found <= best * (1 + TIE) + blur
    is_false = status == Status.CONVERGED and not is_best
    is_false = (
        is_false and found > by_scipy(draw, problem, params, is_careful=True) * (1 + TIE) + blur
    )
    # From a careless start, two decays may swap, and a width or a phase may change its sign.
    is_posed = (
        is_best
        and status == Status.CONVERGED
        and draw.start == "near"
        and np.isfinite(errors).all()
    )
    return {
        "status": status.name,
        "steps": steps,
        "false": is_false,
        "ours": is_best,
        **{name: judged[name] <= best * (1 + TIE) for name in ("scipy", "scipy_jac")},
        "covered": np.mean(abs(params - problem.truth) <= errors) if is_posed else np.nan,
    }


def page(draws: list[Draw], scores: dict[str, np.ndarray]) -> str:
    is_double = np.array([draw.dtype == "float64" for draw in draws])
    groups = {"All": np.full(len(draws), True)}
    for field in "dtype", "start", "trouble", "curve":
        values = np.array([getattr(draw, field) for draw in draws])
        groups |= {f"{field} {value}": values == value for value in np.unique(values)}

    def share(values: np.ndarray) -> str:
        values = values[~np.isnan(values.astype(float))]
        return f"{np.mean(values):.1%}" if len(values) else ""

    header = [
        "Draws",
        "Count",
        "False `CONVERGED`",
        "Ours",
        "Ours in float64",
        "SciPy",
        'SciPy, `x_scale="jac"`',
    ]
    rows = [
        [
            *(name, rows.sum(), scores["false"][rows].sum(), share(scores["ours"][rows])),
            *(share(scores[solver][rows & is_double]) for solver in ("ours", "scipy", "scipy_jac")),
            *(share(scores["covered"][rows]), f"{np.median(scores['steps'][rows]):.0f}"),
        ]
        for name, rows in groups.items()
    ]
    statuses = [
        [
            name,
            *(
                np.sum((scores["status"] == name) & (scores["ours"] == flag))
                for flag in (True, False)
            ),
        ]
        for name in np.unique(scores["status"])
    ]
    false = [f"{draws[i]}" for i in np.flatnonzero(scores["false"])[:10]]
    parts = [
        "# The fits population",
        "The part of the draws in which `least_squares` and SciPy's reach the best cost, to "
        f"{TIE:.1%}. SciPy runs those in float64. `CONVERGED` is false if SciPy, told the units, "
        "gains more than that by going on from there. Coverage is that of one standard error, in "
        "converged fits from a near start.",
        markdown_table([*header, "Coverage", "Median steps"], rows),
        markdown_table(["Status", "At the best known cost", "Elsewhere"], statuses),
        *false,
    ]
    return "\n\n".join(parts) + "\n"
