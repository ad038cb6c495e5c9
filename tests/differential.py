"""Seeded random fits beside scikit-learn's, on both sides of each size that sets a method.

`python tests/differential.py 1500` checks that many draws, and `… 300 301` repeats one of them. It
fails on an exception, a warning or an unexplained disagreement. It also lists the fits that take
over three times as long as scikit-learn's, which means something only on an idle machine.
"""

import argparse
import collections
import sys
import time
import traceback
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import decomposition, svm
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import PositiveSpectrumWarning
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxsvm

import conditions
from reference import compilations, primal_objective

# The solver, the padding or the way that K is kept changes at these numbers of rows.
SIZES = np.array([32, 64, 128, 192, 256, 512, 1024, 1536, 2048, 3072, 4096, 8192])
SHARES = {
    "SVC": 40,
    "NuSVC": 10,
    "SVR": 10,
    "NuSVR": 7,
    "OneClassSVM": 8,
    "LinearSVC": 9,
    "LinearSVR": 4,
    "KernelPCA": 4,
    "GradientSearchCV": 6,
    "Auto": 2,
    "Squared": 12,
}
MOST_ROWS = {"KernelPCA": 2048, "GradientSearchCV": 2048, "Auto": 512}
MOST_WORK = 3e9  # Rows² × width, which bounds scikit-learn's time.
PEER_STEPS = 200_000
SLOW = 3


class Data(NamedTuple):
    X: Any
    y: np.ndarray
    weights: np.ndarray | None
    X_test: Any
    y_test: np.ndarray

    @property
    def all_weights(self):
        return np.ones(len(self.y)) if self.weights is None else self.weights

    def with_weight(self):
        """Without the rows of weight 0, which scikit-learn miscounts in `support_`."""
        kept = self.all_weights > 0
        return self._replace(X=self.X[kept], y=self.y[kept], weights=self.all_weights[kept])


class Draw:
    """One seed's random choices, and what came of its fits."""

    def __init__(self, seed, most_rows=SIZES[-1]):
        self.random = np.random.default_rng(seed)
        self.name = self.pick(*SHARES, odds=list(SHARES.values()))
        self.most_rows = min(most_rows, MOST_ROWS.get(self.name, most_rows))
        self.story, self.explained = [f"seed {seed}"], None
        self.seconds = self.peer_seconds = 0.0

    def __str__(self):
        return ", ".join(" ".join(str(part).split()) for part in self.story)

    def pick(self, *options, odds=None):
        odds = None if odds is None else np.divide(odds, sum(odds))
        return options[self.random.choice(len(options), p=odds)]

    def happens(self, chance, what):
        happened = bool(self.random.random() < chance)
        self.story += [what] * happened
        return happened

    def between(self, low, high):
        """Evenly on a logarithmic scale, to three digits."""
        return float(f"{low * (high / low) ** self.random.random():.3g}")

    def fit(self, model, *data, **weights):
        """A fit that compiles is repeated, so that the time is of a warm one."""
        self.story.append(model)
        with compilations() as compiled:
            self.seconds = timed(model, *data, **weights)
        if compiled and self.name != "Auto" and not getattr(model, "warm_start", False):
            self.seconds = timed(clone(model), *data, **weights)
        return model

    def fit_peer(self, model, *data, **weights):
        with warnings.catch_warnings(action="ignore"):
            self.peer_seconds = timed(model, *data, **weights)
        return model


def timed(model, *data, **weights):
    began = time.perf_counter()
    model.fit(*data, **weights)
    return time.perf_counter() - began


def draw_rows(draw, scale=1):
    """An odd number just below or above one of the sizes, or anywhere up to the next."""
    sizes = SIZES[draw.most_rows >= SIZES]
    size = draw.pick(*sizes, odds=np.minimum(1, 512 / sizes)) // scale
    near = size + draw.pick(-1, 1) * (2 * int(draw.random.integers(3)) + 1)
    return int(draw.pick(near, size * draw.random.uniform(0.6, 1.12))) | 1


