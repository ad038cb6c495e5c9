"""Kernels of distances, with one gamma or one per feature.

The squared distance Σ gamma (a − b)² is computed as ‖a‖² + ‖b‖² − 2 a·b, by one matrix product. It
then has the rounding error of the two norms. For neighbours that are far from the origin nothing
else may be left, so those rows are subtracted directly.
"""

import dataclasses
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import stop_gradient
from jax.typing import ArrayLike
from scipy import sparse

from jaxsvm.kernels.base import Kernel, positive, static
from jaxsvm.kernels.matrix import dense, narrowed, row_sums
from jaxsvm.kernels.product import batch_max
from jaxsvm.kernels.rows import Rows
from jaxsvm.kernels.sparse import SparseRows
from jaxsvm.kernels.vectors import as_gammas, dots, scaled, squares, times, vectors, width_of
from jaxsvm.runtime.arrays import Values, namespace
from jaxsvm.runtime.compiling import bounded_jit

_FLAT = 0.35  # The norm at which two typical rows are half as similar as equal ones.
CUSP = 1e-4  # The squared distance within which a power below 2 has its cusp rounded off.
# A row with a larger norm is far from the origin. At such a distance every kernel has vanished.
_FAR = 2**10
_DIFFERENCES = 2**20  # The most numbers that NumPy subtracts at once.


class Normed(NamedTuple):
    """The prepared rows of a kernel of distances."""

    vectors: Rows
    norms: Values  # Σ gamma x²
    far: Values = None  # A mask of the rows to subtract directly, or None if there are none.
    diagonal: Values = None  # k(x, x) − c, if the kernel is to give K − c. See `_less_constant`.

    @classmethod
    def of(cls, vectors: Rows, gammas: Values) -> Self:
        norms = squares(vectors, gammas)
        far = norms > _FAR
        none = isinstance(vectors, SparseRows) or (namespace(far) is np and not far.any())
        return cls(vectors, norms, None if none else far)


class _Radial(Kernel):
    """A kernel (1 + excess) exp(−decay), where both terms are functions of Σ gamma (a − b)²."""

    gamma: ArrayLike = positive(1.0)

    shift_invariant = True
    _keeps_sparse = True
    _runs_in_numpy = True

    def _terms(self, squared: Values) -> tuple[Values | None, Values]:
        """Return the excess, or None if there is none, and the decay, which may be overwritten."""
        return None, squared

    def _projected(self, flat: Rows) -> Rows:
        """Map vectors to the space in which distances are measured."""
        return flat

    def pair(self, a: Array, b: Array) -> Array:
        difference = self._projected(jnp.ravel(a - b)[None])[0]
        gammas = as_gammas(self.gamma, len(difference), difference)
        return self._profile(jnp.sum(gammas * difference**2))

    def prepare(self, X: Rows) -> Normed:
        flat = self._projected(vectors(X))
        return Normed.of(flat, as_gammas(self.gamma, width_of(flat), flat))

    def gram(self, A: Normed, B: Normed) -> Values:
        squared = self._squared(A, B)
        if B.diagonal is None:
            return self._profile(squared)
        reduced = self._less_one(squared) + B.diagonal
        if namespace(reduced) is np:
            return reduced
        return jnp.where(B.diagonal < 1, reduced, self._profile(squared))

    def diagonal(self, A: Normed) -> Values:
        return namespace(A.norms).ones_like(A.norms) if A.diagonal is None else A.diagonal

    def _less_constant(self, A: Normed, live: Values) -> Normed:
        """If most rows are alike, let c be about the similarity of two typical rows."""
        xp = namespace(A.norms, live)
        near = live & (A.norms < _FLAT)
        n_live, n_near, total = xp.stack([live, near, xp.where(near, A.norms, 0)]).sum(1)
        if A.diagonal is not None or (xp is np and not 2 * n_near > n_live):
            return A
        own = xp.where(2 * n_near > n_live, -self._less_one(2 * total / n_near), 1)
        return A._replace(diagonal=xp.full_like(A.norms, own if xp is np else stop_gradient(own)))

    def _squared(self, A: Normed, B: Normed) -> Values:
        return squared_distances(A, B, namespace(A.norms).asarray(self.gamma).ravel())[0]

    def _profile(self, squared: Values) -> Values:
        excess, decay = self._terms(squared)
        values = _decayed(decay)
        return values if excess is None else (1 + excess) * values

    def _less_one(self, squared: Values) -> Values:
        """Compute the kernel less 1, with the digits that a value near 1 would lose."""
        excess, decay = self._terms(squared)
        values = _expm1(-decay)
        return values if excess is None else (1 + excess) * values + excess


