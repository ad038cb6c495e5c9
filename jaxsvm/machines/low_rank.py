"""A least-squares SVM whose support vectors are a few landmarks, fitted in one pass over the rows.

This is the subset of regressors [1]_. It sees a weak effect that all rows share, which no cell can.

References
----------
.. [1] Rasmussen and Williams (2006). Gaussian Processes for Machine Learning, section 8.3.1.
"""

import numpy as np
from scipy.linalg import lapack

from jaxsvm.dual.problem import NoSolution
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.runtime.workers import in_shares

_RESOLUTION = 1e-4  # A landmark is dropped if the others leave under this share of its k(x, x).
_ROUNDING = 2e-8  # The error of the normal equations from float32, as a share of their trace.
_OVERFLOW = "The kernel or y is NaN or too large. Scale them, and check the kernel's parameters."


class LowRank:
    """The normal equations of min ridge · ‖w‖² + Σ weight · (target − f(x))², as rows come in.

    Their products are taken in float32, which is twice as quick. The cells correct its errors too.
    """

    def __init__(self, candidates: HostRows, n_outputs: int) -> None:
        if not np.isfinite(gram := candidates.symmetric_gram()).all():
            raise NoSolution(_OVERFLOW)
        least = _RESOLUTION * np.median(abs(gram.diagonal()))
        _, pivots, rank, _ = lapack.dpstrf(gram, tol=least)
        self.chosen = pivots[: max(rank, 1)] - 1  # The landmarks' places among the candidates.
        self.landmarks = candidates[self.chosen].gathered()
        self._gram = gram[np.ix_(self.chosen, self.chosen)]
        # Taking out each feature's rough mean keeps the digits of what varies.
        self._shift = gram[self.chosen].mean(1).astype(np.float32)
        self._products = np.zeros((len(self.chosen) + 1 + n_outputs,) * 2)

    def add(self, rows: HostRows, targets: np.ndarray, weights: np.ndarray) -> None:
        """Take in some rows, with a column of targets of about 1 for each output."""
        rank = len(self.chosen)

        def of_share(some: slice) -> np.ndarray:
            columns = np.empty((some.stop - some.start, len(self._products)), np.float32)
            columns[:, rank], columns[:, rank + 1 :] = 1, targets[some]
            for a, b, block in rows[some].blocks(self.landmarks):
                columns[a, b] = block - self._shift[b]
            columns *= np.sqrt(weights[some, None], dtype=np.float32)
            return columns.T @ columns

        for products in in_shares(of_share, len(rows), rows.entry_cost * rank):
            self._products += products

    def solution(self, ridge: float) -> tuple[np.ndarray, np.ndarray]:
        """Give the (outputs, landmarks) coefficients, and the intercepts."""
        if not np.isfinite(products := self._products).all():
            raise NoSolution(_OVERFLOW)
        rank = len(self.chosen)
        means = products[rank] / products[rank, rank]
        centred = products[:rank] - np.outer(means[:rank], products[rank])
        normal = centred[:, :rank] + ridge * self._gram
        normal.flat[:: rank + 1] += _ROUNDING * products.diagonal()[:rank].sum() + 1e-300
        coef = np.linalg.solve(normal, centred[:, rank + 1 :]).T
        return coef, means[rank + 1 :] - coef @ (means[:rank] + self._shift)
