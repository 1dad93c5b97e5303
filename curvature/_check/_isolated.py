"""wrong_derivative: a derivative that is right all around the given parameters, but not at them.

Differences are taken a little way off, to avoid kinks, and would miss it. At a kink the sides
disagree with each other. Here they agree, and only the point itself stands out.
"""

import numpy as np

from curvature._check._arrays import Layout, rms
from curvature._check._report import Notes, listing
from curvature._check._subject import Subject

# Two lines, and two distances, so that the sides of a kink or of a flat minimum never agree.
_STEPS = (1e-5, 1e-4)


def check_isolated(subject: Subject, notes: Notes) -> None:
    rng, size = np.random.default_rng(0), subject.params.size
    direction, *lines = (
        subject.scales * rng.uniform(1, 2, size) * rng.choice([-1, 1], size) for _ in range(3)
    )
    moves = [sign * h * line for h, line in zip(_STEPS, lines, strict=True) for sign in (1, -1)]
    # In float64 the outputs would miss a target that they hit in the user's precision.
    outputs, cotangent = subject.as_given[0], rng.normal(size=subject.outputs.size)
    models = [
        subject.model(subject.params + move, direction=direction, cotangent=cotangent)
        for move in (0, *moves)
    ]
    shifts = [np.nan_to_num(model.outputs - models[0].outputs) for model in models]
    chord = shifts[-1] / _STEPS[-1]
    losses = [subject.loss(outputs + shift, models[0].extras, direction=chord) for shift in shifts]
    tangents, curvatures = [m.tangent for m in models], [m.curvature for m in models]
    slopes, bends = losses[0].gradient, [loss.curvature for loss in losses]
    for order, stage, leaves in (
        ("first", "model", _standing_out(subject.outputs, tangents, outputs)),
        ("second", "model", _standing_out(subject.parameters, curvatures, models[0].gradient)),
        ("second", "loss", _standing_out(subject.outputs, bends, slopes)),
    ):
        if leaves:
            notes.found(
                "wrong_derivative",
                f"The {order} derivative of the {stage}, in {listing(leaves)}, is wrong at these "
                "very parameters: it has another value on every side of them. JAX's abs of a "
                "complex zero does this, so write abs(z)**2 as z.real**2 + z.imag**2. So do kinks "
                "that cancel, and a jnp.where that puts a constant at one point, in place of the "
                "Taylor series.",
                leaves,
            )
            return


def _standing_out(
    layout: Layout, derivatives: list[np.ndarray | None], values: np.ndarray
) -> list[str]:
    """Name the leaves in which the first of the derivatives differs from all the others."""
    if derivatives[0] is None:
        return []
    own, sides = derivatives[0], np.array(derivatives[1:])
    gap, spread = own - sides.mean(0), np.ptp(sides, axis=0)
    rounding = 1e-4 * np.abs(own) + 1e-6 * np.abs(values)
    pairs = zip(layout.names, layout.slices, strict=True)
    return [name for name, at in pairs if rms(gap[at]) > 100 * rms(spread[at]) + rms(rounding[at])]