class RBF(_Radial):
    """The Gaussian radial basis function kernel, k(a, b) = exp(−Σ gamma (a − b)²).

    Parameters
    ----------
    gamma : float or array-like of shape (n_features,), default=1.0
        The positive factor on the squared differences, as one number or one per feature. A larger
        gamma makes the kernel narrower.

    References
    ----------
    - Boser, Guyon and Vapnik (1992). A training algorithm for optimal margin classifiers. Workshop
      on Computational Learning Theory, 144-152.

    Examples
    --------
    >>> [round(k, 4) for k in RBF(0.3)([[-1.0]], [[-2.0], [1.0]])[0].tolist()]
    [0.7408, 0.3012]
    """

    @classmethod
    def from_sigma(cls, sigma: ArrayLike) -> Self:
        """Build the Gaussian kernel of width sigma, for which gamma = 1 / (2 sigma²).

        Parameters
        ----------
        sigma : float or array-like of shape (n_features,)
            The width, as one number or one per feature.

        Returns
        -------
        kernel : RBF
            The kernel of that width.
        """
        return cls(1 / (2 * (np.array(sigma) if isinstance(sigma, list | tuple) else sigma) ** 2))


class Matern(_Radial):
    """The Matérn kernel, k(a, b) = p(s) exp(−s), where s² = 4 nu Σ gamma (a − b)².

    Parameters
    ----------
    gamma : float or array-like of shape (n_features,), default=1.0
        The positive factor on the squared differences, as one number or one per feature. A length
        scale l corresponds to gamma = 1 / (2 l²).
    nu : float, default=1.5
        The smoothness, which is static. For 0.5, 1.5 and 2.5, the polynomial p(s) is 1, 1 + s and
        1 + s + s²/3. The only other value is `inf`, which gives `RBF(gamma)`.

    References
    ----------
    - Matérn (1986). Spatial Variation, second edition. Lecture Notes in Statistics 36, Springer.
    - Rasmussen and Williams (2006). Gaussian Processes for Machine Learning, section 4.2. MIT
      Press.

    Examples
    --------
    >>> round(Matern(0.5, nu=0.5)([[0.0]], [[1.0]]).item(), 4)
    0.3679
    """

    nu: float = static(1.5)

    def _terms(self, squared: Values) -> tuple[Values | None, Values]:
        xp = namespace(squared)
        if self.nu == math.inf:
            return None, squared
        if self.nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"Matern's nu must be 0.5, 1.5, 2.5 or inf, got {self.nu!r}.")
        # The square root has no slope at 0.
        s = xp.where(squared == 0, 0, xp.sqrt(4 * self.nu * xp.where(squared == 0, 1, squared)))
        return (self.nu > 1) * s + (self.nu > 2) * s**2 / 3, s

    def _squared(self, A: Normed, B: Normed) -> Values:
        # The root would turn what noise is left into a distance.
        squared, a, b = squared_distances(A, B, namespace(A.norms).asarray(self.gamma).ravel())
        noise = 8 * jnp.finfo(squared.dtype).eps * (a[:, None] + b)
        return namespace(squared).where(squared <= noise, 0, squared)


class PoweredExponential(_Radial):
    """The kernel exp(−d^power) of the distance d² = Σ gamma ((a − b) @ projection)².

    `AutoSVC` and `AutoSVR` learn a sum of these. A power of 2 gives `RBF`, and a lower one
    gives rougher functions. Its cusp is rounded off, so that rounding a row hardly changes a value:
    in place of d^power stands (d² + δ)^(power / 2) − δ^(power / 2), with δ = 10⁻⁴.

    Parameters
    ----------
    gamma : float or array-like, default=1.0
        The positive factor on the squared differences, as one number or one per projected feature.
    power : float, default=1.0
        The exponent, which is above 0. Past 2 the kernel is indefinite.
    projection : array-like of shape (n_features, n_projected), default=None
        A linear map that is applied to the rows first.

    References
    ----------
    - Rasmussen and Williams (2006). Gaussian Processes for Machine Learning, section 4.2. MIT
      Press.

    Examples
    --------
    >>> round(PoweredExponential(projection=np.ones((2, 1)))([[0, 0]], [[1, 2]]).item(), 2)
    0.05
    """

    power: ArrayLike = dataclasses.field(default=1.0, metadata={"positive": True, "highest": 2.0})
    projection: ArrayLike | None = None

    def _projected(self, flat: Rows) -> Rows:
        if self.projection is None:
            return flat
        projection = namespace(*jax.tree.leaves((self, flat))).asarray(self.projection)
        if projection.ndim != 2 or len(projection) != width_of(flat):
            raise ValueError(
                f"projection must have a row for each of {width_of(flat)} features, got shape "
                f"{projection.shape}."
            )
        return times(flat, projection)

    def _terms(self, squared: Values) -> tuple[Values | None, Values]:
        xp, half = namespace(squared, self.power), self.power / 2
        return None, xp.exp(half * xp.log(squared + CUSP)) - xp.exp(half * math.log(CUSP))


