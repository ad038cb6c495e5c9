"""A small network trained through the SVM as its kernel, beside a tuned RBF on the raw rows.

    python experiments/learned_kernel.py

The classes are two rings in a plane that is hidden, turned, among 18 directions of noise.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import make_circles

from jaxsvm import SVC, GradientSearchCV, fit_svc, kernels, tuning


def hidden_rings(rows: int, noise: int = 18) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    plane, y = make_circles(rows, noise=0.1, factor=0.4, random_state=0)
    turn = np.linalg.qr(random.normal(size=(noise + 2, noise + 2)))[0]
    return np.c_[plane / plane.std(), random.normal(size=(rows, noise))] @ turn, y


def network(layers: list[jax.Array], x: jax.Array) -> jax.Array:
    return jnp.tanh(x @ layers[0]) @ layers[1]


def trained(kernel: kernels.Transformed, X: Any, y: Any, steps: int = 200) -> kernels.Transformed:
    """Each step fits on some folds and moves the network to do better on the rest."""

    def loss(kernel: kernels.Transformed) -> jax.Array:
        return tuning.cv_loss(partial(fit_svc, kernels.constrain(kernel)), X, y, cv=3)

    optimizer = optax.adamw(0.02, weight_decay=0.3)

    def step(carry: tuple[Any, Any], _: None) -> tuple[tuple[Any, Any], None]:
        kernel, state = carry
        moves, state = optimizer.update(jax.grad(loss)(kernel), state, kernel)
        return (optax.apply_updates(kernel, moves), state), None

    start = kernels.unconstrain(kernel)
    return kernels.constrain(jax.lax.scan(step, (start, optimizer.init(start)), length=steps)[0][0])


def main() -> None:
    X, y = hidden_rings(2400)
    X, y, X_test, y_test = X[:400], y[:400], X[400:], y[400:]
    random = np.random.default_rng(1)
    layers = [jnp.asarray(random.normal(size=(n, 8)) / n) for n in (X.shape[1], 8)]
    untrained = kernels.Transformed(kernels.RBF(1.0), network, layers)
    models = {
        "RBF, C and gamma tuned": GradientSearchCV(SVC()),
        "RBF on an untrained network": SVC(kernel=untrained),
        "RBF on the trained network": SVC(kernel=trained(untrained, X, y)),
    }
    for name, model in models.items():
        print(f"{name}: {model.fit(X, y).score(X_test, y_test):.1%} test accuracy")


if __name__ == "__main__":
    main()
