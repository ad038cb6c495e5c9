"""The kernel of a table: a sum of radial terms with their own scales, and an additive term.

A column has several features, such as ramps between its quantiles. A scale for each therefore
warps the column, and a linear kernel of them all is an additive model.
"""

from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from jaxsvm.kernels import Kernel, Polynomial, PoweredExponential, positive
from jaxsvm.kernels.distances import Normed
from jaxsvm.kernels.rows import Rows
from jaxsvm.runtime.arrays import Values, namespace, padded, pieces
from jaxsvm.tuning.learning import Course
from jaxsvm.tuning.widths import LEVEL

STEPS = 50  # Of the scales, on a long table. The other stages get about half as many.
_TERMS, _ADDITIVE = 3, 0.1  # The radial terms, and the additive term's share of gamma at the start.
# The factor by which the first stage may move a field. Nearly flat terms would mimic an additive
# model, and the later stages would not find their way back.
_REACH = 4
_RIDGE = 2  # At a lower start, terms that are too narrow would win by standing in for the ridge.
_MIXING = 2.4  # The pace of the map beside that of the scales.
_KINDS = 16  # Room for the kinds of features.
_MIXED = 128  # The most features that the map mixes. It has their square in parameters.
_POWERS = 0.8, 2  # Lower ones leave K indefinite in float32.
_ROOM = 32  # Features and columns are padded to multiples of this, so that few programs serve all.


class Features(NamedTuple):
    """What the kernel needs to know of each feature."""

    columns: np.ndarray  # The column that it comes from, counting from 0.
    kinds: np.ndarray  # The way in which it does, such as by ranks, counting from 0.
    is_value: np.ndarray  # Whether it is a number as such, so that its sums with others make sense.


class TableKernel(Kernel):
    """The table's kernel as it is learned. `plain` states it in the library's own kernels.

    A feature's gamma in a term is a product of factors, most of which it shares with others. So
    the learning can move a whole column at once. Each array's last row is the additive term's.
    """

    columns: np.ndarray
    kinds: np.ndarray
    mixed: np.ndarray  # The features that the map mixes, padded with −1.

    gamma: Any = positive()
    additive: Any = positive()  # It stands for gamma in the additive term.
    by_term: Any = positive()
    by_column: Any = positive()
    by_feature: Any = positive()
    by_term_and_column: Any = positive()
    by_term_and_kind: Any = positive()
    by_term_and_feature: Any = positive()
    heights: Any = positive()
    smoothness: Any = positive()  # For each radial term, from 0 at the lowest power to infinity.
    mixing: Any  # The map is the identity plus a multiple of this matrix.

    _runs_in_numpy = True

    def prepare(self, X: Rows) -> Rows:
        *radial, additive = (X * scales for scales in self._gammas() ** 0.5)
        mapped = map(self._mapped, radial)
        return [Normed(rows, (rows**2).sum(1)) for rows in mapped], additive

    def gram(self, A: Rows, B: Rows) -> Values:
        terms = zip(self._shares(), self._powers(), A[0], B[0], strict=True)
        one = np.ones(1, A[1].dtype)
        radial = (share * PoweredExponential(one, power).gram(a, b) for share, power, a, b in terms)
        return sum(radial, A[1] @ B[1].T)

    def diagonal(self, A: Rows) -> Values:
        return 1 + (A[1] ** 2).sum(1)

    def plain(self, width: int) -> Kernel:
        """State the same kernel in the library's own, for the first `width` features."""
        *radial, additive = self._gammas()

        def term(share: float, power: float, gammas: np.ndarray) -> Kernel:
            if not self.mixing.any():
                return float(share) * PoweredExponential(gammas[:width], float(power))
            projection = self._mapped(np.diag(gammas**0.5))[:width, :width]
            return float(share) * PoweredExponential(1.0, float(power), projection)

        terms = map(term, self._shares(), self._powers(), radial)
        return reduce(add, terms) + Polynomial(1, additive[:width])

    def mean_power(self) -> float:
        return float(self._shares() @ self._powers())

    def mean_gammas(self) -> np.ndarray:
        return np.append(self._shares(), 1) @ self._gammas()

    def _gammas(self) -> Values:
        """Compute the (terms, features) gammas."""
        of_column = (self.by_column * self.by_term_and_column)[:, self.columns]
        own = (self.by_feature * self.by_term_and_feature) ** 0.5
        of_kind = self.by_term_and_kind[:, self.kinds]
        radial = np.arange(len(of_kind)) < len(self.heights)
        return (
            ((self.gamma * radial + self.additive * ~radial) * self.by_term)[:, None]
            * of_column
            * of_kind
            * own
        )

    def _mapped(self, rows: Values) -> Values:
        if not len(self.mixed):
            return rows
        xp = namespace(rows, self.mixed)
        chosen = (xp.arange(rows.shape[1])[:, None] == self.mixed).astype(rows.dtype)
        return rows + rows @ chosen @ (_MIXING * self.mixing / chosen.sum() ** 0.5) @ chosen.T

    def _shares(self) -> Values:
        return self.heights / self.heights.sum()

    def _powers(self) -> Values:
        low, high = _POWERS
        return high - (high - low) / (1 + self.smoothness)


