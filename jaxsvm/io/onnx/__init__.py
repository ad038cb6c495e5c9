"""`to_onnx`, which restates a fitted estimator's predictions in ONNX's standard operators.

The modules of this folder need the package `onnx`, so they are imported only when it is called.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsvm.estimators.inputs import choice

if TYPE_CHECKING:
    from onnx import ModelProto


def to_onnx(estimator: Any, *, dtype: Any = "float32") -> "ModelProto":
    """Convert a fitted SVM to an ONNX model, which predicts without Python or JAX.

    The model uses only standard operators, of opset 15. It computes in float64, whatever the type
    of its input. This function needs the extra `jaxsvm[onnx]`.

    Parameters
    ----------
    estimator : estimator
        A fitted classifier, regressor or outlier detector of this package, whole or compact, or a
        search over one. In a `Pipeline`, the earlier steps may be `StandardScaler`, `MinMaxScaler`,
        `MaxAbsScaler` and `RobustScaler`. The kernel must be made of the built-in kernels on
        vectors, and no column of an `AutoSVC` or `AutoSVR` may hold free text.
    dtype : {"float32", "float64"}, default="float32"
        The type of the numeric inputs. float32 keeps about seven digits, which is too few for a
        column such as 1e6 ± 1, or for times in seconds since 1970.

    Returns
    -------
    model : onnx.ModelProto
        Its input "X" has the shape (n, n_features). A table with categories has instead an input of
        shape (n,) for each column, named after it. Its outputs are "prediction", "decision" and
        "probabilities", which are what `predict`, `decision_function` and `predict_proba` give. It
        has those that the estimator has.

    Raises
    ------
    TypeError
        If the estimator or one of its steps is of a kind that cannot be converted.
    ValueError
        If its kernel, its columns or its labels cannot be converted, if rounding its input to
        float32 would change its outputs, or if the model would be past ONNX's limit of 2 GB.

    Notes
    -----
    A row that the estimator would refuse for NaN or infinity gets NaN in every output of floats.
    An integer label is then the largest of its type, and a string label is empty. Boolean labels
    have no value to spare, so the run fails.

    Dates and durations, which `AutoSVC` and `AutoSVR` take, must be given in seconds, and dates
    since 1970. A category is given as a string, with "" for a missing one, and a date that has an
    input of its own is always float64.

    A kernel model holds a few float64 matrices of shape (n, n_support_vectors) while it runs, so
    give it many rows in batches.

    An estimator from `read_libsvm` gives a model that takes rows of any width, as it does itself.

    Examples
    --------
    >>> from onnxruntime import InferenceSession
    >>> from jaxsvm import SVC
    >>> model = to_onnx(SVC().fit([[0], [1], [3], [4]], ["no", "no", "yes", "yes"]))
    >>> session = InferenceSession(model.SerializeToString())
    >>> session.run(["prediction"], {"X": np.float32([[0.5], [3.5]])})[0].tolist()
    ['no', 'yes']
    """
    choice("dtype", dtype, ("float32", "float64", np.float32, np.float64))
    try:
        import onnx  # noqa: F401
    except ImportError as error:
        raise ImportError("to_onnx needs the package onnx: pip install 'jaxsvm[onnx]'") from error
    from jaxsvm.io.onnx.steps import model_of

    return model_of(estimator, np.dtype(dtype))
