"""What all structured forms do."""

import abc
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from curvature._core import trees
from curvature._core.probes import gaussian_like
from curvature._core.trees import PyTree
from curvature._operators.operator import Operator


@dataclasses.dataclass(eq=False, repr=False)
class Form(Operator, abc.ABC):
    """An `Operator` K that approximates another, with its damping, and is a pytree of arrays.

    `kronecker`, `low_rank`, `diagonal_form` and `dense_form` build one. Its methods are exact for
    K, never run the model, and are differentiable in the damping. `solve`, `log_determinant` and
    `sample_inverse` need K to be positive definite, and are not finite otherwise. As
    `preconditioner=` a form stands for its `solve`.
    """

    like: PyTree
    shift: PyTree

    def solve(self, v: PyTree) -> PyTree:
        """Return K⁻¹v, for a pytree or a flat vector."""

        def solve(vector: PyTree) -> PyTree:
            whitened = self._whiten(trees.to_real(vector))
            return trees.from_real(self._whiten_transposed(whitened), self.like)

        return Operator(solve, like=self.like)(v)

    def sample_inverse(self, key: Array) -> PyTree:
        """Return a draw from N(0, K⁻¹)."""
        noise = gaussian_like(key, trees.to_real(self.like))
        return trees.from_real(self._whiten_transposed(noise), self.like)

    def sample(self, key: Array) -> PyTree:
        """Raise, since a form has no model. See `sample_inverse`."""
        raise TypeError(
            "A form has no model to sample. K.sample_inverse(key) draws from N(0, K⁻¹), and K "
            "times that from N(0, K)."
        )

    @abc.abstractmethod
    def log_determinant(self) -> Array:
        """Return log det K."""

    @abc.abstractmethod
    def trace(self) -> Array:
        """Return the sum of K's diagonal."""

    @property
    def result_like(self) -> PyTree:  # type: ignore[override]
        """The same as `like`."""
        return self.like

    def _matvec(self, vector: PyTree) -> PyTree:  # type: ignore[override]
        return trees.from_real(self._product(trees.to_real(vector)), self.like)

    def _shift_arrays(self) -> list[Array]:
        return jax.tree.leaves(self._working_shift())

    def _variance_along(self, vector: PyTree) -> Array:
        """Return vᵀK⁻¹v, for the working form."""
        whitened = self._whiten(vector)
        return trees.dot(whitened, whitened)

    @abc.abstractmethod
    def _product(self, vector: PyTree) -> PyTree:
        """Multiply by K without its shift. This and the next two take the working form."""

    @abc.abstractmethod
    def _whiten(self, vector: PyTree) -> PyTree:
        """Multiply by a matrix R with RᵀR = K⁻¹."""

    @abc.abstractmethod
    def _whiten_transposed(self, vector: PyTree) -> PyTree:
        """Multiply by Rᵀ."""

    @abc.abstractmethod
    def _determined(self) -> Array:
        """Return trace(K⁻¹(K − shift)), the number of directions that outweigh the shift."""


def like_and_shift(operator: Operator) -> tuple[PyTree, PyTree]:
    """Return the first two fields of an operator's form."""
    if not isinstance(operator, Operator):
        raise TypeError(
            f"operator is of type {type(operator).__name__}. Pass a symmetric Operator, such as "
            "the result of gauss_newton, or wrap a function in Operator(fn, like=params)."
        )
    return operator.like, operator._working_shift()


def is_uniform(shift: PyTree) -> bool:
    """Tell whether all leaves were given the very same scalar, which holds under `jit` too."""
    first, *others = jax.tree.leaves(shift)
    return jnp.ndim(first) == 0 and all(other is first for other in others)


def built_by(form: Callable[..., Form], operator: Operator, key: Array) -> Form:
    """Call what a user passed as `form=`."""
    built = form(operator, key=key) if callable(form) and not isinstance(form, Operator) else None
    if not isinstance(built, Form):
        raise TypeError(
            "form must be a function that builds a Form, such as curvature.kronecker. For a form K "
            "that you have built already, pass lambda operator, key: K. In laplace, K must stand "
            'for fisher(..., reduction="sum"), without damping.'
        )
    return built
