"""A least-squares SVM whose support vectors are a few landmarks, fitted in one pass over the rows.

This is the subset of regressors [1]_. It sees a weak effect that all rows share, which no cell can.

References
----------
.. [1] Rasmussen and Williams (2006). Gaussian Processes for Machine Learning, section 8.3.1.
"""

from functools import partial

import numpy as np
from scipy.linalg import lapack, solve_triangular

from jaxsvm.dual.problem import NoSolution
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.runtime.workers import in_shares

_RESOLUTION = 1e-7  # A landmark is dropped if the others leave under this share of its k(x, x).
_LEAST_RIDGE = 1e-8  # Beside the sum of the squared features.


class LowRank:
    """The normal equations of min ridge · ‖w‖² + Σ weight · (target − f(x))², as rows come in."""

    def __init__(self, candidates: HostRows, n_outputs: int) -> None:
        gram = candidates.symmetric_gram()
        if not np.isfinite(gram).all():
            raise NoSolution("The kernel gave NaN or infinity. Scale X, and check its parameters.")
        least = _RESOLUTION * np.median(abs(gram.diagonal()))
        factor, pivots, rank, _ = lapack.dpstrf(gram, tol=least, lower=True)
        self.chosen = pivots[:rank] - 1  # The landmarks' places among the candidates.
        self._landmarks, self._factor = candidates[self.chosen], factor[:rank, :rank]
        self._products = np.zeros((rank + 1 + n_outputs,) * 2)

    def add(self, rows: HostRows, targets: np.ndarray, weights: np.ndarray) -> None:
        """Take in some rows, with a column of targets for each output."""
        rank = len(self.chosen)
        columns = np.empty((len(rows), len(self._products)))
        columns[:, rank], columns[:, rank + 1 :] = 1, targets

        def of_share(some: slice) -> np.ndarray:
            own = columns[some]
            for a, b, block in rows[some].blocks(self._landmarks):
                own[a, b] = block
            own *= np.sqrt(weights[some, None])
            return own.T @ own

        self._products += sum(in_shares(of_share, len(rows), rows.entry_cost * rank))

    def solution(self, ridge: float) -> tuple[np.ndarray, np.ndarray]:
        """Give the (outputs, landmarks) coefficients, and the intercepts."""
        rank = len(self.chosen)
        if not np.isfinite(self._products).all():
            raise NoSolution("The kernel or y gave NaN or infinity. Scale them first.")
        means = self._products[rank] / self._products[rank, rank]
        centred = self._products - np.outer(means, self._products[rank])
        # The features L⁻¹ k(landmarks, x) have the plain penalty ‖w‖².
        whiten = partial(solve_triangular, self._factor, lower=True)
        normal = whiten(whiten(centred[:rank, :rank]).T)
        normal += max(ridge, _LEAST_RIDGE * abs(np.trace(normal)), 1e-300) * np.eye(rank)
        w = np.linalg.solve(normal, whiten(centred[:rank, rank + 1 :]))
        coef = whiten(w, trans="T").T
        return coef, means[rank + 1 :] - coef @ means[:rank]
