"""The optimality conditions of a fitted kernel estimator, from its public attributes alone.

They use scikit-learn's kernels in float64, and apply to scikit-learn's SVMs as well as to ours.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.metrics.pairwise import pairwise_kernels


class Binary(NamedTuple):
    """One decision function: a regressor, a one-class machine, or a pair of classes."""

    rows: np.ndarray  # The indices of its training rows.
    coef: np.ndarray  # One for each of them.
    intercept: float
    targets: np.ndarray  # For a pair of classes, they are ±1.


def dense(matrix):
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix, float)


def gram(model, A, B):
    settings = dict(gamma=model.gamma, degree=model.degree, coef0=model.coef0)
    return pairwise_kernels(dense(A), dense(B), model.kernel, filter_params=True, **settings)


def binaries(model, y):
    """The model's decision functions, in the order of its columns."""
    coef = np.zeros((model.dual_coef_.shape[0], len(y)))
    coef[:, model.support_] = dense(model.dual_coef_)
    if not hasattr(model, "classes_"):
        return [Binary(np.arange(len(y)), coef[0], model.intercept_[0], y)]
    codes, found = np.searchsorted(model.classes_, y), []
    sign = -1 if len(model.classes_) == 2 else 1
    for k, (i, j) in enumerate(combinations(range(len(model.classes_)), 2)):
        rows = np.flatnonzero((codes == i) | (codes == j))
        first = codes[rows] == i
        own = np.where(first, coef[j - 1, rows], coef[i, rows])
        found.append(Binary(rows, own, model.intercept_[k], sign * np.where(first, 1.0, -1.0)))
    return found


def expansions(model, X, y, queries):
    """Σ coef · k(query, row) + intercept, with a column for each decision function."""
    parts, support = binaries(model, y), np.sort(model.support_)
    if not len(support):
        return np.zeros((queries.shape[0], 1)) + model.intercept_
    coef = np.zeros((len(parts), len(y)))
    for own, part in zip(coef, parts, strict=True):
        own[part.rows] = part.coef
    coef, starts = sparse.csr_array(coef[:, support]), range(0, queries.shape[0], 1024)
    tiles = [(coef @ gram(model, X[support], queries[k : k + 1024])).T for k in starts]
    return np.concatenate(tiles) + model.intercept_


def violation(model, X, y, weights):
    """The worst violation of the conditions, in the units of `tol`. Feasibility is asserted."""
    values = expansions(model, X, y, X)
    return max(
        _violation(model, part, values[part.rows, k], weights[part.rows])
        for k, part in enumerate(binaries(model, y))
    )


def _violation(model, part, values, weights):
    name, coef, size = type(model).__name__, part.coef, abs(part.coef).sum()
    residuals = (name != "OneClassSVM") * part.targets - values
    cost, total = getattr(model, "C", 1.0), 0.0
    if (loss := getattr(model, "loss", "")).startswith("squared"):
        # A squared loss has no upper bound, and lets each row miss by its coefficient over 2C.
        residuals = residuals - coef / (2 * cost * np.where(weights > 0, weights, 1))
        if loss == "squared" and name == "SVC":
            assert abs(coef.sum()) <= 1e-8 * max(size, 1), "the coefficients have the wrong sum"
            return abs(residuals[weights > 0]).max()
        cost, weights = 1.0, np.where(weights > 0, np.inf, 0)
    if name == "OneClassSVM":
        sides, cost, total = np.ones(len(coef)), 1.0, model.nu * weights.sum()
    elif name.endswith("SVC"):
        sides = part.targets
    else:
        sides = np.where(coef != 0, np.sign(coef), np.sign(residuals))
    if name == "NuSVC":
        # Its coefficients and values have been divided by the margin.
        cost = size / (model.nu * weights.sum())
    alpha, upper = sides * coef, cost * weights
    assert np.all((alpha >= 0) & (alpha <= upper * (1 + 1e-6))), "a coefficient is out of bounds"
    assert abs(coef.sum() - total) <= 1e-8 * max(size, 1), "the coefficients have the wrong sum"

    slack = sides * residuals - (model.epsilon if name == "SVR" else 0)
    can_rise, can_fall = alpha < upper * (1 - 1e-6), alpha > 0
    highest, lowest = slack.max(where=can_rise, initial=0), slack.min(where=can_fall, initial=0)
    if name == "NuSVR":
        # The tube has whichever width suits best. Unless that is 0, nu fixes the sum.
        room = cost * model.nu * weights.sum() - size
        assert room >= -1e-6 * size, "the coefficients are larger than nu allows"
        if room <= 1e-6 * size:
            lowest = slack[can_fall].min()
            width = max((highest + lowest) / 2, 0)
            highest, lowest = highest - width, lowest - width
    return max(highest, -lowest) / (cost if name == "NuSVC" else 1)
