"""An SVM head on five examples a class, vmapped over tasks, trains the embedding beneath it.

    python experiments/few_shot.py

A task is to tell two classes apart. Classes differ in 6 hidden directions of 32, while the rest
vary more within each class. The test tasks have classes that training never saw.
"""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxsvm import fit_svc, kernels

FEATURES, TELLING, SHOTS, QUERIES = 32, 6, 5, 15
LABELS = jnp.tile(jnp.array([-1.0, 1.0]), SHOTS + QUERIES)


def tasks(key: Array, n: int) -> Array:
    """(tasks, rows, features), with the two classes in turn."""
    first, second = jax.random.split(key)
    telling = jnp.arange(FEATURES) < TELLING
    centres = telling * jax.random.normal(first, (n, 1, 2, FEATURES))
    noise = jax.random.normal(second, (n, SHOTS + QUERIES, 2, FEATURES))
    rows = (centres + jnp.where(telling, 0.7, 2.0) * noise).reshape(n, -1, FEATURES)
    return rows @ jax.random.orthogonal(jax.random.key(0), FEATURES)


def margins(embedding: Array, rows: Array) -> Array:
    """y f(x) on one task's queries, from a head that is fitted to its examples."""
    rows, k = rows @ embedding, 2 * SHOTS
    head = fit_svc(kernels.Linear(), rows[:k], LABELS[:k], C=0.1)
    return LABELS[k:] * head.decision_function(rows[k:])


all_margins = jax.jit(jax.vmap(margins, (None, 0)))


def trained(embedding: Array, steps: int = 300) -> Array:
    optimizer = optax.adam(0.01)

    def step(carry: tuple[Array, optax.OptState], key: Array) -> tuple[tuple[Array, ...], None]:
        embedding, state = carry
        gradient = jax.grad(lambda e: jax.nn.softplus(-all_margins(e, tasks(key, 16))).mean())
        moves, state = optimizer.update(gradient(embedding), state)
        return (embedding + moves, state), None

    keys = jax.random.split(jax.random.key(1), steps)
    return jax.lax.scan(step, (embedding, optimizer.init(embedding)), keys)[0][0]


def main() -> None:
    test, identity = tasks(jax.random.key(2), 1000), jnp.eye(FEATURES)
    for name, embedding in ("Raw rows", identity), ("Trained embedding", trained(identity)):
        print(f"{name}: {(all_margins(embedding, test) > 0).mean():.1%} on 1,000 new tasks")


if __name__ == "__main__":
    main()
