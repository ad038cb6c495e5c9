"""How many kernel entries a search computes, with a global-alignment kernel on time series.

python experiments/costly_kernel.py --data DIR
"""

import argparse
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsvm import SVC, GradientSearchCV, kernels

ENTRIES: list[int] = []  # The number of entries in each call of the kernel, padding included.


class GlobalAlignment(kernels.Kernel):
    """Cuturi's (2011) sum over all alignments of two series, scaled so that k(x, x) = 1."""

    gamma: float = kernels.positive(1.0)

    def prepare(self, X: Array) -> tuple[Array, Array]:
        jax.debug.callback(partial(ENTRIES.append, len(X)))
        return X, jax.vmap(self.log_alignments)(X, X)

    def pair(self, a: tuple[Array, Array], b: tuple[Array, Array]) -> Array:
        return jnp.exp(self.log_alignments(a[0], b[0]) - (a[1] + b[1]) / 2)

    def gram(self, A: tuple[Array, Array], B: tuple[Array, Array]) -> Array:
        jax.debug.callback(partial(ENTRIES.append, len(A[0]) * len(B[0])))
        return super().gram(A, B)

    def diagonal(self, A: tuple[Array, Array]) -> Array:
        return jnp.ones_like(A[1])

    def log_alignments(self, a: Array, b: Array) -> Array:
        """Fill the table of a dynamic programme a row at a time, in logarithms."""
        distances = self.gamma * (a[:, None] - b) ** 2
        local = -distances - jnp.log(2 - jnp.exp(-distances))
        never = jnp.array([-1e300])

        def cell(left: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
            value = given[0] + jnp.logaddexp(left, given[1])
            return value, value

        def row(above: Array, own: Array) -> tuple[Array, None]:
            cells = lax.scan(cell, never[0], (own, jnp.logaddexp(above[:-1], above[1:])))[1]
            return jnp.concatenate([never, cells]), None

        return lax.scan(row, never.repeat(len(b) + 1).at[0].set(0), local)[0][-1]


def counted_search(X: np.ndarray, y: np.ndarray) -> tuple[GradientSearchCV, float]:
    """Run a search of eight evaluations, and count its entries in whole Gram matrices."""
    ENTRIES.clear()
    search = GradientSearchCV(SVC(kernel=GlobalAlignment()), max_evaluations=8).fit(X, y)
    jax.effects_barrier()
    return search, sum(ENTRIES) / len(X) ** 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data = np.load(parser.parse_args().data / "italy_power_demand.npz")
    began = time.perf_counter()
    search, matrices = counted_search(data["X"], data["y"])
    print(
        f"{search.n_evaluations_} evaluations on {len(data['y'])} series, and the refit: "
        f"{matrices:.1f} Gram matrices' worth of entries in {time.perf_counter() - began:.1f} s"
    )
    print(f"Test accuracy: {search.score(data['X_test'], data['y_test']):.3f}")


if __name__ == "__main__":
    main()
