"""What the functions spend on compiling: outside `jit` on new numbers of rows, and under `jit`.

    python experiments/compiling.py eager        # fit_svc and its gradient on 200, 201, 202 … rows
    python experiments/compiling.py jit 2500     # jit(value_and_grad(...)) on so many rows

Run each in a new process. To measure another version of the library, put it on PYTHONPATH.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np

from jaxsvm import fit_svc, kernels

MAPPINGS = Path("/proc/self/maps")


def mappings() -> int:
    return MAPPINGS.read_bytes().count(b"\n") if MAPPINGS.exists() else 0


@contextmanager
def measured(name: str) -> Iterator[None]:
    before, wall, cpu = mappings(), time.perf_counter(), time.process_time()
    yield
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{name:28} {wall:8.4f} s {cpu:8.4f} s of CPU {mappings() - before:6} new mappings")


def table(n: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(n)
    X = rng.normal(size=(n, 10))
    return X, np.where(X[:, 0] * X[:, 1] + 0.3 * rng.normal(size=n) > 0, 1, -1)


HELD_OUT, LABELS = table(100)


def loss(parameters: tuple[float, float], X: np.ndarray, y: np.ndarray) -> jax.Array:
    C, gamma = parameters
    values = fit_svc(kernels.RBF(gamma), X, y, C=C).decision_function(HELD_OUT)
    return jax.nn.softplus(-LABELS * values).mean()


def eager() -> None:
    with measured("200 rows: fit and predict"):
        loss((1.0, 0.1), *table(200)).block_until_ready()
    for n in 200, 201, 202, 203, 203:
        with measured(f"{n} rows: gradient"):
            jax.block_until_ready(jax.grad(loss)((1.0, 0.1), *table(n)))
    X, y = table(204)
    with measured("204 rows: fit and predict"):
        fit_svc(kernels.RBF(0.1), X, y).decision_function(HELD_OUT[:99]).block_until_ready()


def jitted(n: int) -> None:
    arguments = jax.device_put(((1.0, 0.1), *table(n)))
    with measured("Tracing and lowering"):
        lowered = jax.jit(jax.value_and_grad(loss)).lower(*arguments)
    with measured("Compiling"):
        compiled = lowered.compile()
    print(f"{len(lowered.as_text().splitlines())} lines of StableHLO")
    jax.block_until_ready(compiled(*arguments))
    with measured("Ten warm runs"):
        for _ in range(10):
            jax.block_until_ready(compiled(*arguments))


if __name__ == "__main__":
    jax.device_put(0).block_until_ready()  # Starting the backend is not the library's time.
    eager() if sys.argv[1] == "eager" else jitted(int(sys.argv[2]))
