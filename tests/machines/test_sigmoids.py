"""Platt's sigmoids for all pairs at once, against a general optimiser on each."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from jaxsvm.machines.sigmoids import PRIOR, sigmoids


def by_simplex(values, positive, weights):
    ups, downs = weights @ positive, weights @ ~positive
    targets = np.where(positive, (ups + 1) / (ups + 2), 1 / (downs + 2))
    centred = values - np.average(values, weights=weights)
    scores = centred / (np.average(centred**2, weights=weights) ** 0.5 + 1e-300)

    def loss(point):
        odds = np.exp(point[0]) * scores + point[1]
        return weights @ (np.logaddexp(0, odds) - targets * odds) + PRIOR * point[0] ** 2 / 2

    log, shift = minimize(loss, [0.1, 0.1], method="Nelder-Mead", tol=1e-10).x
    return np.exp(log) * scores + shift


def test_noisy_separable_reversed_lopsided_and_constant_values():
    random, cases = np.random.default_rng(0), []
    for n, share in (2, 0.5), (7, 0.3), (300, 0.5), (3000, 0.001):
        for signal, noise in (1, 1), (1, 0.01), (-1, 0.5), (0, 0), (1e-4, 1e-4):
            positive, weights = np.arange(n) < share * n, random.uniform(0.5, 20, n)
            cases.append((signal * positive + noise * random.normal(size=n), positive, weights))
    pairs = np.arange(len(cases)).repeat([len(case[0]) for case in cases])
    slopes, shifts = sigmoids(*map(np.concatenate, zip(*cases, strict=True)), pairs)
    for case, slope, shift in zip(cases, slopes, shifts, strict=True):
        assert_allclose(slope * case[0] + shift, by_simplex(*case), atol=1e-4)
