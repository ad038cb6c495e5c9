"""The kernel that counts the fragments that two trees share, and the parser of their text.

A tree is encoded as a list of nodes, in which children are adjacent and precede their parent.
"""

import re
from dataclasses import dataclass, field
from hashlib import blake2b
from struct import unpack
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from scipy import sparse

from jaxsvm.kernels.counting import KeyTable
from jaxsvm.kernels.encoded import compressed, texts
from jaxsvm.kernels.text import Decaying, decay_field
from jaxsvm.runtime.arrays import marked_first, pieces

_PAIRS = 2**23  # The pairs of nodes for which there is room at once.
_RUN = 128  # The nodes with one production that are handled together.
_MOST_NODES = 4096
_TOKEN = re.compile(r"\(\s*(?P<label>[^\s()]*)|(?P<close>\))|(?P<word>[^\s()]+)")


class _Node(NamedTuple):
    """The four integers of an encoded node. A leaf is all zeros."""

    high: int = 0  # With `low`, the key of the node's production: its label and its children's.
    low: int = 0
    first: int = 0  # The place of its first child.
    arity: int = 0


_FIELDS = len(_Node._fields)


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
    bracketed text, in which `(N cat)` and `(N(cat))` are the same. It may have 4,096 nodes.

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

    _least_width = 32 * _FIELDS
    _tile_entries = 2**16  # Few pairs of nodes match, so a tree costs far less than a string.

    def _encode_sparse(self, X: object) -> sparse.csr_array:
        return compressed([_parsed(text, row) for row, text in enumerate(texts(X))])

    def _group(self, A: Array, B: Array) -> int:
        return _PAIRS * _FIELDS**2 // (A.shape[1] * B.shape[1])

    def _sums(self, decay: Array, A: Array, B: Array) -> Array:
        """Sum Δ over all pairs of nodes, where Δ = decay · Π (1 + Δ(children)) or 0.

        Δ is 0 unless the two nodes have the same production, which few pairs have. With B's nodes
        sorted by their productions, only those pairs are visited.
        """
        A, B = (rows.reshape(len(rows), -1, _FIELDS) for rows in (A, B))
        table, run = KeyTable.of(B[..., :2]), min(_RUN, 4 * len(B))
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


@dataclass
class _Open:
    """A node whose closing bracket has not been read yet."""

    position: int
    labels: list[str]  # The node's own, and then its children's.
    children: list[_Node] = field(default_factory=list)


def _parsed(text: str, row: int) -> np.ndarray:
    """Encode a tree as one vector of its nodes' fields. Blank text is a tree without nodes."""
    nodes: list[_Node] = []
    stack, seen = [_Open(0, [])], 0
    for token in _TOKEN.finditer(text):
        position, seen = token.start(), seen + (token.lastgroup != "close")
        if seen > _MOST_NODES:
            raise ValueError(
                f"The tree in row {row} is past the limit of {_MOST_NODES:,} nodes, which also "
                "limits its depth."
            )
        if len(stack) == 1 and (token.lastgroup != "label" or stack[0].children):
            fault = "an unbalanced ')'" if token["close"] else "text outside its brackets"
            raise ValueError(f"The tree in row {row} has {fault} at position {position}.")
        if token.lastgroup == "label":
            stack.append(_Open(position, [token["label"]]))
            continue
        closed = stack.pop() if token["close"] else _Open(position, [token["word"]])
        stack[-1].labels.append(closed.labels[0])
        stack[-1].children.append(_node(closed, len(nodes)))
        nodes += closed.children
    if len(stack) > 1:
        raise ValueError(
            f"The tree in row {row} has an unbalanced '(' at position {stack[-1].position}."
        )
    return np.array(nodes + stack[0].children, np.int32).ravel()


def _node(closed: _Open, first: int) -> _Node:
    if not closed.children:
        return _Node()
    production = " ".join(closed.labels).encode("utf-8", "surrogatepass")
    high, low = unpack("<2i", blake2b(production, digest_size=8).digest())
    return _Node(high, low, first, len(closed.children))
