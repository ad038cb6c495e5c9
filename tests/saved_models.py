"""The models whose files and pickles are kept in tests/files, one folder for each format.

`python tests/saved_models.py` writes those that the present format lacks. Never rewrite one.
Run it with the oldest supported Python, whose pickles the newer ones can read.
"""

import json
import tempfile
from functools import partial
from pathlib import Path

import jax
import joblib
import numpy as np
from scipy import sparse
from sklearn.base import RegressorMixin
from sklearn.model_selection import RepeatedStratifiedKFold

import jaxsvm
from jaxsvm import kernels
from jaxsvm.io.files import FORMAT
from jaxsvm.runtime.settings import enable_x64

from reference import blobs, values

FOLDER = Path(__file__).parent / "files"
X, y = blobs(12, distance=2)
NAMES = np.array(["a", "é", "漢"])[np.arange(12) % 3]
UNEVEN = np.array([3, 0, 3, 2, 3, 1, 3, 0, 2, 3, 1, 2])
WIDE = sparse.hstack([sparse.csr_array(X), sparse.csr_array((12, 2000))], "csr")
WORDS = [k * "ab" + name for k, name in enumerate(NAMES.tolist())]
TABLE = np.c_[np.where(X > 2, np.nan, X).astype(object), NAMES[::-1], y]
ORDERS = np.array(
    [
        [f"{13 + k}/0{1 + k % 9}/2020 0{k % 7}:00", f"${k}.50", f"{NAMES[k]} no{k}"]
        for k in range(12)
    ],
    object,
)
MIXED = 2.0 * kernels.RBF(0.5) + kernels.Normalized(kernels.Polynomial(2)) * kernels.Matern()
SPLITTER = RepeatedStratifiedKFold(n_splits=2, n_repeats=1, random_state=0)
# Its labels are out of order, and it has probabilities for more than two classes.
LIBSVM_FILE = """svm_type c_svc
kernel_type rbf
gamma 0.5
nr_class 3
total_sv 3
rho 0.1 -0.2 0.3
label 5 -1 2
probA -1 -2 -3
probB 0.1 0.2 0.3
nr_sv 1 1 1
SV
1 0.5 1:1 3:2.5
-1 0.25 2:-0.1
-0.5 -0.25 1:0.5 2:1.25
"""


class LeastSquares(jaxsvm.Formulation):
    ridge: float = 1.0

    def dual(self, X, y, weights):
        return dict(linear=y, lower=-np.inf, upper=np.inf, total=None, diagonal=self.ridge)


class Ridge(RegressorMixin, jaxsvm.FormulationEstimator):
    formulation = LeastSquares


