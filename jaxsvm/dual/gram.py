"""The solver's access to K. Stored, recomputed and cached matrices all answer the same calls."""

from dataclasses import dataclass
from typing import Protocol, TypeAlias, TypeVar

from jaxsvm.dual.newton import FeatureSpace
from jaxsvm.dual.smo import Operations
from jaxsvm.runtime.arrays import Values, matmul, namespace

BLOCK = 1024  # The most variables that are optimised together.
SHORT = 4096  # A problem of up to this many variables has smaller working sets.
WIDE = 200  # With at least this many features, reading K from a cache beats computing it.

Cache = TypeVar("Cache")  # Rows of K that a Gram matrix keeps, in a form of its own, or None.


class TiledGram(Protocol[Cache]):
    """K for a problem of more than one block, evaluated on demand."""

    @property
    def size(self) -> int:
        """The number of variables in a working set."""

    @property
    def diagonal(self) -> Values:
        """k(row, row) for each row."""

    @property
    def rounding(self) -> float:
        """The relative error of an entry."""

    def block(self, index: Values) -> Values:
        """Return K[index, index]."""

    def product(
        self, cache: Cache, wanted: Values, index: Values, weights: Values
    ) -> tuple[Cache, Values]:
        """Return the new cache, and K[:, index] @ weights on the `wanted` rows, with 0 elsewhere.

        Weights that are 0 cost nothing.
        """


@dataclass(frozen=True)
class StoredGram:
    """K as a matrix, for a problem that is one block."""

    matrix: Values
    diagonal: Values

    @property
    def rounding(self) -> float:
        return float(namespace(self.diagonal).finfo(self.diagonal.dtype).eps)

    def block(self, index: Values | None) -> Values:
        return self.matrix if index is None else self.matrix[index][:, index]

    def times(self, vector: Values, ops: Operations, error: Values = 0) -> Values:
        """Return K @ vector, with exact sums if the error of plain sums might exceed `error`."""
        return ops.cond(
            self.rounding * abs(vector).sum() * abs(self.diagonal).max() > error,
            lambda: exact_sums(self.matrix * vector),
            lambda: matmul(self.matrix, vector),
        )


def exact_sums(terms: Values) -> Values:
    """Sum each row without the rounding errors of partial sums that are far larger [1]_.

    Adding and subtracting a large number splits each term into a part that adds up exactly, and a
    tiny rest.

    References
    ----------
    .. [1] Rump, Ogita and Oishi (2008). Accurate floating-point summation part I: faithful
       rounding. SIAM Journal on Scientific Computing 31(1), 189-224.
    """
    large = 2 * abs(terms).sum(1, keepdims=True)
    leading = (large + terms) - large
    return leading.sum(1) + (terms - leading).sum(1)


Gram: TypeAlias = StoredGram | FeatureSpace | TiledGram[Cache]


def working_set_size(variables: int, small_blocks: bool = True) -> int:
    """Choose a working set size whose block of K costs no more than the updates of Kβ."""
    if variables > SHORT or not small_blocks:
        return BLOCK
    return BLOCK // (4 if variables < 3 * BLOCK else 2)
