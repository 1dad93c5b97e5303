"""B = RᵀR, solved by QR, which does not square the condition number."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from curvature._core import trees
from curvature._core.basis import images_of_basis
from curvature._core.linearize import LinearMap
from curvature._linear.protocol import balancing

# Rows are factored in blocks of about this many entries, which fit in the cache and round less.
BLOCK_ENTRIES = 2**16


class Triangle:
    """A square R. Each damping costs about 3p³ operations, however many rows went into R."""

    def __init__(self, matrix: Array) -> None:
        self.matrix, self.columns = matrix, column_norms(matrix)

    def times(self, vector: Array) -> Array:
        return trees.contract(trees.contract(self.matrix, vector), self.matrix)

    def factor(self, roots: Array) -> LinearMap:
        scales, roots = balancing(self.columns, roots)
        damping = jnp.diag(jnp.maximum(roots, trees.epsilon(roots)))
        factor = jnp.linalg.qr(jnp.concatenate([self.matrix * scales[None], damping]), mode="r")
        return lambda b: scales * cho_solve((factor, False), scales * b)


def column_norms(matrix: Array) -> Array:
    """Return them even where their squares would overflow or vanish."""
    peaks = lax.stop_gradient(jnp.max(abs(matrix), axis=0))
    return peaks * jnp.linalg.norm(matrix / jnp.where(peaks > 0, peaks, 1)[None], axis=0)


def block_rows(columns: int) -> int:
    return max(BLOCK_ENTRIES // columns, 8 * columns)


def triangle_of(matrix: Array) -> Array:
    """Return a square, upper triangular R with RᵀR = matrixᵀ·matrix."""
    rows, columns = matrix.shape
    blocks = rows // block_rows(columns)
    if blocks < 4:
        return _qr_factor(jnp.pad(matrix, [(0, max(columns - rows, 0)), (0, 0)]))
    stacked = jnp.pad(matrix, [(0, -rows % blocks), (0, 0)]).reshape(blocks, -1, columns)
    return triangle_of(lax.map(_qr_factor, stacked).reshape(-1, columns))


def triangle_by_products(product: LinearMap, like: Array) -> Array:
    """Return that R from 3p products v ↦ Jᵀ(Jv), holding one column of J at a time.

    The later passes run in the basis that the earlier ones whiten, where small singular values
    survive the squaring. This is shifted Cholesky QR (Fukaya et al., 2020).
    """

    def whiten(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        basis, root = carry
        gram = images_of_basis(
            lambda unit: trees.contract(product(trees.contract(basis, unit)), basis), like, 1
        )
        norms = jnp.sqrt(abs(jnp.diag(gram)))
        divisors = jnp.where(norms > 0, norms, 1)
        values, axes = jnp.linalg.eigh(gram / divisors[:, None] / divisors[None])
        roots = jnp.sqrt(jnp.maximum(values, trees.epsilon(like) * (1 + values[-1])))
        basis = trees.contract(basis, axes / divisors[:, None] / roots[None])
        return (basis, trees.contract(roots[:, None] * axes.T * norms[None], root)), None

    identity = jnp.diag(jnp.ones_like(like))
    return triangle_of(lax.scan(whiten, (identity, identity), length=3)[0][1])


@jax.custom_jvp
def _qr_factor(matrix: Array) -> Array:
    return jnp.linalg.qr(matrix, mode="r")


@_qr_factor.defjvp
def _qr_factor_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Only RᵀR matters, so Q may stand still. Unlike R's own derivative, that needs no R⁻¹."""
    orthogonal, triangle = jnp.linalg.qr(*primals)
    return triangle, trees.contract(orthogonal.T, *tangents)