GRAPHS = [([(k, k + 1) for k in range(len(word) - 1)], [*word]) for word in WORDS]
DICTS = [dict(a=row) for row in X]
MODELS = {
    "SVC": (jaxsvm.SVC(C=np.inf, probability=True, class_weight={"é": 2}), X, NAMES),
    "SVC_sparse": (jaxsvm.SVC(kernel=kernels.Laplacian(0.5)), WIDE, y > 0),
    "NuSVC": (jaxsvm.NuSVC(kernel=MIXED, class_weight={2**40: 1.5}), X, y + 2**40),
    "SVR": (jaxsvm.SVR(kernel="linear"), X, X[:, 0]),
    "NuSVR": (jaxsvm.NuSVR(kernel="precomputed"), X @ X.T, X[:, 0]),
    "OneClassSVM": (jaxsvm.OneClassSVM(gamma=np.array([0.1, 0.2, 0.3])), X, None),
    "SVDD": (jaxsvm.SVDD(kernel="poly"), X, None),
    "LinearSVC": (jaxsvm.LinearSVC("l1"), X, NAMES.astype(object)),
    "LinearSVR": (jaxsvm.LinearSVR(fit_intercept=False), X, X[:, 0]),
    "PrimalSVC": (jaxsvm.PrimalSVC(kernel="rbf", n_components=5, tol=None, max_iter=9), X, NAMES),
    "PrimalSVR": (
        jaxsvm.PrimalSVR(kernel="rbf", n_components=5, feature_map="fourier", tol=None, max_iter=9),
        X,
        X[:, 0],
    ),
    "GradientSearchCV": (
        jaxsvm.GradientSearchCV(jaxsvm.SVC(), cv=SPLITTER, max_evaluations=2),
        X,
        y,
    ),
    "SVC_graphs": (jaxsvm.SVC(kernel=(kernels.WeisfeilerLehman(1) + 1) ** 2), GRAPHS, y),
    "SVC_series": (jaxsvm.SVC(kernel=kernels.GlobalAlignment()), [*X], y),
    "SVC_dicts": (jaxsvm.SVC(kernel=kernels.OnColumns(kernels.Periodic(), "a")), DICTS, y),
    "SVC_strings": (jaxsvm.SVC(kernel=kernels.Spectrum(2) + kernels.Subsequence(2)), WORDS, y),
    "SVR_trees": (jaxsvm.SVR(kernel=kernels.SubsetTree()), [f"(S {w} (N é))" for w in NAMES], y),
    "SupportVectorClustering": (
        jaxsvm.SupportVectorClustering(min_cluster_size=2),
        X + 9 * y[:, None],
        None,
    ),
    "KernelPCA": (jaxsvm.KernelPCA(4, kernel="rbf", fit_inverse_transform=True), X, None),
    "KernelKMeans": (jaxsvm.KernelKMeans(4, random_state=0), X, None),
    "KernelCCA": (jaxsvm.KernelCCA(kernel_y="linear"), X, X[::-1]),
    "KernelICA": (jaxsvm.KernelICA(random_state=0), X, None),
    "SVC_uneven": (jaxsvm.SVC(kernel="linear", class_weight={1: 0, 2: 3}), X + 5, UNEVEN),
    "SVC_sparse_classes": (jaxsvm.SVC(kernel="linear", decision_function_shape="ovo"), WIDE, NAMES),
    "SVC_string_classes": (
        jaxsvm.SVC(kernel=kernels.Normalized(kernels.Spectrum(2))),
        WORDS,
        NAMES,
    ),
    "NuSVC_uneven": (jaxsvm.NuSVC(nu=0.3, decision_function_shape="ovo"), X, UNEVEN),
    "SVDD_sparse": (jaxsvm.SVDD(kernel="linear"), WIDE, None),
    "KernelPCA_strings": (jaxsvm.KernelPCA(2, kernel=kernels.Subsequence(2)), WORDS, None),
    "KernelKMeans_sparse": (jaxsvm.KernelKMeans(2, random_state=0), WIDE, None),
    "GradientSearchCV_classes": (
        jaxsvm.GradientSearchCV(jaxsvm.SVC(), cv=SPLITTER, max_evaluations=2),
        X,
        NAMES,
    ),
    "AutoSVC": (jaxsvm.AutoSVC(probability=True), TABLE, NAMES),
    "AutoSVR": (jaxsvm.AutoSVR(), X, X[:, 0]),
    "AutoSVC_orders": (jaxsvm.AutoSVC(scoring="balanced_accuracy"), ORDERS, np.arange(12) % 4 == 0),
    "LocalSVC": (
        jaxsvm.LocalSVC(cell_size=16, probability=True),
        np.r_[X, -X],
        np.r_[NAMES, NAMES],
    ),
    "LocalSVR": (jaxsvm.LocalSVR(cell_size=16), np.r_[X, -X], np.r_[X[:, 0], y]),
    "SVC_powered": (jaxsvm.SVC(kernel=kernels.PoweredExponential(0.5, 1.5, X[:3, :2])), X, y),
    "QuantileSVR": (jaxsvm.QuantileSVR(quantile=[0.7, 0.2]), X, X[:, 0]),
    "Ridge": (Ridge(ridge=0.5), X, X[:, 0]),
}

