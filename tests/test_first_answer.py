"""What a new process pays: what is imported, and what is compiled."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.base import clone
from sklearn.feature_selection import RFE
from sklearn.model_selection import TimeSeriesSplit

import jaxsvm
from jaxsvm import SVC, SVR, kernels
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels import RBF, Laplacian, Linear, Matern, Normalized, Polynomial, Sigmoid
from jaxsvm.kernels.rows import cast

from reference import blobs, compilations, values

X, y = blobs(200)
THREE = np.arange(200) % 3
VECTOR_KERNELS = [
    *(Linear(), Polynomial(2, 0.5, 1.0), Sigmoid(0.01), RBF(0.5), RBF(np.array([0.1, 0.2, 0.3]))),
    *(Laplacian(0.5), Laplacian(np.array([0.1, 0.2, 0.3])), Matern(0.5, 0.5), Matern(0.5, 2.5)),
    2.0 * RBF(0.5) + Normalized(Polynomial(2, 1.0, 1.0)) * Laplacian(0.1),
]


class Cauchy(kernels.Kernel):
    width: float = kernels.positive(1.0)

    def pair(self, a, b):
        return 1 / (1 + jnp.sum((a - b) ** 2) / self.width)


def run(script):
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True, timeout=120)


@pytest.mark.parametrize("kernel", VECTOR_KERNELS, ids=str)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_numpy_evaluates_each_built_in_kernel_as_jax_does(kernel, form, x64):
    rows = X[:30] * (abs(X[:30]) > 0.7)
    with compilations() as compiled:
        A, B = (HostRows.of(cast(kernel, float), form(part)) for part in (rows[:7], rows))
        gram, diagonal = A.gram(B), A.diagonal()
    assert not compiled
    assert_allclose(gram, expected := jax.jit(kernel)(rows[:7], rows), atol=1e-12)
    assert_allclose(diagonal, expected.diagonal(), atol=1e-12)


def test_importing_starts_no_backend_and_a_script_imports_only_what_it_uses():
    run("""
import sys
import jaxsvm
assert not {"jax", "sklearn"} & sys.modules.keys()
from jaxsvm import fit_svc
assert not {"optax", "sklearn"} & sys.modules.keys()

import jax, numpy as np
from jaxsvm import SVC, SVDD, SVR, KernelKMeans, KernelPCA, NuSVC, NuSVR, OneClassSVM
from jaxsvm import SupportVectorClustering
jax.config.update("jax_num_cpu_devices", 3)  # It is an error once a backend has started.
y = np.arange(300) % 3
X = np.random.default_rng(0).normal(size=(300, 4)) + y[:, None]
for kind in SVC, NuSVC, SVR, NuSVR, OneClassSVM, SVDD:
    model = kind().fit(X, y)
    model.predict(X), model.slack_, model.primal_objective_, model.dual_objective_
SVC(probability=True).fit(X, y).predict_proba(X), SVC(kernel="linear").fit(X, y).coef_
KernelKMeans(3).fit(X).predict(X), SupportVectorClustering().fit(X).predict(X)
KernelPCA(2, kernel="rbf").fit(X).transform(X)
assert not {"optax", "tqdm.auto", "matplotlib"} & sys.modules.keys()
""")


def test_every_public_name_is_listed_and_others_are_refused():
    assert set(jaxsvm.__all__) <= set(dir(jaxsvm))
    with pytest.raises(AttributeError, match="no attribute 'SVM'"):
        _ = jaxsvm.SVM


@pytest.mark.slow
def test_a_forked_child_predicts_or_says_why_it_cannot():
    run("""
import os
import numpy as np
from jaxsvm import SVC, PrimalSVC, kernels
y = np.arange(4200) % 2
X = np.random.default_rng(0).normal(size=(4200, 4)) + 0.5 * y[:, None]
model = SVC().fit(X, y)
own = SVC(kernel=kernels.Transformed(kernels.RBF(), lambda _, x: x)).fit(X[:60], y[:60])
expected = model.decision_function(X)
if (child := os.fork()) == 0:
    same = all(np.allclose(model.decision_function(X[:n]), expected[:n]) for n in (1, 4200))
    refused = 0
    for call in lambda: own.predict(X[:1]), lambda: PrimalSVC().fit(X, y):
        try:
            call()
        except RuntimeError as error:
            refused += "forked" in str(error)
    os._exit(0 if same and refused == 2 else 1)
assert os.waitpid(child, 0)[1] == 0
""")


@pytest.mark.slow
def test_the_functions_refuse_to_hang_in_a_child_that_was_forked_after_a_small_fit():
    run("""
