"""The kernel that counts the fragments that two trees share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from scipy import sparse

from jaxsvm.kernels.text.base import Decaying, compressed, decay_field, padded_texts, texts
from jaxsvm.kernels.text.brackets import Node, parsed
from jaxsvm.kernels.text.keys import Table
from jaxsvm.runtime.ordering import marked_first, pieces

_FIELDS = len(Node._fields)
_PAIRS = 2**23  # of nodes, for which there is room at once
_RUN = 128  # nodes with one production that are handled together


class _Tree(NamedTuple):
    """One tree of A, with the span of B's sorted nodes that has each node's production."""

    first: Array
    arity: Array
    start: Array
    stop: Array


class SubsetTree(Decaying):
    """The subset tree kernel, k(a, b) = Σ decay^productions.

    The sum is over the pairs of equal fragments of two trees. A fragment is connected, and has all
    of a node's children or none. A production is a node with its children. A tree is given as
    bracketed text, in which `(N cat)` and `(N(cat))` are the same.

    Parameters
    ----------
    decay : float, default=0.4
        The positive factor for each production of a fragment. A smaller value gives large fragments
        less weight. A search keeps it at or below 1.

    References
    ----------
    - Collins and Duffy (2001). Convolution kernels for natural language. Advances in Neural
      Information Processing Systems 14.

    Examples
    --------
    >>> SubsetTree(1.0)(["(NP (D the) (N cat))"], ["(NP (D the) (N dog))"]).tolist()
    [[3.0]]
    """

    decay: ArrayLike = decay_field(0.4)

    def encode(self, X: Any) -> np.ndarray:
        """Encode trees as rows of integers, which compiled code can take.

        Parameters
        ----------
        X : array-like of str, of shape (n_samples,)
            The trees as bracketed text, of up to 4,096 nodes each.

        Returns
        -------
        rows : ndarray of shape (n_samples, width)
            One row of integers for each tree, padded with zeros.
        """
        return padded_texts(SubsetTree._encoded(self, X), least=32 * _FIELDS)

    def _encoded(self, X: object) -> sparse.csr_array:
        return compressed([parsed(text, row) for row, text in enumerate(texts(X))])

    @property
    def _tile_entries(self) -> int:
        return 2**16  # Few pairs of nodes match, so a tree costs far less than a string.

    def _group(self, A: Array, B: Array) -> int:
        return _PAIRS * _FIELDS**2 // (A.shape[1] * B.shape[1])

    def _sums(self, decay: Array, A: Array, B: Array) -> Array:
        """Σ Δ over pairs of nodes: 0 if their productions differ, else decay · Π (1 + Δ(children)).

        Few pairs have one production. With B's nodes sorted by theirs, only those are visited.
        """
        A, B = (rows.reshape(len(rows), -1, _FIELDS) for rows in (A, B))
        table, run = Table.of(B[..., :2]), min(_RUN, 4 * len(B))
        places = (
            jnp.zeros_like(table.order).at[table.order].set(jnp.arange(B[..., 0].size, dtype="i4"))
        )
        owners = table.order // B.shape[1]
        firsts = owners * B.shape[1] + B[..., 2].ravel()[table.order]
        owners, firsts = (jnp.pad(part, (0, run)) for part in (owners, firsts))

        def against_B(deltas: Array, work: tuple[_Tree, Array, Array]) -> tuple[Array, Array]:
            a, matched, n_matched = work

            def visit(turn: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                node = matched[turn]

                def add_run(r: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                    (deltas, sums), begin = state, a.start[node] + r * run
                    own_firsts = lax.dynamic_slice_in_dim(firsts, begin, run)

                    def with_child(j: Array, found: Array) -> Array:
                        child, others = a.first[node] + j, places[own_firsts + j]
                        same = (a.start[child] <= others) & (others < a.stop[child])
                        return found * (1 + jnp.where(same, deltas[child, others], 0))

                    found = jnp.where(begin + jnp.arange(run) < a.stop[node], decay, 0)
                    found = lax.fori_loop(0, a.arity[node], with_child, found)
                    deltas = lax.dynamic_update_slice(deltas, found[None], (node, begin))
                    return deltas, sums.at[lax.dynamic_slice_in_dim(owners, begin, run)].add(found)

                return lax.fori_loop(0, pieces(a.stop[node] - a.start[node], run), add_run, state)

            return lax.fori_loop(0, n_matched, visit, (deltas, jnp.zeros(len(B), decay.dtype)))

        start, stop = table.span(A[..., :2])
        trees = _Tree(A[..., 2], A[..., 3], start, jnp.where(A[..., 3] > 0, stop, start))
        matches = trees.start < trees.stop
        matched = jax.vmap(lambda mask: marked_first(mask, len(mask)))(matches)
        deltas = jnp.zeros((A.shape[1], len(owners)), decay.dtype)
        return lax.scan(against_B, deltas, (trees, matched, matches.sum(1, dtype="i4")))[1]