def draw_classes(draw, n, least):
    """Uneven classes, of which the largest two may lie around one of the sizes together."""
    k = min(draw.pick(2, 3, int(draw.between(4, 41)), odds=[4, 1, 4]), 40, n // (2 * least))
    shares = draw.random.dirichlet(np.full(k, draw.pick(0.3, 1, 20)))
    sizes = least + draw.random.multinomial(n - least * k, shares)
    if k > 2 and draw.happens(0.3, "one large class"):
        sizes = np.r_[np.full(k - 1, max(min(n // (2 * k), 10), least)), 0]
        sizes[-1] = n - sizes.sum()
    draw.story.append(f"{k} classes")
    return draw.random.permutation(np.repeat(np.arange(k), sizes))


def draw_data(draw, classes, least=1, plain=False):
    """Each class has `least` rows or more. `plain` rows are dense, with no copies or weights."""
    # A regressor has two variables for each row, so its paths also change at half the sizes.
    random, n = draw.random, draw_rows(draw, 1 if classes else draw.pick(1, 2))
    width = int(draw.between(1, min(600, MOST_WORK / n**2) + 1))
    m = draw.pick(1, 301, 1025, odds=[1, 7, 2]) if least == 1 else 1025
    draw.story.append(f"{n} x {width}")
    X = random.normal(size=(n + m, width))
    if classes:
        y = draw_classes(draw, n, least)
        y = np.r_[y, random.choice(y, m)]
        X += random.normal(size=(y.max() + 1, width))[y] * draw.between(0.3, 4) / width**0.5
        y = draw.pick(y, 3 * y - 7, np.char.add("class ", y.astype(str)))
    else:
        signal = X @ random.normal(size=width) / width**0.5 + np.sin(2 * X[:, 0])
        y = signal + draw.between(0.02, 1) * random.normal(size=n + m)
    if plain:
        return Data(X[:n], y[:n], None, X[n:], y[n:])

    if draw.happens(0.25, "copies"):
        # Some copies keep their own target, and so contradict their original.
        copies, originals = random.integers(n, size=(2, n // draw.pick(1, 2, 10)))
        X[copies] = X[originals]
        if not classes:
            y[copies[::2]] = y[originals[::2]]
    X = X.astype(np.float32) if draw.happens(0.2, "float32") else X
    if width > 3 and draw.happens(0.25, "sparse"):
        X = sparse.csr_matrix(X * (random.random(X.shape) < draw.between(3 / width, 1)))
    weights = None
    if draw.happens(0.3, "weights"):
        weights = random.uniform(0.2, 3, n)
        if draw.happens(0.6, "some of them 0"):
            order = np.argsort(y[:n], kind="stable") if classes else np.arange(n)
            spare = order[least:][y[order[least:]] == y[order[:-least]]] if classes else order
            weights[spare[random.random(len(spare)) < 0.3]] = 0
    return Data(X[:n], y[:n], weights, X[n:], y[n:])


def draw_kernel(draw, X):
    kernel = draw.pick("rbf", "linear", "poly", "sigmoid", odds=[12, 4, 3, 1])
    squares = (conditions.dense(X) ** 2).sum(1).mean()
    gamma = draw.between(*((0.2, 10) if kernel == "rbf" else (0.1, 1))) / squares
    return dict(kernel=kernel, gamma=float(f"{gamma:.3g}"), degree=draw.pick(2, 3), coef0=1.0)


def draw_settings(draw, data):
    settings = draw_kernel(draw, data.X) | dict(tol=draw.pick(1e-3, 1e-5, odds=[4, 1]))
    if draw.name in ("SVC", "SVR", "NuSVR"):
        settings["C"] = draw.pick(1.0, 100.0, draw.between(0.01, 1000))
    if draw.name == "SVR":
        settings["epsilon"] = draw.pick(0.1, draw.between(0.01, 1))
    if draw.name in ("NuSVC", "NuSVR", "OneClassSVM"):
        settings["nu"] = round(draw.random.uniform(0.05, 0.9), 3)
    if draw.name == "NuSVC":
        totals = np.bincount(np.unique(data.y, return_inverse=True)[1], data.all_weights)
        largest = 2 * totals.min() / (totals.min() + totals.max())
        settings["nu"] = float(draw.random.uniform(0.5, 0.99) * largest)
    if draw.name.endswith("SVC"):
        settings |= dict(decision_function_shape="ovo", break_ties=False)
    return settings


def raw_values(model, X):
    method = getattr(model, "decision_function", model.predict)
    return method(X).reshape(X.shape[0], -1)


def check_kernel_machine(draw):
    calibrated = draw.name.endswith("SVC") and draw.happens(0.15, "probabilities")
    data = draw_data(draw, draw.name.endswith("SVC"), 5 if calibrated else 1)
    settings, (X, y, weights, X_test, _) = draw_settings(draw, data), data
    model = getattr(jaxsvm, draw.name)(**settings, cache_size=draw.pick(1000, 1000, 20, 0.5))
    peer, kept = getattr(svm, draw.name)(**settings, max_iter=PEER_STEPS), data.with_weight()
    if settings["kernel"] == "sigmoid":
        warnings.simplefilter("ignore", PositiveSpectrumWarning)
    try:
        if draw.happens(0.2, "warm start"):
            start_warm(draw, model, data)
        model.set_params(**(dict(probability=True) if calibrated else {}))
        draw.fit(model, X, y, sample_weight=weights)
    except ValueError as error:
        # The fit that failed may be the one before a warm start, which has another gamma.
        peer.set_params(gamma=model.gamma)
        if "margin" not in str(error) or not has_no_margin(peer, kept):
            raise
        draw.explained = "refused, and scikit-learn finds no margin either"
        return

    # The intercept is within the gap of the best one, and a one-class machine lowers it by `tol`.
    allowed = (3 if draw.name == "OneClassSVM" else 2) * model.tol
    found = conditions.violation(model, X, y, data.all_weights)
    assert found <= allowed, f"the optimality conditions are violated by {found:.3g}"
    if calibrated:
        check_probabilities(draw, model, peer, kept)
        return
    values = raw_values(model, X_test)
    rounding = 1e-7 * max(abs(model.dual_coef_).sum(), 1)
    assert_allclose(values, conditions.expansions(model, X, y, X_test), 1e-7, rounding)

    draw.fit_peer(peer, kept.X, kept.y, sample_weight=kept.weights)
    expected = raw_values(peer, X_test)
    if has_negative_margin(peer, kept):
        draw.explained = "scikit-learn's margin is negative, and ours meets the conditions"
    elif abs(values - expected).max() > 0.02 * max(abs(expected).max(), 1):
        # The peer's coefficients must be feasible for the problem that ours have solved.
        theirs = conditions.violation(peer, kept.X, kept.y, kept.weights)
        cause = "scikit-learn's fit is short of" if theirs > allowed else "both fits are within"
        draw.explained = f"the values differ, and {cause} the tolerance"
    elif is_classifier(model):
        sure = (values * expected > 0).all(1)
        assert_array_equal(model.predict(X_test)[sure], peer.predict(X_test)[sure])


def check_squared_loss(draw):
    """scikit-learn has no such kernel machine, so the optimality conditions are the only check."""
    draw.name, loss = draw.pick(("SVC", "squared_hinge"), ("SVC", "squared"), ("SVR", "squared"))
    X, y, weights, *_ = data = draw_data(draw, draw.name == "SVC")
    settings = draw_settings(draw, data) | dict(loss=loss, cache_size=draw.pick(1000, 1000, 20))
    settings["kernel"] = settings["kernel"].replace("sigmoid", "rbf")
    model = draw.fit(getattr(jaxsvm, draw.name)(**settings), X, y, sample_weight=weights)
    found = conditions.violation(model, X, y, data.all_weights)
    assert found <= 2 * model.tol, f"the optimality conditions are violated by {found:.3g}"


def start_warm(draw, model, data):
    """Leave the model fitted with another gamma, on the same rows or without the last ones."""
    n, gamma = len(data.y), model.gamma
    if draw.name != "NuSVC" and len(np.unique(data.with_weight().y[: n // 2])) > 1:
        n -= draw.pick(0, n // 10)
    model.set_params(warm_start=True, gamma=gamma * draw.between(0.8, 2))
    model.fit(data.X[:n], data.y[:n], sample_weight=data.all_weights[:n])
    model.set_params(gamma=gamma)


def has_no_margin(peer, data):
    """Whether scikit-learn's NuSVC finds hardly any margin. Its coefficients are divided by it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            peer.set_params(tol=1e-7).fit(data.X, data.y, sample_weight=data.weights)
    except ValueError:
        return True
    return has_negative_margin(peer, data) or data.weights.max() / abs(peer.dual_coef_).max() < 1e-4


def has_negative_margin(peer, data):
    """An indefinite kernel or an early stop can cause one, which turns the coefficients' signs."""
    pairs = conditions.binaries(peer, data.y) if isinstance(peer, svm.NuSVC) else []
    return any((pair.coef * pair.targets < 0).any() for pair in pairs)


def check_probabilities(draw, model, peer, data):
    found = model.predict_proba(data.X_test)
    assert (found >= 0).all()
    assert_allclose(found.sum(1), 1)
    assert_array_equal(model.classes_[found.argmax(1)], model.predict(data.X_test))
    if draw.name == "SVC":
        peer = CalibratedClassifierCV(
            peer.set_params(decision_function_shape="ovr"), ensemble=False
        )
        draw.fit_peer(peer, data.X, data.y, sample_weight=data.weights)
        ours, theirs = (
            log_loss(data.y_test, each, labels=model.classes_)
            for each in (found, peer.predict_proba(data.X_test))
        )
        assert ours <= 1.2 * theirs + 0.1, f"the log loss is {ours:.3f}, against {theirs:.3f}"


def check_linear_machine(draw):
    """Its objective is no higher than that of scikit-learn's coefficients."""
    X, y, weights, X_test, _ = data = draw_data(draw, draw.name == "LinearSVC")
    power, settings = draw.pick(1, 2), dict(C=draw.between(0.01, 100))
    loss = "hinge" if draw.name == "LinearSVC" else "epsilon_insensitive"
    settings["loss"] = "squared_" * (power == 2) + loss
    if draw.name == "LinearSVR":
        settings["epsilon"] = draw.pick(0.0, 0.2)
    model = draw.fit(getattr(jaxsvm, draw.name)(**settings), X, y, sample_weight=weights)
    peer = getattr(svm, draw.name)(**settings, random_state=0)
    draw.fit_peer(peer, X, y, sample_weight=weights)
    X, costs, epsilon = conditions.dense(X), model.C * data.all_weights, settings.get("epsilon")
    coef, peer_coef = np.atleast_2d(model.coef_, peer.coef_)
    assert coef.shape == peer_coef.shape
    targets = [y == label for label in model.classes_[-len(coef) :]] if epsilon is None else [y]
    for k, target in enumerate(targets):
        ours, theirs = (
            primal_objective(w[k], fitted.intercept_[k], X, target, costs, power, epsilon)
            for w, fitted in ((coef, model), (peer_coef, peer))
        )
        assert ours <= theirs * (1 + 2 * model.tol), f"the objective is {ours}, against {theirs}"
    expected = conditions.dense(X_test) @ coef.T + model.intercept_
    assert_allclose(raw_values(model, X_test), expected, 1e-7, 1e-7)


def check_components(draw):
    X, _, _, X_test, _ = draw_data(draw, classes=False)
    settings = draw_kernel(draw, X) | dict(n_components=min(draw.pick(1, 2, 10), X.shape[1]))
    settings["kernel"] = settings["kernel"].replace("sigmoid", "rbf")
    model = draw.fit(jaxsvm.KernelPCA(**settings), X)
    peer = draw.fit_peer(decomposition.KernelPCA(**settings, random_state=0), X.astype(float))
    assert_allclose(model.eigenvalues_, peer.eigenvalues_, 1e-6, 1e-8)
    found, expected = model.transform(X_test), peer.transform(X_test.astype(float))
    assert_allclose(abs(found), abs(expected), atol=1e-3 * abs(expected).max())


def check_search(draw):
    """Its best score is what scikit-learn gets with its best parameters on the same folds."""
    name = draw.pick("SVC", "SVC", "SVR", "NuSVR")
    X, y, *_ = draw_data(draw, name == "SVC", least=3, plain=draw.random.random() < 0.5)
    splitter = (StratifiedKFold if name == "SVC" else KFold)(3, shuffle=True, random_state=0)
    settings = dict(kernel=draw.pick("rbf", "rbf", "rbf", "linear"))
    search = jaxsvm.GradientSearchCV(
        getattr(jaxsvm, name)(**settings), cv=splitter, max_evaluations=6
    )
    best = draw.fit(search, X, y).best_estimator_
    settings |= search.best_params_ | (dict(break_ties=True) if name == "SVC" else {})
    peer = getattr(svm, name)(**settings, max_iter=PEER_STEPS)
    found = conditions.violation(best, X, y, np.ones(len(y)))
    assert found <= 2 * best.tol, f"the refit violates the optimality conditions by {found:.3g}"
    with warnings.catch_warnings(record=True, action="always") as unfinished:
        expected = cross_val_score(peer, X, y, cv=splitter, error_score="raise").mean()
    if abs(search.best_score_ - expected) > 0.01 + 2 / len(y):
        assert unfinished, f"the score is {search.best_score_:.3f}, against {expected:.3f}"
        draw.explained = "the scores differ, and scikit-learn's fits did not end"


def check_auto(draw):
    """On columns of any scale it does about as well as a default SVM on standardised ones."""
    name = draw.pick("SVC", "SVR")
    X, y, _, X_test, y_test = draw_data(draw, name == "SVC", least=5, plain=True)
    scales = 10 ** draw.random.uniform(-3, 3, X.shape[1])
    model = draw.fit(getattr(jaxsvm, f"Auto{name}")(), X * scales, y)
    peer = make_pipeline(StandardScaler(), getattr(svm, name)()).fit(X, y)
    ours, theirs = model.score(X_test * scales, y_test), peer.score(X_test, y_test)
    assert ours >= theirs - 1.5 / len(y) ** 0.5, f"the score is {ours:.3f}, against {theirs:.3f}"


CHECKS = {
    "LinearSVC": check_linear_machine,
    "LinearSVR": check_linear_machine,
    "KernelPCA": check_components,
    "GradientSearchCV": check_search,
    "Auto": check_auto,
    "Squared": check_squared_loss,
}


def check(draw):
    with warnings.catch_warnings(action="error"):
        # This one is from scikit-learn's check of y, which its own SVMs make too.
        warnings.filterwarnings("ignore", "The number of unique classes is greater than 50%")
        CHECKS.get(draw.name, check_kernel_machine)(draw)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="+", help="the arguments of `range`")
    seeds, failures = range(*parser.parse_args().seeds), 0
    slow, explained = [], collections.Counter()
    for count, seed in enumerate(seeds, 1):
        draw = Draw(seed)
        try:
            check(draw)
        except Exception:
            failures += 1
            print(f"FAILED: {draw}\n{traceback.format_exc(-2)}", flush=True)
        explained[draw.explained] += bool(draw.explained)
        if draw.seconds > SLOW * draw.peer_seconds > 0:
            slow.append(draw)
        if count % 100 == 0:
            print(f"{count} draws so far", flush=True)
            jax.clear_caches()  # Compiled programs would use up the process's memory mappings.
    for draw in sorted(slow, key=lambda draw: draw.peer_seconds - draw.seconds):
        print(f"SLOW: {draw.seconds:.3f} s against {draw.peer_seconds:.3f} s: {draw}")
    for reason, count in (+explained).items():
        print(f"In {count} draws: {reason}")
    print(f"{len(slow)} fits took over {SLOW} times as long as scikit-learn's")
    print(f"{len(seeds) - failures} passed, {failures} failed")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
