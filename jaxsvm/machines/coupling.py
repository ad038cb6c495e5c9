"""LIBSVM's probabilities for several classes, which come from an iteration that stops early.

They are about 0.001 from the exact solution, and that changes the label of a close call.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from jaxsvm.machines.pairs import class_pairs

# LIBSVM's constants: the least probability of a pair, the residual times the number of classes at
# which it stops, and the sweeps after which it gives up, unless there are more classes than that.
LEAST, RESIDUAL, SWEEPS = 1e-7, 0.005, 100


class IteratedCalibration(NamedTuple):
    """The sigmoids of a LIBSVM file, coupled by method 2 of Wu, Lin and Weng (2004)."""

    slopes: np.ndarray
    shifts: np.ndarray
    order: np.ndarray  # The classes as the file lists them, which is how each sweep takes them.

    def log_odds(self, values: np.ndarray) -> np.ndarray:
        return self.slopes * values + self.shifts

    def log_probabilities(self, values: np.ndarray) -> np.ndarray:
        k = len(self.order)
        (first, second), own = class_pairs(k), np.arange(k)
        chances = np.zeros((len(values), k, k))
        chances[:, first, second] = expit(self.log_odds(values)).clip(LEAST, 1 - LEAST)
        chances[:, second, first] = 1 - chances[:, first, second]
        Q = -chances * chances.transpose(0, 2, 1)
        Q[:, own, own] = (chances**2).sum(1)

        # Coordinate descent on pᵀQp with Σp = 1. At the optimum, each entry of Qp equals pᵀQp.
        p = np.full((len(values), k), 1 / k)
        for _ in range(max(SWEEPS, k)):
            Qp = np.einsum("nij,nj->ni", Q, p)
            unfinished = abs(Qp - np.vecdot(p, Qp)[:, None]).max(1) >= RESIDUAL / k
            if not unfinished.any():
                break
            for j in self.order:
                step = unfinished * (np.vecdot(p, Qp) - Qp[:, j]) / Q[:, j, j]
                p[:, j] += step
                total = 1 + step[:, None]
                p, Qp = p / total, (Qp + step[:, None] * Q[:, j]) / total
        return np.log(p)
