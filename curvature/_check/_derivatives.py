"""wrong_derivative: first and second derivatives of the model and of the loss, leaf by leaf."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from curvature._check._arrays import Layout, join, rms
from curvature._check._differences import Comparison, Sample, compare
from curvature._check._points import Points, shrunk
from curvature._check._program import SINGLE
from curvature._check._report import Notes, listing
from curvature._check._subject import LossPass, ModelPass, Stage, Subject

_ATTEMPTS = 8

Trial = Sequence[Callable[[], Comparison]]
"""The comparisons along one random line: of the first derivative, and if possible of the second."""


class _Verdict(NamedTuple):
    order: int
    """The lowest derivative that is not known to be right."""
    error: float | None = None


def check_derivatives(subject: Subject, points: Points, notes: Notes) -> bool:
    """Return whether the loss's own derivatives are free of known faults."""
    model, loss = _ModelLines(subject, points), _LossLines(subject, points)
    # A single number can agree by chance, where a vector cannot.
    repeats = 1 if model.has_tangents else 3
    verdicts = _verdicts(subject.parameters, model.trial, repeats)
    # Moves as small as a tiny leaf hardly show its second derivative. Larger ones may be too large
    # for it, so only the errors that they reveal count.
    for leaf, scales in enumerate(subject.parameters.split(subject.scales)):
        name = subject.parameters.names[leaf]
        if 0 < rms(scales) < 1e-2 and name not in verdicts:
            verdict = _judge(functools.partial(model.trial, leaf), repeats, styles=(1,))
            if verdict and verdict.error:
                verdicts[name] = verdict
    if model.nonlinear_pullback:
        notes.found(
            "wrong_derivative",
            "A backward rule in the model is not linear in its cotangent, as when it clips or "
            "normalizes it. The gradient then belongs to no function, and curvature products are "
            f"not symmetric. {_suspects(subject.model_stage)} Clip the update instead.",
        )
        # That explains the second derivatives, which are those of this gradient.
        verdicts = {name: verdict for name, verdict in verdicts.items() if verdict.order == 1}
    _report(subject.model_stage, verdicts, notes)
    return _report(subject.loss_stage, _verdicts(subject.outputs, loss.trial, 3), notes)


class _ModelLines:
    """Lines in parameter space along which one leaf moves."""

    def __init__(self, subject: Subject, points: Points) -> None:
        self._subject, self._points = subject, points
        layout, near = subject.outputs, subject.model(points.near)
        leaves = layout.split(np.where(points.live, near.outputs, np.nan))
        weights = points.live * join([np.full(y.size, 1 / (rms(y) or 1.0)) for y in leaves])
        self._weights = weights[points.live]
        self._sizes = [int(points.live[at].sum()) for at in layout.slices]
        self._cotangent = weights / (weights.max() or 1.0) * subject.rng.normal(size=layout.size)
        self._mild = subject.model(points.near / 10, cotangent=self._cotangent)
        self.has_tangents = near.tangent is not None
        self.nonlinear_pullback = False

    def trial(self, leaf: int, style: int) -> Trial:
        """Style 1 suits a leaf that is tiny only for now, and style 2 a model that is saturated."""
        subject, live = self._subject, self._points.live
        origin = subject.moved(self._points.distance) / (10 if style == 2 else 1)
        scales = np.maximum(subject.scales, 1.0) if style == 1 else subject.scales
        direction = subject.parameters.only(leaf, scales * subject.rng.normal(size=scales.size))
        cotangent, precision = self._cotangent, subject.model_stage.program.precision

        @functools.cache
        def at(step: float) -> ModelPass:
            return subject.model(
                origin + step * direction, direction=direction, cotangent=cotangent
            )

        def outputs(step: float) -> Sample:
            model = at(step)
            if model.tangent is None:
                return _scalar(cotangent[live] @ model.outputs[live], model.gradient, direction)
            return Sample(self._weights * model.outputs[live], self._weights * model.tangent[live])

        def gradient(step: float) -> Sample:
            return Sample(scales * at(step).gradient, scales * at(step).curvature)

        def first() -> Comparison:
            mild = self._mild.outputs[live]
            if not self.has_tangents:
                return compare(
                    outputs, [1], precision, rms(mild * cotangent[live]) * mild.size**0.5
                )
            comparison = compare(outputs, self._sizes, precision, rms(self._weights * mild))
            if comparison.agrees and not comparison.is_flat:
                self._test_linearity(at(0.0), direction)
            return comparison

        def second() -> Comparison:
            magnitude = rms(scales * self._mild.gradient)
            return compare(gradient, subject.parameters.sizes, precision, magnitude)

        return [first] if self._mild.curvature is None else [first, second]

    def _test_linearity(self, model: ModelPass, direction: np.ndarray) -> None:
        """⟨u, Jv⟩ = ⟨Jᵀu, v⟩ ties the gradient to the tangent, which sees it only at u = 0."""
        rounding = self._subject.model_stage.program.precision.rounding
        terms = (self._cotangent * model.tangent)[self._points.live]
        gap = abs(terms.sum() - model.gradient @ direction)
        scale = np.linalg.norm((self._cotangent * model.outputs)[self._points.live])
        if gap > 5e-3 * np.linalg.norm(terms) + 100 * rounding * scale:
            self.nonlinear_pullback = True


