"""Badly scaled problems for every formulation, and their optimality conditions in long double.

`python tests/badly_scaled.py 2000` checks that many draws. Add `float32` for the functions.
"""

import sys
import time
import warnings
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

import jaxsvm
from jaxsvm import kernels
from jaxsvm.estimators import outcome
from jaxsvm.runtime.settings import enable_x64

TOL = 1e-3
SHAPE = 60, 3  # Of X for the functions, which compile for each.
FORMULATIONS = "svc", "squared_hinge", "nu_svc", "svr", "nu_svr", "one_class", "svdd"
ESTIMATORS = "SVC", "SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM", "SVDD"
FUNCTIONS = "fit_svc", "fit_svc", *(f"fit_{name}" for name in FORMULATIONS[2:])


class Draw(NamedTuple):
    formulation: str
    kernel: str
    gamma: float
    X: np.ndarray
    y: np.ndarray
    C: float
    nu: float
    epsilon: float


class Verdict(NamedTuple):
    certified: bool
    violation: float
    resolvable: bool  # Whether the precision could show a gap of `TOL` at all.


def draw(seed, shape=None):
    random = np.random.default_rng(seed)

    def power(low, high, size=None):
        return 10 ** random.uniform(low, high, size)

    long = random.random() < 0.05
    n, width = shape or (
        random.integers(*(1100, 1400) if long else (20, 200)),
        random.integers(1, 9),
    )
    formulation = FORMULATIONS[seed % len(FORMULATIONS)]
    X = random.normal(size=(n, width))
    y = X @ random.normal(size=width) + np.sin(2 * X[:, 0]) + power(-2, 0) * random.normal(size=n)
    if formulation.endswith("svr"):
        y = y * power(-6, 6) if random.random() < 0.6 else y
        y = y + 1e3 * y.std() * (random.random() < 0.2)
    else:
        y = np.where(y > np.quantile(y, random.uniform(0.3, 0.7)), 1.0, -1.0)

    X += power(0, 4, width) * (random.random(width) < 0.2)
    X *= [1, power(-6, 9), power(-6, 9, width), power(-2, 4, width)][random.integers(4)]
    gamma = power(-4, 1) / X.var(0).sum()
    if random.random() < 0.2:
        X[random.random(n) < 0.5] += power(2, 8) * X.std(0)
    if random.random() < 0.3:
        for _ in range(random.integers(1, 4)):
            X[random.integers(n), random.integers(width)] = random.choice([-9999, 1e6, 1e10])
    if random.random() < 0.3:
        X[: n // 3] = X[random.integers(n // 3, n, n // 3)]
    kernel = random.choice(["linear", "rbf", "rbf", "poly"])
    epsilon = y.std() * power(-3, -0.5)
    return Draw(
        formulation, str(kernel), gamma, X, y, power(-3, 8), random.uniform(0.05, 0.5), epsilon
    )


def arguments(problem):
    names = dict(svc="C", squared_hinge="C", svr="C epsilon", nu_svr="C nu")
    found = {name: getattr(problem, name) for name in names.get(problem.formulation, "nu").split()}
    return found | (dict(loss="squared_hinge") if problem.formulation == "squared_hinge" else {})


def kernel_of(problem):
    if problem.kernel == "poly":
        return kernels.Polynomial(degree=2, gamma=problem.gamma, coef0=1.0)
    return kernels.RBF(problem.gamma) if problem.kernel == "rbf" else kernels.Linear()


def by_estimator(problem):
    kind = getattr(jaxsvm, ESTIMATORS[FORMULATIONS.index(problem.formulation)])
    model = kind(kernel=kernel_of(problem), tol=TOL, **arguments(problem))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model.fit(problem.X, problem.y)
        except ValueError as error:
            # With a nu that is too small, w = 0 is optimal. That solution is judged like any other.
            assert "no margin" in str(error)
            with outcome.silence():
                return model.fit(problem.X, problem.y).machine_
    assert all(warning.category is ConvergenceWarning for warning in caught), caught[0].message
    assert model.converged_ != bool(caught)
    return model.machine_


def by_function(problem):
    fit = getattr(jaxsvm, FUNCTIONS[FORMULATIONS.index(problem.formulation)])
    data = (problem.X,) if problem.formulation in ("one_class", "svdd") else (problem.X, problem.y)
    return fit(kernel_of(problem), *data, tol=TOL, **arguments(problem))


def gram_less_constant(problem, X):
    """K, and the largest k(x, x). No gap feels the constant, which would take most digits."""
    if problem.kernel == "rbf":
        return np.expm1(-problem.gamma * ((X[:, None] - X) ** 2).sum(2)), 1
    products = X @ X.T
    if problem.kernel == "linear":
        return products, products.max()
    gram = problem.gamma * products * (2 + problem.gamma * products)
    return gram, 1 + gram.max()


def judge(problem, machine):
    """Recompute the gap from the coefficients, or from w where the solver has kept that."""
    formulation, n, eps = problem.formulation, len(problem.X), np.finfo(machine.gap.dtype).eps
    X, y, coef = (
        np.asarray(a, np.longdouble) for a in (problem.X, problem.y, machine.solution.coef)
    )
    cost = problem.C if "C" in arguments(problem) else 1
    cost = machine.gap.dtype.type(cost)
    # In float32 the last digit of a large target is itself past the tolerance.
    resolvable = eps * max(cost * n * gram_less_constant(problem, X)[1], abs(y).max()) < TOL
    if not machine.converged:
        return Verdict(False, np.nan, resolvable)

    if problem.kernel == "linear" and formulation != "one_class" and machine.origin is not None:
        X = X - np.asarray(machine.origin)
    gram, rows, groups = gram_less_constant(problem, X)[0], np.arange(n), np.zeros(n)
    if formulation.endswith("svr"):
        rows, sides = rows.repeat(2), np.tile([1, -1], n)
        linear = y[rows] - sides * problem.epsilon * (formulation == "svr")
        groups = sides * (formulation == "nu_svr")
        totals = groups * cost * problem.nu * n / 2
    elif formulation in ("one_class", "svdd"):
        sides, totals = np.ones(n), np.full(n, problem.nu * n)
        linear = coef.sum() * gram.diagonal() / 2 * (formulation == "svdd")
    else:
        sides, linear = y, y * (formulation != "nu_svc")
        groups = y * (formulation == "nu_svc")
        totals = groups * problem.nu * n / 2
    by_row = coef.reshape(n, -1).sum(1)
    values = gram @ by_row
    if machine.solution.weights is not None:
        weights = np.asarray(machine.solution.weights, np.longdouble)
        rounding = 16 * eps * (abs(by_row) @ abs(X) + abs(weights))
        doubt = abs(X) @ np.maximum(abs(weights - by_row @ X) - rounding, 0)
        values = X @ weights
    else:
        doubt = np.zeros(n)

    ascent = linear - values[rows]
    if formulation == "squared_hinge":
        ascent, cost = ascent - coef / (2 * cost), np.inf
    lower, upper = np.where(sides > 0, 0, -cost), np.where(sides > 0, cost, 0)
    assert np.all((lower <= coef) & (coef <= upper))
    gaps = [0.0]
    for own in (groups == group for group in np.unique(groups)):
        assert abs(coef[own].sum() - totals[own][0]) <= 1e3 * eps * abs(coef).sum()
        highest = (ascent + doubt[rows]).max(where=own & (coef < upper), initial=-np.inf)
        gaps.append(
            highest - (ascent - doubt[rows]).min(where=own & (coef > lower), initial=np.inf)
        )
    return Verdict(True, float(max(gaps)), resolvable)


def check_float64(seed):
    if (problem := draw(seed)).formulation != "squared_hinge":
        return judge(problem, by_estimator(problem))
    with enable_x64(True):  # Only the function has this loss.
        return judge(problem := draw(seed, SHAPE), by_function(problem))


def check_float32(seed):
    problem = draw(seed, SHAPE)
    rounded = {name: np.float32(getattr(problem, name)) for name in Draw._fields[2:]}
    problem = problem._replace(**rounded)
    return judge(problem, by_function(problem))


if __name__ == "__main__":
    check, verdicts = check_float32 if "float32" in sys.argv else check_float64, []
    for seed in range(int(sys.argv[1])):
        began = time.monotonic()
        verdicts.append(found := check(seed))
        seconds = time.monotonic() - began
        if found.violation > 2 * TOL or (found.resolvable and not found.certified) or seconds > 10:
            print(f"seed {seed}, {seconds:.1f} s: {found}", flush=True)
    certified, violations, resolvable = np.array(verdicts).T
    print(f"{(violations > 2 * TOL).sum()} false certificates among {certified.sum():.0f}")
    print(
        f"{(resolvable > certified).sum()} warnings among {resolvable.sum():.0f} resolvable draws"
    )
