"""non_finite: the first place at which a NaN or an infinity reaches the loss or its derivatives."""

import numpy as np

from curvature._check._arrays import Layout
from curvature._check._report import Notes, listing
from curvature._check._subject import Subject

_SINGULAR = (
    "The usual causes are sqrt, norm or a power at zero, an exp that overflows, and a jnp.where "
    "whose other branch is not finite. "
    "Add a small constant, or mask the argument as well as the result. For a complex z, write "
    "abs(z)**2 as z.real**2 + z.imag**2."
)


def check_finite(subject: Subject, notes: Notes) -> None:
    """Look at the very parameters given, and in their own precision, where overflow is real."""
    outputs, loss, gradient = subject.as_given
    if not np.isfinite(loss.total) or not np.isfinite(loss.weight):
        symptom = f"The loss is {loss.total + loss.weight}."
        if leaves := _bad_leaves(subject.outputs, outputs):
            cause = f"The model returns NaN or infinity in {listing(leaves)}."
        else:
            cause = "The model's outputs are finite, so it arises in loss_fn."
        cause += " Look for exp of a large number, log of zero, or a division by zero."
    elif loss.weight == 0:
        notes.found(
            "non_finite",
            "loss_fn returns a weight of zero, so the loss is undefined. Check that the mask is "
            "not inverted, and skip batches that are all padding.",
        )
        return
    elif not np.isfinite(gradient).all():
        in_loss = _bad_leaves(subject.outputs, loss.gradient)
        leaves, cause = in_loss or _bad_leaves(subject.parameters, gradient), _SINGULAR
        symptom = (
            f"The loss is finite, but the derivative of the {'loss' if in_loss else 'model'} with "
            f"respect to {listing(leaves)} is not."
        )
    elif leaves := _singular_curvature(subject):
        symptom = (
            f"The loss and its gradient are finite, but curvature products in {listing(leaves)} "
            "are not."
        )
        cause = _SINGULAR
    else:
        return

    inputs, examples = _bad_inputs(subject)
    if inputs:
        rows = f", in example{'s' * (len(examples) > 1)} {listing(examples)}" if examples else ""
        leaves = inputs
        cause = (
            f"There is NaN or infinity in {listing(inputs)}{rows}. Replace it before the model "
            "runs: masking the loss afterwards does not keep it out of the derivatives."
        )
    notes.found("non_finite", f"{symptom} {cause}", leaves, examples)


def _singular_curvature(subject: Subject) -> list[str]:
    direction = subject.scales * subject.rng.normal(size=subject.params.size)
    slope = subject.objective(subject.params).gradient
    model = subject.model(subject.params, direction=direction, cotangent=slope)
    loss = subject.loss(model.outputs, model.extras, direction=model.tangent)
    return _bad_leaves(subject.parameters, model.curvature) or _bad_leaves(
        subject.outputs, loss.curvature
    )


def _bad_leaves(layout: Layout, vector: np.ndarray | None) -> list[str]:
    return [] if vector is None else layout.where(~np.isfinite(vector))


def _bad_inputs(subject: Subject) -> tuple[list[str], list[int]]:
    names, examples = _bad_leaves(subject.parameters, subject.params), set()
    for name, leaf in zip(subject.data_names, subject.data, strict=True):
        if (rows := np.nonzero(~np.isfinite(leaf))[0]).size:
            names.append(name)
            examples.update(rows.tolist())
    return names, sorted(examples)
