"""`read_libsvm` and `write_libsvm`: between a fitted estimator and LIBSVM's model file."""

import os
from typing import Any, Literal

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_is_fitted

from jaxsvm.estimators import outcome
from jaxsvm.estimators.auto.base import AutoEstimator
from jaxsvm.estimators.inputs import choice, dense_if_narrow
from jaxsvm.estimators.method import is_precomputed
from jaxsvm.estimators.outliers import SVDD, OneClassSVM
from jaxsvm.estimators.steps import Steps, check_predicts_as_usual
from jaxsvm.estimators.svc import SVC, NuSVC
from jaxsvm.estimators.svr import SVR, NuSVR
from jaxsvm.io.disk import replacing
from jaxsvm.io.libsvm.text import CLASSIFIERS, KERNEL_PARAMETERS, LARGEST, ModelFile, lines, parse
from jaxsvm.kernels import RBF, Linear, Polynomial, Sigmoid
from jaxsvm.kernels.base import Scaled
from jaxsvm.machines.calibration import Calibration, IteratedCalibration
from jaxsvm.machines.model import Model
from jaxsvm.machines.pairs import class_pairs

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


def _estimator(file: ModelFile) -> Any:
    """Build the fitted estimator of a file."""
    kernel = "poly" if file.kernel_type == "polynomial" else file.kernel_type
    svm = ESTIMATORS[file.svm_type](kernel=kernel, **file.parameters)
    n, k = file.vectors.shape[0], len(file.labels)
    counts, unused = np.array([n]), file.probability
    if file.svm_type in CLASSIFIERS:
        svm._places = file.labels.argsort()
        file, unused = file.reordered(svm._places), {}
        svm.classes_, counts = file.labels, file.counts
        svm.break_ties, svm.probability, svm._calibration = False, bool(file.probability), None
        if sigmoids := file.probability:
            lines = -sigmoids["probA"], -sigmoids["probB"]
            svm._calibration = (
                IteratedCalibration(*lines, svm._tie_order()) if k > 2 else Calibration(*lines, 1.0)
            )
    elif file.svm_type == "one_class":
        # LIBSVM takes a value of 0 for an outlier, and the estimator takes it for an inlier.
        file = file._replace(rho=np.nextafter(file.rho, np.inf))
        svm.offset_ = file.rho

    if kernel == "precomputed":
        vectors, support = np.empty((0, 0)), file.vectors.indices
        training_rows = sparse.coo_array((file.vectors.shape[1],) * 2)
    else:
        vectors = training_rows = dense_if_narrow(file.vectors)
        support = np.arange(n)
    svm._remember(svm._make_kernel(training_rows, np.ones(n)), training_rows)
    # With two classes, scikit-learn's function is positive for the second.
    sign = -1 if k == 2 else 1
    svm._model = Model(
        svm.kernel_,
        vectors,
        support.astype(np.int32),
        sign * file.coef,
        counts.astype(np.int32),
        np.array(-sign * (file.rho if k > 2 else file.rho[0])),
        dense=isinstance(vectors, np.ndarray),
        balanced=False,
        any_width=True,
        unused=unused,
    )
    with np.errstate(all="ignore"):
        svm._compact()
    return svm


_SVM_TYPES = {kind: name for name, kind in ESTIMATORS.items()} | {SVDD: "one_class"}
_KERNEL_TYPES = {Linear: "linear", Polynomial: "polynomial", RBF: "rbf", Sigmoid: "sigmoid"}


