"""Where a kernel's parameters matter, judged from its Gram matrix on a few rows alone."""

from collections.abc import Sequence

import numpy as np

from jaxsvm.gram.evaluation import HostRows
from jaxsvm.kernels import Kernel, parameters
from jaxsvm.kernels.rows import Rows, cast

_FACTORS = 10 ** np.arange(-14, 14.1, 0.5)
_SHARES = 2 ** np.arange(-5, 0.1, 0.5)  # of the highest value, for a field that has one
_ROUNDING = 1e-9  # the share of a matrix below which its centred part is not trusted
_INERT = 1e-9  # a change in shape that is none


def responsive(kernel: Kernel, paths: Sequence[str], rows: Rows) -> tuple[Kernel, list[int]]:
    """The kernel with each of these positive fields where it changes the matrix's shape the most.

    Far from there the loss is flat: a width gives a matrix that is constant or diagonal, and a
    weight lets one term of a sum hide the other. The rule needs to know nothing of the kernel.

    For each field it also tells whether raising it makes the kernel more local (1), less (−1), or
    changes only its scale (0).
    """
    directions = [0] * len(paths)
    # One field may hide another's effect until it has been moved.
    for place, path in [*enumerate(paths)] * min(len(paths), 2):
        field = next(field for field in parameters.fields(kernel) if field.path == path)
        values = [factor * field.value for factor in _FACTORS]
        if field.highest:
            values = [field.highest * factor for factor in _SHARES]
        trials = [parameters.replace(kernel, path, value) for value in values]
        shapes = np.array([_shape(trial, rows) for trial in trials])
        changes = np.nan_to_num(np.linalg.norm(shapes[2:] - shapes[:-2], axis=(1, 2)))
        if changes.max() > _INERT:
            peak = changes.argmax() + 1
            kernel = trials[peak]
            directions[place] = 1 if shapes[peak + 1].trace() > shapes[peak - 1].trace() else -1
    return kernel, directions


def spread(kernel: Kernel, rows: Rows) -> float:
    """The rows' variance in the kernel's space. C matters only in its product with that."""
    return abs(_centred(_sample_gram(kernel, rows)).diagonal().mean())


def _shape(kernel: Kernel, rows: Rows) -> np.ndarray:
    """The matrix without its mean and its scale, which the intercept and C make up for."""
    gram = _sample_gram(kernel, rows)
    with np.errstate(all="ignore"):
        centred = _centred(gram)
        size = np.linalg.norm(centred)
        return centred / (size if size > _ROUNDING * np.linalg.norm(gram) else np.nan)


def _centred(gram: np.ndarray) -> np.ndarray:
    return gram - gram.mean(0) - gram.mean(1, keepdims=True) + gram.mean()


def _sample_gram(kernel: Kernel, rows: Rows) -> np.ndarray:
    with np.errstate(all="ignore"):
        prepared = HostRows.of(cast(kernel, np.float64), rows)
        return prepared.gram(prepared)
