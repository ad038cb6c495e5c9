"""The Weisfeiler–Lehman kernel, and the reading of graphs.

A graph is encoded as records of four integers. A node's record is its label's key and two zeros,
and an edge's is two zeros and the places of its ends, counted from 1. The nodes come first.
"""

from collections.abc import Mapping
from functools import lru_cache
from hashlib import blake2b
from numbers import Real
from struct import unpack
from typing import Any

import numpy as np
from scipy import sparse

from jaxsvm.kernels.base import static
from jaxsvm.kernels.counting import SEEDS, Counting, Keys, key_counts, mixed
from jaxsvm.kernels.encoded import checked_size, compressed, each_row, lengths_of
from jaxsvm.kernels.rows import float_dtype
from jaxsvm.runtime.arrays import Values, namespace, pieces, put

_FIELDS = 4

Graph = tuple[np.ndarray, tuple[Any, ...]]  # The ends of each edge, and the label of each node.


class WeisfeilerLehman(Counting):
    """The Weisfeiler–Lehman subtree kernel, which counts the pairs of nodes with equal labels.

    Each iteration gives a node a new label, which stands for its own and its neighbours' labels.
    The pairs are counted before the first iteration and after each.

    A graph is an undirected networkx graph, or a pair `(edges, labels)`. The edges are pairs of
    nodes. The labels are a dict by node, a list for the nodes 0, 1, 2 …, or None.

    Parameters
    ----------
    iterations : int, default=5
        The number of iterations, which may be 0. It is static.
    label : str or None, default="label"
        The attribute that holds the label of a networkx node. With None, or if no node has any
        attribute, all nodes are alike. It is static.

    References
    ----------
    - Shervashidze, Schweitzer, van Leeuwen, Mehlhorn and Borgwardt (2011). Weisfeiler-Lehman graph
      kernels. Journal of Machine Learning Research 12, 2539-2561.

    Examples
    --------
    >>> water, hydroxide = ([(0, 1), (1, 2)], ["H", "O", "H"]), ([(0, 1)], ["O", "H"])
    >>> WeisfeilerLehman(1)([water], [hydroxide]).tolist()
    [[5.0]]
    """

    iterations: int = static(5)
    label: str | None = static("label")

    _least_width = 32 * _FIELDS
    _tile_entries = 2**15

    def _objects(self, X: Any) -> np.ndarray:
        return each_row(X, lambda graph: _checked(*_edges_and_labels(graph, self.label)), "graph")

    def _encode_sparse(self, X: object) -> sparse.csr_array:
        return compressed([_records(graph) for graph in self._objects(X)])

    def prepare(self, X: Values) -> Keys | sparse.csr_array:
        n, rounds = X.shape[0], checked_size("iterations", self.iterations, least=0)
        if not sparse.issparse(X):
            size = X.shape[1] // _FIELDS
            keys = _labels(X.reshape(-1, _FIELDS), (size * np.arange(n)).repeat(size), rounds)
            present = (X[:, ::_FIELDS] != 0).repeat(rounds + 1, 1)
            return Keys(keys.reshape(n, size * (rounds + 1), 2), present.astype(float_dtype(X)))
        sizes = pieces(lengths_of(X), _FIELDS)
        firsts, records = sizes.cumsum() - sizes, np.zeros((sizes.sum(), _FIELDS), np.int32)
        records.flat[_FIELDS * firsts.repeat(np.diff(X.indptr)) + X.indices] = X.data
        nodes = records[:, 0] != 0
        keys = _labels(records, firsts.repeat(sizes), rounds)[nodes].reshape(-1, 2)
        return key_counts(keys, np.arange(n).repeat(sizes)[nodes].repeat(rounds + 1), n)


def _labels(records: Values, firsts: np.ndarray, rounds: int) -> Values:
    """Compute each record's key in each round. `firsts` has the place of its graph's first record.

    A sum of scrambled keys stands for the neighbours, whatever their order.
    """
    xp, size = namespace(records), len(records)
    a, b = (xp.where(end > 0, firsts + end - 1, size) for end in records[:, 2:].T)
    # An edge leads both ways, but a loop leads to its node only once.
    sources, targets = xp.concatenate([a, b]), xp.concatenate([b, xp.where(a == b, size, a)])
    keys = [records[:, :2].astype(np.uint32)]
    for _ in range(rounds):
        sent = xp.take(mixed(keys[-1] + SEEDS), sources, 0, mode="clip")
        keys.append(mixed(put(keys[-1] * SEEDS + SEEDS, targets, sent, add=True)))
    return xp.stack(keys, 1)


def _edges_and_labels(graph: Any, label: str | None) -> tuple[Any, Any]:
    if not hasattr(graph, "is_directed"):
        if not isinstance(graph, tuple | list | np.ndarray) or len(graph) != 2:
            raise ValueError(f"give a networkx graph or (edges, labels), not {graph!r:.40}.")
        return graph[0], graph[1]
    if graph.is_directed():
        raise ValueError("it is directed. Pass graph.to_undirected().")
    nodes = dict(graph.nodes(data=True))
    if label is None or not any(nodes.values()):
        return graph.edges(), dict.fromkeys(nodes)
    for node, attributes in nodes.items():
        if label not in attributes:
            raise ValueError(
                f"node {node!r} has the attributes {[*attributes]}, and no {label!r}. Set the "
                "kernel's label to another name, or to None."
            )
    return graph.edges(), {node: attributes[label] for node, attributes in nodes.items()}


def _checked(edges: Any, labels: Any) -> Graph:
    """Number the nodes, and list each edge once."""
    edges = edges.tolist() if hasattr(edges, "tolist") else list(edges)
    if any(np.isscalar(edge) or len(edge) != 2 for edge in edges):
        raise ValueError("each edge must be a pair of nodes.")
    if labels is None:
        labels = dict.fromkeys(node for edge in edges for node in edge)
    elif not isinstance(labels, Mapping):
        labels = dict(enumerate(labels.tolist() if hasattr(labels, "tolist") else labels))
    places = {node: place for place, node in enumerate(labels)}
    try:
        ends = [(places[a], places[b]) for a, b in edges]
    except KeyError as error:
        raise ValueError(f"an edge ends at {error}, which is no node with a label.") from None
    once = sorted({(a, b) if a <= b else (b, a) for a, b in ends})
    return np.array(once, np.int32).reshape(-1, 2), tuple(map(_plain, labels.values()))


def _plain(label: Any) -> Any:
    """Give labels that are equal, such as 1 and 1.0, one form."""
    label = label.tolist() if hasattr(label, "tolist") else label
    if label is None or type(label) in (int, str):
        return label
    if isinstance(label, tuple | list):
        return tuple(map(_plain, label))
    if not isinstance(label, Real | str):
        raise ValueError(f"a label must be a number, a string or a tuple, not {label!r:.40}.")
    if isinstance(label, str):
        return str(label)
    return int(float(label)) if float(label).is_integer() else float(label)


def _records(graph: Graph) -> np.ndarray:
    edges, labels = graph
    records = np.zeros((len(labels) + len(edges), _FIELDS), np.int32)
    records[: len(labels), :2] = np.reshape([*map(_key, labels)], (-1, 2))
    records[len(labels) :, 2:] = edges + 1
    return records.ravel()


@lru_cache(2**12)
def _key(label: Any) -> tuple[int, int]:
    """Hash a label. The first word is odd, which tells a node from an edge and from padding."""
    high, low = unpack("<2i", blake2b(ascii(label).encode(), digest_size=8).digest())
    return high | 1, low
