"""What `least_squares` returns, and how it prints."""

import dataclasses

import jax
import numpy as np
from jax import Array

from curvature import Status
from curvature.extend import PyTree, validation

MAX_FACTORED_PARAMETERS = 2048
_MAX_PRINTED = 40


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class LeastSquaresResult:
    """The outcome of `least_squares`: a pytree, which prints as a table of values and errors.

    Attributes:
        params: The last parameters.
        status: A `curvature.Status`: `CONVERGED`, `MAX_ITERATIONS` if `max_steps` ran out, or
            `NON_FINITE` if the residuals or their derivatives are NaN or ∞ at `params`.
        steps: The number of steps.
        cost: Half the sum of the loss of the squared residuals.
        residuals: What `residual_fn` returns at `params`.
        at_bound: Like `params`: whether each entry lies on one of its bounds.
    """

    params: PyTree
    status: Array
    steps: Array
    cost: Array
    residuals: PyTree
    at_bound: PyTree
    _covariance: Array | None
    _standard_errors: PyTree

    @property
    def covariance(self) -> Array:
        """The dense covariance, in `ravel_pytree` order. A complex entry takes two places.

        It is ∞ in the rows and columns of parameters that the data do not determine. Parameters on
        a bound count as constants, so theirs are zero.
        """
        return _if_computed(self._covariance)

    @property
    def standard_errors(self) -> PyTree:
        """Like `params`: ∞ where undetermined, 0 where fixed, and NaN where a bound was met.

        A complex entry holds the errors of its real and its imaginary part.
        """
        return _if_computed(self._standard_errors)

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
        if status == Status.NON_FINITE:
            lines.append(self._cause_of_nan())
        return "\n".join([*lines, *self._table()])

    def _cause_of_nan(self) -> str:
        if self.steps == 0:
            return "A parameter starts outside its bounds, or a lower bound is above its upper one."
        for path, leaf in jax.tree.leaves_with_path(self.residuals):
            if len(places := np.argwhere(~np.isfinite(np.atleast_1d(leaf)))):
                name = _name("residuals", path, places[0][: np.ndim(leaf)].tolist())
                return f"{name} is NaN or ∞. Check the data there, and the start."
        return "The residuals are finite, but their cost or their derivatives are NaN or ∞."

    def _table(self) -> list[str]:
        rows = [("parameter", "value", "standard error")]
        errors, flags = map(jax.tree.leaves, (self._standard_errors, self.at_bound))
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


def _if_computed(errors: PyTree) -> PyTree:
    if errors is None:
        raise ValueError(
            f"The covariance and the standard errors are limited to {MAX_FACTORED_PARAMETERS:,} "
            "parameters. For more, take products from curvature.inverse of curvature.gauss_newton."
        )
    return errors


def _name(root: str, path: jax.tree_util.KeyPath, index: list[int]) -> str:
    keys = jax.tree_util.keystr(path, simple=True, separator=".")
    return ".".join(filter(None, [root, keys])) + f"{index or ''}"
