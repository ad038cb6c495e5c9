"""`save` and `load`: one npz file with a format version, JSON and arrays, and no pickle."""

import json
import os
from typing import Any

import numpy as np

from jaxsvm.estimators.archive import read_arrays
from jaxsvm.estimators.encoding import ESTIMATORS, Decoder, Encoder, ForeignCode
from jaxsvm.estimators.formulation import FormulationEstimator
from jaxsvm.estimators.writing import replacing

FORMAT = 7


def save(estimator: Any, path: str | os.PathLike[str]) -> None:
    """Write one of this package's estimators to a file, whole or not at all.

    The file is an npz archive of JSON and arrays, and holds no pickle. Of a kernel or function of
    your own, only the name and the parameters are written.

    Parameters
    ----------
    estimator : estimator
        An estimator of this package, or a `FormulationEstimator`. For any other, or for a Pipeline,
        use `joblib.dump`.
    path : str or path-like
        The file to write. An existing file is replaced.

    Examples
    --------
    >>> import tempfile
    >>> from jaxsvm import LinearSVC
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(LinearSVC().fit([[0], [1]], ["no", "yes"]), f"{folder}/model.npz")
    ...     load(f"{folder}/model.npz").predict([[2]]).tolist()
    ['yes']
    """
    if type(estimator) not in ESTIMATORS and not isinstance(estimator, FormulationEstimator):
        raise TypeError(
            f"save takes jaxsvm's own estimators, got {type(estimator).__name__}. "
            "Use joblib.dump, which works for any estimator or Pipeline."
        )
    encoder = Encoder(estimator)
    text = json.dumps(encoder.encode(estimator), allow_nan=False).encode()
    contents: dict[str, Any] = dict(jaxsvm_format=FORMAT, estimator=np.frombuffer(text, np.uint8))
    contents["kernel_values"] = _kernel_values(estimator)
    if len(contents["kernel_values"]):
        _check_rows_survive(estimator, json.loads(text), encoder.arrays)
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, **contents | encoder.arrays)


def load(path: str | os.PathLike[str], *, kernel: Any = None) -> Any:
    """Read an estimator that `save` wrote. This runs no code from the file.

    A `FormulationEstimator` is found by its name, so import or define its class first.

    Parameters
    ----------
    path : str or path-like
        The file to read.
    kernel : Kernel, callable or pair of them, default=None
        If the estimator's `kernel` held a class or function of your own, give that `kernel` again.
        For `KernelCCA` it may be a pair of `kernel` and `kernel_y`. It supplies the code, while the
        parameters come from the file.

    Returns
    -------
    estimator : estimator
        The estimator as it was saved.
    """
    with open(path, "rb") as file:
        try:
            arrays = read_arrays(file)
            if 1 <= (version := int(arrays["jaxsvm_format"])) <= FORMAT:
                tree, expected = json.loads(arrays["estimator"].tobytes()), arrays["kernel_values"]
                estimator = Decoder(arrays, kernel).decode(tree)
        except ForeignCode as error:
            raise ValueError(str(error)) from None
        except (MemoryError, ImportError):
            raise
        except Exception as error:  # Damage makes the readers raise errors of a dozen classes.
            raise ValueError(
                f"{path} is truncated or damaged, or is not a file that jaxsvm.save wrote."
            ) from error
    if not 1 <= version <= FORMAT:
        raise ValueError(
            f"{path} has format {version}, and this jaxsvm reads formats 1 to {FORMAT}. "
            "It was saved by a newer jaxsvm: upgrade to load it."
        )
    if not np.allclose(_kernel_values(estimator), expected, rtol=1e-4):
        raise ValueError(
            "The kernel gives other values than the one that the model was saved with."
        )
    return estimator


def _check_rows_survive(estimator: Any, tree: Any, arrays: dict[str, np.ndarray]) -> None:
    """A plain function may read what a file does not keep, such as a data frame's index."""
    kernel = getattr(estimator, "estimator", estimator).kernel
    try:
        again = _kernel_values(Decoder(arrays, kernel).decode(tree))
        np.testing.assert_allclose(again, _kernel_values(estimator), rtol=1e-4)
    except Exception as error:
        raise TypeError(
            "save cannot write the training rows in a form that the kernel reads alike. Use "
            "joblib.dump for this estimator."
        ) from error


def _kernel_values(estimator: Any) -> np.ndarray:
    """A few of them, if the kernel is a plain function, whose parameters cannot be saved."""
    estimator = getattr(estimator, "best_estimator_", estimator)
    rows = getattr(estimator, "_training_rows", None)
    return np.zeros(0) if rows is None else estimator._called_kernel(rows[:8], rows[:8])
