"""The cost of the Crammer-Singer head beside that of one against the rest, on few-shot episodes.

    python experiments/few_shot_heads.py

The work is the value and gradient of a query loss, on 8 episodes of 5 classes with 5 rows each.
"""

import statistics
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxsvm import fit_multiclass, kernels

from measure import print_header, print_machine, print_row, seconds

EPISODES, CLASSES, SHOTS, QUERIES = 8, 5, 5, 15
LABELS = jnp.tile(jnp.arange(CLASSES), SHOTS + QUERIES)


def episodes(features: int) -> Array:
    """(episodes, rows, features), with the classes in turn."""
    first, second = jax.random.split(jax.random.key(0))
    centres = jax.random.normal(first, (EPISODES, CLASSES, features))
    return centres[:, LABELS] + jax.random.normal(second, (EPISODES, len(LABELS), features))


def query_loss(strategy: Any, C: float, embedding: Array, batch: Array) -> Array:
    def of_episode(rows: Array) -> Array:
        rows, k = rows @ embedding, CLASSES * SHOTS
        settings: dict[str, Any] = dict(n_classes=CLASSES, C=C, strategy=strategy)
        head = fit_multiclass(kernels.Linear(), rows[:k], LABELS[:k], **settings)
        scores = head.decision_function(rows[k:])
        return optax.softmax_cross_entropy_with_integer_labels(scores, LABELS[k:]).mean()

    return jax.vmap(of_episode)(batch).mean()


def times(strategy: str, features: int, C: float) -> tuple[float, float]:
    """The seconds of the first call, which traces and compiles, and of a later one."""
    jax.clear_caches()
    step = jax.jit(jax.value_and_grad(partial(query_loss, strategy, C)))
    work = partial(step, jnp.eye(features), episodes(features))
    first = seconds(work)
    assert jnp.isfinite(work()[1]).all()
    return first, statistics.median(seconds(work) for _ in range(50))


def main() -> None:
    print_machine()
    print_header("Features", "C", "Time", "ovr", "crammer_singer", "Ratio")
    for features, C in (64, 0.1), (16, 10.0):
        both = times("ovr", features, C), times("crammer_singer", features, C)
        for name, rest, joint in zip(("To compile", "To run"), *both, strict=True):
            figures = f"{rest:.3g} s", f"{joint:.3g} s", f"{joint / rest:.2f}"
            print_row(str(features), str(C), name, *figures)


if __name__ == "__main__":
    main()
