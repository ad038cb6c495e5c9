"""Support vector clustering, after Ben-Hur et al.: rows that a path inside the SVDD ball joins."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsvm.kernels import Kernel
from jaxsvm.kernels.product import product
from jaxsvm.kernels.rows import Rows, Values, count, take
from jaxsvm.unsupervised.base import iterate

_STOPS = 0.5, 0.25, 0.75, 0.125, 0.375, 0.625, 0.875  # on a segment, the likeliest to fail first
_BATCH = 2**21  # entries of the Gram matrix at once
_TIE = 1e-6


class Contours(NamedTuple):
    """2 Σ coef · k(x, row) − k(x, x) + offset ≥ 0 inside them."""

    kernel: Kernel
    rows: Values
    coef: Values
    offset: Values

    def hold(self, points: Array, wanted: Array) -> Array:
        kernel = self.kernel
        new, old = kernel.prepare(points), kernel.prepare(self.rows)
        sums = product(kernel, new, old, self.coef, wanted=wanted, columns=self.coef != 0)
        return wanted & (2 * sums - kernel.diagonal(new) + self.offset >= 0)


class _State(NamedTuple):
    roots: Array  # the first row of each row's group
    going: Array


def groups(contours: Contours, inside: Values, n_neighbors: int) -> Array:
    """For each row, the first row that it is joined to. A row that is not inside stays alone.

    Each round tests the segments from a row to its nearest ones in other groups. The first is over
    the neighbours' graph, and later ones bridge clumps that have no neighbours but themselves.
    """
    state = _State(jnp.arange(len(inside)), jnp.any(inside))
    return iterate(_round, state, contours, inside, jnp.arange(min(n_neighbors, len(inside)))).roots


def _nearest(
    kernel: Kernel, A: Rows, B: Rows, apart: tuple[Array, Array], allowed: Array, k: int
) -> tuple[Array, Array]:
    """For each row of A, the k allowed rows of B with the highest cosines, and those cosines.

    `apart` has a group for each row of A and of B, and rows of one group do not count.
    """
    A, B = kernel.prepare(A), kernel.prepare(B)
    scales = [lax.rsqrt(kernel.diagonal(rows)) for rows in (A, B)]

    def of_row(i: Array) -> tuple[Array, Array]:
        cosines = scales[0][i] * kernel.gram(take(A, i[None]), B)[0] * scales[1]
        counts = allowed & (apart[0][i] != apart[1]) & ~jnp.isnan(cosines)
        # `top_k` is far quicker in float32.
        return lax.top_k(jnp.where(counts, cosines, -jnp.inf).astype(jnp.float32), k)

    size = max(min(_BATCH // count(B), count(A)), 1)
    return lax.map(of_row, jnp.arange(count(A)), batch_size=size)


@jax.jit
def nearest_member(kernel: Kernel, new: Rows, rows: Rows, members: Array) -> tuple[Array, Array]:
    """For each new row, its highest cosine with a member, and which member that is."""
    apart = jnp.zeros(count(new)), jnp.ones(len(members))
    cosines, index = _nearest(kernel, new, rows, apart, members, 1)
    return cosines[:, 0], index[:, 0]


@jax.jit
def _round(state: _State, contours: Contours, inside: Array, ranks: Array) -> _State:
    rows, roots = contours.rows, state.roots
    cosines, others = _nearest(contours.kernel, rows, rows, (roots, roots), inside, len(ranks))
    # A long segment could step over a gap, so each end must be among the other's nearest.
    near = inside[:, None] & (cosines > 0) & (cosines >= (1 - _TIE) * cosines[others, -1])

    def clear(ends: tuple[Array, Array]) -> Array:
        def at(wanted: Array, share: Array) -> tuple[Array, None]:
            return contours.hold(rows + share * (rows[ends[0]] - rows), wanted), None

        return lax.scan(at, ends[1], jnp.array(_STOPS, rows.dtype))[0]

    linked = lax.map(clear, (others.T, near.T))
    return _State(_merged(roots, jnp.where(linked, others.T, roots)), linked.any())


def _merged(roots: Array, links: Array) -> Array:
    """The roots once each row is joined to those in its column of `links`."""

    def hook(roots: Array) -> Array:
        low, high = jnp.minimum(roots, roots[links]), jnp.maximum(roots, roots[links])
        roots = roots.at[high].min(low)
        return lax.while_loop(lambda r: (r != r[r]).any(), lambda r: r[r], roots)

    return lax.while_loop(lambda roots: (roots != roots[links]).any(), hook, roots)
