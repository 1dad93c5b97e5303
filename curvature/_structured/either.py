"""One of two forms, where the choice between them is traced."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
from jax import Array

from curvature._core import trees
from curvature._core.trees import PyTree
from curvature._structured.form import Form


def either(is_first: Array, first: Form, build_second: Callable[[], Form]) -> Form:
    """Choose between two forms with the same shift. Under `jit` both are built and kept."""
    if isinstance(is_first, jax.core.Tracer):
        return EitherForm(first.like, first.shift, is_first, first, build_second())
    return first if is_first else build_second()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False, repr=False)
class EitherForm(Form):
    is_first: Array
    first: Form
    second: Form

    def log_determinant(self) -> Array:
        return self._of_chosen(lambda form: form.log_determinant())

    def trace(self) -> Array:
        return self._of_chosen(lambda form: form.trace())

    def _product(self, vector: PyTree) -> PyTree:
        return self._of_chosen(lambda form: form._product(vector))

    def _whiten(self, vector: PyTree) -> PyTree:
        return self._of_chosen(lambda form: form._whiten(vector))

    def _whiten_transposed(self, vector: PyTree) -> PyTree:
        return self._of_chosen(lambda form: form._whiten_transposed(vector))

    def _variance_along(self, vector: PyTree) -> Array:
        return self._of_chosen(lambda form: form._variance_along(vector))

    def _determined(self) -> Array:
        return self._of_chosen(lambda form: form._determined())

    def _shifted(self, shift: PyTree) -> Self:
        first, second = self.first._shifted(shift), self.second._shifted(shift)
        return dataclasses.replace(super()._shifted(shift), first=first, second=second)

    def _of_chosen(self, fn: Callable[[Form], PyTree]) -> PyTree:
        return trees.select(self.is_first, fn(self.first), fn(self.second))
