"""Close the loops of a robot's drifting path, and draw it before and after, with error ellipses."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse

import optimizers

POSES, LAPS = 600, 4
NOISE = np.array([0.03, 0.03, 0.01])


def relative(a: Array, b: Array) -> Array:
    """Return pose b, an (x, y, angle), as seen from pose a."""
    (x, y, angle), c, s = b - a, jnp.cos(a[2]), jnp.sin(a[2])
    return jnp.array([c * x + s * y, c * y - s * x, angle])


def residuals(free: Array, graph: dict[str, Array]) -> Array:
    poses = jnp.concatenate([graph["first"], free])
    errors = jax.vmap(relative)(poses[graph["from"]], poses[graph["to"]]) - graph["measured"]
    return errors.at[:, 2].set((errors[:, 2] + np.pi) % (2 * np.pi) - np.pi) / NOISE


def drive() -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """Return the true path, the one that odometry alone gives, and the measurements."""
    turns, lap = np.linspace(0, 2 * np.pi * LAPS, POSES, endpoint=False), POSES // LAPS
    places = (10 + turns / 10) * (np.cos(turns) + 0.5j * np.sin(2 * turns))
    truth = np.stack([places.real, places.imag, np.unwrap(np.angle(np.gradient(places)))], axis=1)
    # Each pose is measured from the one before, and now and then from the lap before.
    steps, closures = np.arange(POSES - 1), np.arange(0, POSES - lap, 25)
    starts, ends = np.append(steps, closures), np.append(steps + 1, closures + lap)
    noise = NOISE * np.random.default_rng(0).normal(size=(len(starts), 3))
    measured = np.asarray(jax.vmap(relative)(truth[starts], truth[ends])) + noise
    path = [truth[0]]
    for x, y, angle in measured[steps]:
        c, s = np.cos(path[-1][2]), np.sin(path[-1][2])
        path.append(path[-1] + [c * x - s * y, s * x + c * y, angle])
    graph = {"first": truth[:1], "from": starts, "to": ends, "measured": measured}
    return truth[1:], np.array(path[1:]), graph


def main(picture: Path = Path("pose_graph.png")) -> optimizers.LeastSquaresResult:
    truth, odometry, graph = drive()
    fit = optimizers.least_squares(residuals, odometry, batch=graph, absolute_sigma=True)
    print(str(fit).splitlines()[0])
    shown = np.arange(10, POSES - 1, 20)
    covariance = fit.covariance_of(lambda poses: poses[shown, :2])

    figure = Figure(figsize=(11, 4), layout="constrained")
    before, after = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, path, title in (before, odometry, "Odometry"), (after, fit.params, "Loops closed"):
        axes.plot(*truth[:, :2].T, color="lightgrey", label="truth")
        axes.plot(*path[:, :2].T, linewidth=1, label="estimate")
        axes.set(title=title, aspect="equal")
    for k, centre in enumerate(np.asarray(fit.params)[shown, :2]):
        variances, directions = np.linalg.eigh(covariance[2 * k : 2 * k + 2, 2 * k : 2 * k + 2])
        angle = np.degrees(np.arctan2(directions[1, 0], directions[0, 0]))
        label = None if k else "2 standard errors"
        size = 4 * np.sqrt(variances)
        after.add_patch(Ellipse(centre, *size, angle=angle, color="C1", alpha=0.3, label=label))
    figure.legend(*after.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(picture, dpi=120)
    print(f"Saved {picture}.")
    return fit


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
