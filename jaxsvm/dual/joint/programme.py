"""Crammer and Singer's QP. It has a sum for each row, so it is not a case of `Problem`."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxsvm.kernels import Kernel
from jaxsvm.kernels.product import product
from jaxsvm.kernels.rows import Rows, take
from jaxsvm.runtime.arrays import matmul


class Programme(NamedTuple):
    """min ½ tr(βᵀKβ) − Σ Y∘β with β ≤ cost · Y, where each row of β adds up to 0.

    β has a column for each class, and Y marks each row's own. A variable below its bound is free.
    """

    kernel: Kernel
    rows: Rows  # They are prepared.
    own: Array  # (rows, classes) Y, as a mask.
    costs: Array  # (rows,) C · weight.
    present: Array  # (classes,) A mask of the classes that take part.
    gram: Array | None = None  # K, if it is stored.

    @property
    def live(self) -> Array:
        """A mask of the variables that have room to move. The others are 0."""
        return (self.costs > 0)[:, None] & self.present

    @property
    def upper(self) -> Array:
        return jnp.where(self.own & self.live, self.costs[:, None], 0)

    @property
    def diagonal(self) -> Array:
        """The size of k(x, x), in a column, for the rows that have weight."""
        sizes = abs(self.kernel.diagonal(self.rows)).astype(self.costs.dtype)
        return jnp.where(self.costs > 0, sizes, 0)[:, None]

    @property
    def features(self) -> Array | None:
        """φ(row) as a matrix, if products through it are cheaper than those with K."""
        features = self.kernel._features(self.rows)
        cheaper = isinstance(features, Array) and 2 * features.shape[1] < len(features)
        return features if cheaper else None

    def stored(self, cache_size: float) -> Self:
        """With K, if that saves work and takes at most a quarter of the memory."""
        memory = len(self.costs) ** 2 * self.costs.dtype.itemsize
        if self.features is not None or 4 * memory > cache_size * 2**20:
            return self
        return self._replace(gram=self.kernel.gram(self.rows, self.rows).astype(self.costs.dtype))

    def block(self, index: Array) -> Array:
        """K[index, index]."""
        if self.gram is not None:
            return self.gram.take(index, 0, mode="clip").take(index, 1, mode="clip")
        rows = take(self.rows, index)
        return self.kernel.gram(rows, rows).astype(self.costs.dtype)

    def times(self, coef: Array, wanted: Array | None = None) -> Array:
        """Kβ, at least on the `wanted` rows."""
        if self.gram is not None:
            return matmul(self.gram, coef)
        if (features := self.features) is not None:
            return matmul(features, matmul(features.T, coef))
        wanted = jnp.ones(len(coef), bool) if wanted is None else wanted
        columns = (coef != 0).any(1)
        return product(self.kernel, self.rows, self.rows, coef, wanted=wanted, columns=columns)

    def projected(self, point: Array, among: Array) -> tuple[Array, Array]:
        """The nearest feasible β in which only variables `among` these are free, and which are.

        It is min(upper, point − level) with a level for each row. The free variables are those
        that are furthest below their bounds, and as many of them as give the lowest level.
        """
        upper = self.upper
        excess = jnp.where(among, point - upper, jnp.inf)
        sets = excess[:, None, :] <= excess[:, :, None]
        levels = jnp.where(sets, point[:, None], upper[:, None]).sum(2) / sets.sum(2, point.dtype)
        levels = jnp.where(among, levels, jnp.inf)
        level = levels.min(1, keepdims=True)
        last = jnp.where(levels == level, excess, jnp.inf).min(1, keepdims=True)
        free = among & (excess <= last)
        return jnp.where(free, jnp.minimum(point - level, upper), upper), free

    def excess(self, scores: Array) -> Array:
        """The negative gradient Y − Kβ, less each row's least. It is 0 at an optimal free β."""
        descent = self.own - scores
        return descent - jnp.where(self.present, descent, jnp.inf).min(1, keepdims=True)

    def gap(self, coef: Array, scores: Array) -> Array:
        """The largest violation of the optimality conditions, given the scores Kβ."""
        return jnp.where(self.live & (coef < self.upper), self.excess(scores), 0).max()

    def slack(self, scores: Array) -> Array:
        """ξ = max(0, 1 + the best rival's score − the own class's), or 0 without weight."""
        return jnp.where(self.own & self.live, self.excess(scores), 0).sum(1)

    def rounding(self, coef: Array) -> Array:
        """The size of the rounding errors in a difference of scores."""
        sizes = self.diagonal
        return (
            2 * jnp.finfo(coef.dtype).eps * jnp.sqrt(sizes.max() * (sizes * coef**2).sum(0).max())
        )
