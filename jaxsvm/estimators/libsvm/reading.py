"""`read_libsvm`: a compact estimator from a model file."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxsvm.estimators.dropped import predictor_of
from jaxsvm.estimators.inputs import dense_if_narrow
from jaxsvm.estimators.libsvm.model import CLASSIFIERS, Model
from jaxsvm.estimators.libsvm.parsing import parse
from jaxsvm.estimators.outliers import OneClassSVM
from jaxsvm.estimators.svc import SVC, NuSVC
from jaxsvm.estimators.svr import SVR, NuSVR
from jaxsvm.machines.calibration import Calibration
from jaxsvm.machines.expansion import centred_weights
from jaxsvm.machines.predictor import Remainder

ESTIMATORS: dict[str, type] = dict(
    c_svc=SVC, nu_svc=NuSVC, one_class=OneClassSVM, epsilon_svr=SVR, nu_svr=NuSVR
)


def read_libsvm(path: str | os.PathLike[str]) -> Any:
    """Read a model file of LIBSVM's, as `svm-train` writes it.

    Column j of X is the file's feature j + 1. The file does not state its width, so X may have any
    number of columns, and those that it lacks count as 0.

    Parameters
    ----------
    path : str or path-like
        The file to read. Its kernel must be linear, polynomial, RBF or sigmoid.

    Returns
    -------
    estimator : SVC, NuSVC, SVR, NuSVR or OneClassSVM
        A fitted estimator, as `compact` leaves one. Its `classes_` are sorted, and its signs are
        scikit-learn's. The file has no `C`, `nu` or `epsilon`, so set them before fitting again.

    Raises
    ------
    ValueError
        If the file is truncated or inconsistent, or has a precomputed kernel, a single class or a
        feature numbered 0. The message gives the line.

    See Also
    --------
    write_libsvm : Write such a file.

    Notes
    -----
    A tied vote goes to the lowest label, and in LIBSVM to the one that the file lists first. A
    decision value of exactly 0 may also fall on the other side.

    A classifier with probabilities predicts the likeliest class, as `svm-predict -b 1` does, and
    its `decision_function` gives log-odds. After `set_params(probability=False)` it gives
    LIBSVM's plain labels and values. With more than two classes LIBSVM stops iterating early, so
    its probabilities can differ in the third decimal. The probability lines of a regression or
    one-class model are kept for `write_libsvm`, and are not used.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> header = "svm_type nu_svr", "kernel_type linear", "nr_class 2", "total_sv 1", "rho -1"
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "model")
    ...     _ = path.write_text("\\n".join([*header, "SV", "0.5 1:4 2:6", ""]))
    ...     read_libsvm(path).predict([[1, 1], [2, 0]]).tolist()
    [6.0, 5.0]
    """
    try:
        # A byte that is not text fits no part of the format, so the parser reports its line.
        model = parse(Path(path).read_text(encoding="utf-8-sig", errors="replace"))
    except ValueError as error:
        raise ValueError(f"Cannot read {path} as a LIBSVM model: {error}") from None
    return _estimator(model)


def _estimator(model: Model) -> Any:
    kernel = "poly" if model.kernel_type == "polynomial" else model.kernel_type
    svm = ESTIMATORS[model.svm_type](kernel=kernel, **model.parameters)
    n, k = model.vectors.shape[0], len(model.labels)
    svm.n_support_, unused = np.array([n], np.int32), model.probability
    if model.svm_type in CLASSIFIERS:
        model, unused = model.reordered(model.labels.argsort()), {}
        svm.classes_, svm.n_support_ = model.labels, model.counts.astype(np.int32)
        svm.break_ties, svm.probability, svm._calibration = False, bool(model.probability), None
        if sigmoids := model.probability:
            svm._calibration = Calibration(-sigmoids["probA"], -sigmoids["probB"], sharpness=1.0)
    elif model.svm_type == "one_class":
        svm.offset_ = model.rho

    # With two classes, scikit-learn's function is positive for the second.
    sign, vectors = -1 if k == 2 else 1, dense_if_narrow(model.vectors)
    svm._remember(svm._make_kernel(vectors, np.ones(n)), vectors)
    svm.support_, svm.support_vectors_ = np.arange(n, dtype=np.int32), vectors
    svm.dual_coef_, svm.intercept_ = svm._as_fitted(sign * model.coef), -sign * model.rho
    svm._compact = Remainder(
        np.array(svm.intercept_ if k > 2 else svm.intercept_[0]),
        dense=isinstance(vectors, np.ndarray),
        present=np.ones(k, bool) if k > 2 else None,
        any_width=True,
        unused=unused,
    )
    if kernel == "linear":
        with np.errstate(all="ignore"):
            coef = centred_weights(predictor_of(svm)) if n else np.zeros((len(model.rho), 1))
        svm._compact, svm.support_vectors_ = svm._compact._replace(coef=coef), vectors[:0].copy()
        del svm.support_, svm.dual_coef_
    svm._restored()
    return svm
