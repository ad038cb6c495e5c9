"""`to_onnx`. The modules beside it need the package `onnx`, so it imports them when called."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnx import ModelProto


def to_onnx(estimator: Any) -> "ModelProto":
    """Convert a fitted SVM to an ONNX model, which predicts without Python or JAX.

    The model uses only standard operators, of opset 15. It takes float32 rows, and computes in
    float64. This function needs the extra `jaxsvm[onnx]`.

    Parameters
    ----------
    estimator : estimator
        A fitted classifier, regressor or outlier detector of this package, whole or compact, or a
        search over one. In a `Pipeline`, the earlier steps may be `StandardScaler`, `MinMaxScaler`,
        `MaxAbsScaler` and `RobustScaler`. The kernel must be made of the built-in kernels on
        vectors, and the columns of an `AutoSVC` or `AutoSVR` must hold numbers.

    Returns
    -------
    model : onnx.ModelProto
        Its input "X" has the shape (n, n_features). Its outputs are "prediction", "decision" and
        "probabilities", which are what `predict`, `decision_function` and `predict_proba` give. It
        has those that the estimator has.

    Raises
    ------
    TypeError
        If the estimator or one of its steps is of a kind that cannot be converted.
    ValueError
        If its kernel, its columns or its labels cannot be converted, or if the model would be past
        ONNX's limit of 2 GB.

    Notes
    -----
    float32 keeps about seven digits. A column that varies only in its last few, such as 1e6 ± 1,
    loses them before the model sees it, so subtract a constant from it before fitting. Dates and
    durations, which `AutoSVC` and `AutoSVR` take, must be given in seconds, and dates since 1970.

    The model does not check its input. A row that the estimator would refuse for NaN or infinity
    still gets a label, which means nothing. A kernel model holds a few float64 matrices of shape
    (n, n_support_vectors) while it runs, so give it many rows in batches.

    An estimator from `read_libsvm` gives a model that takes rows of any width, as it does itself.

    Examples
    --------
    >>> import numpy as np
    >>> from onnxruntime import InferenceSession
    >>> from jaxsvm import SVC
    >>> model = to_onnx(SVC().fit([[0], [1], [3], [4]], ["no", "no", "yes", "yes"]))
    >>> session = InferenceSession(model.SerializeToString())
    >>> session.run(["prediction"], {"X": np.float32([[0.5], [3.5]])})[0].tolist()
    ['no', 'yes']
    """
    try:
        import onnx  # noqa: F401
    except ImportError as error:
        raise ImportError("to_onnx needs the package onnx: pip install 'jaxsvm[onnx]'") from error
    from jaxsvm.estimators.onnx.steps import model_of

    return model_of(estimator)