class _LossLines:
    """Lines in output space along which one leaf moves.

    They join outputs of the model, and so keep what those have in common: ties, zeros, symmetry,
    or a sum of one. They owe nothing to the model's derivatives.
    """

    def __init__(self, subject: Subject, points: Points) -> None:
        self._subject, self._distance = subject, points.distance

    def trial(self, leaf: int, style: int) -> Trial:
        """Styles above 0 suit a loss that is saturated."""
        subject, precision = self._subject, self._subject.loss_stage.program.precision
        start, end = (subject.model(subject.moved(self._distance)) for _ in range(2))
        chord = np.nan_to_num(end.outputs - start.outputs, posinf=0, neginf=0)
        direction = subject.outputs.only(leaf, chord / self._distance)
        mild = subject.loss(shrunk(start.outputs), start.extras)
        origin = shrunk(start.outputs) if style else start.outputs
        if style:
            direction = shrunk(direction)

        @functools.cache
        def at(step: float) -> LossPass:
            return subject.loss(origin + step * direction, start.extras, direction=direction)

        def total(step: float) -> Sample:
            return _scalar(at(step).total, at(step).gradient, direction)

        def gradient(step: float) -> Sample:
            return Sample(at(step).gradient, np.asarray(at(step).curvature))

        trial = [
            lambda: compare(total, [1], precision, rms(np.asarray(mild.total))),
            lambda: compare(gradient, subject.outputs.sizes, precision, rms(mild.gradient)),
        ]
        return trial[:1] if mild.curvature is None else trial


def _scalar(value: float, gradient: np.ndarray, direction: np.ndarray) -> Sample:
    terms = gradient * direction
    return Sample(np.array([value]), np.array([terms.sum()]), float(np.linalg.norm(terms)))


def _judge(
    trial: Callable[[int], Trial], repeats: int, styles: Sequence[int] = (0, 1, 2)
) -> _Verdict | None:
    """Try new lines until each derivative is settled. An error has to show on two of them."""
    agreements, changes = [0, 0], 0
    errors: list[list[float]] = [[], []]
    for _ in range(_ATTEMPTS):
        style = styles[changes % len(styles)]
        comparisons, is_stuck = trial(style), False
        for order, run in enumerate(comparisons):
            if agreements[order] >= repeats and not errors[order]:
                continue
            comparison = run()
            if comparison.error is not None:
                errors[order].append(comparison.error)
                if len(errors[order]) >= 2 and (order == 0 or (agreements[0] and not errors[0])):
                    return _Verdict(order + 1, min(errors[order]))
                break
            # What is flat may only be saturated, or moved too little.
            if not comparison.agrees or (comparison.is_flat and order == 0 and style == 0):
                is_stuck = True
                if comparison.agrees:
                    break
            else:
                agreements[order] += 1
        unsettled = [i for i in range(len(comparisons)) if agreements[i] < repeats or errors[i]]
        if not unsettled:
            return None
        changes += is_stuck
    return _Verdict(unsettled[0] + 1)


