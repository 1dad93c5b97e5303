"""The experiments of `check`, in order."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from curvature._check._convexity import check_convexity
from curvature._check._derivatives import check_derivatives
from curvature._check._examples import Examples
from curvature._check._finite import check_finite
from curvature._check._ignored import check_ignored
from curvature._check._isolated import check_isolated
from curvature._check._points import find_points
from curvature._check._report import KINDS, CheckReport, Kind, Notes
from curvature._check._splitting import check_splitting
from curvature._check._subject import Subject
from curvature._check._unused import check_unused
from curvature._core.problem import Reduction, without_aux
from curvature._core.trees import PyTree
from curvature._operators.dataset import Dataset

_NEED_EXAMPLES: tuple[Kind, ...] = ("ignored_examples", "coupled_examples", "wrong_reduction")


def check(
    forward_fn: Callable[..., PyTree],
    loss_fn: Callable[..., Any],
    params: PyTree,
    *,
    has_aux: bool = False,
    batch: PyTree = None,
    context: Any = None,
    reduction: Reduction = "mean",
) -> CheckReport:
    """Test what the products and the optimizer assume of a model and a loss. Print the result.

    The arguments are those of `gauss_newton`. A finding has one of these kinds:

    - "non_finite": the loss, its gradient or a curvature product has a NaN or an infinity.
    - "wrong_derivative": a first or second derivative of the model or the loss is wrong.
    - "nonconvex_loss": the loss is not convex in the outputs.
    - "unused_parameters": the loss does not depend on some leaves of `params`.
    - "ignored_examples": the loss does not depend on some examples, which are not padding.
    - "coupled_examples": the loss is not a sum of one term for each example.
    - "wrong_reduction": the loss is not the mean, the sum or the pair that it is declared to be.

    For each leaf, derivatives y′ along a random line are compared with (y(h) − y(0))/h. An error
    counts if it is above 0.01% and the same for three step sizes h, which rounding and kinks are
    not. The traced functions are replayed in float64, whatever dtypes they name, and `jax.config`
    is left as it was. With callbacks or `while_loop`s the limit is 0.5%, and in bfloat16 0.8%.

    It compiles four programs, and takes about three Hessian products in float64 for each leaf of
    `params`, and eighty more. A few examples are enough. It cannot run under `jit`. It looks at
    and near the given parameters only, and gives the same report each time.

    Examples:
        >>> import jax.numpy as jnp
        >>> import curvature
        >>> forward_fn = lambda weights, x: jnp.tanh(x @ weights)
        >>> loss_fn = lambda outputs, x: jnp.sum(outputs**2)  # a sum, not declared as one
        >>> x = jnp.linspace(-1, 1, 8).reshape(4, 2)
        >>> report = curvature.check(forward_fn, loss_fn, jnp.ones(2), batch=x)
        >>> [finding.kind for finding in report.findings]
        ['wrong_reduction']
    """
    if isinstance(batch, Dataset):
        raise TypeError("check cannot take a Dataset. Pass one of its batches as batch=.")
    for name, tree in (("params", params), ("batch", batch), ("context", context)):
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
            raise TypeError(
                f"{name} is traced, but check needs values. Call it outside jit, grad and vmap."
            )
    loss_fn = without_aux(loss_fn) if has_aux else loss_fn
    notes = Notes()
    # Experiments may leave a function's domain. The NaNs that they get are dealt with.
    with jax.debug_nans(False), jax.debug_infs(False), np.errstate(all="ignore"):
        _examine(Subject(forward_fn, loss_fn, params, batch, context, reduction), notes)
    return notes.report()


def _examine(subject: Subject, notes: Notes) -> None:
    check_finite(subject, notes)
    points = find_points(subject)
    if points is None or subject.objective(points.near).weight == 0:
        for kind in KINDS[1:]:
            notes.undecided(kind, "The loss or its gradient is undefined near these parameters.")
        return
    check_isolated(subject, notes)
    if check_derivatives(subject, points, notes):
        check_convexity(subject, points, notes)
    else:
        notes.undecided("nonconvex_loss", "Mend the derivative of the loss first.")
    check_unused(subject, points, notes)
    if not subject.data:
        for kind in _NEED_EXAMPLES:
            notes.undecided(kind, "There is no batch of examples. Pass batch= to test these.")
        return
    examples = Examples(subject, points)
    check_splitting(examples, check_ignored(examples, notes), notes)