def variances(rows: np.ndarray) -> np.ndarray:
    """Compute each feature's variance, on an even sample of a long table."""
    return rows[:: len(rows) // 2**14 + 1].var(0, float)


def start_for(rows: np.ndarray, features: Features) -> tuple[TableKernel, np.ndarray]:
    """Return the kernel to start from, and the rows centred, padded and in float32."""

    def room(count: int) -> int:
        step = _ROOM * 2 ** int(np.log2(count / _ROOM / 4).clip(min=0))
        return step * pieces(count, step)

    width, terms = room(rows.shape[1]), _TERMS + 1
    mixed = np.flatnonzero(features.is_value)
    size = min(room(len(mixed)), width) if 1 < len(mixed) <= _MIXED else 0
    ones = np.ones
    kernel = TableKernel(
        padded(features.columns, width),
        padded(features.kinds, width),
        padded(mixed[:size] + 1, size) - 1,
        gamma=(gamma := 1 / (2 * variances(rows).sum() or 1)),
        by_term=np.append(np.exp(np.linspace(-1, 1, terms - 1)), 1),
        additive=_ADDITIVE * gamma,
        by_column=ones(width),
        by_feature=ones(width),
        by_term_and_column=ones((terms, width)),
        by_term_and_kind=ones((terms, _KINDS)),
        by_term_and_feature=ones((terms, width)),
        heights=ones(terms - 1),
        smoothness=ones(terms - 1),
        mixing=np.zeros((size, size)),
    )
    centred = np.zeros((len(rows), width), np.float32)
    np.subtract(rows, rows.mean(0, float), out=centred[:, : rows.shape[1]], casting="same_kind")
    return kernel, centred


def course_for(kernel: TableKernel, n_rows: int) -> Course:
    """Plan the learning. Each stage moves the fields of the earlier ones too."""
    few = ["gamma", "additive", "smoothness"]
    columns = [*few, "heights", "by_term", "by_column", "by_term_and_kind"]
    scales = [*columns, "by_feature", "by_term_and_column", "by_term_and_feature"]
    steps = int(STEPS * np.clip(n_rows / 4096, 0.25, 1) ** 0.5)
    stages = [("columns", columns, steps // 2), ("scales", scales, steps)]
    stages += [("map", [*scales, "mixing"], steps * 3 // 5)] * bool(kernel.mixing.size)

    def at_level(level: int) -> Kernel:
        return replace(kernel, gamma=kernel.gamma * float(LEVEL) ** max(level, 0))

    return Course(kernel, [at_level], ("one gamma", few), stages, lambda _: 1 / 2, _REACH, _RIDGE)