def _verdicts(
    inputs: Layout, trial: Callable[[int, int], Trial], repeats: int
) -> dict[str, _Verdict]:
    """Judge each leaf, and return those that are not known to be right."""
    return {
        name: verdict
        for leaf, name in enumerate(inputs.names)
        if inputs.sizes[leaf] and (verdict := _judge(functools.partial(trial, leaf), repeats))
    }


def _report(stage: Stage, verdicts: dict[str, _Verdict], notes: Notes) -> bool:
    """Return whether there is no fault to report."""
    # In half precision the rounded constants of JAX's own rules add up over the layers.
    harmless = 0.05 if stage.program.precision.constants > SINGLE and not stage.rules else 0.0
    faults = {name: v for name, v in verdicts.items() if (v.error or 0.0) > harmless}
    if faults:
        order = min(verdict.order for verdict in faults.values())
        errors = {name: v.error or 0.0 for name, v in faults.items() if v.order == order}
        notes.found("wrong_derivative", _advice(stage, order, errors), errors)
        return False
    if verdicts:
        order = min(verdict.order for verdict in verdicts.values())
        notes.undecided(
            "wrong_derivative",
            f"The {'derivatives' if order == 1 else 'second derivatives'} of {stage.name} with "
            f"respect to {listing(list(verdicts))} could be neither confirmed nor refuted: "
            "rounding, kinks or jumps spoiled the differences at every step size. Try fewer "
            "examples, a smaller model, or float64.",
            verdicts,
        )
    if stage.program.not_widened:
        notes.undecided(
            "wrong_derivative",
            f"Only errors above 0.5% were looked for in {stage.name}, which could not be run in "
            f"float64 ({stage.program.not_widened}). Check it on a CPU, or written in float64.",
        )
    if stage.obstacle:
        notes.undecided(
            "wrong_derivative",
            f"JAX cannot differentiate {stage.name} twice ({stage.obstacle}), so only its first "
            "derivative was tested. Some curvature products will fail in the same way.",
        )
    return True


def _advice(stage: Stage, order: int, errors: dict[str, float]) -> str:
    worst = max(errors.values())
    if worst > 10:
        amount = "is far too large, or not zero where the function is flat"
    else:
        amount = f"is off by {'up to ' * (len(errors) > 1)}{float(f'{100 * worst:.2g}'):g}%"
    fault = (
        f"The {('first', 'second')[order - 1]} derivative of {stage.name} with respect to "
        f"{listing(list(errors))} {amount}. The error is the same at three step sizes, so it is "
        f"neither rounding nor a kink. {_suspects(stage)}"
    )
    if order == 1:
        remedy = (
            "Look for a wrong rule or a stop_gradient after those leaves. If you meant it, as with "
            "a straight-through estimator, expect line searches to disagree with the gradient; "
            "frozen parameters belong in context."
        )
    else:
        products = "Hessian" if stage.name == "the model" else "Hessian and Gauss-Newton"
        remedy = (
            f"Gradients are right, but {products} products are not. Look for a stop_gradient "
            "inside a rule, or for a rule that uses another function with a wrong rule."
        )
    if stage.program.precision.iterates:
        remedy += " An iterative solver that stops too early has this effect too."
    return f"{fault} {remedy}"


def _suspects(stage: Stage) -> str:
    rules = stage.rules + [f"JAX's {name}" for name in stage.rules_in_jax]
    if not rules:
        return "No function there has a custom_jvp or custom_vjp rule."
    return f"Functions there with a custom rule: {listing(rules)}."