def write_libsvm(estimator: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted SVM as a model file that LIBSVM can run, whole or not at all.

    Column j of X is the file's feature j + 1. The file holds the support vectors, or with
    `kernel="linear"` only the weights.

    Parameters
    ----------
    estimator : SVC, NuSVC, SVR, NuSVR, OneClassSVM or SVDD
        A fitted estimator, whole or compact, or a search whose best estimator is one. Its kernel
        must be linear, polynomial, RBF or sigmoid, or a multiple of one. An `SVDD` needs the RBF
        kernel, and is written as the one-class model with the same decision values.
    path : str or path-like
        The file to write. An existing file is replaced.

    Raises
    ------
    TypeError
        If the estimator is of another class, or of a subclass with its own `predict`.
    ValueError
        If the format cannot hold the model. It has no place for other kernels, a gamma for each
        feature, preprocessing, labels other than 32-bit integers, a class without weight, or the
        probabilities that this package fits for more than two classes.

    See Also
    --------
    read_libsvm : Read such a file.

    Notes
    -----
    LIBSVM counts only whole votes, so it runs the file as the estimator with `break_ties=False`.
    A classifier with probabilities gives its labels with or without `svm-predict -b 1`.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from jaxsvm import SVC
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "model")
    ...     write_libsvm(SVC(gamma=0.5).fit([[0], [1]], [3, 7]), path)
    ...     path.read_text().splitlines()[:3]
    ['svm_type c_svc', 'kernel_type rbf', 'gamma 0.5']
    """
    svm = _bare(estimator)
    model = _file_of(svm)
    if hasattr(svm, "feature_names_in_"):
        outcome.warn(
            "A LIBSVM file has no column names. Its features are numbered from 1, in the order of "
            "feature_names_in_.",
            UserWarning,
        )
    with replacing(path) as file:
        file.writelines(line.encode() for line in lines(model))


def _bare(estimator: Any) -> Any:
    """Find the SVM inside any searches and pipelines, and refuse what a file cannot hold."""
    steps = Steps(estimator)
    if steps.transforms or steps.of_targets or isinstance(steps.last, AutoEstimator):
        raise _refusal(
            f"the preprocessing in this {type(estimator).__name__}. Transform the data yourself, "
            "and write an SVM that was fitted on the result"
        )
    if hasattr(last := steps.last, "best_estimator_"):
        return _bare(last.best_estimator_)
    if hasattr(last, "refit"):
        check_is_fitted(last)
        raise ValueError("With refit=False the search has no best_estimator_ to write.")
    if not isinstance(last, tuple(_SVM_TYPES)):
        raise TypeError(
            f"write_libsvm takes jaxsvm's {', '.join(kind.__name__ for kind in _SVM_TYPES)}, "
            f"got {type(last).__module__}.{type(last).__name__}."
        )
    check_predicts_as_usual(last, "write_libsvm")
    check_is_fitted(last)
    return last


def _file_of(svm: Any) -> ModelFile:
    """Restate the model of a fitted estimator in LIBSVM's terms."""
    model = svm._model
    svm_type = next(name for kind, name in _SVM_TYPES.items() if isinstance(svm, kind))
    kernel_type, parameters, scale = _kernel(svm)
    labels = counts = np.zeros(0, int)
    probability = model.unused or {}
    if svm_type in CLASSIFIERS:
        labels, counts, probability = _labels(svm), model.counts, _sigmoids(svm)

    # The intercept and the vectors are for rows as they were given, so the origin plays no part.
    rho = -model.intercept
    if type(svm.kernel_) is Linear:
        # Each w is the one vector of its own function, and belongs to the first class of its pair.
        first, second = class_pairs(max(len(labels), 2))
        vectors, coef = (
            model.weights,
            (second == np.arange(1, second[-1] + 1)[:, None]).astype(float),
        )
        counts = np.bincount(first, minlength=len(labels)) if len(labels) else counts
    else:
        vectors, coef = model.vectors, scale * model.coef
    if isinstance(svm, SVDD):
        # A ball's function is twice the sum less k(x, x), which for this kernel is its scale.
        coef, rho = 2 * coef, rho + scale
    if svm_type == "one_class":
        # LIBSVM takes a value of 0 for an outlier, and the estimator takes it for an inlier.
        rho = np.nextafter(rho, -np.inf)
    if len(labels) == 2 and probability and svm._places is None:
        # The intercept takes over the sigmoid's shift, so that f is 0 where the label changes.
        rho = rho + probability["probB"] / probability["probA"]
        probability["probB"] = np.zeros(1)
    vectors = sparse.csr_array(vectors)
    if vectors.indices.max(initial=0) >= LARGEST:
        raise _refusal(f"features past number {LARGEST}")
    file = ModelFile(
        svm_type, kernel_type, parameters, vectors, coef, rho, probability, labels, counts
    )
    if len(labels) == 2:
        file = file._replace(coef=-coef, rho=-rho)
    return file.reordered(svm._listed_places().argsort()) if len(labels) else file


def _kernel(svm: Any) -> tuple[str, dict[str, float], float]:
    """Return the kernel's type, its parameters, and a factor that the coefficients take over."""
    kernel, scale = svm.kernel_, 1.0
    while type(kernel) is Scaled:
        scale *= float(np.asarray(kernel.weight))
        kernel = kernel.kernel
    if is_precomputed(kernel):
        raise _refusal("a kernel that is precomputed or a function, with the rows that it needs")
    if (name := _KERNEL_TYPES.get(type(kernel))) is None:
        raise _refusal(
            f"the kernel {type(kernel).__name__}. It has only {', '.join(_KERNEL_TYPES.values())}"
        )
    if np.size(getattr(kernel, "gamma", 1)) != 1:
        raise _refusal("a gamma for each feature. Multiply the columns by √gamma, and use gamma=1")
    if len(svm.shape_fit_) != 2:
        raise _refusal(f"rows of shape {svm.shape_fit_[1:]}. Flatten them, and fit again")
    if isinstance(svm, SVDD) and name != "rbf":
        raise _refusal(f"an SVDD with the {name} kernel, whose k(x, x) varies. Use 'rbf'")
    parameters = {key: np.asarray(getattr(kernel, key)).item() for key in KERNEL_PARAMETERS[name]}
    if "degree" in parameters:
        if not (0 <= (degree := parameters["degree"]) <= LARGEST and degree % 1 == 0):
            raise _refusal(f"the degree {degree}, which must be a whole number")
        parameters["degree"] = int(degree)
    return name, parameters, scale


def _labels(svm: Any) -> np.ndarray:
    """Convert the classes to LIBSVM's integer labels."""
    for label in svm.classes_.tolist():
        if type(label) not in (int, float) or label % 1 or not -LARGEST - 1 <= label <= LARGEST:
            raise _refusal(
                f"the label {label!r}, since its labels are 32-bit integers. Encode them first, "
                "for example with LabelEncoder"
            )
    if absent := svm.classes_[~svm._present()].tolist():
        raise _refusal(f"a class without weight: {absent}. Leave its rows out, and fit again")
    return svm.classes_.astype(int)


def _sigmoids(svm: Any) -> dict[str, np.ndarray]:
    """Convert a classifier's calibration to the lines probA and probB, if it has one."""
    if (calibration := svm._sigmoids) is None:
        return {}
    if getattr(calibration, "sharpness", 1) != 1:
        raise _refusal(
            "these probabilities: with more than two classes they are sharpened after coupling, "
            "which LIBSVM cannot do. Fit with probability=False"
        )
    return dict(probA=-calibration.slopes, probB=-calibration.shifts)


def _refusal(what: str) -> ValueError:
    return ValueError(f"A LIBSVM file cannot hold {what}.")
