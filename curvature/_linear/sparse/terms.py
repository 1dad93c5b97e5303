"""Following the parameters through a linearized program, by shapes alone.

Every tangent is written as a sum of terms. In one *slot* of a term, each entry of the tangent is
the derivative by a single parameter, whose column is known. Indexing moves columns as it moves
values. An operation that mixes the entries along an axis gives each of them a slot of its own.
"""

import functools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from curvature._linear.sparse.axes import COPIES, MIXED, SCATTERS, landings
from curvature._linear.sparse.programs import Deferred, bind

SLOT = Deferred()
# An axis this short is taken for the inside of one block, such as a pose. Slicing it would
# otherwise make a term, and so a copy of the program, for each of its entries.
SHORT = 16
# More copies of the program than this take minutes to compile.
MAX_TERMS = 128


class MayCollide(Deferred):
    """Scattered columns. They are −1 where several land on one entry, which no slot can hold."""


class Term(NamedTuple):
    history: Hashable
    """Equal for terms whose `columns` are equal."""
    labels: tuple[int | None, ...]
    """For each axis of the tangent, the axis of `columns` that runs along it, if any."""
    width: int
    """The number of slots. `SLOT` is read modulo this."""
    columns: Deferred
    """Counted from 1, with 0 for none."""
    tangent: Deferred


class Tangent(NamedTuple):
    shape: tuple[int, ...]
    terms: list[Term] | None
    """None if there are too many."""
    pieces: "list[Tangent] | None" = None
    """If it was flattened or joined from others, those, which may have structure that it lacks."""


def apply(equation: Any, operands: list[Any]) -> list[Any]:
    """Return the results of an equation whose operands are each a `Tangent` or a `Deferred`."""
    shapes = [result.aval.shape for result in equation.outvars]
    linear = {i: operand for i, operand in enumerate(operands) if isinstance(operand, Tangent)}
    if not linear:
        return _bound(equation, operands)
    pieces = _pieces(equation, linear)
    counts = [math.inf if x.terms is None else len(x.terms) for x in linear.values()]
    if max(counts) > MAX_TERMS or len(counts) > MAX_TERMS:
        return [Tangent(shape, None, pieces) for shape in shapes]
    # Terms of several operands that end with the same columns share one copy of the equation.
    copies: dict[Hashable, tuple[list[Term | None], list[Deferred]]] = {}
    if equation.primitive is lax.mul_p:
        # A tangent of zero stays zero where its factor is ∞, as at x = 0 in (x / a)**b.
        operands = [x if i in linear else Deferred(_finite, x) for i, x in enumerate(operands)]
    zeros = [Deferred(functools.partial(jnp.zeros_like, x.aval)) for x in equation.invars]
    zeros = [zeros[i] if i in linear else operand for i, operand in enumerate(operands)]
    for i, operand in linear.items():
        for term in joined([_made_fit(equation, i, term) for term in operand.terms or ()]):
            carried = _carried(equation, i, term, operands)
            key = tuple(result and result[:2] for result in carried)
            copies.setdefault(key, (carried, list(zeros)))[1][i] = term.tangent
    results: list[list[Term]] = [[] for _ in shapes]
    for carried, inputs in copies.values():
        for terms, result, tangent in zip(results, carried, _bound(equation, inputs), strict=True):
            terms += [result._replace(tangent=tangent)] if result else []
    return [Tangent(s, joined(terms), pieces) for s, terms in zip(shapes, results, strict=True)]


def joined(terms: Sequence[Term]) -> list[Term]:
    """Add up the terms that have the same columns."""
    sums: dict[Hashable, Term] = {}
    for term in terms:
        if other := sums.get(term[:2]):
            term = term._replace(tangent=Deferred(operator.add, other.tangent, term.tangent))
        sums[term[:2]] = term
    return list(sums.values())


