"""Sigmoids that turn a machine's values into the odds of one class against another."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit

PRIOR = 0.5  # The weight, in rows, of the prior that a slope or a sharpness is near 1.
_KNOTS = 0.1, 0.3, 0.5, 0.7, 0.9  # The quantiles of the values at which a sigmoid may bend.
_SLOPE, _STIFFNESS = 3, 4  # Its likeliest slope, and the precision of a change in the log slope.
_POOLED = 2**15  # The most values that it is fitted to.
_STEPS = 100  # The most of Newton's method, with the halved ones.


def sigmoids(
    values: np.ndarray, positive: np.ndarray, weights: np.ndarray, pairs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit Platt's slope and shift for each number in `pairs`, all at once by Newton's method.

    The slope of the standardised values moves in its logarithm, and so stays positive.
    """

    def sums(terms: np.ndarray) -> np.ndarray:
        return np.bincount(pairs, weights * terms)

    ups, downs = sums(positive), sums(~positive)
    targets, totals = _soft_labels(positive, ups[pairs], downs[pairs]), ups + downs
    means = sums(values) / totals
    spreads = (sums((values - means[pairs]) ** 2) / totals) ** 0.5
    spreads = np.where(spreads > 1e-12, spreads, 1)
    scores = (values - means[pairs]) / spreads[pairs]

    def loss_and_step(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logs, shifts = point
        rises = np.exp(logs)[pairs] * scores
        odds = rises + shifts[pairs]
        loss = PRIOR * logs**2 / 2 - sums(log_expit(-odds) + targets * odds)
        errors, bends = (chances := expit(odds)) - targets, chances * (1 - chances)
        by_log, by_shift = sums(errors * rises), sums(errors)
        # The shift is eliminated from the Hessian. Where the loss is not convex, a term is dropped.
        cross, own = sums(bends * rises), sums(bends) + 1e-300
        curvature = sums(bends * rises**2) - cross**2 / own + PRIOR
        curvature += by_log.clip(min=-0.9 * curvature)
        in_log = ((by_log + PRIOR * logs - cross * by_shift / own) / curvature).clip(-1, 1)
        return loss, np.array([in_log, (by_shift - cross * in_log) / own])

    point = np.array([0 * totals, np.log((ups + 1) / (downs + 1))])
    loss, step = loss_and_step(point)
    for _ in range(_STEPS):
        if not abs(step).max() > 1e-9:
            break
        new_loss, new_step = loss_and_step(point - step)
        better = new_loss <= loss * (1 + 1e-12)
        point, loss = np.where(better, point - step, point), np.where(better, new_loss, loss)
        step = np.where(better, new_step, step / 2)
    slopes = np.exp(point[0]) / spreads
    return slopes, point[1] - slopes * means


def bent_sigmoid(
    values: np.ndarray, positive: np.ndarray, weights: np.ndarray
) -> tuple[float, float, np.ndarray]:
    """Fit rising, piecewise linear log-odds. Give their first slope, their shift and their bends.

    A prior holds neighbouring slopes together, and with few rows leaves the curve near expit(3f).
    """
    some = np.s_[:: len(values) // _POOLED + 1]
    scale, values, positive, weights = weights.sum(), values[some], positive[some], weights[some]
    weights = weights * scale / (weights.sum() or 1)
    knots = np.unique(np.quantile(values, _KNOTS)) if len(values) else np.zeros(0)
    low, high = np.r_[-np.inf, knots], np.r_[knots, np.inf]
    lengths = values[:, None].clip(low, high) - np.clip(0, low, high)
    targets = _soft_labels(positive, weights @ positive, weights @ ~positive)
    steps = np.diff(np.eye(len(low)), axis=0)
    prior = _STIFFNESS * steps.T @ steps + 4 * PRIOR / len(low) * np.eye(len(low))

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        shift, logs, slopes = point[0], point[1:], _SLOPE * np.exp(point[1:])
        odds = lengths @ slopes + shift
        errors = weights * (expit(odds) - targets)
        value = (
            -weights @ (log_expit(-odds) + targets * odds) + (logs @ prior @ logs + shift**2) / 2
        )
        gradient = np.r_[errors.sum() + shift, errors @ lengths * slopes + prior @ logs]
        return value / (scale + 1), gradient / (scale + 1)

    start, bounds = np.zeros(len(low) + 1), [(-50, 50)] + [(-6, 6)] * len(low)
    shift, *logs = minimize(loss, start, jac=True, bounds=bounds, tol=1e-10).x
    changes = np.diff(slopes := _SLOPE * np.exp(logs))
    return slopes[0], shift - changes @ (-knots).clip(min=0), np.array([knots, changes])


def _soft_labels(positive: np.ndarray, ups: np.ndarray, downs: np.ndarray) -> np.ndarray:
    """Give Platt's labels for classes of these weights: 1 and 0, softened by one row each."""
    return np.where(positive, 1 - 1 / (ups + 2), 1 / (downs + 2))
