"""The Laplace approximation of a model's posterior."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from curvature._core import trees
from curvature._core.closures import compiled_by_shape
from curvature._core.precision import full_precision
from curvature._core.problem import Problem
from curvature._core.split import AxisName
from curvature._core.trees import PyTree
from curvature._core.validation import check_nonnegative, is_array
from curvature._operators.dataset import check_keeps_order, joined_over
from curvature._operators.fisher_losses import exact_fisher_loss
from curvature._operators.matrices import fisher
from curvature._operators.operator import Operator
from curvature._structured.form import Form, built_by, is_uniform
from curvature._uses.default_form import default_form, sizes_of
from curvature._uses.prediction import predict
from curvature.likelihoods import Likelihood

# The search takes fewer than ten steps as a rule.
_MAX_STEPS = 50
# A prior that rounding leaves less certain than this has fewer than two digits.
_MAX_MISMATCH = 0.01


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Posterior:
    """The normal distribution that `laplace` returns. It is a pytree.

    Attributes:
        params: Its mean.
        precision: The inverse of its covariance, as a `Form`, with the prior included.
        prior_precision: The one that was given, or the one that maximises the evidence.
    """

    params: PyTree
    precision: Form
    prior_precision: PyTree
    _context: Any
    _forward_fn: Callable[..., PyTree] = dataclasses.field(metadata={"static": True})
    _microbatch_size: int | None = dataclasses.field(metadata={"static": True})

    def sample(self, key: Array) -> PyTree:
        """Return a draw, shaped as the parameters."""
        drawn = trees.add(trees.widen(self.params), self.precision.sample_inverse(key))
        return trees.cast_like(drawn, self.params)

    def predict(self, batch: PyTree = None) -> tuple[PyTree, PyTree]:
        """Return the outputs on a batch or a `Dataset`, and their variances diag(JK⁻¹Jᵀ).

        Those are of the model linearized at `params`, without the likelihood's noise. Each output
        costs a cotangent pass on its example, and half a solve. If the model couples examples, or
        an output does not have them on its leading axis, the pass is on the whole batch.
        """
        check_keeps_order(batch, "a row")
        return joined_over(batch, self._predict)

    def __getstate__(self) -> dict[str, Any]:
        # The compiled prediction cannot be pickled.
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def _predict(self) -> Callable[[PyTree], PyTree]:
        model = self._forward_fn, self.params, self._context
        options = self.precision, self._microbatch_size
        return compiled_by_shape(functools.partial(predict, *model, *options))


@full_precision()
def laplace(
    forward_fn: Callable[..., PyTree],
    likelihood: Likelihood,
    params: PyTree,
    *,
    key: Array,
    batch: PyTree = None,
    prior_precision: PyTree = None,
    form: Callable[..., Form] | None = None,
    context: Any = None,
    microbatch_size: int | None = None,
    axis_name: AxisName = None,
) -> Posterior:
    """Return the posterior N(params, K⁻¹), with K ≈ F + diag(prior_precision).

    F is the Fisher matrix, summed over the examples. The model's products run in full precision.
    The other options are those of `gauss_newton`.

    Args:
        forward_fn: `(params, batch) -> outputs`, which are the likelihood's parameters.
        likelihood: From `curvature.likelihoods`. A `Gaussian` needs the noise's true variance.
        params: The trained parameters. For a posterior over some, leave the others in `context`.
        key: For the form.
        batch: The training examples, as one batch or a `Dataset`.
        prior_precision: Of the prior N(0, 1 / prior_precision): a number, or a prefix tree of
            `params` that holds numbers, or arrays with one for each parameter. None takes the α
            that maximises the evidence at `params`: p·log α − α‖params‖² − log det(F + α).
        form: `dense_form`, `kronecker`, `low_rank`, `diagonal_form`, or another function
            `(operator, key=) -> Form`. None is exact if the parameters or the outputs on all
            examples number a few thousand at most. Beyond that it takes a random sketch if the data
            determine fewer directions than that has rows, and else `kronecker`.
    """
    options: dict[str, Any] = {"context": context, "reduction": "sum", "axis_name": axis_name}

    def in_parts(size: int | None) -> Operator:
        size = min(filter(None, (size, microbatch_size))) if size else microbatch_size
        return fisher(forward_fn, likelihood, params, batch=batch, microbatch_size=size, **options)

    def problem_on(batch: PyTree) -> Problem:
        loss, size = exact_fisher_loss(likelihood, "sum"), microbatch_size
        return Problem(forward_fn, loss, params, batch=batch, microbatch_size=size, **options)

    matrix = in_parts(None)
    params = matrix.like
    by_leaf = None if prior_precision is None else _by_leaf(prior_precision, params)
    if form is None:
        undamped = default_form(matrix, in_parts, sizes_of(problem_on, batch), by_leaf, key)
    else:
        undamped = built_by(form, matrix, key)
    shifts = jax.tree.leaves(undamped.shift)
    if any(not isinstance(x, jax.core.Tracer) and float(x) != 0 for x in shifts):
        raise ValueError(
            "form returned a damped matrix, to which laplace would add the prior. Return the form "
            "of the operator that it is given, and pass the damping as prior_precision."
        )
    is_one = by_leaf is None or is_uniform(by_leaf)
    precision, prior, is_sound = _with_prior(undamped, params, prior_precision, by_leaf, is_one)
    if not isinstance(is_sound, jax.core.Tracer) and not is_sound:
        warnings.warn(
            "The posterior is not finite. Either the model or the data hold NaN, or the evidence "
            "has no maximum, as when params are zero, or the prior is lost in the rounding of the "
            "Fisher matrix. Use float64, or pass a larger prior_precision.",
            stacklevel=3,
        )
    return Posterior(
        params=params,
        precision=precision,
        prior_precision=prior,
        _context=context,
        _forward_fn=forward_fn,
        _microbatch_size=microbatch_size,
    )


def _by_leaf(prior: PyTree, params: PyTree) -> PyTree:
    """Return a scalar or an array of its own shape for each leaf of the parameters."""
    try:
        spread = jax.tree.broadcast(prior, params)
    except ValueError as error:
        raise ValueError(
            "prior_precision is no prefix tree of params. Pass a number, or a tree like params "
            f"that holds numbers or arrays. JAX said: {error}"
        ) from error

    def checked(path: jax.tree_util.KeyPath, value: Any, leaf: Array) -> Any:
        name = "prior_precision" + jax.tree_util.keystr(path)
        if not is_array(value) or not value.ndim:
            check_nonnegative(name, value)
            return value
        if not isinstance(value, jax.core.Tracer):
            for extreme in np.min(np.asarray(value)), np.max(np.asarray(value)):
                check_nonnegative(f"An entry of {name}", extreme)
        if value.shape != leaf.shape:
            raise ValueError(
                f"{name} has shape {value.shape}, but that leaf of params has shape {leaf.shape}. "
                "Pass one number for the leaf, or an array of its shape."
            )
        return value

    return jax.tree.map_with_path(checked, spread, params)


@functools.partial(jax.jit, static_argnums=4)
def _with_prior(
    form: Form, params: PyTree, prior: PyTree, by_leaf: PyTree, is_one: bool
) -> tuple[Form, PyTree, Array]:
    """Return the posterior's precision, the prior's as it was given, and whether they exist."""
    if prior is None:
        prior = _best_prior(form, trees.norm(params))
    # A traced damping cannot be refused.
    spoiler = jnp.where((trees.flatten(form.shift) == 0).all(), 0, jnp.nan).astype(
        trees.scalar_dtype(params)
    )
    prior, by_leaf = jax.tree.map(lambda x: spoiler + x.astype(spoiler.dtype), (prior, by_leaf))
    precision = form.shifted(jax.tree.leaves(prior)[0]) if is_one else form._shifted(by_leaf)
    return precision, prior, jnp.isfinite(precision.log_determinant())


def _best_prior(form: Form, norm: Array) -> Array:
    """Solve α‖params‖² = Σ λ / (λ + α), MacKay's condition for the maximum of the evidence.

    Against log α, the logarithm of the ratio of the two sides rises with a slope between 1 and 2.
    So there is one root, and a secant that is kept within those slopes nears it at every step.
    """

    def mismatch(prior: Array) -> Array:
        return jnp.log(prior * norm * norm / form.shifted(prior)._determined())

    def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        prior, error, slope, _, count = carry
        prior = prior * jnp.exp(-error / slope)
        new = mismatch(prior)
        return prior, new, jnp.clip(slope * (1 - new / error), 1, 2), error, count + 1

    def is_gaining(carry: tuple[Array, ...]) -> Array:
        _, error, _, last, count = carry
        is_open = jnp.abs(error) > trees.epsilon(norm) ** 0.75
        return is_open & (jnp.abs(error) < jnp.abs(last)) & (count < _MAX_STEPS)

    # Both are upper bounds, and the larger the prior, the surer the factorization.
    first = jnp.minimum(float(form.shape[0]) / norm, jnp.sqrt(form.trace())) / norm
    one = jnp.ones_like(first)
    start: tuple[Array, ...] = first, mismatch(first), 2 * one, jnp.inf * one, jnp.int32(0)
    prior, error, *_ = lax.while_loop(is_gaining, step, start)
    return jnp.where(jnp.abs(error) <= _MAX_MISMATCH, prior, jnp.nan)
