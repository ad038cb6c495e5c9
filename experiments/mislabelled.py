"""Mislabelled rows, found by the gradient of a validation loss in the sample weights.

    python experiments/mislabelled.py

Some labels of handwritten digits, odd or even, are flipped: at random, or by an error that is
consistent and that the machine learns. A row is suspect if more weight on it would raise the loss
on a small clean set. The baseline suspects a row by its slack. The machine has the squared hinge,
since with the hinge only bounded rows have a gradient in their weight.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.utils import shuffle

from jaxsvm import fit_svc, kernels

TRAIN, CLEAN, TEST = slice(800), slice(800, 1100), slice(1100, None)


def hunt(X: np.ndarray, y: np.ndarray, flipped: np.ndarray) -> None:
    given = np.where(flipped, -y[TRAIN], y[TRAIN])

    def fit(weights: jax.Array) -> Any:
        return fit_svc(
            kernels.RBF(1e-3), X[TRAIN], given, loss="squared_hinge", sample_weight=weights
        )

    def loss(weights: jax.Array) -> jax.Array:
        f = fit(weights).decision_function(X[CLEAN])
        return optax.losses.sigmoid_binary_cross_entropy(f, y[CLEAN] > 0).mean()

    def accuracy(weights: jax.Array) -> float:
        return (fit(weights).predict(X[TEST]) == y[TEST]).mean()

    ones = jnp.ones(800)
    print(f"  All rows: {accuracy(ones):.1%} test accuracy")
    suspicions = {"By slack": fit(ones).slack, "By gradient": jax.grad(loss)(ones)}
    for name, suspicion in suspicions.items():
        worst = np.argsort(suspicion)[-flipped.sum() :]
        print(
            f"  {name}: {flipped[worst].sum()} of the {len(worst)} suspects are mislabelled; "
            f"{accuracy(ones.at[worst].set(0)):.1%} without them"
        )


def main() -> None:
    X, digit = shuffle(*load_digits(return_X_y=True), random_state=0)
    rows = np.arange(800)
    errors = {
        "One row in ten": rows % 10 == 0,
        "Three sevens in four": (digit[TRAIN] == 7) & (rows % 4 > 0),
    }
    for name, flipped in errors.items():
        print(f"{name} flipped")
        hunt(X, 2.0 * (digit % 2) - 1, flipped)


if __name__ == "__main__":
    main()
