"""A hypergradient's time beside the fit's, and its error. With --memory, their peak
memory, and the gradient's error from the default tol.

python experiments/hypergradient.py --data DIR [--memory] [--only NAME ...]
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsvm import SVC, fit_svc, kernels

import suite
from measure import in_new_process, median, print_header, print_machine, print_row


def estimator_fit(case: suite.Case, folder: Path) -> None:
    SVC(C=case.C, gamma=case.gamma, cache_size=500).fit(*suite.load(case, folder))


def fit(logs: jax.Array, X: jax.Array, y: jax.Array, **options: Any) -> Any:
    """On all but every fifth row. `logs` are those of gamma, one or one per feature, and of C."""
    kernel, C = kernels.RBF(jnp.exp(logs[:-1])), jnp.exp(logs[-1])
    return fit_svc(kernel, X, y, C=C, sample_weight=np.arange(len(y)) % 5 > 0, **options)


def loss(logs: jax.Array, X: jax.Array, y: jax.Array, **options: Any) -> jax.Array:
    """The logistic loss on every fifth row."""
    return jax.nn.softplus(-y[::5] * fit(logs, X, y, **options).decision_function(X[::5])).mean()


def hypergradient(case: suite.Case, folder: Path, x64: bool, tol: float) -> np.ndarray:
    with jax.enable_x64(x64):
        gradient = jax.jit(jax.grad(partial(loss, tol=tol)))
        return np.asarray(gradient(np.log([case.gamma, case.C]), *suite.load(case, folder)))


def error(gradient: np.ndarray, exact: np.ndarray) -> float:
    return np.linalg.norm(gradient - exact) / np.linalg.norm(exact)


def cost(case: suite.Case, X: np.ndarray, y: np.ndarray, gammas: int) -> str:
    """In float32, against the float64 gradient at the optimum."""
    logs = np.log([case.gamma] * gammas + [case.C])
    arguments = jax.device_put((logs, X, y))
    fitting, both = (partial(jax.jit(f), *arguments) for f in (fit, jax.value_and_grad(loss)))
    machine, gradient = fitting(), np.asarray(both()[1])
    alone, together = median(fitting), median(both)
    with jax.enable_x64(True):
        exact = jax.grad(loss)(logs.copy(), X.copy(), y.copy(), init=machine, tol=1e-6)
    return (
        f"{together:.2f} s ({together / alone:.1f} fits), {error(gradient, np.asarray(exact)):.2%}"
    )


def print_memory(case: suite.Case, folder: Path) -> None:
    print(f"{case.name}\n  SVC.fit: {in_new_process(estimator_fit, case, folder)[1]}")
    exact, used = in_new_process(hypergradient, case, folder, True, 1e-8)
    print(f"  float64, tol=1e-8: {used}, gradient {exact}")
    for label, x64 in ("float64", True), ("float32", False):
        gradient, used = in_new_process(hypergradient, case, folder, x64, 1e-3)
        print(f"  {label}, tol=1e-3: {used}, {error(gradient, exact):.2%} off", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--only", nargs="+", metavar="NAME", default=[])
    arguments = parser.parse_args()
    print_machine()
    if not arguments.memory:
        print_header("Set", "One gamma", "One per feature")
    for case, X, y in suite.public(arguments.data, *arguments.only):
        if arguments.memory:
            print_memory(case, arguments.data)
        else:
            print_row(case.name, *(cost(case, X, y, gammas) for gammas in (1, X.shape[1])))


if __name__ == "__main__":
    main()