def mixed(term: Term, shape: Sequence[int], axes: Sequence[int]) -> Term:
    """Give each entry along these axes a slot of its own, so that the entries may be mixed."""
    for label, axis in sorted((k, a) for a in axes if (k := term.labels[a]) is not None):
        entry = Deferred(lambda slot, step=term.width, n=shape[axis]: slot // step % n, SLOT)
        term = Term(
            (term.history, label),
            tuple(None if other == label else other for other in term.labels),
            term.width * shape[axis],
            Deferred(functools.partial(lax.dynamic_index_in_dim, axis=label), term.columns, entry),
            Deferred(functools.partial(_only, axis), term.tangent, entry),
        )
    return term


def columns_of(term: Term, shape: Sequence[int]) -> Deferred:
    """Return the column of each entry of the term's tangent."""

    def lay_out(columns: Array) -> Array:
        used = [label for label in term.labels if label is not None]
        lengths = [1 if label is None else n for label, n in zip(term.labels, shape, strict=True)]
        ordered = jnp.moveaxis(columns, used, range(len(used)))
        return jnp.broadcast_to(ordered.reshape(lengths), shape)

    return Deferred(lay_out, term.columns)


def _only(axis: int, tangent: Array, entry: Array) -> Array:
    return jnp.where(lax.broadcasted_iota(entry.dtype, tangent.shape, axis) == entry, tangent, 0)


def _finite(factor: Array) -> Array:
    large = float(jnp.finfo(jnp.result_type(factor)).max) ** 0.75
    return jnp.nan_to_num(factor, nan=jnp.nan, posinf=large, neginf=-large)


def _bound(equation: Any, operands: Sequence[Deferred]) -> list[Deferred]:
    results = Deferred(functools.partial(bind, equation), *operands)
    return [Deferred(operator.itemgetter(i), results) for i in range(len(equation.outvars))]


def _landings(equation: Any, operand: int, term: Term) -> dict[int, list[int | None]]:
    axes = (axis for axis, label in enumerate(term.labels) if label is not None)
    return {axis: landings(equation, operand, axis) for axis in axes}


def _made_fit(equation: Any, operand: int, term: Term) -> Term:
    """Mix the axes that the equation does not keep apart, unless it only selects among rows."""
    name, shape = equation.primitive.name, equation.invars[operand].aval.shape
    found = _landings(equation, operand, term)
    lost = [axis for axis in found if MIXED in found[axis]]
    if lost and name in COPIES:
        is_long = max(shape[axis] for axis in lost) > SHORT
        has_long = max(shape[axis] for axis in found) > SHORT
        is_leading = len(shape) > 1 and term.labels[lost[0]] == 0 and not has_long
        growth = equation.outvars[0].aval.size * math.prod(shape[axis] for axis in lost)
        makes_rows = name == "gather" and growth > SHORT * math.prod(shape)
        if is_long or (is_leading and name not in SCATTERS) or makes_rows or name == "reshape":
            return term
    return mixed(term, shape, lost)


def _carried(equation: Any, operand: int, term: Term, operands: list[Any]) -> list[Term | None]:
    """Return the term as it is in each result, but for its tangent."""
    found = _landings(equation, operand, term)
    if any(MIXED in axes for axes in found.values()):
        return list(_reindexed(equation, operand, term, operands))
    results: list[Term | None] = []
    for i, result in enumerate(equation.outvars):
        labels = {axes[i]: term.labels[axis] for axis, axes in found.items()}
        moved = term._replace(labels=tuple(map(labels.get, range(result.aval.ndim))))
        results.append(None if None in labels else moved)
    return results


def _reindexed(equation: Any, operand: int, term: Term, operands: list[Any]) -> list[Term]:
    """Run the equation on the term's columns."""
    name, params, shape = equation.primitive.name, equation.params, operands[operand].shape
    types = [variable.aval for variable in equation.invars]
    indices = {i: x for i, x in enumerate(operands) if jnp.issubdtype(types[i].dtype, jnp.integer)}

    def select(columns: Array, *values: Array) -> list[Array]:
        given = {operand: columns, **dict(zip(indices, values, strict=True))}
        inputs = [given.get(i, jnp.zeros(like.shape, jnp.int32)) for i, like in enumerate(types)]
        if name not in SCATTERS:
            return bind(equation, *inputs)
        (base, places, updates), numbers = inputs, params["dimension_numbers"]
        counts = lax.scatter_add(base, places, jnp.ones_like(updates), numbers, mode=params["mode"])
        placed = lax.scatter(base, places, updates, numbers, mode=params["mode"])
        return [jnp.where(counts > 1, -1, placed)]

    kind = MayCollide if name in SCATTERS and not params["unique_indices"] else Deferred
    selected = kind(select, columns_of(term, shape), *indices.values())
    constant = {landings(equation, operand, a)[0] for a, k in enumerate(term.labels) if k is None}
    if name == "gather":
        constant &= set(params["dimension_numbers"].offset_dims)
    # Equal slices are recognized. Otherwise an equation stands for itself.
    history = term[:2], shape, operand, str(params) if name == "slice" else selected
    results = []
    for i, result in enumerate(equation.outvars):
        lengths = [1 if a in constant else n for a, n in enumerate(result.aval.shape)]
        labels = tuple(axis if n > 1 else None for axis, n in enumerate(lengths))
        columns = Deferred(lambda x, i=i, ends=lengths: x[i][tuple(map(slice, ends))], selected)
        results.append(Term((history, i), labels, term.width, columns, term.tangent))
    return results


def _pieces(equation: Any, linear: dict[int, Tangent]) -> list[Tangent] | None:
    """Return tangents that give the result when flattened and joined, if there are any."""
    name, params = equation.primitive.name, equation.params
    parts = [linear.get(i, Tangent(x.aval.shape, [])) for i, x in enumerate(equation.invars)]
    is_chain = name == "concatenate" and params["dimension"] == 0
    if is_chain or (name == "reshape" and params["dimensions"] is None):
        return [piece for part in parts for piece in part.pieces or [part]]
    return None