import os, signal
import numpy as np
from jaxsvm import SVC, fit_multiclass, fit_primal, fit_svc, kernels, tuning
X, y, kernel = np.random.default_rng(0).normal(size=(60, 4)), np.arange(60) % 2, kernels.RBF()
model, machine = SVC().fit(X, y), fit_svc(kernel, X, y)
machine.predict(X)
for number, call in enumerate([
    lambda: model.machine_.decision_function(X),
    lambda: machine.predict(X),
    lambda: machine.slack,
    lambda: fit_svc(kernel, X, y),
    lambda: fit_multiclass(kernel, X, y),
    lambda: fit_primal(X, y),
    lambda: kernel(X, X),
    lambda: tuning.leave_one_out(machine),
    lambda: tuning.cv_loss(lambda X, y, **k: fit_svc(kernel, X, y, **k), X, y),
]):
    if (child := os.fork()) == 0:
        signal.alarm(10)
        try:
            call()
        except RuntimeError as error:
            os._exit("forked" not in str(error))
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0, number
""")


@pytest.mark.slow
def test_a_linear_machine_fits_text_in_the_fork_of_a_process_that_ran_jax():
    run("""
import os
import jax.numpy as jnp, numpy as np, scipy.sparse
import jaxsvm
jnp.ones(3).sum().item()
X = scipy.sparse.random(800, 3000, density=0.01, random_state=0, format="csr")
if (child := os.fork()) == 0:
    os._exit(int(not jaxsvm.LinearSVC().fit(X, np.arange(800) % 2).converged_))
assert os.waitpid(child, 0)[1] == 0
""")


def test_no_step_of_feature_elimination_compiles():
    rows, labels = blobs(62, 300, distance=0.2)
    SVC().fit(X, y)
    with compilations() as compiled:
        found = RFE(SVC(kernel="linear", tol=1e-8), n_features_to_select=260).fit(rows, labels)
    assert not compiled
    peer = RFE(svm.SVC(kernel="linear", tol=1e-8), n_features_to_select=260).fit(rows, labels)
    assert_array_equal(found.ranking_, peer.ranking_)


@pytest.mark.parametrize("model", [SVC(), SVR(), SVC(kernel=Cauchy())], ids=["SVC", "SVR", "own"])
def test_programs_depend_on_neither_the_rows_nor_the_batch(model):
    rows, labels = blobs(3000)
    folds = [train for train, _ in TimeSeriesSplit(5).split(rows)]
    clone(model).fit(rows[folds[-1]], labels[folds[-1]]).predict(rows[:1])
    clone(model).fit(rows[:20], labels[:20]).predict(rows[:200])
    with compilations() as compiled:
        for train in folds:
            fitted = clone(model).fit(rows[train], labels[train])
        for size in 1, 20, 130, 300, 1000:
            fitted.predict(rows[:size])
    assert not compiled


def test_long_fits_of_nearby_widths_and_any_length_share_their_programs():
    SVC().fit(*blobs(4200, 12))
    with compilations() as compiled:
        for n, features in (5000, 9), (9000, 16):
            SVC().fit(*blobs(n, features))
    assert not compiled


def test_the_number_of_classes_compiles_nothing():
    def fit(k):
        labels = np.arange(12 * k) % k
        rows = blobs(12 * k)[0] + labels[:, None]
        assert_allclose(*(values(m.fit(rows, labels), rows) for m in models), atol=1e-5)

    models = [kind(decision_function_shape="ovo", tol=1e-8) for kind in (SVC, svm.SVC)]
    fit(40)
    with compilations() as compiled:
        fit(47)
    assert not compiled


def test_a_users_own_methods_are_compiled_and_not_given_numpy():
    class Doubled(RBF):
        def gram(self, A, B):
            assert isinstance(A.norms, jax.Array)
            return 2 * super().gram(A, B)

        def diagonal(self, A):
            return 2 * super().diagonal(A)

    found, expected = (SVC(kernel=k, tol=1e-9).fit(X, THREE) for k in (Doubled(), 2.0 * RBF()))
    assert_allclose(found.decision_function(X), expected.decision_function(X), atol=1e-6)


def test_a_traced_fit_of_one_block_has_no_working_sets():
    def loss(gamma):
        return jaxsvm.fit_svc(RBF(gamma), X, y).decision_function(X).sum()

    text = jax.jit(jax.value_and_grad(loss)).lower(0.5).as_text()
    assert "top_k" not in text and "popcnt" not in text
