"""Problems and independent checks, in NumPy float64."""

import contextlib

import jax
import numpy as np
import sklearn
from scipy import sparse


def blobs(n=60, features=3, seed=0, distance=1.0):
    """Two overlapping clouds, labelled 0 and 1 in turn."""
    y = np.arange(n) % 2
    return np.random.default_rng(seed).normal(size=(n, features)) + distance * y[:, None], y


def signs(y):
    return np.where(y > 0, 1.0, -1.0)


def optimality_gap(gram, y, coef, costs, diagonal=0.0):
    """The largest violation of the optimality conditions, once feasibility has been asserted."""
    y, coef = signs(y), np.asarray(coef, np.float64)
    lower, upper = np.where(y > 0, 0, -costs), np.where(y > 0, costs, 0)
    assert np.all((lower <= coef) & (coef <= upper))
    assert abs(coef.sum()) <= 1e-11 * max(abs(coef).sum(), 1)
    ascent = y - gram @ coef - diagonal * coef
    return ascent[coef < upper].max() - ascent[coef > lower].min()


def dual_objective(gram, coef):
    coef = np.asarray(coef, np.float64)
    return abs(coef).sum() - coef @ gram @ coef / 2


def all_coefficients(estimator, n):
    """An estimator's `dual_coef_`, with a 0 for each row that is no support vector."""
    coef = np.zeros(n)
    coef[estimator.support_] = estimator.dual_coef_[0]
    return coef


def slope(function, point, direction, step=1e-5):
    """The central difference of `function` at a pytree `point`, along `direction`."""

    def at(t):
        return function(jax.tree.map(lambda x, d: x + t * d, point, direction))

    return jax.tree.map(lambda a, b: (a - b) / (2 * step), at(step), at(-step))


def differences(function, vector):
    """The Jacobian by central differences, with the inputs on the last axis."""
    return np.stack([slope(function, vector, unit) for unit in np.eye(len(vector))], -1)


@contextlib.contextmanager
def compilations():
    """Collects one entry for each program that is compiled."""
    _collecting.append(events := [])
    try:
        yield events
    finally:
        _collecting.pop()


def _listener(event, duration, **details):
    for events in _collecting if event.endswith("backend_compile_duration") else ():
        events.append(details)


# JAX 0.7 cannot remove a listener, so one serves all tests.
_collecting = []
jax.monitoring.register_event_duration_secs_listener(_listener)


def routing_to(scorer):
    """scikit-learn 1.6 cannot route metadata to a meta-estimator's `score`, so it gets a scorer."""
    return scorer if sklearn.__version__.startswith("1.6.") else None


def violations(scores, y, epsilon=None):
    """The hinge's, or with an epsilon, the tube's."""
    return np.maximum(1 - signs(y) * scores if epsilon is None else abs(y - scores) - epsilon, 0)


def primal_objective(coef, intercept, X, y, costs=1.0, power=1, epsilon=None):
    coef = np.ravel(coef).astype(np.float64)
    losses = violations(X @ coef + np.ravel(intercept), y, epsilon) ** power
    return coef @ coef / 2 + np.sum(costs * losses)


def line(n=60, features=3, seed=0):
    """A noisy linear regression."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, features))
    return X, X @ random.normal(size=features) + 2 + 0.3 * random.normal(size=n)


def untidy(rows):
    """CSR with int64 indices in falling order, each entry in two halves, and read-only buffers."""
    flipped = sparse.csr_array(rows[:, ::-1])
    columns = rows.shape[1] - 1 - flipped.indices.astype(np.int64)
    parts = flipped.data.repeat(2) / 2, columns.repeat(2), 2 * flipped.indptr.astype(np.int64)
    matrix = sparse.csr_array(parts, rows.shape)
    for part in matrix.data, matrix.indices, matrix.indptr:
        part.flags.writeable = False
    return matrix


def values(model, X):
    """An estimator's real-valued output."""
    methods = "decision_function", "predict", "transform"
    return next(getattr(model, name) for name in methods if hasattr(model, name))(X)
