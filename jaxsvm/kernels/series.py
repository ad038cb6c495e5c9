"""The global alignment kernel, and the reading of time series.

A series is encoded as a mark, its numbers of channels and of steps, a 0, its values step by step,
and two more marks, which keep final zeros from passing for padding.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from scipy import sparse

from jaxsvm.kernels.base import is_encoded, positive
from jaxsvm.kernels.encoded import (
    EncodingKernel,
    as_words,
    by_forward_mode,
    compressed,
    each_row,
    from_words,
)
from jaxsvm.runtime.arrays import Values, namespace, put

_MARK, _HEADER = 0x3E71E50B, 4
_MOST_STEPS = 20_000
_NEVER = -1e30  # The logarithm of 0. It is finite, so that no derivative is NaN.


class _Series(NamedTuple):
    values: Values  # (rows, places) The channels of the first step, those of the second, and so on.
    channels: Values
    steps: Values  # It is 0 for a row of padding.

    @classmethod
    def of(cls, X: Values) -> Self:
        """Decode the rows. Integers that are no encoded series give NaN."""
        xp, marked = namespace(X), X[:, 0] == _MARK
        values = from_words(X[:, _HEADER:])
        channels, steps = (xp.where(marked, X[:, k], X.any(1)) for k in (1, 2))
        used = np.arange(values.shape[1]) < (channels * steps)[:, None]
        return cls(xp.where(used, xp.where(marked[:, None], values, np.nan), 0), channels, steps)


class GlobalAlignment(EncodingKernel):
    """The global alignment kernel on time series, scaled so that k(x, x) = 1.

    It sums over all alignments of two series, where dynamic time warping takes only the best. An
    alignment counts the product of g / (2 − g) over its pairs of steps, where
    g = exp(−‖a − b‖² / (2 sigma²)). The time grows with the product of the two lengths.

    A series has the shape (steps,) or (steps, channels), with up to 20,000 steps. X is a list of
    them, or an array in which NaN pads the end of the shorter ones.

    Parameters
    ----------
    sigma : float, default=None
        The positive bandwidth. By default, a fit takes the root of the mean length of its series
        times their total variance, and `kernel(A, B)` takes that of B.

    References
    ----------
    - Cuturi (2011). Fast global alignment kernels. International Conference on Machine Learning,
      929-936.

    Examples
    --------
    >>> early, late, flat = [0, 0, 3, 0, 0, 0], [0, 0, 0, 3, 0, 0, 0], [1, 1, 1, 1, 1, 1]
    >>> [round(k, 2) for k in GlobalAlignment(1.0)([early], [late, flat])[0].tolist()]
    [0.8, 0.0]
    """

    sigma: ArrayLike | None = positive(None)

    _tile_entries = 2**14

    def encode(self, X: Any) -> Any:
        """Encode the series as rows of integers, which compiled code can take.

        Parameters
        ----------
        X : list of arrays, or array of shape (n_samples, steps) or (n_samples, steps, channels)
            The series. An array of floats may be traced, but not differentiated.

        Returns
        -------
        rows : array of shape (n_samples, width)
            One row of integers for each, padded with zeros.
        """
        if self._is_encoded(X):
            return X
        if not isinstance(X, jax.core.Tracer):
            return super().encode(X)
        series = jnp.atleast_3d(_constant(X))
        return jax.vmap(lambda one: _encoded(one, _length(one)))(series)

    def prepare(self, X: Array) -> tuple[Array, Array]:
        if not is_encoded(X):
            raise TypeError(
                "GlobalAlignment reads the series itself, and not through a Transformed."
            )

        def own(sigma: Array, X: Array) -> Array:
            return _log_alignments(sigma, series := _Series.of(X), series)

        return X, by_forward_mode(own)(self._sigma(), X)

    def gram(self, A: tuple[Array, Array], B: tuple[Array, Array]) -> Array:
        def logs(sigma: Array, A: Array, B: Array) -> Array:
            rows = jax.tree.map(lambda part: part[:, None], _Series.of(A))
            return _log_alignments(sigma, rows, jax.tree.map(lambda p: p[None], _Series.of(B)))

        found = by_forward_mode(logs)(self._sigma(), A[0], B[0])
        return jnp.exp(found - (A[1][:, None] + B[1]) / 2)

    def diagonal(self, A: tuple[Array, Array]) -> Array:
        return jnp.ones_like(A[1])

    def _sigma(self) -> Array:
        if self.sigma is None or jnp.ndim(self.sigma):
            raise ValueError(f"Here sigma must be one number, got {self.sigma!r}.")
        return jnp.asarray(self.sigma, jnp.result_type(float, self.sigma))

    def _with_defaults(self, rows: Callable[[], Any]) -> Self:
        if self.sigma is not None:
            return self
        values, channels, steps = _Series.of(rows())
        xp, places = namespace(values), np.arange(values.shape[1])
        used, channel = places < (channels * steps)[:, None], places % channels.max()
        means = put(0 * values[0], channel, values.sum(0), add=True) / steps.sum()
        sigma = xp.sqrt((used * (values - means[channel]) ** 2).sum() / (steps > 0).sum())
        return replace(self, sigma=(float(sigma) or 1.0) if xp is np else sigma + (sigma == 0))

    def _is_encoded(self, X: object) -> bool:
        if not is_encoded(X) or isinstance(X, jax.core.Tracer):
            return is_encoded(X)
        return bool((np.asarray(X)[:, :1] == _MARK).any())

    def _objects(self, X: Any) -> np.ndarray:
        found = each_row(X, _checked, "series")
        if len(channels := {series.shape[1] for series in found}) > 1:
            raise ValueError(
                f"All series must have the same number of channels, got {sorted(channels)[:5]}. "
                "A series has the shape (steps, channels)."
            )
        return found

    def _encode_sparse(self, X: object) -> sparse.csr_array:
        return compressed([_encoded(series, len(series)) for series in self._objects(X)])


def _log_alignments(sigma: Array, a: _Series, b: _Series) -> Array:
    """Fill the table of steps (i, j) in logarithms, for all pairs of the broadcast rows at once.

    An entry sums the alignments that end there. Only the table's latest row is kept.
    """
    firsts, seconds = (jnp.moveaxis(one.values.astype(sigma.dtype), -1, 0) for one in (a, b))
    channels, shape = a.channels.max(), jnp.broadcast_shapes(a.steps.shape, b.steps.shape)
    zeros, last = jnp.zeros(shape, sigma.dtype), jnp.broadcast_to(b.steps - 1, shape)[None]

    def next_row(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        def next_entry(j: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            def add_channel(k: Array, total: Array) -> Array:
                return total + (firsts[i * channels + k] - seconds[j * channels + k]) ** 2

            row, corner, above, left = state
            distance = lax.fori_loop(0, channels, add_channel, zeros) / (2 * sigma**2)
            most = jnp.maximum(jnp.maximum(corner, above), left)
            total = jnp.exp(corner - most) + jnp.exp(above - most) + jnp.exp(left - most)
            entry = most - distance + jnp.log(total / (2 - jnp.exp(-distance)))
            row = lax.dynamic_update_index_in_dim(row, entry, j, 0)
            return row, above, row[j + 1], entry

        row, found = state
        start = row, zeros + jnp.where(i > 0, _NEVER, 0), row[0], zeros + _NEVER
        row = lax.fori_loop(0, b.steps.max(), next_entry, start)[0]
        ends = (i == a.steps - 1) & (b.steps > 0)
        return row, jnp.where(ends, jnp.take_along_axis(row, last.clip(min=0), 0)[0], found)

    start = jnp.full((len(seconds), *shape), _NEVER, sigma.dtype), zeros
    found = lax.fori_loop(0, a.steps.max(), next_row, start)[1]
    return jnp.where((a.channels == b.channels) | (a.steps * b.steps == 0), found, jnp.nan)


def _checked(given: Any) -> np.ndarray:
    """Give a series the shape (steps, channels), without the NaN that pads it."""
    series = np.array(given, float)
    if series.ndim not in (1, 2) or not series.size:
        raise ValueError(f"its shape must be (steps,) or (steps, channels), not {series.shape}.")
    series = series.reshape(len(series), -1)
    series = series[: _length(series)]
    if not (abs(series) < np.finfo(np.float32).max).all():
        raise ValueError("it holds NaN before its end, or a number past 3e38. Fill or drop those.")
    if not 0 < len(series) <= _MOST_STEPS:
        raise ValueError(f"it has {len(series):,} steps, and may have 1 to {_MOST_STEPS:,}.")
    return series


def _length(series: Values) -> Values:
    """Count the steps up to the last that has a number."""
    known = ~namespace(series).isnan(series).all(1)
    return (known * np.arange(1, len(series) + 1)).max()


def _encoded(series: Values, steps: Values) -> Values:
    xp = namespace(series)
    header, end = xp.array([_MARK, series.shape[1], steps, 0], "i4"), np.full(2, _MARK, "i4")
    return xp.concatenate([header, as_words(series.ravel()), end])


@jax.custom_jvp
def _constant(series: Array) -> Array:
    return series


@_constant.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise TypeError("GlobalAlignment has a derivative in sigma, but none in the series.")
