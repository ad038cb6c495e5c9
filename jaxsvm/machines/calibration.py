"""Probabilities from held-out decision values: Platt's sigmoids, coupled as by Wu, Lin and Weng."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_expit, log_softmax

from jaxsvm.dual.layout import Layout
from jaxsvm.kernels import Linear
from jaxsvm.kernels.matrix import quickest_form
from jaxsvm.machines.expansion import Expansion
from jaxsvm.machines.model import Model
from jaxsvm.machines.pairs import class_pairs, pair_numbers
from jaxsvm.machines.sigmoids import PRIOR, bent_sigmoid, sigmoids
from jaxsvm.runtime.arrays import pieces
from jaxsvm.runtime.workers import on_all_cores, one_blas_thread

SUREST = 1e-9  # The least probability that a pair gives a class.
_SLAB = 2**19  # The most numbers in the linear systems that are solved at once.
_VALUES = 2**21  # The held-out values in a tile, and in the sample that sets the sharpness.
_FEWEST = 256  # That sample may have this many rows, however many pairs there are.

Tile = tuple[np.ndarray, np.ndarray]  # The positions of some rows, and their values.

# LIBSVM's constants: the least probability of a pair, the residual times the number of classes at
# which it stops, and the sweeps after which it gives up, unless there are more classes than that.
LEAST, RESIDUAL, SWEEPS = 1e-7, 0.005, 100


class Calibration(NamedTuple):
    """A sigmoid for each pair of classes, and the rule that couples them into probabilities.

    The methods take values of shape (rows, pairs), which are positive for a pair's first class.
    """

    slopes: np.ndarray
    shifts: np.ndarray
    sharpness: float  # A power of the coupled probabilities, since coupling flattens them.
    # The share of sharpened probabilities in the result. Alone they are best on rows like the
    # training rows, and overconfident on others. The share is saved, so a new default leaves old
    # models alone.
    trust: float = 1 / 3
    # A row of values at which every sigmoid's slope changes, and a row of those changes.
    bends: np.ndarray | None = None

    @classmethod
    def fitted(cls, tiles: Iterable[Tile], codes: np.ndarray, weights: np.ndarray) -> Self:
        """Fit to held-out values of rows with the classes `codes` and these `weights`.

        Of most rows it keeps only the values of the row's own pairs, since all would take too much
        memory. The sharpness is one number, and is fitted to a stratified sample.
        """
        # A weight counts as a number of rows, but weights that add up to 1 must not count as one
        # row.
        weights, k = weights / min(weights.mean(), 1), codes.max() + 1
        n_pairs = k * (k - 1) // 2
        rows, pairs, positive = _own_pairs(codes, n_pairs)
        stride = pieces(len(codes), max(_VALUES // n_pairs, _FEWEST))
        chosen = np.sort(codes.argsort(kind="stable")[::stride])
        own, sample = np.zeros((len(codes), k - 1)), np.zeros((len(chosen), n_pairs))
        for index, values in tiles:
            own[index] = np.take_along_axis(values, pairs.reshape(own.shape)[index], 1)
            _, here, there = np.intersect1d(index, chosen, return_indices=True)
            sample[there] = values[here]
        plain = cls(*sigmoids(own.ravel(), positive, weights[rows], pairs), 1.0)
        if n_pairs == 1:
            return plain
        logs = plain.log_probabilities(sample)
        return plain._replace(sharpness=_sharpness(logs, codes[chosen], weights[chosen]))

    @classmethod
    def pooled(
        cls, values: np.ndarray, codes: np.ndarray, weights: np.ndarray
    ) -> tuple[Self, np.ndarray]:
        """Fit one bent sigmoid for all pairs, and give the rows' log-probabilities with it.

        It suits a squared loss, whose values estimate 2p − 1 in every pair. There may be no rows.
        """
        n_pairs = values.shape[1]
        rows, pairs, positive = _own_pairs(codes, n_pairs)
        given = (
            values[rows, pairs],
            positive,
            weights[rows] * len(codes) / max(len(rows), 1),
        )
        if n_pairs > 1:  # It is then chance which class of a pair is the first.
            given = np.r_[given[0], -given[0]], np.r_[given[1], ~given[1]], np.tile(given[2], 2) / 2
        slope, shift, bends = bent_sigmoid(*given)
        found = cls(np.full(n_pairs, slope), np.full(n_pairs, shift), 1.0, 0.9, bends)
        logs = found.log_probabilities(values)
        if n_pairs > 1:
            found = found._replace(sharpness=_sharpness(logs, codes, weights))
            logs = found._sharpened(logs)
        return found, logs

    def log_odds(self, values: Any) -> Any:
        """Compute the (rows, pairs) log-odds of each pair's first class."""
        odds = self.slopes * values + self.shifts
        for knot, change in () if self.bends is None else self.bends.T:
            odds = odds + change * (values - knot).clip(0, np.inf)
        return odds

    def log_probabilities(self, values: np.ndarray) -> np.ndarray:
        """Compute the (rows, classes) log-probabilities."""
        if values.shape[1] == 1:
            return log_expit(self.log_odds(values) * [1, -1])
        parts = np.array_split(values, 4 * values.size // _SLAB + 1)
        with one_blas_thread():
            coupled = np.concatenate(
                on_all_cores(lambda part: _coupled(self.log_odds(part)), parts)
            )
        return self._sharpened(log_softmax(np.log(coupled.clip(min=SUREST**2)), 1))

    def _sharpened(self, logs: np.ndarray) -> np.ndarray:
        sharpened = log_softmax(self.sharpness * logs, 1)
        return np.logaddexp(sharpened + np.log(self.trust), logs + np.log(1 - self.trust))


def _sharpness(logs: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> float:
    def loss(sharpness: float) -> float:
        own = log_softmax(sharpness * logs, 1)[np.arange(len(codes)), codes]
        return -weights @ own + 10 * PRIOR * (sharpness - np.log(sharpness))

    return float(minimize_scalar(loss, bounds=(0.1, 10)).x)


def _own_pairs(codes: np.ndarray, n_pairs: int) -> tuple[np.ndarray, ...]:
    """List each row with each pair of its class, and tell if that class is the first of it."""
    k = _n_classes(n_pairs)
    (first, second), numbers = class_pairs(k), np.zeros((k, k), int)
    numbers[first, second] = numbers[second, first] = np.arange(n_pairs)
    rows, rivals = np.nonzero(codes[:, None] != np.arange(k))
    return rows, numbers[codes[rows], rivals], codes[rows] < rivals


def _n_classes(n_pairs: int) -> int:
    return round((2 * n_pairs) ** 0.5 + 0.5)


def _quadratic_form(odds: np.ndarray, least: float) -> np.ndarray:
    """Build each row's (k, k) matrix Q from the log-odds of its pairs, clipped at `least`.

    Let r_ij be the probability of class i against j. Then pᵀQp = Σ_{i<j} (r_ji p_i − r_ij p_j)².
    """
    k = _n_classes(odds.shape[1])
    (first, second), own = class_pairs(k), np.arange(k)
    chances = np.zeros((len(odds), k, k))
    chances[:, first, second] = expit(odds).clip(least, 1 - least)
    chances[:, second, first] = 1 - chances[:, first, second]
    Q = -chances * chances.transpose(0, 2, 1)
    Q[:, own, own] = (chances**2).sum(1)
    return Q


def _coupled(odds: np.ndarray) -> np.ndarray:
    """Find for each row the probabilities p, with Σp = 1, that minimise pᵀQp."""
    # On the plane Σp = 1, adding 1 to every entry changes nothing, and makes the matrix regular.
    matrix = 1 + _quadratic_form(odds, SUREST)
    solved = np.linalg.solve(matrix, np.ones(matrix.shape[1]))
    return solved / solved.sum(1, keepdims=True)


class IteratedCalibration(NamedTuple):
    """The sigmoids of a LIBSVM file, coupled by method 2 of Wu, Lin and Weng (2004).

    LIBSVM stops that iteration about 0.001 from the exact solution, which changes the label of a
    close call. This class stops where LIBSVM does.
    """

    slopes: np.ndarray
    shifts: np.ndarray
    order: np.ndarray  # The classes as the file lists them, which is how each sweep takes them.

    def log_odds(self, values: Any) -> Any:
        return self.slopes * values + self.shifts

    def log_probabilities(self, values: np.ndarray) -> np.ndarray:
        k = len(self.order)
        Q = _quadratic_form(self.log_odds(values), LEAST)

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


def held_out_values(
    machines: dict[int, Any], folds: np.ndarray, codes: np.ndarray, layout: Layout
) -> Iterator[Tile]:
    """Evaluate each training row under the machine of its fold, shifted to match the full fit.

    `machines` has a classifier for each fold, and last the one that saw all rows. `folds` is −1 for
    a row without weight, and `codes` has the classes. A tile is (rows,) or (rows, pairs).

    The shift gives a pair's function the same mean, over the rows of its two classes, as in the
    last machine. The coefficients add up to 0, so what each training row adds to its own value
    mostly cancels in that mean.
    """
    whole = [*machines.values()][-1]
    models = [Model.of(machine, whole.kernel) for machine in machines.values()]
    rows, k = whole.rows, len(models[0].counts)
    members = quickest_form(1.0 * ((codes == np.arange(k)[:, None]) & (folds >= 0)))
    (first, second), sizes = class_pairs(k), members.sum(1)
    pairs, pair_sizes = np.arange(len(first)), (sizes[first] + sizes[second]).clip(min=1)
    if type(whole.kernel) is Linear:
        by_class = (members @ model.values(rows).reshape(len(codes), -1) for model in models)
        levels = [(total[first, pairs] + total[second, pairs]) / pair_sizes for total in by_class]
    else:
        # One pass over K gives each support vector's sum over each class, for all folds.
        used = np.unique(np.concatenate([model.support for model in models]))
        sums = np.zeros((len(codes), k))
        if len(used):
            expansion = Expansion(models[0].expansion.kernel, rows, None, members, balanced=True)
            sums[used] = expansion.at(rows[used], layout)
        # A row's sum over its own class and each rival, in the layout of a model's `coef`.
        own = codes[:, None] == np.arange(k)
        over_pair, numbers = sums[own] + sums[~own].reshape(-1, k - 1).T, pair_numbers(codes, k)
        levels = []
        for model in models:
            terms = model.coef * over_pair[:, model.support]
            totals = np.bincount(numbers[:, model.support].ravel(), terms.ravel(), len(pairs))
            levels.append(totals / pair_sizes + model.offset)

    size = max(_VALUES // len(pairs), 1)
    for fold, model, level in zip(machines, models, levels, strict=True):
        held = np.flatnonzero(folds == fold)
        for some in (held[first : first + size] for first in range(0, len(held), size)):
            yield some, model.values(rows[some], layout) + (levels[-1] - level)
