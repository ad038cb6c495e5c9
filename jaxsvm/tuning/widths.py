"""A first guess at a kernel's positive fields, from its matrix on a small sample of the rows."""

from functools import cache

import numpy as np

from jaxsvm.kernels import Kernel, parameters
from jaxsvm.kernels.base import Scaled
from jaxsvm.kernels.matrix import Matrix
from jaxsvm.kernels.precomputed import holds_precomputed, some_rows
from jaxsvm.tuning.examples import gram_matrix

LEVEL = 6  # The factor in gamma from one bandwidth level to the next.
_SAMPLE, _COSTLY_SAMPLE = 128, 32  # The rows on which a kernel is tried out.
_FACTORS = 10 ** np.arange(-14, 14.1, 0.5)  # Those by which a positive field is multiplied.
_COARSE = 4  # A first pass tries only every fourth of those factors.
_SHARES = 2 ** np.arange(-5, 0.1, 0.5)  # Those of its highest value, for a field that has one.
_ROUNDING = 1e-9  # The share of a matrix below which its centred part is not trusted.
_INERT = 1e-9  # A change of shape that counts as none.


def is_costly(kernel: Kernel) -> bool:
    """Tell whether the kernel is JAX code, whose entries may take any time."""
    return not (kernel._runs_in_numpy or holds_precomputed(kernel))


def sample_of(kernel: Kernel, rows: Matrix, among: np.ndarray) -> Matrix:
    """Take a few evenly spaced rows among these."""
    size = _COSTLY_SAMPLE if is_costly(kernel) else _SAMPLE
    return some_rows(kernel, rows, among[np.linspace(0, len(among) - 1, size).astype(int)])


def variance(kernel: Kernel, rows: Matrix) -> float:
    """Compute the rows' variance in the kernel's feature space, or 1 if they have none."""
    gram = gram_matrix(kernel, rows)
    found = abs(gram.diagonal().mean() - gram.mean())
    return found if 0 < found < np.inf else 1.0


def at_level(kernel: Kernel, directions: dict[str, int], level: int) -> Kernel:
    """Make the kernel more local by so many levels. The `directions` are those of `responsive`."""
    for field in parameters.fields(kernel):
        if field.path in directions and type(field.owner) is not Scaled:
            value = field.value * float(LEVEL) ** (level * directions[field.path])
            value = min(value, field.highest) if field.highest else value
            kernel = parameters.replace(kernel, field.path, value)
    return kernel


def responsive(kernel: Kernel, paths: list[str], rows: Matrix) -> tuple[Kernel, dict[str, int]]:
    """Put each of these positive fields where it changes the shape of the Gram matrix the most.

    Far from there the loss is flat: a width gives a matrix that is constant or diagonal, and a
    weight lets one term of a sum hide the other. The rule needs to know nothing of the kernel.

    The dict tells whether raising each field makes the kernel more local (1), less local (−1), or
    changes only its scale (0).
    """
    directions = dict.fromkeys(paths, 0)
    # One field may hide another's effect until it has been moved.
    for path in paths * min(len(paths), 2):
        kernel, direction = _steepest(kernel, path, rows)
        directions[path] = direction or directions[path]
    return kernel, directions


def _steepest(kernel: Kernel, path: str, rows: Matrix) -> tuple[Kernel, int]:
    """Do the work of `responsive` for one field, on a coarse grid and then on a fine one."""
    field = next(field for field in parameters.fields(kernel) if field.path == path)
    if field.pace < 1:
        return kernel, 0
    factors, base = (_SHARES, field.highest) if field.highest else (_FACTORS, field.value)
    trials = [parameters.replace(kernel, path, factor * base) for factor in factors]
    shape = cache(lambda k: _shape(trials[k], rows))
    low, high = 0, len(trials) - 1
    for step in (1,) if field.highest else (_COARSE, 1):
        centres = range(max(low, step), min(high, len(trials) - 1 - step) + 1, step)
        changes = np.nan_to_num(
            [np.linalg.norm(shape(k + step) - shape(k - step)) for k in centres]
        )
        if not changes.max() > _INERT:
            return kernel, 0
        peak = centres[changes.argmax()]
        low, high = peak - step, peak + step
    return trials[peak], 1 if shape(high).trace() > shape(low).trace() else -1


def _shape(kernel: Kernel, rows: Matrix) -> np.ndarray:
    """Compute K without its mean and its scale, which the intercept and C make up for."""
    gram = gram_matrix(kernel, rows)
    centred = gram - gram.mean(0) - gram.mean(1, keepdims=True) + gram.mean()
    size = np.linalg.norm(centred)
    return centred / (size if size > _ROUNDING * np.linalg.norm(gram) else np.nan)
