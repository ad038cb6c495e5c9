"""`read_libsvm`: a compact estimator from a model file."""

import os
from typing import Any, Literal

import numpy as np
from scipy import sparse

from jaxsvm.estimators.dropped import predictor_of
from jaxsvm.estimators.inputs import choice, dense_if_narrow
from jaxsvm.estimators.outliers import OneClassSVM
from jaxsvm.estimators.svc import SVC, NuSVC
from jaxsvm.estimators.svr import SVR, NuSVR
from jaxsvm.io.libsvm.model import CLASSIFIERS, Model
from jaxsvm.io.libsvm.parsing import parse
from jaxsvm.machines.calibration import Calibration
from jaxsvm.machines.coupling import IteratedCalibration
from jaxsvm.machines.expansion import centred_weights
from jaxsvm.machines.predictor import Remainder

ESTIMATORS: dict[str, type] = dict(
    c_svc=SVC, nu_svc=NuSVC, one_class=OneClassSVM, epsilon_svr=SVR, nu_svr=NuSVR
)


def read_libsvm(
    path: str | os.PathLike[str], *, zero_based: bool | Literal["auto"] = "auto"
) -> Any:
    """Read a model file of LIBSVM's, as `svm-train` writes it.

    The model gives LIBSVM's own predictions, tied votes included. The file does not state its
    width, so X may have any number of columns, and those that it lacks count as 0.

    Parameters
    ----------
    path : str or path-like
        The file to read. With a precomputed kernel, X needs a column for each training row, up to
        the last that is a support vector.
    zero_based : bool or "auto", default="auto"
        As in scikit-learn's `load_svmlight_file`. If true, column j of X is the file's feature j,
        and otherwise feature j + 1. "auto" is true if a support vector has a feature 0. Pass `True`
        if the data were numbered from 0, since sparse vectors may all lack that feature. With a
        precomputed kernel, `True` takes LIBSVM's column of row numbers first in X.

    Returns
    -------
    estimator : SVC, NuSVC, SVR, NuSVR or OneClassSVM
        A fitted estimator, as `compact` leaves one. Its `classes_` are sorted, and its signs are
        scikit-learn's. The file has no `C`, `nu` or `epsilon`, so set them before fitting again.

    Raises
    ------
    ValueError
        If the file is truncated or inconsistent, or has a single class. Also if it has a line of
        over 100 million characters, a first line of over 10,000, or 10,000 blank lines in a row.
        The message gives the line.

    Warns
    -----
    UserWarning
        If no newline ends the file, since that is the only sign that its last vector is whole.

    See Also
    --------
    write_libsvm : Write such a file.

    Notes
    -----
    A classifier with probabilities predicts the likeliest class, as `svm-predict -b 1` does, and
    its `decision_function` gives log-odds. After `set_params(probability=False)` it gives
    LIBSVM's plain labels and values. The probability lines of a regression or one-class model are
    kept for `write_libsvm`, and are not used.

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
    choice("zero_based", zero_based, (True, False, "auto"))
    try:
        # A byte that is not text fits no part of the format, so the parser reports its line.
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            model = parse(file, zero_based if zero_based == "auto" else bool(zero_based))
    except ValueError as error:
        raise ValueError(f"Cannot read {path} as a LIBSVM model: {error}") from None
    return _estimator(model)


def _estimator(model: Model) -> Any:
    kernel = "poly" if model.kernel_type == "polynomial" else model.kernel_type
    svm = ESTIMATORS[model.svm_type](kernel=kernel, **model.parameters)
    n, k = model.vectors.shape[0], len(model.labels)
    svm.n_support_, unused = np.array([n], np.int32), model.probability
    if model.svm_type in CLASSIFIERS:
        svm._places = model.labels.argsort()
        model, unused = model.reordered(svm._places), {}
        svm.classes_, svm.n_support_ = model.labels, model.counts.astype(np.int32)
        svm.break_ties, svm.probability, svm._calibration = False, bool(model.probability), None
        if sigmoids := model.probability:
            lines = -sigmoids["probA"], -sigmoids["probB"]
            svm._calibration = (
                IteratedCalibration(*lines, svm._tie_order()) if k > 2 else Calibration(*lines, 1.0)
            )
    elif model.svm_type == "one_class":
        # LIBSVM takes a value of 0 for an outlier, and the estimator takes it for an inlier.
        model = model._replace(rho=np.nextafter(model.rho, np.inf))
        svm.offset_ = model.rho

    if kernel == "precomputed":
        vectors, support = np.empty((0, 0)), model.vectors.indices
        training_rows = sparse.coo_array((model.vectors.shape[1],) * 2)
    else:
        vectors = training_rows = dense_if_narrow(model.vectors)
        support = np.arange(n)
    svm._remember(svm._make_kernel(training_rows, np.ones(n)), training_rows)
    svm.support_, svm.support_vectors_ = support.astype(np.int32), vectors
    # With two classes, scikit-learn's function is positive for the second.
    sign = -1 if k == 2 else 1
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