class Laplacian(Kernel):
    """The Laplacian kernel, k(a, b) = exp(−Σ gamma |a − b|).

    Parameters
    ----------
    gamma : float or array-like of shape (n_features,), default=1.0
        The positive factor on the absolute differences, as one number or one per feature. A larger
        gamma makes the kernel narrower.

    References
    ----------
    - Chapelle, Haffner and Vapnik (1999). Support vector machines for histogram-based image
      classification. IEEE Transactions on Neural Networks 10(5), 1055-1064.

    Examples
    --------
    >>> round(Laplacian(0.5)([[0.0, 0.0]], [[1.0, -1.0]]).item(), 4)
    0.3679
    """

    gamma: ArrayLike = positive(1.0)

    shift_invariant = True
    _runs_in_numpy = True

    def pair(self, a: Array, b: Array) -> Array:
        if jnp.size(a) != jnp.size(b):
            raise ValueError(f"Cannot compare rows of {jnp.size(a)} and of {jnp.size(b)} features.")
        difference = jnp.ravel(a - b)
        # Unlike `abs`, this has a slope of 0 at 0, which treats a and b alike.
        distances = jnp.sign(difference) * difference
        return jnp.exp(-jnp.sum(as_gammas(self.gamma, len(difference), difference) * distances))

    def prepare(self, X: Rows) -> Rows:
        return vectors(X)

    def gram(self, A: Rows, B: Rows) -> Values:
        if namespace(self.gamma, A, B) is jnp:
            return super().gram(A, B)
        gammas = as_gammas(self.gamma, width_of(A), A)
        return np.exp(-_manhattan(scaled(A, gammas), scaled(B, gammas)))

    def diagonal(self, A: Rows) -> Values:
        return np.ones(A.shape[0]) if namespace(self.gamma, A) is np else super().diagonal(A)


class Periodic(Kernel):
    """The periodic kernel, k(a, b) = exp(−Σ gamma sin²(π (a − b) / period)).

    It is the Gaussian kernel of the rows once each feature is wound around a circle.

    Parameters
    ----------
    gamma : float or array-like of shape (n_features,), default=1.0
        The positive factor on the squared sines, as one number or one per feature. A length scale l
        corresponds to gamma = 2 / l².
    period : float or array-like of shape (n_features,), default=1.0
        The positive period, as one number or one per feature. A search only refines it.

    References
    ----------
    - Rasmussen and Williams (2006). Gaussian Processes for Machine Learning, section 4.2. MIT
      Press.

    Examples
    --------
    >>> [round(k, 4) for k in Periodic(period=24)([[0.0]], [[12.0], [48.0]])[0].tolist()]
    [0.3679, 1.0]
    """

    gamma: ArrayLike = positive(1.0)
    # A loss has many narrow valleys in the period, so a search takes small steps.
    period: ArrayLike = dataclasses.field(default=1.0, metadata={"positive": True, "pace": 0.02})

    shift_invariant = True
    _runs_in_numpy = True

    def pair(self, a: Array, b: Array) -> Array:
        return self._matrix(jnp.ravel(a)[None], jnp.ravel(b)[None])[0, 0]

    def prepare(self, X: Rows) -> Normed:
        flat = vectors(dense(X))
        gammas = as_gammas(self.gamma, flat.shape[1], flat)
        xp = namespace(flat, gammas, self.period)
        angles, radii = 2 * math.pi * flat / xp.asarray(self.period), xp.sqrt(gammas) / 2
        points = xp.hstack([radii * xp.cos(angles), radii * xp.sin(angles)])
        return _unit_gaussian(points).prepare(points.astype(flat.dtype))

    def gram(self, A: Normed, B: Normed) -> Values:
        return _unit_gaussian(A.norms).gram(A, B)

    def diagonal(self, A: Normed) -> Values:
        return _unit_gaussian(A.norms).diagonal(A)


def _unit_gaussian(like: Values) -> RBF:
    return RBF(np.ones((), like.dtype))