RBF = kernels.RBF(0.5)
fit_pairs = partial(jaxsvm.fit_multiclass, strategy="ovo")
MACHINES = {
    "fit_svc": (lambda: jaxsvm.fit_svc(RBF, X, y), X),
    "fit_svc_squared": (lambda: jaxsvm.fit_svc(kernels.Linear(), X, y, loss="squared_hinge"), X),
    "fit_svc_sparse": (lambda: jaxsvm.fit_svc(kernels.Laplacian(0.5), WIDE, y), WIDE),
    "fit_svc_strings": (lambda: jaxsvm.fit_svc(kernels.Spectrum(2), WORDS, y), WORDS),
    "fit_nu_svc": (lambda: jaxsvm.fit_nu_svc(RBF, X, y), X),
    "fit_svr": (lambda: jaxsvm.fit_svr(RBF, X, X[:, 0]), X),
    "fit_nu_svr": (lambda: jaxsvm.fit_nu_svr(RBF, X, X[:, 0]), X),
    "fit_one_class": (lambda: jaxsvm.fit_one_class(RBF, X), X),
    "fit_svdd": (lambda: jaxsvm.fit_svdd(kernels.Linear(), X), X),
    "fit_multiclass": (lambda: jaxsvm.fit_multiclass(RBF, X, UNEVEN), X),
    "fit_multiclass_pairs": (lambda: fit_pairs(kernels.Linear(), X, UNEVEN, C=2), X),
    "fit_multiclass_stack": (
        lambda: jax.vmap(lambda C: fit_pairs(RBF, X, UNEVEN, C=C))(np.array([0.5, 2])),
        X,
    ),
    "fit_quantile": (lambda: jaxsvm.fit_quantile(RBF, X, X[:, 0], quantile=0.3), X),
    "fit_dual": (lambda: jaxsvm.fit_dual(RBF, X, linear=y, lower=-1, upper=1, rows=UNEVEN), X),
    "fit_crammer_singer": (
        lambda: jaxsvm.fit_multiclass(RBF, X, UNEVEN, strategy="crammer_singer"),
        X,
    ),
    "fit_primal": (lambda: jaxsvm.fit_primal(X, y), X),
}

# What the manual documents for a machine. An estimator has these with a trailing underscore.
ATTRIBUTES = (
    *("dual_coef", "intercept", "coef", "support", "free", "bounded", "slack", "margin", "radius"),
    *("epsilon", "primal_objective", "dual_objective", "converged", "status", "steps", "gap"),
)
METHODS = "decision_function", "predict", "predict_proba", "score_samples", "transform", "pairwise"


def outputs(model, rows):
    """Every documented output that the model has, by name, as lists."""
    found = {name: getattr(model, name)(rows) for name in METHODS if hasattr(model, name)}
    for name in ATTRIBUTES:
        name += "_" * hasattr(model, "fit")
        if (value := getattr(model, name, None)) is not None:
            found[name] = value.toarray()[:, :3] if sparse.issparse(value) else value
    if hasattr(model, "machine_"):
        with enable_x64(True):
            found["machine_"] = model.machine_.decision_function(rows)
    return {name: np.asarray(value).tolist() for name, value in found.items()}


def attributes(model):
    """The names in the estimator's state, but those that only storing it adds or drops."""
    return vars(model).keys() - {"_machine", "_support_columns", "_origin"}


def write_pickle(model, rows, path):
    """The pickles hold all rows, and the files beside them only the support vectors."""
    joblib.dump(jaxsvm.keep_rows(model), path)
    path.with_suffix(".outputs").write_text(json.dumps(outputs(model, rows)) + "\n")


def compact_models():
    for name in "SVC", "SVR", "SVDD", "SVC_strings", "KernelPCA", "AutoSVR", "NuSVC_uneven":
        model, rows, targets = MODELS[name]
        yield name, jaxsvm.compact(model.fit(rows, targets)), rows
    with tempfile.TemporaryDirectory() as folder:
        jaxsvm.write_libsvm(model, f"{folder}/model")
        yield f"{name}_libsvm", jaxsvm.read_libsvm(f"{folder}/model"), rows
        Path(folder, "model").write_text(LIBSVM_FILE)
        yield "SVC_libsvm", jaxsvm.read_libsvm(f"{folder}/model"), X


def write_missing():
    folder = FOLDER / f"format_{FORMAT}"
    folder.mkdir(exist_ok=True)
    for name, (model, rows, targets) in MODELS.items():
        if not (folder / f"{name}.npz").exists():
            jaxsvm.save(model.fit(rows, targets), folder / f"{name}.npz")
            (folder / f"{name}.json").write_text(json.dumps(values(model, rows).tolist()) + "\n")
        if not (folder / f"{name}.joblib").exists():
            write_pickle(model.fit(rows, targets), rows, folder / f"{name}.joblib")
    for name, (fit, rows) in MACHINES.items():
        if not (folder / f"{name}.joblib").exists():
            write_pickle(fit(), rows, folder / f"{name}.joblib")
    (folder / "compact").mkdir(exist_ok=True)
    for name, model, rows in compact_models():
        if not (path := folder / "compact" / f"{name}.npz").exists():
            jaxsvm.save(model, path)
            joblib.dump(model, path.with_suffix(".joblib"))
            path.with_suffix(".json").write_text(json.dumps(values(model, rows).tolist()) + "\n")


if __name__ == "__main__":
    import saved_models  # A file must name this module, and not `__main__`.

    saved_models.write_missing()
