"""The models whose files are kept in tests/files, one folder for each format.

`python tests/saved_models.py` writes those that the present format lacks. Never rewrite one.
"""

import json
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.model_selection import RepeatedStratifiedKFold

import jaxsvm
from jaxsvm import kernels
from jaxsvm.estimators.files import FORMAT

from reference import blobs, values

FOLDER = Path(__file__).parent / "files"
X, y = blobs(12, distance=2)
NAMES = np.array(["a", "é", "漢"])[np.arange(12) % 3]
WIDE = sparse.hstack([sparse.csr_array(X), sparse.csr_array((12, 2000))], "csr")
WORDS = [k * "ab" + name for k, name in enumerate(NAMES.tolist())]
MIXED = 2.0 * kernels.RBF(0.5) + kernels.Normalized(kernels.Polynomial(2)) * kernels.Matern()
SPLITTER = RepeatedStratifiedKFold(n_splits=2, n_repeats=1, random_state=0)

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
}

if __name__ == "__main__":
    folder = FOLDER / f"format_{FORMAT}"
    folder.mkdir(exist_ok=True)
    for name, (model, rows, targets) in MODELS.items():
        if not (folder / f"{name}.npz").exists():
            jaxsvm.save(model.fit(rows, targets), folder / f"{name}.npz")
            (folder / f"{name}.json").write_text(json.dumps(values(model, rows).tolist()) + "\n")