def squared_distances(A: Normed, B: Normed, gammas: Values) -> tuple[Values, Values, Values]:
    """Return the (n_a, n_b) squared distances, and the norms whose rounding errors they carry."""
    if namespace(A.norms, B.norms, gammas) is jnp:
        return _distances_in_jax(A, B, gammas)
    squared = _with_norms(dots(scaled(A.vectors, -2 * gammas), B.vectors), A.norms, B.norms)
    # NumPy compares with a vector three times as fast as with a number.
    np.maximum(squared, np.zeros_like(B.norms), out=squared)
    if A.far is None or B.far is None:
        return squared, A.norms, B.norms
    a, b = np.flatnonzero(A.far), np.flatnonzero(B.far)
    error = 2**10 * np.finfo(squared.dtype).eps * A.norms[a, None]
    i, j = np.nonzero(~(squared[np.ix_(a, b)] > _FAR + error))
    size = max(_DIFFERENCES * len(A.norms) // max(A.vectors.size, 1), 1)
    for first in range(0, len(i), size):
        rows, columns = a[i[first : first + size]], b[j[first : first + size]]
        squared[rows, columns] = squares(A.vectors[rows] - B.vectors[columns], gammas)
    return squared, _expanded(A), _expanded(B)


def cancellation(prepared: Rows) -> Values:
    """Estimate how many rounding errors each row's distance from a neighbour has.

    The prepared rows may be those of any kernel. For a kernel without distances, the result is 0.
    """
    parts = jax.tree.leaves(prepared, lambda node: isinstance(node, Normed))
    return sum(2 * _expanded(part) for part in parts if isinstance(part, Normed))


def _expanded(A: Normed) -> Values:
    """Return the norms, with 0 for the rows that are subtracted directly."""
    return A.norms if A.far is None else namespace(A.norms).where(A.far, 0, A.norms)


@bounded_jit
def _distances_in_jax(A: Normed, B: Normed, gammas: Array) -> tuple[Array, Array, Array]:
    """Compute `squared_distances` in compiled code, which subtracts all rows or none."""

    def products() -> Array:
        return dots(scaled(A.vectors, -2 * gammas), B.vectors)

    @jax.checkpoint
    def add_column(total: Array, column: tuple[Array, Array, Array]) -> tuple[Array, None]:
        a, b, gamma = column
        return total + gamma * (a[:, None] - b) ** 2, None

    @jax.checkpoint
    def differences() -> Array:
        columns = A.vectors.T, B.vectors.T, jnp.broadcast_to(gammas, A.vectors.shape[1:])
        return lax.scan(add_column, jnp.zeros_like(products()), columns)[0]

    if A.far is None or B.far is None:
        return _floored(_with_norms(products(), A.norms, B.norms)), A.norms, B.norms
    far = batch_max(A.far.any() & B.far.any())
    norms = jnp.where(far, 0, A.norms), jnp.where(far, 0, B.norms)
    return _floored(_with_norms(lax.cond(far, differences, products), *norms)), *norms


def _with_norms(products: Values, of_rows: Values, of_columns: Values) -> Values:
    """Add the norms, less their rounding error, so that equal rows get a distance of at most 0."""
    shrink = 1 - 2 * np.finfo(products.dtype).eps
    products += (shrink * of_rows)[:, None]
    products += shrink * of_columns
    return products


@jax.custom_jvp
def _floored(squared: Array) -> Array:
    """Compute max(squared, 0). That only removes rounding noise, so derivatives pass through."""
    return jnp.maximum(squared, 0)


_floored.defjvps(lambda tangent, _, __: tangent)


def _decayed(decay: Values) -> Values:
    """Return exp(−decay). NumPy overwrites it, since a new matrix would cost as much again."""
    if isinstance(decay, np.ndarray):
        return np.exp(np.negative(decay, out=decay), out=decay)
    return jnp.exp(-decay)


def _expm1(x: Values) -> Values:
    """Compute exp(x) − 1 for x ≤ 0. XLA's own would double the time of the exp that is needed."""
    return np.expm1(x) if namespace(x) is np else _expm1_by_series(x)


@jax.custom_jvp
def _expm1_by_series(x: Array) -> Array:
    near = jnp.maximum(x, -1)
    series: Values = 0
    for power in range(12 if x.dtype == np.float64 else 6, 0, -1):
        series = (series + 1 / math.factorial(power)) * near
    return jnp.where(x > -0.25, series, jnp.exp(x) - 1)


# Differentiating the series would compile and store each of its terms.
_expm1_by_series.defjvps(lambda tangent, _, x: tangent * jnp.exp(x))


def _manhattan(A: Rows, B: Rows) -> np.ndarray:
    """Compute Σ |a − b| for each pair of rows on the host."""
    if not sparse.issparse(A):
        from scipy.spatial.distance import cdist  # which is slow to import

        return cdist(A, B, "cityblock")
    A, B = narrowed(A, B)
    # Start from b = 0, and correct that at each entry of b.
    met = (a.toarray().ravel()[B.indices] for a in A)
    corrections = [row_sums(B, abs(entries - B.data) - abs(entries)) for entries in met]
    return row_sums(A, abs(A.data))[:, None] + corrections
