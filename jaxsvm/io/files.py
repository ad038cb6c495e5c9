"""`save` and `load`: one npz file with a format version, JSON and arrays, and no pickle."""

import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxsvm.estimators import compacting
from jaxsvm.estimators.base import with_each
from jaxsvm.estimators.formulation import FormulationEstimator
from jaxsvm.gram.evaluation import HostRows
from jaxsvm.io.disk import packed, read_entries, replacing, unpacked
from jaxsvm.io.encoding import ESTIMATORS, Decoder, Encoder, ForeignCode, has_own_code
from jaxsvm.io.legacy import FORMAT
from jaxsvm.kernels.capture import as_captured
from jaxsvm.kernels.rows import cast

_ROWS = 8  # The training rows on which a kernel of the user's own is compared.


def save(estimator: Any, path: str | os.PathLike[str], *, keep_rows: bool = False) -> None:
    """Write one of this package's estimators to a file, whole or not at all.

    The file is an npz archive of JSON and arrays, and holds no pickle. Of a kernel or function of
    your own, only the name, the parameters and a few values are written.

    Parameters
    ----------
    estimator : estimator
        An estimator of this package, or a `FormulationEstimator`. For any other, or for a Pipeline,
        use `joblib.dump`.
    path : str or path-like
        The file to write. An existing file is replaced, unless it is write-protected.
    keep_rows : bool, default=False
        Whether to write the training rows that are not support vectors too. Prediction and warm
        starts do not need them, but diagnostics such as `slack_` do.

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
    if keep_rows:
        estimator = compacting.keep_rows(estimator)
    elif not estimator._keeps_rows:
        estimator = with_each(estimator, lambda one: None if one._keeps_rows else one._drop_rows())
    encoder = Encoder(estimator)
    tree, values = encoder.encode(estimator), _kernel_values(estimator, FORMAT)
    data, table = packed(encoder.arrays)
    text = json.dumps(dict(tree=tree, arrays=table), allow_nan=False, separators=(",", ":"))
    entries: dict[str, Any] = dict(estimator=np.frombuffer(text.encode(), np.uint8), arrays=data)
    if values.size:
        _check_kernel_survives(estimator, json.loads(text)["tree"], encoder.arrays, values)
        entries["kernel_values"] = values
    with replacing(path) as file:
        np.savez(file, jaxsvm_format=FORMAT, **entries)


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

    Raises
    ------
    ValueError
        If the file is damaged, foreign or newer, or if `kernel` is missing or gives other values
        than the one that was saved. A foreign file is refused by its first 43 bytes, and the arrays
        that are read are never larger than the file.
    """
    with open(path, "rb") as file:
        try:
            entries = read_entries(file, first="jaxsvm_format")
            if 1 <= (version := int(entries["jaxsvm_format"])) <= FORMAT:
                tree, arrays = json.loads(entries["estimator"].tobytes()), entries
                if "arrays" in entries:  # Earlier formats have an entry for each array.
                    tree, arrays = tree["tree"], unpacked(entries["arrays"], tree["arrays"])
                expected = entries.get("kernel_values", np.zeros(0))
                estimator = Decoder(arrays, kernel, version).decode(tree)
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
    if not _are_close(_kernel_values(estimator, version), expected):
        raise ValueError(
            "The kernel gives other values than the one that the model was saved with. Pass one "
            "that is built in the same way, with the same activations and constants."
        )
    return estimator


def _check_kernel_survives(
    estimator: Any, tree: Any, arrays: dict[str, np.ndarray], values: np.ndarray
) -> None:
    """Decode the file in memory, and check that the user's kernel gives the same values.

    A kernel may read something that a file does not keep, such as a data frame's index.
    """
    inner = getattr(estimator, "estimator", estimator)
    kernels = [getattr(inner, name) for name in inner._kernel_names]
    refusal = TypeError(
        "save cannot write the kernel and the training rows in a form that gives the same values "
        "again. Use joblib.dump for this estimator."
    )
    try:
        again = _kernel_values(Decoder(arrays, kernels, FORMAT).decode(tree), FORMAT)
    except Exception as error:
        raise refusal from error
    if not _are_close(again, values):
        raise refusal


def _kernel_values(estimator: Any, version: int) -> np.ndarray:
    """Evaluate a kernel of the user's own on a few rows, since a file cannot hold its code.

    Before format 8, only a plain function was evaluated, and only that of the estimator itself.
    """
    estimator = getattr(estimator, "best_estimator_", estimator)
    if version < 8 and getattr(estimator, "_training_rows", None) is None:
        return np.zeros(0)
    grams = [gram.ravel() for gram in _grams(estimator)]
    return np.concatenate([np.zeros(0), *grams])


def _grams(estimator: Any) -> Iterator[np.ndarray]:
    """Yield a small Gram matrix for each fitted kernel that has code of the user's own."""
    if (rows := getattr(estimator, "_training_rows", None)) is not None:
        yield estimator._called_kernel(rows[:_ROWS], rows[:_ROWS])
    elif hasattr(estimator, "_views"):
        for view in estimator._views:
            yield from _grams(view)
    elif has_own_code(getattr(estimator, "kernel_", None)):
        if hasattr(estimator, "_map"):
            rows, kernel = getattr(estimator._map, "landmarks", np.zeros(0)), estimator.kernel_
        else:
            svm = getattr(estimator, "svdd_", estimator)
            model = svm._sums if hasattr(svm, "_sums") else svm._model
            sums = getattr(model, "shared", model).expansion
            rows, kernel = sums.rows, sums.kernel
        if n := rows.shape[0]:
            some = rows[np.linspace(0, n - 1, min(n, _ROWS)).astype(int)]
            yield HostRows.of(cast(as_captured(kernel), np.float64), some).symmetric_gram()


def _are_close(found: np.ndarray, expected: np.ndarray) -> bool:
    """Compare kernel values, allowing for a float32 network on another machine."""
    if found.size != expected.size or not found.size:
        return found.size == expected.size
    atol = 1e-8 + 1e-4 * np.median(abs(np.nan_to_num(expected)))
    return np.allclose(found, expected.ravel(), rtol=1e-4, atol=atol, equal_nan=True)
