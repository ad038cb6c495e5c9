"""Many long pairs of classes in one compiled program, beside LIBSVM's solutions."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import svm
from sklearn.exceptions import ConvergenceWarning

from jaxsvm import SVC, NuSVC
from jaxsvm.dual import batches, host
from jaxsvm.runtime import workers

import conditions

OPTIONS = dict(gamma=0.2, decision_function_shape="ovo")


def classes(k=12, size=350):
    random, y = np.random.default_rng(0), np.arange(k * size) % k
    return random.normal(size=(len(y), 6)) + 2 * random.normal(size=(k, 6))[y], y


@pytest.fixture
def solved(monkeypatch):
    """The states in which batches have ended."""
    states, solve = [], batches.solve

    def recorded(*arguments):
        states.append((found := solve(*arguments))[0])
        return found

    monkeypatch.setattr(batches, "solve", recorded)
    return states


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("kind", "tol"), [(SVC, 1e-3), (SVC, 1e-7), (NuSVC, 1e-7)])
def test_the_pairs_reach_libsvms_solution_and_start_warm(kind, tol, solved):
    X, y = classes()
    weights = np.random.default_rng(0).uniform(1, 2, len(y))
    peer = getattr(svm, kind.__name__)(tol=1e-8, **OPTIONS).fit(X, y, weights)
    model = kind(tol=tol, warm_start=True, **OPTIONS).fit(X, y, weights)
    assert solved and all((state.gap <= tol).all() for state in solved)
    assert_allclose(*(m.decision_function(X[:99]) for m in (model, peer)), atol=max(5 * tol, 1e-4))
    cold = model.steps_
    assert model.fit(X, y, weights).steps_ < cold / 10


@pytest.mark.parametrize(
    ("k", "size", "compiled"),
    [(12, 350, True), (12, 170, False), (33, 128, False), (6, 546, False)],
    ids=["compiled", "one table", "short pairs", "few pairs"],
)
def test_only_many_long_pairs_are_compiled(k, size, compiled, solved):
    X, y = classes(k, size)
    model = SVC(**OPTIONS).fit(X, y)
    assert bool(solved) == compiled
    assert conditions.violation(model, X, y, np.ones(len(y))) <= 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-22, 1e19])
def test_rows_may_be_past_the_range_of_float32(scale, solved):
    X, y = classes()
    expected = svm.SVC(decision_function_shape="ovo").fit(X, y).decision_function(X[:99])
    model = SVC(decision_function_shape="ovo").fit(scale * X, y)
    assert solved
    assert_allclose(model.decision_function(scale * X[:99]), expected, atol=1e-2)


def test_no_call_takes_steps_once_time_is_up(monkeypatch):
    calls, solve = [], batches._solve_some
    clock = SimpleNamespace(monotonic=lambda: len(calls) * 1e99)
    monkeypatch.setattr(workers, "cores", lambda: 1)
    monkeypatch.setattr(batches, "_solve_some", lambda *a: calls.append(solve(*a)) or calls[-1])
    monkeypatch.setattr(batches, "time", clock)
    monkeypatch.setattr(host, "time", clock)
    with pytest.warns(ConvergenceWarning):
        model = SVC(max_time=1e6, **OPTIONS).fit(*classes())
    assert len(calls) > 1 and model.steps_ == np.sum(calls[0][1].steps) > 0
