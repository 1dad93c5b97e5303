"""What `least_squares` returns, and how it prints."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from curvature import Status
from curvature.extend import PyTree, trees, validation
from optimizers._fit.columns import columns_of
from optimizers._fit.covariance import Covariance
from optimizers._fit.inputs import Layout, flat
from optimizers._fit.recorded import full_precision
from optimizers._fit.solved import Solved

_MAX_PRINTED = 40
# The covariance of more outputs would take over 2 GiB.
_MAX_OUTPUTS = 16_384
_ADVICE = {
    Status.MAX_ITERATIONS: "Raise max_steps, or start nearer.",
    Status.STALLED: "No step gains, but this is no clear minimum: the model is saturated here, or "
    "has a kink or a wrong derivative. Start elsewhere.",
    Status.PRECISION_LIMIT: "Rounding hides the minimum. Centre and scale the inputs, or use "
    'float64 if you do not yet: jax.config.update("jax_enable_x64", True).',
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class LeastSquaresResult:
    """The outcome of `least_squares`: a pytree, which prints as a table of values and errors.

    Attributes:
        params: The last parameters.
        status: A `curvature.Status`. Only `CONVERGED` is a minimum.
        steps: The number of steps.
        cost: Half the sum of the loss of the squared residuals.
        residuals: What `residual_fn` returns at `params`.
        at_bound: Like `params`: whether each entry lies on one of its bounds.
        history: The cost after each step, then NaN up to `max_steps`. It holds 100,000 at most.
    """

    params: PyTree
    status: Array
    steps: Array
    cost: Array
    residuals: PyTree
    at_bound: PyTree
    history: Array
    _covariance: Covariance | Solved
    # None if they are solved for on request.
    _errors: Array | None
    _has_met_bound: Array
    # The row of the first NaN or ∞ that counts, and its column in J or −1.
    _flaw: Array

    @property
    def covariance(self) -> Array:
        """The dense covariance, in `ravel_pytree` order. A complex entry takes two places.

        It is ∞ in the rows and columns of parameters that the data do not determine. Parameters on
        a bound count as constants, so theirs are zero.
        """
        if self._has_met_bound.shape[-1] > _MAX_OUTPUTS:
            raise ValueError(
                f"The whole covariance is limited to {_MAX_OUTPUTS:,} parameters. Ask "
                "covariance_of for a part of it."
            )
        return self._for_each_fit(lambda fit: fit._covariance.matrix())

    def covariance_of(self, fn: Callable[[PyTree], PyTree]) -> Array:
        """Return ∇fn·C·∇fnᵀ, the covariance of the flattened `fn(params)` to first order.

        It is finite for what the data determine, such as a product of two redundant parameters.
        More than 16,384 entries of `fn` are refused.
        """

        def of_one(fit: LeastSquaresResult) -> Array:
            layout, point = Layout.of(fit.params), flat(fit.params)

            def outputs(point: Array) -> Array:
                return flat(fn(layout.argument(point))).astype(point.dtype)

            if (size := trees.size(jax.eval_shape(outputs, point))) > _MAX_OUTPUTS:
                raise ValueError(
                    f"fn returned {size:,} entries, and their covariance is limited to "
                    f"{_MAX_OUTPUTS:,}. Ask for some of them at a time."
                )
            with full_precision():
                if isinstance(fit._covariance, Solved):
                    return fit._covariance.matrix(jax.jacrev(outputs)(point))
                return fit._covariance.matrix(columns_of(outputs, point)[0].T)

        return self._for_each_fit(of_one)

    def _for_each_fit(self, fn: Callable[["LeastSquaresResult"], Array]) -> Array:
        for _ in range(np.ndim(self.status)):
            fn = jax.vmap(fn)
        return fn(self)

    @property
    def standard_errors(self) -> PyTree:
        """Like `params`: ∞ where undetermined, 0 where fixed, and NaN where a bound was met.

        A complex entry holds the errors of its real and its imaginary part. If the Jacobian was
        sparse or not held, each use costs a solve for each parameter.
        """

        def of_one(fit: LeastSquaresResult) -> PyTree:
            errors = fit._covariance.errors() if fit._errors is None else fit._errors
            return Layout.of(fit.params).params(jnp.where(fit._has_met_bound, jnp.nan, errors))

        return self._for_each_fit(of_one)

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        if not all(validation.is_array(x) and not isinstance(x, jax.core.Tracer) for x in leaves):
            return f"LeastSquaresResult(params={self.params}, status={self.status}, ...)"
        if np.ndim(self.status):
            counts = zip(*np.unique(self.status, return_counts=True), strict=True)
            summary = ", ".join(f"{count:,} {Status(int(code)).name}" for code, count in counts)
            return f"{np.size(self.status):,} fits: {summary}"
        status = Status(int(self.status))
        lines = [f"{status.name} after {self.steps} steps, with a cost of {float(self.cost):.6g}"]
        advice = self._cause_of_nan() if status == Status.NON_FINITE else _ADVICE.get(status)
        return "\n".join(filter(None, [*lines, advice, *self._table()]))

    def _cause_of_nan(self) -> str:
        if self.steps == 0:
            return "A parameter starts outside its bounds, or a lower bound is above its upper one."
        row, column = map(int, self._flaw)
        if row >= 0 and column < 0:
            name = _entry("residuals", self.residuals, row)
            return f"{name} is NaN or ∞. Check the data and the start, or leave it out with where=."
        if row >= 0:
            names = _entry("residuals", self.residuals, row), _entry("params", self.params, column)
            return "The derivative of {} by {} is NaN or ∞. Start elsewhere, or set bounds.".format(
                *names
            )
        return "The residuals are finite, but their cost or their derivatives are NaN or ∞."

    def _table(self) -> list[str]:
        rows = [("parameter", "value", "standard error")]
        known = None if self._errors is None else self.standard_errors
        errors, flags = map(jax.tree.leaves, (known, self.at_bound))
        for i, (path, leaf) in enumerate(jax.tree.leaves_with_path(self.params)):
            values, on_bound = np.asarray(leaf), np.asarray(flags[i])
            for place in range(min(values.size, _MAX_PRINTED + 1)):
                error = np.asarray(errors[i]).flat[place] if errors else np.nan
                note = "undetermined" if np.isinf(error) else f"{error:.2g}" if errors else ""
                if on_bound.flat[place]:
                    note = "fixed" if error == 0 else "at a bound"
                index = [int(n) for n in np.unravel_index(place, values.shape)]
                rows.append((_name("", path, index) or "params", f"{values.flat[place]:.7g}", note))
        if len(rows) > _MAX_PRINTED + 1:
            rows[_MAX_PRINTED + 1 :] = [("...", "", "")]
        first, second = (max(len(row[column]) for row in rows) for column in range(2))
        return [f"{name:{first}}  {value:>{second}}  {note}".rstrip() for name, value, note in rows]


def _entry(root: str, tree: PyTree, place: int) -> str:
    """Name an entry by its place in the flat, real vector."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        parts = 1 + trees.is_complex(leaf)
        if place < parts * leaf.size:
            return _name(root, path, [int(n) for n in np.unravel_index(place // parts, leaf.shape)])
        place -= parts * leaf.size
    return root


def _name(root: str, path: jax.tree_util.KeyPath, index: list[int]) -> str:
    keys = jax.tree_util.keystr(path, simple=True, separator=".")
    return ".".join(filter(None, [root, keys])) + f"{index or ''}"
